"""Where the elements of a product's matrices lie, and in which order threads go through them.

All that can be worked out beforehand is worked out here, in numpy, so that the loop that numba
has to compile stays short.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paramreg.graph import Array
from paramreg.kernels import pool
from paramreg.kernels.tiles import HEIGHT, LANES, WIDTH

#: The most rows of B in a block, and the most rows of A in a part.
DEPTH, _MOST_ROWS = 512, 384
#: Where the rows of a large B lie far apart, a block takes this many, from as many pages.
_FEW_DEPTHS = 128
#: A stretch of A's rows stays in the cache while this many columns of B pass.
_MOST_COLUMNS = 512
#: A matrix of up to this many elements is taken to be in the cache.
_CACHED = 1 << 18
#: Work is cut into about this many parts, of at least this many multiplications.
_PARTS_PER_THREAD, _LEAST_WORK = 4, 1 << 18
#: B's next block is fetched during at most this many tiles.
_FETCHING_TILES = 10


class Layout(NamedTuple):
    """Tables for C = A · B. Offsets are in bytes.

    A *panel* is as many columns of B as a tile has, and a *block* is a stretch of a panel's rows.
    """

    #: The offset of each row, depth and column in each matrix that has it.
    a_rows: Array
    c_rows: Array
    a_depths: Array
    b_depths: Array
    b_columns: Array
    #: From each place on, how many elements are next to each other in B. They run along the
    #: depths if B `is_transposed`, and else along the columns.
    runs: Array
    #: For each step of a tile, a cache line to fetch: of A's next tile, or of B's next block.
    a_lines: Array
    b_lines: Array
    #: Per block: its first column, width, first depth and depth, its offset in C, and the
    #: offsets of the next block in A and B.
    blocks: Array
    #: Per part: its group's number and offsets in A, B and C, and its ranges of rows and blocks.
    parts: Array
    is_transposed: bool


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
    is_transposed = min(_run(depths[1]), LANES) > min(2 * _run(columns[0]), LANES)

    panels = _panels(width, _run(columns[1]))
    work = count * max(height, 2 * HEIGHT) * depth * max(width, LANES)
    wanted = -(-min(_PARTS_PER_THREAD * pool.size(), work // _LEAST_WORK + 1) // count)
    across = 1 if adds else min(wanted, len(panels))
    down = min(-(-wanted // (2 * across)), height // (4 * HEIGHT))  # Each cut packs B once more.
    down = max(down, -(-height // _MOST_ROWS))
    down += down % 2 * (down > 1)
    unit = height // a.shape[grouped] if adds else HEIGHT
    row_cuts = [min(cut * unit, height) for cut in _cuts(-(-height // unit), down)]
    panel_cuts = _cuts(len(panels), across)

    streams_b = width >= height and depth * width > _CACHED
    most = _FEW_DEPTHS if streams_b and not is_transposed and b.ndim == 2 else DEPTH
    stretch = LANES * -(-depth // (LANES * -(-depth // most)))
    place, k = np.array(list(_order(panel_cuts, range(0, depth, stretch)))).T
    (j, end), next_k = panels[place].T, np.roll(k, -1)
    blocks = [j, end - j, k, np.minimum(stretch, depth - k), columns[1, j]]
    blocks += [depths[0, next_k], depths[1, next_k] + columns[0, np.roll(j, -1)]]
    block_cuts = [cut * -(-depth // stretch) for cut in panel_cuts]
    shares = [
        (*some_rows, *some_blocks)
        for some_rows in itertools.pairwise(row_cuts)
        for some_blocks in itertools.pairwise(block_cuts)
    ]
    groups = np.vstack([np.arange(count), groups]).T.repeat(len(shares), 0)

    tiles = min(-(-row_cuts[1] // HEIGHT), _FETCHING_TILES)
    along = depths[1] if is_transposed else columns[0]
    return Layout(
        rows[0],
        rows[1],
        depths[0],
        depths[1],
        columns[0],
        _run(along) - np.arange(len(along)) % _run(along),
        _lines(rows[0, :HEIGHT], depths[0, :stretch], stretch),
        _lines(columns[0, :WIDTH], depths[1, :stretch], stretch * tiles * streams_b),
        np.column_stack(blocks),
        np.hstack([groups, np.tile(shares, (count, 1))]),
        is_transposed,
    )


def _offsets(shape: Sequence[int], *strides: Sequence[int]) -> Array:
    """For each of `strides`, the offset of every element of `shape`."""
    table = np.zeros((len(strides), 1), np.int64)
    for size, steps in zip(shape, zip(*strides)):
        along = np.outer(steps, np.arange(size))
        table = (table[:, :, None] + along[:, None]).reshape(len(table), -1)
    return table


def _run(offsets: Array) -> int:
    """How many elements are next to each other. Strides make all such runs one size."""
    return int(np.append(np.diff(offsets) != 4, True).argmax()) + 1


def _panels(width: int, run: int) -> Array:
    """Ranges of columns, cut at the end of each run of C, and evenly between its vectors."""
    starts = LANES * np.array(_cuts(-(-run // LANES), -(-run // WIDTH))[:-1])
    cuts = np.append(np.add.outer(np.arange(0, width, run), starts), width)
    return np.column_stack([cuts[:-1], cuts[1:]])


def _order(panel_cuts: Sequence[int], depths: range) -> Iterator[tuple[int, int]]:
    """The panel and the first depth of each block."""
    most = _MOST_COLUMNS // WIDTH
    for left, right in itertools.pairwise(panel_cuts):
        for first in range(left, right, most):
            for k in depths:
                yield from ((place, k) for place in range(first, min(first + most, right)))


def _lines(across: Array, along: Array, steps: int) -> Array:
    """The cache lines of a piece of a matrix, spread evenly over `steps`."""
    if not steps:
        return along[:0]
    thinned = (np.append(x[:: 16 if _run(x) >= 16 else 1], x[-1] + 3) for x in (across, along))
    lines: Array = np.unique((np.add.outer(*thinned) + 63) & -64)
    return lines[np.arange(steps) * len(lines) // steps]


def _cuts(count: int, pieces: int) -> list[int]:
    pieces = min(pieces, count)
    return [count * piece // pieces for piece in range(pieces + 1)]
