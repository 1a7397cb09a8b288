"""The walk of an optimizer's rule over a parameter and its state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paramreg.compiled import machine, team
from paramreg.graph import Array

#: Scattered rows miss the cache, so the start of each is asked for this many ids ahead.
_AHEAD = 24
_PART_SIZE = 1 << 14
_NO_IDS = np.zeros(0, np.int64)


def over_rows(rule: Callable[..., None]) -> Callable[..., None]:
    """A function of `(factors, ids, sources, *tables)` that applies `rule` to the rows `ids`.

    `rule` takes the factors, and a row of the gradient and of each of three tables. All uses of a
    row fall to one thread, so they keep their order. Without ids, each table is one long row.
    `sources` are the three arrays of `UnwrittenRows`; without places, the first is the gradient.
    """
    step = machine.uncounted(rule)

    def body(
        start: int, stop: int, parts: int, factors: Any, ids: Array, sources: Any, tables: Any
    ) -> None:
        (grad, sums, places), (a, b, c) = sources, tables
        if not parts:
            span = slice(start, stop)
            step(factors, grad[0, span], a[0, span], b[0, span], c[0, span])
            return
        for i in range(len(ids)):
            ahead = ids[min(i + _AHEAD, len(ids) - 1)]
            if _owner(ahead, parts) == start:
                _prefetch_row(a, ahead)
                _prefetch_row(b, ahead)
                if c.ctypes.data != b.ctypes.data:
                    _prefetch_row(c, ahead)
            row = ids[i]
            if _owner(row, parts) == start:
                place = places[i] if len(places) else i
                step(factors, sums[~place] if place < 0 else grad[place], a[row], b[row], c[row])

    # The linker merges cached functions of one name, so one rule would run in place of another.
    body.__qualname__ += f".{rule.__name__}"
    loop = team.shared(body, rule)

    def apply(factors: Any, ids: Array | None, sources: Any, *tables: Array) -> None:
        three, size = (*tables, tables[-1])[:3], sources[0].size
        if ids is None:
            loop(size, size // _PART_SIZE + 1, 0, factors, _NO_IDS, sources, three)
        else:
            loop(parts := team.size(), parts, parts, factors, ids, sources, three)

    return apply


@machine.helper
def _owner(row: int, parts: int) -> int:
    """A part for each row, as if at random, so that no pattern of ids leaves a thread idle."""
    return (row * 0x9E3779B1 & 0xFFFFFFFF) * parts >> 32


@machine.uncounted
def _prefetch_row(table: Array, row: int) -> None:
    machine.prefetch_row(table[row].ctypes.data, table.strides[0])
