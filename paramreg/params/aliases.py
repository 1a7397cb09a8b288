"""A parameter's aliases, of which an unrolled net has one per step."""

from collections.abc import Iterator, Sequence
from typing import Any


class Aliases(Sequence[str]):
    """Like a tuple of names, but one more is added in constant time: versions share one list."""

    __slots__ = ("_count", "_names")

    def __init__(self, names: list[str], count: int) -> None:
        self._names, self._count = names, count

    @classmethod
    def extended(cls, aliases: Sequence[str], name: str) -> "Aliases":
        """`aliases` and then `name`."""
        if type(aliases) is cls and aliases._count == len(aliases._names):
            names = aliases._names
        else:
            names = list(aliases)
        names.append(name)
        return cls(names, len(names))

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
