"""The vector instructions of a matrix product, written in LLVM's IR to keep a tile in registers."""

import itertools
import math
from typing import Any

from llvmlite import ir

from paramreg.kernels import machine
from paramreg.kernels.machine import FLOAT, INT32, WORD, at

_FEATURES = machine.processor_features()
#: Whether these tiles fit the processor. On others, BLAS knows better.
SUIT_PROCESSOR = "+avx2" in _FEATURES and "+fma" in _FEATURES
#: Floats in a vector, and vectors in a row of a tile: what leaves a few registers for operands.
LANES, _VECTORS = (16, 4) if "+avx512f" in _FEATURES else (8, 2)
#: The most rows and columns of a tile.
HEIGHT, WIDTH = 6, LANES * _VECTORS
#: The bytes of one row of a packed panel.
PITCH = 4 * WIDTH

_VECTOR = ir.VectorType(FLOAT, LANES)
_INDICES = ir.VectorType(INT32, LANES)
_FMA = f"llvm.fma.v{LANES}f32"


def _splat(builder: Any, value: Any) -> Any:
    kind = ir.VectorType(value.type, LANES)
    first = builder.insert_element(kind(None), value, INT32(0))
    return builder.shuffle_vector(first, first, _INDICES(None))


def _first(builder: Any, count: Any) -> Any:
    """The mask of the first `count` lanes."""
    limit = _splat(builder, builder.trunc(count, INT32))
    return builder.icmp_signed("<", _INDICES(list(range(LANES))), limit)


def _plus(builder: Any, address: Any, offset: int) -> Any:
    return builder.add(address, WORD(offset))


def _entry(builder: Any, table: Any, place: Any) -> Any:
    return builder.load(builder.gep(at(builder, table), [place]))


def _load(builder: Any, address: Any, mask: Any) -> Any:
    """The lanes of `mask`, and zeros. The memory of the other lanes is not touched."""
    args = at(builder, address, _VECTOR), INT32(1), mask, _VECTOR(None)
    return machine.call(builder, f"llvm.masked.load.v{LANES}f32.p0v{LANES}f32", _VECTOR, *args)


def _store(builder: Any, value: Any, address: Any, mask: Any = None) -> None:
    pointer = at(builder, address, _VECTOR)
    if mask is None:
        builder.store(value, pointer, align=1)
    else:
        name = f"llvm.masked.store.v{LANES}f32.p0v{LANES}f32"
        machine.call(builder, name, ir.VoidType(), value, pointer, INT32(1), mask)


def _finish(builder: Any, vectors: list[Any]) -> None:
    """Compute these before loading more. LLVM may else load a whole tile's operands, and spill."""
    kind = ir.FunctionType(ir.VoidType(), [_VECTOR] * len(vectors))
    builder.asm(kind, "", "v," * len(vectors) + "~{memory}", vectors, side_effect=True)


def _keep_rolled(branch: Any) -> None:
    """For AMD's Zen, LLVM would unroll a tile's loop, run out of registers and halve its speed."""
    module = branch.module
    loop = ir.MDValue(module, [], str(len(module.metadata)))
    loop.operands = loop, module.add_metadata(["llvm.loop.unroll.disable"])  # It names itself.
    branch.set_metadata("llvm.loop", loop)


@machine.instruction
def copy(builder: Any, target: Any, source: Any, count: Any) -> None:
    """Write a vector of `count` floats and then zeros."""
    _store(builder, _load(builder, source, _first(builder, count)), target)


@machine.instruction
def gather(builder: Any, target: Any, source: Any, offsets: Any, count: Any) -> None:
    """Write a vector of the floats at `count` of the `offsets`, and then zeros."""
    kind, mask = ir.VectorType(WORD, LANES), _first(builder, count)
    steps = builder.load(at(builder, offsets, kind), align=8)
    addresses = builder.add(_splat(builder, source), steps)
    pointers = builder.inttoptr(addresses, ir.VectorType(FLOAT.as_pointer(), LANES))
    name = f"llvm.masked.gather.v{LANES}f32.v{LANES}p0f32"
    args = pointers, INT32(1), mask, _VECTOR(None)
    _store(builder, machine.call(builder, name, _VECTOR, *args), target)


@machine.instruction
def transpose(builder: Any, target: Any, source: Any, offsets: Any, last: Any, count: Any) -> None:
    """Write a square whose columns are the `count` floats at each of `offsets[: last + 1]`."""
    mask, vectors = _first(builder, count), []
    for lane in map(WORD, range(LANES)):
        place = builder.select(builder.icmp_signed("<", lane, last), lane, last)
        vectors.append(_load(builder, builder.add(source, _entry(builder, offsets, place)), mask))
    half = LANES // 2
    weaves = [[start + i // 2 + i % 2 * LANES for i in range(LANES)] for start in (0, half)]
    for _ in range(half.bit_length()):  # This many perfect shuffles transpose a square.
        vectors = [
            builder.shuffle_vector(a, b, _INDICES(weave))
            for a, b in zip(vectors[:half], vectors[half:])
            for weave in weaves
        ]
    for row, vector in enumerate(vectors):
        _store(builder, vector, _plus(builder, target, row * PITCH))


@machine.instruction
def scale(builder: Any, row: Any, width: Any, gain: Any, shift: Any, other: Any, relu: Any) -> None:
    """Set a row of a tile to row · gain + shift + other, if there is one; then Relu if asked."""
    factors = [_splat(builder, builder.load(at(builder, x, FLOAT))) for x in (gain, shift)]
    floor = builder.select(builder.trunc(relu, ir.IntType(1)), FLOAT(0), FLOAT(-math.inf))
    added = builder.select(builder.icmp_signed("==", other, WORD(0)), WORD(0), width)
    other = builder.select(builder.icmp_signed("==", other, WORD(0)), row, other)
    for j in range(0, WIDTH, LANES):
        mask, summed = (_first(builder, _plus(builder, count, -j)) for count in (width, added))
        address, least = _plus(builder, row, 4 * j), _splat(builder, floor)
        value = machine.call(builder, _FMA, _VECTOR, _load(builder, address, mask), *factors)
        value = builder.fadd(value, _load(builder, _plus(builder, other, 4 * j), summed))
        value = builder.select(builder.fcmp_ordered("<", value, least), least, value)
        _store(builder, value, address, mask)


@machine.instruction
def multiply(builder: Any, height: Any, width: Any, *operands: Any) -> None:
    """One tile of a product. `_tile` tells the operands; each size gets code of its own."""
    vectors = builder.udiv(_plus(builder, width, LANES - 1), WORD(LANES))
    end = builder.append_basic_block()
    choice = builder.switch(builder.add(builder.mul(vectors, WORD(HEIGHT)), height), end)
    for rows, columns in itertools.product(range(1, HEIGHT + 1), range(1, _VECTORS + 1)):
        choice.add_case(WORD(columns * HEIGHT + rows), block := builder.append_basic_block())
        builder.position_at_end(block)
        _tile(builder, rows, columns, width, *operands)
        builder.branch(end)
    builder.position_at_end(end)


def _tile(
    builder: Any,
    rows: int,
    columns: int,
    width: Any,
    depth: Any,
    a: Any,
    a_rows: Any,
    a_depths: Any,
    panel: Any,
    c: Any,
    c_rows: Any,
    start: Any,
    start_width: Any,
    row_bias: Any,
    coming: Any,
    coming_lines: Any,
) -> None:
    """C = A · panel + start + row_bias. The plural operands are tables of offsets in bytes.

    `start` is C itself or one row for all, and counts as zero from `start_width` on. Meanwhile,
    each step fetches one of `coming_lines` into the cache, which are offsets from `coming`.
    """
    places = list(map(WORD, range(rows)))
    lines = [at(builder, builder.add(a, _entry(builder, a_rows, i)), ir.IntType(8)) for i in places]
    biases = [builder.load(builder.gep(at(builder, row_bias, FLOAT), [i])) for i in places]
    biases = [_splat(builder, bias) for bias in biases]

    targets = [builder.add(c, _entry(builder, c_rows, place)) for place in places]
    for target, offset in itertools.product(targets, range(0, 4 * LANES * columns + 1, 64)):
        machine.emit_prefetch(builder, _plus(builder, target, offset))

    before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    k, carried = builder.phi(WORD), [[builder.phi(_VECTOR) for _ in range(columns)] for _ in places]
    offset = _entry(builder, a_depths, k)
    first = builder.gep(at(builder, panel, _VECTOR), [builder.mul(k, WORD(_VECTORS))])
    right = [builder.load(builder.gep(first, [WORD(j)])) for j in range(columns)]
    machine.emit_prefetch(builder, builder.add(coming, _entry(builder, coming_lines, k)))
    sums = []
    for line, bias, row in zip(lines, biases, carried):
        element = builder.bitcast(builder.gep(line, [offset]), FLOAT.as_pointer())
        left = _splat(builder, builder.load(element, align=1))
        sums.append([machine.call(builder, _FMA, _VECTOR, left, *pair) for pair in zip(right, row)])
        _finish(builder, sums[-1])
        for total, updated in zip(row, sums[-1]):
            total.add_incoming(bias, before)
            total.add_incoming(updated, loop)
    k.add_incoming(WORD(0), before)
    k.add_incoming(following := _plus(builder, k, 1), loop)
    _keep_rolled(builder.cbranch(builder.icmp_signed("<", following, depth), loop, after))
    builder.position_at_end(after)

    in_place = builder.icmp_signed("==", start, c)
    masks = [
        [_first(builder, _plus(builder, limit, -j * LANES)) for limit in (start_width, width)]
        for j in range(columns)
    ]
    for target, row in zip(targets, sums):
        source = builder.select(in_place, target, start)
        for j, (total, (read, written)) in enumerate(zip(row, masks)):
            value = builder.fadd(total, _load(builder, _plus(builder, source, 4 * LANES * j), read))
            address = _plus(builder, target, 4 * LANES * j)
            _store(builder, value, address, written if j == columns - 1 else None)
