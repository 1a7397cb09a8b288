"""The operators of a net that is being built."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from paramreg.errors import Site
from paramreg.graph.collector import collector_paused
from paramreg.graph.nodes import Op, op_of

_BATCH = 1 << 12
_lock = threading.RLock()  # Threads may run a net, also while it grows.


class OpList:
    """Holds new operators as bare fields, and makes each an `Op` when they are first read.

    The garbage collector walks every `Op` again and again while a net grows. It never looks into
    a tuple of strings twice, so the names wait in those. No call stands between the statements
    of one change, since Ctrl-C takes effect at calls.
    """

    __slots__ = ("_batches", "_fields", "_names", "_ops", "count")

    def __init__(self, ops: Iterable[Op] = ()) -> None:
        self._ops = list(ops)
        self._fields: list[Any] = []
        self._names: list[str] = []
        self._batches: list[tuple[str, ...]] = []
        self.count = len(self._ops)

    def add(
        self,
        kind: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        args: Mapping[str, Any],
        site: Site | None,
        is_gradient: bool = False,
        seed: int | None = None,
        rest: bytes = b"",
        via: Sequence[str] = (),
    ) -> None:
        """Add the `Op` of these fields."""
        fields = kind, len(inputs), len(outputs), len(via), args, site, is_gradient, seed, rest
        with _lock:
            self._names += *inputs, *outputs, *via
            self._fields += fields
            self.count += 1
            if len(self._names) > _BATCH:
                self._batches += [tuple(self._names)]
                self._names = []

    def extend(self, ops: Iterable[Op]) -> None:
        """Add several operators."""
        self.read().extend(ops)
        self.count = len(self._ops)

    def truncate(self, count: int) -> None:
        """Drop all but the first `count`."""
        del self.read()[count:]
        self.count = len(self._ops)

    def read(self) -> list[Op]:
        """The operators so far. Replacing one in this list replaces it here."""
        if self._fields:
            with _lock, collector_paused():
                self._ops += list(self._waiting())
                self._fields, self._names, self._batches = [], [], []
        return self._ops

    def __iter__(self) -> Iterator[Op]:
        """The operators, for one pass that keeps none."""
        with _lock:
            return itertools.islice(itertools.chain(self._ops.copy(), self._waiting()), self.count)

    def _waiting(self) -> Iterator[Op]:
        return _made(self._fields, tuple(itertools.chain(*self._batches, self._names)))


def _made(fields: list[Any], names: tuple[str, ...]) -> Iterator[Op]:
    end = 0
    for kind, reads, writes, via, args, site, is_gradient, seed, rest in zip(*[iter(fields)] * 9):
        inputs = names[end : (end := end + reads)]
        outputs = names[end : (end := end + writes)]
        asked = names[end : (end := end + via)] if via else ()
        yield op_of((kind, inputs, outputs, args, site, is_gradient, seed, rest, asked))
