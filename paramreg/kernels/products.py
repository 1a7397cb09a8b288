"""Products of float32 matrices whose rows and columns may each span several axes of any strides.

So a convolution multiplies by a view of its windows, and never writes the patches out. BLAS is
as quick on large matrices, but on those of a training step it spends half its time on packing
both operands and on its threads.

Columns are cut into panels as wide as a tile. A thread copies a stretch of a panel of B to its
stack, and runs every row of A past it. Sums are taken in one order, whatever the threads do.
"""

import numpy as np

from paramreg.arrays import FLOAT32
from paramreg.graph import Array
from paramreg.graph.caches import BoundedCache
from paramreg.kernels import machine, tiles
from paramreg.kernels.layouts import DEPTH, Layout, lay_out
from paramreg.kernels.machine import word, words
from paramreg.kernels.programs import Call, Program
from paramreg.kernels.tiles import HEIGHT, LANES, PITCH

#: For C · gain + shift + shortcut, and then Relu if asked: a gain and a shift for each row, the
#: shortcut if there is one, laid out as C is, and the flag.
Scaling = tuple[Array, Array, Array | None, bool]
#: The program for each layout of operands, up to this many bytes in all.
_programs = BoundedCache[Program](1 << 26)


def matmul(a: Array, b: Array, bias: Array | None) -> Array:
    """`a @ b`, plus `bias` in each row."""
    bias = None if bias is None else np.ascontiguousarray(bias, FLOAT32).reshape(b.shape[-1])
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
    scaling: Scaling | None = None,
) -> None:
    """Set `c` to `a @ b` plus a contiguous bias, or with `adds`, add to it. None may be empty.

    The axes are (*groups, *rows, *depths), (*groups, *depths, *columns) and (*groups, *rows,
    *columns); `ranks` counts those of the groups and of the rows. `row_bias` runs over the groups'
    rows, and starts again if it is shorter. With `adds`, elements of `c` may overlap if they
    agree in their group and in their first row axis.
    """
    gain, row_bias, shortcut, relu = scaling or (None, row_bias, None, False)
    operands = a, b, c, row_bias, column_bias, gain, shortcut
    options = 0 if row_bias is None else row_bias.size, adds, relu
    places = tuple([(-1 if x is None else n, 0) for n, x in enumerate(operands)])
    key = (a.shape, b.shape, c.shape, a.strides, b.strides, c.strides, ranks, options, places)
    program = _programs.get(key)
    if program is None:
        program = Program([(call(lay_out(a, b, c, *ranks, adds), *options), places)])
        _programs.keep(key, program, program.nbytes)
    program.run(np.array(list(map(id, operands)), np.int64))


def call(layout: Layout, row_biases: int = 0, adds: bool = False, relu: bool = False) -> Call:
    """The kernel of `multiply`, on A, B, C, the two biases, a gain and a shortcut.

    With a gain, the rows' bias is the shift.
    """
    zeros = np.zeros(LANES, np.int64)  # For no bias, and for vectors that overrun a table.
    tables = [*(np.ravel(table) for table in layout[:-1]), zeros]
    numbers = [len(layout.a_rows), len(layout.b_lines)]
    numbers += [row_biases, adds, layout.is_transposed, len(layout.a_depths), relu]
    details = np.concatenate([[0] * len(tables), numbers, *tables])
    starts = np.cumsum([len(tables) + len(numbers), *map(len, tables[:-1])])
    details[: len(tables)] = details.ctypes.data + 8 * starts
    return Call(_multiply(), len(layout.parts), min(len(layout.parts), 256), details)


_panel_space = machine.scratch((DEPTH + LANES) * PITCH)


@machine.kernel
def _multiply(address: int, first_part: int, last_part: int) -> None:
    a, b, c, row_bias, column_bias, gain, shortcut, details = words(address, 8)
    a_rows, c_rows, a_depths, b_depths, b_columns, runs, a_lines, b_lines = words(details, 8)
    blocks, parts, zeros, height, b_steps = words(details + 64, 5)
    row_biases, adds, is_transposed, all_depths, relu = words(details + 104, 5)
    panel = _panel_space()
    for part in range(first_part, last_part):
        group, in_a, in_b, in_c, top, bottom, first, last = words(parts + 64 * part, 8)
        own_a, own_b, count = a + in_a, b + in_b, (bottom - top + HEIGHT - 1) // HEIGHT
        in_bias = 4 * (group * height % row_biases) if row_biases else 0
        for block in range(first, last):
            j, width, k, depth, at_c, next_a, next_b = words(blocks + 56 * block, 7)
            depths, columns = b_depths + 8 * k, b_columns + 8 * j
            if is_transposed:
                _pack_transposed(panel, own_b, depths, depth, columns, width, runs + 8 * k)
            else:
                _pack(panel, own_b, depths, depth, columns, width, runs + 8 * j)

            target = c + in_c + at_c
            start = target if k or adds else column_bias + 4 * j if column_bias else 0
            has_bias = row_bias != 0 and k == 0 and gain == 0
            is_scaled, i = gain != 0 and k + depth == all_depths, top
            for tile in range(count):
                below = top + (bottom - top) * (tile + 1) // count
                if (tile + 1) * depth <= b_steps:
                    coming, lines = own_b + next_b, b_lines + 8 * tile * depth
                elif below < bottom:
                    coming, lines = own_a + word(a_rows, below) + word(a_depths, k), a_lines
                else:
                    coming, lines = own_a + word(a_rows, top) + next_a, a_lines
                for row in range(i, below if is_scaled and shortcut else i):
                    machine.prefetch_row(shortcut + in_c + at_c + word(c_rows, row), 4 * width)
                tiles.multiply(
                    below - i, width, depth,
                    own_a, a_rows + 8 * i, a_depths + 8 * k, panel,
                    target, c_rows + 8 * i, start if start else panel, width if start else 0,
                    row_bias + in_bias + 4 * i if has_bias else zeros,
                    coming, lines,
                )  # fmt: skip
                for row in range(i, below if is_scaled else i):
                    at, place = in_c + at_c + word(c_rows, row), in_bias + 4 * row
                    other = shortcut + at if shortcut else 0
                    tiles.scale(c + at, width, gain + place, row_bias + place, other, relu)
                i = below


@machine.helper
def _pack(panel: int, b: int, depths: int, depth: int, columns: int, width: int, runs: int) -> None:
    """Copy B to `panel`, in order: each copy spills zeros, which the later ones overwrite."""
    is_scattered = width > 2 and word(runs, 0) == word(runs, 1) == 1
    for k in range(depth):
        target, source, j = panel + k * PITCH, b + word(depths, k), 0
        # What was left in the last vector might be denormal, which would slow the whole tile.
        tiles.copy(target + 4 * (width - 1 & -LANES), source, 0)
        while j < width:
            count = width - j if is_scattered or word(runs, j) > width - j else word(runs, j)
            if is_scattered:
                tiles.gather(target + 4 * j, source, columns + 8 * j, count)
            else:
                tiles.copy(target + 4 * j, source + word(columns, j), count)
            j += count if count < LANES else LANES


@machine.helper
def _pack_transposed(
    panel: int, b: int, depths: int, depth: int, columns: int, width: int, runs: int
) -> None:
    for j in range(0, width, LANES):
        k = 0
        while k < depth:
            count = word(runs, k) if word(runs, k) < depth - k else depth - k
            target = panel + k * PITCH + 4 * j
            tiles.transpose(target, b + word(depths, k), columns + 8 * j, width - 1 - j, count)
            k += count if count < LANES else LANES
