"""Recording what some operators would do to arrays of given shapes, to replay it in one call.

An operator's `record` gets stand-ins: arrays with the shapes and strides of the real ones, and
no values. It may take any view of them, but computes only through the tape.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, INT32, INT64
from paramreg.graph import Array
from paramreg.graph.caches import BoundedCache
from paramreg.kernels import products, rows, tiles
from paramreg.kernels.layouts import lay_out
from paramreg.kernels.programs import Call, Program

#: Threads share a kernel in parts of at least this many elements.
_PART_SIZE, _MOST_PARTS = 1 << 12, 16
_LINE = 64
#: The call for each layout of a product, up to this many bytes in all.
_products = BoundedCache[Call](1 << 25)


class _Unrecordable(Exception):
    """The tape has no kernel for these arrays."""


def require(condition: object) -> None:
    """Give up the recording unless `condition` holds."""
    if not condition:
        raise _Unrecordable


def record(inputs: Sequence[Any], run: Callable[["Tape"], Sequence[Array]]) -> "Replay | None":
    """What `run` does on a tape, if the tape can do all of it."""
    try:
        tape = Tape(inputs)
        return tape.finish(run(tape))
    except (_Unrecordable, MemoryError):  # A mapped table may be too large for a stand-in.
        return None


@dataclass(frozen=True)
class Replay:
    """A finished recording. Its arrays are the inputs, the constants, and new ones of `shapes`."""

    program: Program
    constants: list[Array]
    shapes: list[tuple[int, ...]]
    #: The place of each output among the arrays.
    outputs: list[int]

    def run(self, inputs: Sequence[Any]) -> tuple[Any, ...] | None:
        """The outputs for inputs like the recorded ones, or None if a kernel refuses them."""
        fresh = [np.empty(shape, FLOAT32) for shape in self.shapes]
        arrays = [*map(np.asarray, inputs), *self.constants, *fresh]
        is_done = self.program.run(np.fromiter(map(id, arrays), INT64, len(arrays)))
        return tuple(map(arrays.__getitem__, self.outputs)) if is_done else None


class Tape:
    """Kernel calls on numbered buffers: first the inputs, then those that `new` makes."""

    require = staticmethod(require)

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._buffers: list[Array] = []
        self._numbers: dict[int, int] = {}
        self._calls: list[tuple[Call, list[tuple[int, int]]]] = []
        self._given = inputs
        self._constants: dict[int, Array] = {}
        self.inputs = [self._stand_in(x) for x in inputs]

    def _stand_in(self, x: Any) -> Array:
        require(isinstance(x, np.ndarray | np.generic) and x.dtype in (FLOAT32, INT32, INT64))
        require(x.size and all(step >= 0 and step % x.itemsize == 0 for step in x.strides))
        span = sum((size - 1) * step for size, step in zip(x.shape, x.strides)) // x.itemsize + 1
        return np.ndarray(x.shape, x.dtype, self.new((span,), x.dtype), strides=x.strides)

    def new(self, shape: Sequence[Any], dtype: Any = FLOAT32) -> Array:
        """A stand-in for an array that a kernel is yet to fill. Its pages are never touched."""
        buffer = np.empty(shape, dtype)
        require(buffer.size)
        self._numbers[id(buffer)] = len(self._buffers)
        self._buffers.append(buffer)
        return buffer

    def constant(self, value: Array) -> Array:
        """An output that follows from the shapes alone."""
        value.flags.writeable = False
        self._constants[id(value)] = value
        return value

    def known(self, x: Array) -> Array:
        """The values of a constant, or of an input: the recording then holds only for those."""
        if id(x) in self._constants:
            return x
        number, _ = self._place(x)
        require(number < len(self.inputs) and x is self.inputs[number])
        return np.asarray(self._given[number])

    def apply(
        self, formula: str, a: Array, b: Array | None = None, *, number: float = 0, out: Any = None
    ) -> Array:
        """One of `formulas`, for each element of arrays of one shape."""
        y: Array = self.new(a.shape) if out is None else out
        require(b is None or b.shape == a.shape)
        matrices = [_matrix(x) for x in (y, a, a if b is None else b)]
        width, pitches = matrices[0].shape[1], [x.strides[0] for x in matrices]
        details = width, *pitches, set(pitches) == {4 * width}, float(number)
        self._add(rows.elementwise(formula)(), matrices[0].shape, details, matrices)
        return y

    def copy(self, x: Array, out: Array | None = None) -> Array:
        """`x` in an array of its own, or in `out`."""
        return self.apply("copy", x, out=out)

    def product(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        """The product of two matrices, plus a contiguous `bias` in each row."""
        require(tiles.SUIT_PROCESSOR and a.dtype == b.dtype == FLOAT32 and a.size)
        y = self.new((len(a), b.shape[1]))
        bias = None if bias is None else _matrix(bias.reshape(1, -1))
        key = a.shape, a.strides, b.shape, b.strides
        if (call := _products.get(key)) is None:
            call = products.call(lay_out(a, b, y, 0, 1, False))
            _products.keep(key, call, call.details.nbytes)
        operands = a, b, y, None, bias, None, None
        self._calls.append((call, [(-1, 0) if x is None else self._place(x) for x in operands]))
        return y

    def column_sums(self, x: Array) -> Array:
        """The sum of the rows of a matrix."""
        x, y = _matrix(x), self.new(x.shape[1:])
        parts = min(x.size // _PART_SIZE, y.size // _LINE)
        self._add(rows.column_sums(), (y.size, len(x)), (len(x), x.strides[0]), (y, x), parts)
        return y

    def gather(self, table: Array, ids: Array) -> Array:
        """The rows `ids` of a matrix. A replay stops at an id that is negative or too large."""
        table, y = _matrix(table), self.new((*ids.shape, table.shape[1]))
        details = table.shape[1], table.strides[0], len(table), _id_size(ids)
        self._add(rows.gather(), (ids.size, table.shape[1]), details, (y, table, ids))
        return y

    def softmax_loss(self, logits: Array, labels: Array, share: float) -> tuple[Array, Array]:
        """The softmax of each row, and `share` times the sum of the cross entropies."""
        x, p, losses, loss = _matrix(logits), *map(self.new, (logits.shape, (len(logits),), ()))
        details = x.shape[1], x.strides[0], _id_size(labels)
        self._add(rows.softmax_loss(), x.shape, details, (p, losses, x, labels))
        self._add(rows.total(), (1, 1), (len(x), share), (loss, losses))
        return p, loss

    def softmax_loss_gradient(self, p: Array, labels: Array, dloss: Array, share: float) -> Array:
        """The gradient of `softmax_loss` for the logits."""
        p, dx = _matrix(p), self.new(p.shape)
        details = p.shape[1], p.strides[0], _id_size(labels), share
        self._add(rows.softmax_loss_gradient(), p.shape, details, (dx, p, labels, _matrix(dloss)))
        return dx

    def _add(
        self,
        kernel: int,
        shape: Sequence[int],
        details: Sequence[float],
        operands: Sequence[Array],
        parts: int | None = None,
    ) -> None:
        """Add a kernel whose threads share the first of two sizes."""
        parts = shape[0] * shape[1] // _PART_SIZE if parts is None else parts
        words = [np.float32(x).view(INT32) if isinstance(x, float) else x for x in details]
        call = Call(
            kernel, shape[0], max(min(parts, shape[0], _MOST_PARTS), 1), np.array(words, INT64)
        )
        self._calls.append((call, list(map(self._place, operands))))

    def _place(self, x: Array) -> tuple[int, int]:
        """The buffer that an array is a view of, and its offset there."""
        owner = x if x.base is None else x.base
        require(id(owner) in self._numbers)  # Else `reshape` has made a copy.
        number = self._numbers[id(owner)]
        return number, 0 if owner is x else x.ctypes.data - self._buffers[number].ctypes.data

    def finish(self, outputs: Sequence[Array]) -> Replay:
        """The recording of how `outputs` follow from the inputs. Its last array is the arena."""
        constants = [x for x in outputs if id(x) in self._constants]
        numbers = {id(x): n for n, x in enumerate([*self.inputs, *constants])}
        count = len(self.inputs) + len(constants)
        slots = {n: (n, 0) for n in range(len(self.inputs))}
        shapes: list[tuple[int, ...]] = []
        for x in outputs:
            if id(x) not in numbers:
                number, _ = self._place(x)
                is_whole = x.flags.c_contiguous and x.size == self._buffers[number].size
                if number in slots or not is_whole:
                    number, _ = self._place(self.copy(x))
                numbers[id(x)], slots[number] = count + len(shapes), (count + len(shapes), 0)
                shapes.append(x.shape)
        shapes.append((self._allocate(slots, count + len(shapes)) // 4,))
        slots[-1] = (-1, 0)
        program = Program(
            [
                (call, [(slots[number][0], slots[number][1] + offset) for number, offset in places])
                for call, places in self._calls
            ]
        )
        program.compile()
        return Replay(program, constants, shapes, [numbers[id(x)] for x in outputs])

    def _allocate(self, slots: dict[int, tuple[int, int]], arena: int) -> int:
        """Give every other buffer a place in the arena, while it is in use. Return its size."""
        uses = [{number for number, _ in places} - {-1} for _, places in self._calls]
        last = {number: step for step, numbers in enumerate(uses) for number in numbers}
        vacant, size = defaultdict[int, list[int]](list), 0
        for step, numbers in enumerate(uses):
            for number in numbers.difference(slots):
                room = self._buffers[number].nbytes
                if not vacant[room]:
                    vacant[room].append(size)
                    size += -(-room // _LINE) * _LINE
                slots[number] = (arena, vacant[room].pop())
            for number in numbers:
                if last[number] == step and slots[number][0] == arena:
                    vacant[self._buffers[number].nbytes].append(slots[number][1])
        return size


def _matrix(x: Array) -> Array:
    """A view with the last axis as rows, which must be contiguous floats."""
    matrix = x if x.ndim == 2 else x.reshape(-1, x.shape[-1] if x.ndim else 1)
    require(x.dtype == FLOAT32 and (matrix.strides[1] == x.itemsize or matrix.shape[1] == 1))
    return matrix


def _id_size(ids: Array) -> int:
    require(ids.flags.c_contiguous and ids.dtype != FLOAT32)
    return ids.itemsize
