"""Reading by ids. No cost here depends on the size of the table."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from paramreg import kernels
from paramreg.arrays import FLOAT32, INT64
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType, GradientSlice, TensorType
from paramreg.ops.arguments import dtype_code
from paramreg.ops.base import KeepsDtype, Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import require_room
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import (
    Tensor,
    canonical_axis,
    count,
    require,
    require_integer,
    require_integer_vector,
    require_rank,
    same_dim,
)


def check_ids(ids: Array, rows: int, *, wrap: bool = False) -> Array:
    """`ids` as int64, refusing any that names none of `rows` rows.

    With `wrap`, negative ids count from the end, and come back counted from the front.
    """
    checked = np.asarray(ids, INT64)
    if wrap and ids.dtype.kind == "i":
        checked = np.asarray(checked + rows * (checked < 0))
    unsigned = checked.view(np.uint64)  # Negative ids turn huge, so one pass finds both faults.
    if checked.size and int(unsigned.max()) >= rows:
        bad, low = ids.flat[unsigned.argmax()], -rows if wrap else 0
        raise ParamregError(f"the id {bad} is out of range: ids must be in [{low}, {rows})")
    return checked


def take(table: Array, ids: Array, axis: int = 0) -> Any:
    """The entries at checked `ids`."""
    if table.flags.c_contiguous and table.flags.aligned:
        return table.take(ids, axis)  # Faster, but it would copy any other table whole.
    index: Any = (*[slice(None)] * (axis % table.ndim), ids)
    return table[index]


class _Gathering(KeepsDtype):
    inputs = "data:table indices:index"
    checks_values = True
    axis: int = 0
    match_outer: Literal[0] = 0

    def wraps(self) -> bool:
        """Whether negative ids count from the end."""
        return False

    def infer(self, data: Tensor, ids: Tensor) -> Tensor:
        require_integer(ids, "indices")
        axis = canonical_axis(self.axis, data.rank)
        return Tensor((*data.shape[:axis], *ids.shape, *data.shape[axis + 1 :]), data.dtype)

    def run(self, data: Array, ids: Array) -> Any:
        rows = data.shape[self.axis]
        try:
            ids = check_ids(ids, rows)
        except ParamregError:
            if not self.wraps():
                raise
            ids = check_ids(ids, rows, wrap=True)
        return take(data, ids, self.axis)

    def records(self, *inputs: TensorType) -> bool:
        return self.axis == 0 and len(inputs[0].shape or ()) == 2

    def record(self, tape: "kernels.Tape", data: Array, ids: Array) -> Any:
        return tape.gather(data, ids)

    def gradient(self, g: Backward) -> Gradients:
        return [g.BatchGatherGradient([*g.inputs, g.grad()], axis=self.axis)]


@register_op
class Gather(_Gathering):
    """The entries of `data` at `indices` along `axis`. On axis 0 the gradient is sparse.

    Negative ids count from the end if `wrap_indices` is set, as it is by default on axis 0.
    Training with them needs it set explicitly.
    """

    wrap_indices: bool | None = None
    dense_gradient: bool = False

    def wraps(self) -> bool:
        return self.axis == 0 if self.wrap_indices is None else self.wrap_indices

    def gradient(self, g: Backward) -> Gradients:
        if self.axis != 0 or self.dense_gradient:
            return super().gradient(g)
        data, ids = g.inputs
        if self.wrap_indices:
            int64 = dtype_code(INT64)
            ids = g.Cast([ids], to=int64)
            negative = g.Cast([g.LT([ids, g.ConstantFill([ids], value=0, dtype=int64)])], to=int64)
            rows = g.Squeeze([g.Shape([data], axes=(0,))], dims=(0,))
            ids = g.Add([ids, g.Mul([negative, rows])])
        return [GradientSlice(ids, g.grad())]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b, c = draw.shape(3)
        yield case(draw.floats(a, b), draw.ints(a, 6))
        yield case(draw.floats(a, b, c), draw.ints(a, 2, 3, dtype="int64"))
        yield case(draw.floats(a), draw.ints(a), caffe2="values")
        yield case(draw.floats(a, b), draw.ints(a, 0))
        yield case(draw.floats(a, b), draw.ints(2 * a, 6) - a, wrap_indices=1)
        yield case(draw.floats(a, b), draw.ints(a, 6), dense_gradient=1)
        yield case(draw.floats(a, b, c), draw.ints(b, 2, 3), axis=1)
        yield case(draw.floats(a, b, c), draw.ints(c, 5), axis=-1)
        yield case(draw.floats(a, b), draw.ints(b, 5) - b, axis=1, wrap_indices=1, caffe2="values")
        yield case(draw.floats(a, b), draw.ints(a, 6, dtype="uint8"), caffe2="nothing")


@register_op
class BatchGather(_Gathering):
    """The entries of `data` at `indices` along its second axis."""

    inputs = "data indices:index"

    def setup(self) -> None:
        self.axis = 1

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b, c = draw.shape(3)
        yield case(draw.floats(a, b), draw.ints(b, 5))
        yield case(draw.floats(a, b, c), draw.ints(b, 2, 3, dtype="int64"))


@register_op
class BatchPermutation(KeepsDtype):
    """The rows of X in the order that `indices` lists."""

    inputs = "X indices:index"
    checks_values = True

    def infer(self, x: Tensor, ids: Tensor) -> Tensor:
        return _permuted(x, ids)

    def run(self, x: Array, ids: Array) -> Any:
        return take(x, check_ids(ids, len(x)))

    def gradient(self, g: Backward) -> Gradients:
        return [g.BatchPermutationGradient([g.inputs[1], g.grad()])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x = draw.floats(*draw.shape())
        yield case(x, draw.rng.permutation(len(x)).astype("int32"))
        yield case(draw.floats(3, 2), np.array([2, 0, 2], "int32"), caffe2="values")


@register_op
class BatchPermutationGradient(Operator):
    """The gradient of BatchPermutation. A row that is listed twice gets the sum."""

    inputs = "indices:index dY"
    outputs = "dX"
    checks_values = True

    def infer(self, ids: Tensor, dy: Tensor) -> Tensor:
        return _permuted(dy, ids)

    def run(self, ids: Array, dy: Array) -> Any:
        ids = check_ids(ids, len(dy))
        if np.bincount(ids, minlength=len(dy)).all():
            return take(dy, ids.argsort())
        dx = np.zeros_like(dy)
        np.add.at(dx, ids, dy)
        return dx

    def gradient(self, g: Backward) -> Gradients:
        return [None, g.BatchPermutation([g.grad(), g.inputs[0]])]


def _permuted(x: Tensor, ids: Tensor) -> Tensor:
    require(x.rank, "needs rows to reorder, not a scalar")
    require_integer_vector(ids, "indices")
    rows = same_dim("the numbers of rows and of indices", x.shape[0], ids.shape[0])
    return Tensor((rows, *x.shape[1:]), x.dtype)


@register_op
class OneHot(Operator):
    """For each id, a float32 row of `index_size` zeros with a one at that id."""

    inputs = "indices:index index_size:index"
    stops_gradient = True
    checks_values = True

    def infer(self, ids: Tensor, size: Tensor) -> Tensor:
        require_integer_vector(ids, "indices")
        require_integer(size, "index_size")
        require(count(size.shape) in (1, None), "index_size must hold one number")
        return Tensor((ids.shape[0], None), FLOAT32)

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [FLOAT32]

    def run(self, ids: Array, size: Array) -> Array:
        columns = size.item()
        require(columns >= 0, f"index_size must not be negative, but is {columns}")
        require_room("the result", len(ids) * columns * FLOAT32.itemsize)
        y = np.zeros((len(ids), columns), FLOAT32)
        y[np.arange(len(ids)), check_ids(ids, columns)] = 1
        return y

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        size = draw.dim()
        yield case(draw.ints(size, 5, dtype="int64"), np.array(size, INT64))


@register_op
class ReversePackedSegs(KeepsDtype):
    """Padded sequences of shape (time, batch, features), each reversed up to its length."""

    inputs = "data lengths:index"
    checks_values = True

    def infer(self, data: Tensor, lengths: Tensor) -> Tensor:
        require_rank(data, "data", 3)
        require_integer_vector(lengths, "lengths")
        batch = same_dim("the batch sizes of data and lengths", data.shape[1], lengths.shape[0])
        return Tensor((data.shape[0], batch, data.shape[2]), data.dtype)

    def run(self, data: Array, lengths: Array) -> Any:
        bad = lengths[(lengths < 0) | (lengths > len(data))]
        if bad.size:
            raise ParamregError(f"the length {bad[0]} must be from 0 to {len(data)}")
        steps = np.arange(len(data))[:, None]
        mirrored = lengths.astype(INT64) - 1 - steps
        return data[np.where(mirrored >= 0, mirrored, steps), np.arange(len(lengths))]

    def gradient(self, g: Backward) -> Gradients:
        return [g.ReversePackedSegs([g.grad(), g.inputs[1]])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        steps, batch, width = draw.shape(3)
        yield case(draw.floats(steps, batch, width), draw.ints(steps + 1, batch))
