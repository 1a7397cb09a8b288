"""Sums of rows that are never written out, for a sparse update to read where they are."""

from typing import Any

import numpy as np

from paramreg.graph import Array
from paramreg.ops import jit


class UnwrittenRows:
    """Stands for the array whose row i is `rows[places[i]]`, or `sums[~places[i]]` if negative."""

    def __init__(self, rows: Array, sums: Array, places: Array) -> None:
        self.rows, self.sums, self.places = rows, sums, places
        self.shape, self.dtype = (len(places), *rows.shape[1:]), rows.dtype
        self.size = len(places) * rows[0].size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        places = np.where(self.places < 0, len(self.rows) + ~self.places, self.places)
        return np.asarray(np.concatenate([self.rows, self.sums])[places], dtype)


@jit.loop
def locate(chosen: Array, ids: Array, count: int) -> tuple[Array, Array, Array, int]:
    """`places` for `count` segments, and the rows, segment ids and length of what needs summing."""
    sizes, places = np.zeros(count, np.int32), np.empty(count, np.int64)
    for i, segment in enumerate(ids):
        sizes[segment] += 1
        places[segment] = chosen[i]
    sums = 0
    for segment in range(count):
        if sizes[segment] != 1:
            places[segment] = ~sums
            sums += 1
    rows, targets, found = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), 0
    for i, segment in enumerate(ids):
        if places[segment] < 0:
            rows[found], targets[found] = chosen[i], ~places[segment]
            found += 1
    return places, rows[:found], targets[:found], sums
