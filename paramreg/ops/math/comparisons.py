"""Comparisons, logic and selection."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from paramreg.arrays import BOOL
from paramreg.graph import Array, DType
from paramreg.ops.base import Operator, define, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.broadcasting import Binary
from paramreg.ops.shapes import (
    Tensor,
    require,
    require_numbers,
    require_rank,
    same_dim,
    same_dtype,
    same_shape,
)


def _require_bool(tensor: Tensor, label: str) -> None:
    require(tensor.dtype == BOOL, f"{label} must be bool, not {tensor.dtype}; add a Cast")


class _Predicate(Operator):
    stops_gradient = True

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return (BOOL,)


class _Comparison(Binary, _Predicate):
    function: ClassVar[np.ufunc]

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        same_dtype(a, b)
        return Tensor(self.result_shape(a.shape, b.shape), BOOL)

    def run(self, a: Array, b: Array) -> Any:
        return self.function(a, self.aligned(b, a.ndim))

    @classmethod
    def operand(cls, draw: Draw, *shape: int) -> Array:
        return draw.ints(3, *shape, dtype="float32")


class _Logic(_Comparison):
    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        _require_bool(a, "A")
        return super().infer(a, b)

    @classmethod
    def operand(cls, draw: Draw, *shape: int) -> Array:
        return draw.bools(*shape)


define("EQ", "Whether A = B.", _Comparison, function=np.equal)
define("NE", "Whether A ≠ B.", _Comparison, function=np.not_equal)
define("LT", "Whether A < B.", _Comparison, function=np.less)
define("LE", "Whether A ≤ B.", _Comparison, function=np.less_equal)
define("GT", "Whether A > B.", _Comparison, function=np.greater)
define("GE", "Whether A ≥ B.", _Comparison, function=np.greater_equal)
define("And", "Whether both A and B hold.", _Logic, function=np.logical_and)
define("Or", "Whether A or B holds.", _Logic, function=np.logical_or)
define("Xor", "Whether exactly one of A and B holds.", _Logic, function=np.logical_xor)


@register_op
class Not(_Predicate):
    """The opposite of each truth value."""

    def infer(self, x: Tensor) -> Tensor:
        _require_bool(x, "X")
        return x

    def run(self, x: Array) -> Any:
        return np.logical_not(x)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.bools(*draw.shape()))


@register_op
class IsNaN(Operator):
    """1 for each NaN and 0 for each number, as uint8."""

    stops_gradient = True

    def infer(self, x: Tensor) -> Tensor:
        require_numbers(x)
        return Tensor(x.shape, np.dtype("uint8"))

    def run(self, x: Array) -> Any:
        return np.isnan(x).view(np.uint8)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(np.append(draw.floats(3), np.array([np.nan, np.inf], np.float32)))


@register_op
class Where(Operator):
    """X where C holds, and Y elsewhere. With `broadcast_on_rows`, C has one value per row."""

    inputs = "C X Y"
    outputs = "Z"
    broadcast_on_rows: bool = False

    def infer(self, c: Tensor, x: Tensor, y: Tensor) -> Tensor:
        _require_bool(c, "C")
        shape = same_shape(x.shape, y.shape)
        if not self.broadcast_on_rows:
            return Tensor(same_shape(c.shape, shape), same_dtype(x, y))
        require_rank(c, "C", 1)
        require(shape, "X must have at least one axis")
        rows = same_dim("the rows of C and X", c.shape[0], shape[0])
        return Tensor((rows, *shape[1:]), same_dtype(x, y))

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return dtypes[1:2]

    def run(self, c: Array, x: Array, y: Array) -> Array:
        return np.where(c.reshape(c.shape + (1,) * (x.ndim - c.ndim)), x, y)

    def gradient(self, g: Backward) -> Gradients:
        c, dz, zeros = g.inputs[0], g.grad(), g.filled(g.outputs[0], 0)
        return [None, g.Where([c, dz, zeros], **g.args), g.Where([c, zeros, dz], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        shape = draw.shape()
        x, y = draw.floats(*shape), draw.floats(*shape)
        yield case(draw.bools(*shape), x, y)
        yield case(draw.bools(shape[0]), x, y, broadcast_on_rows=1)
        yield case(draw.bools(*shape), draw.ints(9, *shape), draw.ints(9, *shape))
