"""The operators of a net that is being built."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from paramreg.errors import Site
from paramreg.graph.collector import collector_paused
from paramreg.graph.nodes import Op, op_of

_BATCH = 1 << 12
_reading = threading.RLock()  # Threads may run one net.


class OpList:
    """Holds new operators as bare fields, and makes each an `Op` when they are first read.

    The garbage collector walks every `Op` again and again while a net grows. It never looks into
    a tuple of strings twice, so the names wait in those.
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
        self._names += *inputs, *outputs, *via
        reads, writes = len(inputs), len(outputs)
        self._fields += kind, reads, writes, len(via), args, site, is_gradient, seed, rest
        self.count += 1
        if len(self._names) > _BATCH:
            self._batches.append(tuple(self._names))
            self._names.clear()

    def extend(self, ops: Iterable[Op]) -> None:
        """Add several operators."""
        self.read().extend(ops)
        self.count = len(self._ops)

    def truncate(self, count: int) -> None:
        """Drop all but the first `count`."""
        del self.read()[count:]
        self.count = len(self._ops)

    def read(self) -> list[Op]:
        """The operators so far. The caller may replace some, but not change their number."""
        if self._fields:
            with _reading, collector_paused():
                self._ops += self._made()
                self._fields, self._names, self._batches = [], [], []
        return self._ops

    def __iter__(self) -> Iterator[Op]:
        """The operators, for one pass that keeps none."""
        return itertools.chain(self._ops, self._made())

    def _made(self) -> Iterator[Op]:
        names, end = tuple(itertools.chain(*self._batches, self._names)), 0
        rows = zip(*[iter(self._fields)] * 9)
        for kind, reads, writes, via, args, site, is_gradient, seed, rest in rows:
            inputs = names[end : (end := end + reads)]
            outputs = names[end : (end := end + writes)]
            asked = names[end : (end := end + via)] if via else ()
            yield op_of((kind, inputs, outputs, args, site, is_gradient, seed, rest, asked))
