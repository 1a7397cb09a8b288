"""The operators of a net that is being built."""

import threading
from collections.abc import Iterable
from typing import Any

from paramreg.graph.collector import collector_paused
from paramreg.graph.nodes import Op, op_of

_reading = threading.RLock()  # Threads may run one net.


class OpList:
    """Holds new operators as bare fields, and makes each an `Op` when they are first read.

    The garbage collector walks every `Op` again and again while a net grows, but not these.
    """

    __slots__ = ("_fields", "_ops", "count")

    def __init__(self, ops: Iterable[Op] = ()) -> None:
        self._ops = list(ops)
        self._fields: list[Any] = []
        self.count = len(self._ops)

    def append(self, fields: tuple[Any, ...]) -> None:
        """Add an `Op`, or a tuple of all its fields."""
        self._fields += fields
        self.count += 1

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
                self._ops += map(op_of, zip(*[iter(self._fields)] * len(Op._fields)))
                self._fields.clear()
        return self._ops
