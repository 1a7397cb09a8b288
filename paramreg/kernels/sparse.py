"""The loop that sums rows by their ids."""

import numpy as np

from paramreg.arrays import FLOAT32, INT64
from paramreg.graph import Array
from paramreg.kernels import machine, pool
from paramreg.kernels.machine import floats, word, words

#: Scattered rows miss the cache, so the start of each is asked for this many ids ahead.
_AHEAD = 16


def segment_sum(rows: Array, chosen: Array | None, ids: Array, count: int) -> Array:
    """`count` rows, each the sum of the `rows`, or of those `chosen`, that have its id."""
    chosen = np.arange(len(ids)) if chosen is None else chosen.reshape(len(ids))
    sums, started = np.empty((count, rows.shape[1]), FLOAT32), np.zeros(count, INT64)
    parts = min(pool.parts_for(len(ids) * rows.shape[1] // 4), pool.size())
    inputs = [np.ascontiguousarray(rows), *(np.ascontiguousarray(x, INT64) for x in (chosen, ids))]
    pool.run(_sum_rows, count, parts, [*inputs, sums, started], [len(ids), rows.shape[1]])
    return sums


@machine.kernel
def _sum_rows(address: int, first: int, last: int) -> None:
    rows, chosen, ids, sums, started, count, width = words(address, 7)
    pitch = 4 * width
    # Most rows of a sparse gradient occur once, so copying the first saves clearing `sums`.
    for i in range(count):
        if i + _AHEAD < count and first <= word(ids, i + _AHEAD) < last:
            machine.prefetch_row(rows + pitch * word(chosen, i + _AHEAD), pitch)
            machine.prefetch_row(sums + pitch * word(ids, i + _AHEAD), pitch)
        place = word(ids, i)
        if first <= place < last:
            row, total = floats(rows + pitch * word(chosen, i)), floats(sums + pitch * place)
            is_started = word(started, place)
            machine.store(started, place, 1)
            for j in range(width):
                total[j] = total[j] + row[j] if is_started else row[j]
    for place in range(first, last):
        for j in range(0 if word(started, place) else width):
            floats(sums + pitch * place)[j] = 0
