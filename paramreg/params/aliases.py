"""A parameter's aliases, of which an unrolled net has one per step."""

from collections.abc import Iterator, Sequence
from typing import Any


class Aliases(Sequence[str]):
    """Like a tuple of names, but one more is added in constant time: versions share one list."""

    __slots__ = ("_count", "_names")

    def __init__(self, earlier: Sequence[str], name: str) -> None:
        if type(earlier) is Aliases and earlier._count == len(earlier._names):
            self._names: list[str] = earlier._names
        else:
            self._names = list(earlier)
        self._names.append(name)
        self._count: int = len(self._names)

    def __getitem__(self, index: Any) -> Any:
        places = range(self._count)[index]
        return self._names[places] if isinstance(places, int) else [self._names[i] for i in places]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names[: self._count])

    def __len__(self) -> int:
        return self._count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | Aliases) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))
