"""Where the elements of a product's matrices lie, and how threads divide the work."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paramreg.graph import Array
from paramreg.kernels import pool
from paramreg.kernels.tiles import HEIGHT, LANES, WIDTH

#: The most rows of A in a part, so that they stay in the cache from panel to panel.
_MOST_ROWS = 384
#: Work is cut into about this many parts, of at least this many multiplications.
_PARTS_PER_THREAD, _LEAST_WORK = 4, 1 << 18


class Layout(NamedTuple):
    """Tables for C = A · B. The first four hold offsets in bytes, a row for each matrix named."""

    groups: Array  # A, B, C
    rows: Array  # A, C
    #: These two have a third row: how many elements from each on are next to each other in B.
    depths: Array  # A, B
    columns: Array  # B, C
    #: The first column of each panel, and the number of columns.
    panels: Array
    #: Per part: its group, the start and end of its rows, and those of its panels.
    parts: Array


def lay_out(a: Array, b: Array, c: Array, grouped: int, row_rank: int, adds: bool) -> Layout:
    """The layout of the operands of `products.multiply`."""
    in_a, in_b = grouped + row_rank, a.ndim - row_rank  # Where the second set of axes starts.
    fitting = (*a.shape[:grouped], *a.shape[in_a:]), (*a.shape[:in_a], *b.shape[in_b:])
    if (b.shape[:in_b], c.shape) != fitting:
        raise ValueError(f"cannot multiply the shapes {a.shape} and {b.shape}")
    groups = _offsets(c.shape[:grouped], *(x.strides[:grouped] for x in (a, b, c)))
    rows = _offsets(a.shape[grouped:in_a], a.strides[grouped:in_a], c.strides[grouped:in_a])
    depths = _offsets(a.shape[in_a:], a.strides[in_a:], b.strides[grouped:in_b])
    columns = _offsets(b.shape[in_b:], b.strides[in_b:], c.strides[in_a:])
    count, height, depth, width = (table.shape[1] for table in (groups, rows, depths, columns))

    panels = _panels(width, _runs(columns[1])[0])
    work = count * max(height, 2 * HEIGHT) * depth * max(width, LANES)
    wanted = -(-min(_PARTS_PER_THREAD * pool.size(), work // _LEAST_WORK + 1) // count)
    across = 1 if adds else min(wanted, len(panels) - 1)
    down = min(-(-wanted // (2 * across)), height // (4 * HEIGHT))  # Each cut packs B once more.
    down = max(down, -(-height // _MOST_ROWS))
    unit = height // a.shape[grouped] if adds else HEIGHT
    row_cuts = _cuts(-(-height // unit), down + down % 2 * (down > 1))
    shares = [
        (top * unit, min(bottom * unit, height), *some_panels)
        for top, bottom in itertools.pairwise(row_cuts)
        for some_panels in itertools.pairwise(_cuts(len(panels) - 1, across))
    ]
    parts = np.column_stack([np.arange(count).repeat(len(shares)), np.tile(shares, (count, 1))])
    depths, columns = np.vstack([depths, _runs(depths[1])]), np.vstack([columns, _runs(columns[0])])
    return Layout(groups, rows, depths, columns, panels, parts)


def _offsets(shape: Sequence[int], *strides: Sequence[int]) -> Array:
    """For each of `strides`, the offset of every element of `shape`."""
    table = np.zeros((len(strides), 1), np.int64)
    for size, steps in zip(shape, zip(*strides)):
        along = np.outer(steps, np.arange(size))
        table = (table[:, :, None] + along[:, None]).reshape(len(table), -1)
    return table


def _runs(offsets: Array) -> Array:
    """How many elements from each on are next to each other. Strides make all runs one size."""
    size = np.append(np.diff(offsets) != 4, True).argmax() + 1
    runs: Array = size - np.arange(len(offsets)) % size
    return runs


def _panels(width: int, run: int) -> Array:
    """Cuts between columns: at the end of each run of C, and evenly between its vectors."""
    starts = LANES * np.array(_cuts(-(-run // LANES), -(-run // WIDTH))[:-1])
    return np.append(np.add.outer(np.arange(0, width, run), starts), width)


def _cuts(count: int, pieces: int) -> list[int]:
    pieces = min(pieces, count)
    return [count * piece // pieces for piece in range(pieces + 1)]
