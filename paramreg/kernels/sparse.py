"""The loop that sums rows by their ids."""

import numpy as np

from paramreg.graph import Array
from paramreg.graph.types import FLOAT32, INT64
from paramreg.kernels import machine, pool
from paramreg.kernels.machine import operand

#: Scattered rows miss the cache, so the start of each is asked for this many ids ahead.
_AHEAD = 16


def segment_sum(rows: Array, chosen: Array | None, ids: Array, count: int) -> Array:
    """`count` rows, each the sum of the `rows`, or of those `chosen`, that have its id."""
    chosen = np.arange(len(ids)) if chosen is None else chosen
    sums, started = np.empty((count, rows.shape[1]), FLOAT32), np.zeros(count, bool)
    parts = min(pool.parts_for(len(ids) * rows.shape[1] // 4), pool.size())
    _sum_rows(count, parts, operand(rows), operand(chosen, INT64), operand(ids), sums, started)
    return sums


@pool.shared
def _sum_rows(
    first: int, last: int, rows: Array, chosen: Array, ids: Array, sums: Array, started: Array
) -> None:
    # Most rows of a sparse gradient occur once, so copying the first saves clearing `sums`.
    for i in range(len(ids)):
        ahead = min(i + _AHEAD, len(ids) - 1)
        if first <= ids[ahead] < last:
            machine.prefetch_row(rows[chosen[ahead]].ctypes.data, rows.strides[0])
            machine.prefetch_row(sums[ids[ahead]].ctypes.data, sums.strides[0])
        if not first <= ids[i] < last:
            continue
        row, total = rows[chosen[i]], sums[ids[i]]
        if started[ids[i]]:
            for j in range(len(row)):
                total[j] += row[j]
        else:
            started[ids[i]] = True
            for j in range(len(row)):
                total[j] = row[j]
    for i in range(first, last):
        if not started[i]:
            sums[i] = 0
