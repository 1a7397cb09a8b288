"""Products of float32 matrices whose rows and columns may each span several axes of any strides.

So a convolution multiplies by a view of its windows, and never writes the patches out. BLAS is
as quick on large matrices, but on those of a training step it spends half its time on packing
both operands and on its threads.

Columns are cut into panels as wide as a tile. A thread copies a stretch of a panel of B to its
stack, and runs every row of A past it. Sums are taken in one order, whatever the threads do.
"""

from typing import Any

import numpy as np

from paramreg.graph import Array
from paramreg.graph.caches import BoundedCache
from paramreg.graph.types import FLOAT32
from paramreg.kernels import machine, tiles
from paramreg.kernels.layouts import Layout, lay_out
from paramreg.kernels.programs import OPERANDS, Call, Program
from paramreg.kernels.tiles import AHEAD, HEIGHT, LANES, PITCH, WIDTH

#: The rows of B in a stretch of a panel.
_DEPTH = 512
#: A matrix of up to this many elements stays in the cache while panels pass.
_CACHED = 1 << 16
_FEW_ROWS = 16
#: The program for each layout of operands, up to this many bytes in all.
_programs = BoundedCache[Program](1 << 26)


def matmul(a: Array, b: Array, bias: Array | None) -> Array:
    """`a @ b`, plus `bias` in each row."""
    bias = None if bias is None else np.ascontiguousarray(bias, FLOAT32).reshape(b.shape[-1])
    if b.ndim == 2 and b.strides[0] == b.itemsize and len(a) < _FEW_ROWS and a.ndim == 2:
        transposed = np.empty((b.shape[1], len(a)), FLOAT32)  # Spares transposing all of B.
        multiply(b.T, a.T, transposed, row_bias=bias)
        return np.ascontiguousarray(transposed.T)
    if a.shape[:-2] != b.shape[:-2]:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    y = np.empty((*a.shape[:-1], b.shape[-1]), FLOAT32)
    if y.size:
        multiply(a, b, y, (a.ndim - 2, 1), column_bias=bias)
    return y


def multiply(
    a: Array,
    b: Array,
    c: Array,
    ranks: tuple[int, int] = (0, 1),
    *,
    row_bias: Array | None = None,
    column_bias: Array | None = None,
    adds: bool = False,
) -> None:
    """Set `c` to `a @ b` plus a contiguous bias, or with `adds`, add to it. None may be empty.

    The axes are (*groups, *rows, *depths), (*groups, *depths, *columns) and (*groups, *rows,
    *columns); `ranks` counts those of the groups and of the rows. `row_bias` runs over the groups'
    rows, and starts again if it is shorter. With `adds`, elements of `c` may overlap if they
    agree in their group and in their first row axis.
    """
    biases = 0 if row_bias is None else row_bias.size, column_bias is None
    key = (a.shape, b.shape, c.shape, a.strides, b.strides, c.strides, ranks, biases, adds)
    program = _programs.get(key)
    if program is None:
        places = [
            (-1 if x is None else n, 0) for n, x in enumerate((a, b, c, row_bias, column_bias))
        ]
        program = Program([(call(lay_out(a, b, c, *ranks, adds), biases[0], adds), places)])
        _programs.keep(key, program, program.nbytes)
    program.run(np.array([id(a), id(b), id(c), id(row_bias), id(column_bias)], np.int64))


def call(layout: Layout, row_biases: int = 0, adds: bool = False, is_packed: bool = False) -> Call:
    """The kernel of `multiply`. Its operands are A, B, C, the two biases, and room for B's panels.

    Without that room, panels are packed on the stack. With `is_packed`, an earlier call filled it.
    """
    head = [*(table.shape[-1] for table in layout[:5]), row_biases, adds, is_packed]
    details = np.concatenate([head, *[table.ravel() for table in layout]])
    return Call(_multiply(), len(layout.parts), min(len(layout.parts), 256), details)


def room_for_panels(layout: Layout) -> int:
    """The floats that B takes when packed, or 0 if several parts would pack one panel."""
    if layout.groups.shape[1] > 1 or layout.parts[:, 1].any():
        return 0
    return int((len(layout.panels) - 1) * (layout.depths.shape[1] + LANES) + 1) * WIDTH


_panel_space = machine.scratch((_DEPTH + LANES) * PITCH)
_ZEROS = np.zeros(AHEAD, np.int64)


@machine.helper
def _pack(panel: int, b: int, depths: Array, columns: Array, runs: Array) -> None:
    """Copy B to `panel`, in order: each copy spills zeros, which the later ones overwrite."""
    is_whole = runs[0] >= len(columns)
    for k in range(len(depths)):
        target, source, j = panel + k * PITCH, b + depths[k], 0
        if is_whole:
            for j in range(0, len(columns), LANES):
                tiles.copy(target + 4 * j, source + columns[0] + 4 * j, len(columns) - j)
            continue
        while j < len(columns):
            count = min(runs[np.uintp(j)], LANES, len(columns) - j)
            tiles.copy(target + 4 * j, source + columns[np.uintp(j)], count)
            j += count


@machine.helper
def _pack_transposed(panel: int, b: int, depths: Array, columns: Array, runs: Array) -> None:
    for j in range(0, len(columns), LANES):
        offsets, last, k = _address(columns, j), len(columns) - 1 - j, 0
        while k < len(depths):
            count = min(runs[k], LANES, len(depths) - k)
            tiles.transpose(panel + k * PITCH + 4 * j, b + depths[k], offsets, last, count)
            k += count


@machine.helper
def _address(table: Array, place: int) -> int:
    return int(np.int64(table.ctypes.data) + table.itemsize * place)


@machine.helper
def _lines(offsets: Array, first: int) -> int:
    """Where `AHEAD` offsets are, from `first` on or else the last ones."""
    last = len(offsets) - AHEAD
    return int(_address(offsets, min(first, last)) if last >= 0 else _address(_ZEROS, 0))


@machine.helper
def _table(address: int, rows: int, columns: int) -> tuple[Array, int]:
    """The table at an address, and the address after it."""
    return machine.words(address, (rows, columns)), address + 8 * rows * columns


@machine.helper
def _coming(a: int, b: int, tables: Any, tile: int, below: int, k: int, following: Any) -> Any:
    """What a tile fetches ahead: A's next rows or, if B is larger, part of its next stretch."""
    rows, depths, columns = tables
    if rows.shape[1] > columns.shape[1] or tile * AHEAD >= WIDTH:
        return a, _lines(rows[0], below), _address(depths[0], k)
    return b, _lines(columns[0], following[0] + tile * AHEAD), _address(depths[1], following[1])


@machine.helper
def _sweep(
    operands: Any, tables: Any, panel: int, bounds: Any, start: int, row_bias: int, is_packed: int
) -> None:
    """Run some rows of A past a packed stretch, adding `start` and `row_bias` unless they are 0."""
    (a, b, c), (rows, depths, _), (top, bottom, j, width, k, depth) = operands, tables, bounds
    is_last = k + depth == depths.shape[1]
    following = (j + width, 0) if is_last else (j, min(k + depth, depths.shape[1] - depth))
    i, count = top, -((top - bottom) // HEIGHT)
    for tile in range(count):
        height = (bottom - top) // count + (tile < (bottom - top) % count)
        coming = _coming(a, b, tables, tile, i + height, k, following)
        is_near = rows.shape[1] * depths.shape[1] <= _CACHED if coming[0] == a else is_packed != 0
        tiles.multiply(
            height, width, is_near, depth,
            a, _address(rows[0], i), _address(depths[0], k), panel,
            c, _address(rows[1], i), start if start else panel, width if start else 0,
            row_bias + 4 * i if row_bias else _address(_ZEROS, 0),
            coming[0], coming[1], coming[2],
        )  # fmt: skip
        i += height


@machine.kernel
def _multiply(address: int, first_part: int, last_part: int) -> None:
    a, b, c, row_bias, column_bias, room, details = machine.words(address, OPERANDS + 1)
    count, height, depth, width, cuts, row_biases, adds, is_packed = machine.words(details, 8)
    groups, after = _table(details + 8 * 8, 3, count)
    rows, after = _table(after, 2, height)
    depths, after = _table(after, 3, depth)
    columns, after = _table(after, 3, width)
    panels, after = _table(after, 1, cuts)
    parts, after = _table(after, last_part, 5)
    panel, stretch = _panel_space(), LANES * -(-depth // (LANES * -(-depth // _DEPTH)))
    is_transposed = min(depths[2, 0], LANES) > min(2 * columns[2, 0], LANES)
    for part in range(first_part, last_part):
        group, top, bottom, left, right = parts[part]
        own_a, own_b = a + groups[0, group], b + groups[1, group]
        own_bias = row_bias + 4 * (group * height % row_biases) if row_biases else 0
        for place in range(left, right):
            j, end = panels[0, place], panels[0, place + 1]
            target = c + groups[2, group] + columns[1, j]
            for k in range(0, depth, stretch):
                offsets = depths[1, k : k + stretch], columns[0, j:end]
                if room:
                    panel = (room + 63 & -64) + (place * (depth + LANES) + k) * PITCH
                if is_transposed and not is_packed:
                    _pack_transposed(panel, own_b, offsets[0], offsets[1], depths[2, k:])
                elif not is_packed:
                    _pack(panel, own_b, offsets[0], offsets[1], columns[2, j:])
                start = target if k or adds else column_bias + 4 * j if column_bias else 0
                bounds = top, bottom, j, end - j, k, len(offsets[0])
                tables = rows, depths, columns
                _sweep(
                    (own_a, own_b, target),
                    tables,
                    panel,
                    bounds,
                    start,
                    0 if k else own_bias,
                    is_packed,
                )
