"""Reductions. Each is a `Statistic` over a choice of axes."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from paramreg.arrays import FLOAT32, INT64
from paramreg.errors import ParamregError
from paramreg.graph import Array, TensorType
from paramreg.ops.arguments import Ints
from paramreg.ops.base import KeepsDtype, define, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.broadcasting import total
from paramreg.ops.math.elementwise import define_gradient, masked, nonzero
from paramreg.ops.shapes import (
    Tensor,
    canonical_axis,
    count,
    require,
    require_float,
    require_integer,
    require_numbers,
    require_rank,
    same_dim,
)


class Statistic(KeepsDtype):
    """One number from many, and its gradient. Reduced axes stay, as ones."""

    takes_integers: ClassVar[bool] = False
    #: The result is one of the elements.
    selects: ClassVar[bool] = False
    #: The result is divided by the number of elements.
    averages = False

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        """The statistic over `axes`."""
        return total(x, axes)

    def spread(self, dy: Array, x: Array, y: Any) -> Any:
        """The gradient, in a shape that broadcasts to X's."""
        return dy


class Total(Statistic):
    """The sum."""

    takes_integers = True


class Average(Statistic):
    """The mean, which is 0 for no elements."""

    averages = True


class _Extreme(Statistic):
    takes_integers = selects = True
    function: ClassVar[np.ufunc]

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        if x.size:
            return self.function.reduce(x, axes, keepdims=True)
        limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else np.finfo(x.dtype)
        initial = limits.min if self.function is np.maximum else limits.max
        return self.function.reduce(x, axes, keepdims=True, initial=initial)

    def spread(self, dy: Array, x: Array, y: Any) -> Any:
        return masked(dy, x == y)


class Largest(_Extreme):
    """The maximum."""

    function = np.maximum


class Smallest(_Extreme):
    """The minimum."""

    function = np.minimum


class L1Norm(Statistic):
    """The sum of absolute values."""

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return total(np.abs(x), axes)

    def spread(self, dy: Array, x: Array, y: Any) -> Any:
        return np.sign(x) * dy


class SumOfSquares(Statistic):
    """The sum of squares."""

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return total(np.square(x), axes)


class L2Norm(SumOfSquares):
    """The Euclidean norm. Its gradient at zero is zero."""

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return np.sqrt(super().reduce(x, axes))

    def spread(self, dy: Array, x: Array, y: Any) -> Any:
        return x * masked(dy / y, y != 0)


class _Reduction(Statistic):
    #: The inputs of the gradient operator, before any lengths.
    gradient_inputs: ClassVar[tuple[str, ...]] = ()

    def reduced_axes(self, rank: int) -> tuple[int, ...]:
        """The axes to reduce, counted from the front."""
        raise NotImplementedError

    def keeps_axes(self) -> bool:
        """Whether reduced axes stay in the result, as ones."""
        return False

    def summed(self, g: Backward, blob: str) -> Any:
        """Emit the plain sum of `blob` over the same axes."""
        raise NotImplementedError

    def result_shape(self, shape: tuple[Any, ...], keep: bool) -> tuple[Any, ...]:
        """`shape` without the reduced axes, or with ones for them."""
        axes = self.reduced_axes(len(shape))
        return tuple([1 if i in axes else d for i, d in enumerate(shape) if keep or i not in axes])

    def infer(self, x: Tensor, *lengths: Tensor) -> Any:
        shape = self.result_shape(x.shape, self.keeps_axes())
        for given in lengths:
            require_integer(given, "lengths")
            require(len(shape) == x.rank - 1, "with lengths, just one axis can be reduced")
            same_dim("the numbers of lengths and results", count(given.shape), count(shape))
        return Tensor(shape, require_numbers(x) if self.takes_integers else require_float(x))

    def members(self, shape: tuple[int, ...], lengths: Array | None) -> tuple[Any, Any]:
        """Which elements count (None for all), and how many do for each result, but 1 for none."""
        axes = self.reduced_axes(len(shape))
        size = math.prod([shape[axis] for axis in axes])
        if lengths is None:
            return None, max(size, 1)
        wrong = lengths[(lengths < 0) | (lengths > size)]
        if wrong.size:
            raise ParamregError(f"the length {wrong[0]} is outside the range from 0 to {size}")
        lengths = lengths.reshape(self.result_shape(shape, keep=True))
        positions = np.arange(size).reshape(size, *(1,) * (len(shape) - axes[0] - 1))
        return positions < lengths, np.maximum(lengths, 1)

    def run(self, x: Array, lengths: Array | None = None) -> Any:
        axes, dtype = self.reduced_axes(x.ndim), x.dtype
        mask, sizes = self.members(x.shape, lengths)
        if mask is not None and x.size:
            x = np.where(mask, x, x.take([0], axes[0])) if self.selects else masked(x, mask)
        if dtype.itemsize == 2 and dtype.kind not in "iu":  # Sums and squares overflow halves.
            x = x.astype(FLOAT32)
        y = self.reduce(x, axes)
        y = np.asarray(y / sizes if self.averages else y, dtype)
        return y if self.keeps_axes() else y.squeeze(axes)

    def emit_gradient(self, g: Backward, blobs: dict[str, str], dy: str) -> Any:
        """Emit the gradient operator, given X, Y and any lengths."""
        labels = [*self.gradient_inputs, *(["lengths"] if "lengths" in blobs else [])]
        kind = type(self).__name__.removesuffix("Gradient") + "Gradient"
        return g.add(kind, [dy if label == "dY" else blobs[label] for label in labels], **g.args)

    def gradient(self, g: Backward) -> Gradients:
        blobs, dy = {"Y": g.outputs[0], **dict(zip(("X", "lengths"), g.inputs))}, g.grad()
        if self.selects:  # The gradient operator gives all of dY to every element that ties.
            ties = self.summed(g, self.emit_gradient(g, blobs, g.filled(g.outputs[0], 1)))
            dy = g.Div([dy, g.Clip([ties], min=1.0)])
        return [self.emit_gradient(g, blobs, dy)]


class _ReductionGradient(_Reduction):
    def named(self, inputs: Any) -> dict[str, Any]:
        """The inputs by their labels."""
        return dict(zip((*self.gradient_inputs, "lengths"), inputs))

    def holds_shape(self, x: Any) -> bool:
        """Whether X is in fact X's shape, which old nets give to sums and means."""
        return x.dtype == INT64 and len(x.shape) == 1 and "Y" not in self.gradient_inputs

    def infer(self, *inputs: Tensor) -> Any:
        given = self.named(inputs)
        x, dy = given["X"], given["dY"]
        if self.holds_shape(x):
            return TensorType(None, require_float(dy))
        y = super().infer(x, *inputs[len(self.gradient_inputs) :])
        same_dim("the sizes of dY and the result", count(dy.shape), count(y.shape))
        return Tensor(x.shape, require_float(x, dy))

    def run(self, *inputs: Any) -> Any:
        given = self.named(inputs)
        x, dy = given["X"], given["dY"]
        dx = np.empty(x.tolist(), dy.dtype) if self.holds_shape(x) else np.empty_like(x)
        kept = self.result_shape(dx.shape, keep=True)
        mask, sizes = self.members(dx.shape, given.get("lengths"))
        dy = dy.reshape(kept) / np.float64(sizes) if self.averages else dy.reshape(kept)
        dx[...] = self.spread(dy, x, given["Y"].reshape(kept) if "Y" in given else None)
        return dx if mask is None else masked(dx, mask)

    def gradient(self, g: Backward) -> Gradients:
        blobs, ddx = self.named(g.inputs), g.grad()
        weights = self.emit_gradient(g, blobs, g.filled(blobs["dY"], 1))
        grads = {"dY": self.summed(g, g.Mul([ddx, weights]))}
        if isinstance(self, L2Norm):  # Only its weights, X / Y, are not piecewise constant.
            ratio = g.Div([blobs["dY"], nonzero(g, blobs["Y"])])
            grads["X"] = g.Mul([ddx, g.ReduceSumGradient([ratio, ddx, ratio], **g.args)])
            grads["Y"] = g.Negative([g.Mul([grads["dY"], ratio])])
        return [grads.get(label) for label in blobs]


def _reduction(
    name: str, summary: str, statistic: type[Statistic], over: type[_Reduction], gradient: str
) -> None:
    """Register a reduction, and its gradient operator with the inputs `gradient`."""
    forward = define(name, summary, statistic, over, gradient_inputs=tuple(gradient.split()))
    define_gradient(forward, _ReductionGradient, gradient + over.inputs.removeprefix("X"))


class _OverAxes(_Reduction):
    axes: Ints = ()
    keepdims: bool = True

    def reduced_axes(self, rank: int) -> tuple[int, ...]:
        return tuple({canonical_axis(axis, rank, "axes") for axis in self.axes} or range(rank))

    def keeps_axes(self) -> bool:
        return self.keepdims

    def summed(self, g: Backward, blob: str) -> Any:
        return g.ReduceSum([blob], **g.args)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(*draw.shape()), keepdims=0)
        yield case(draw.floats(*draw.shape(3)), axes=[-1])
        yield case(draw.floats(*draw.shape(4)), axes=[2, 0], keepdims=0)
        if cls.takes_integers:
            yield case(draw.ints(9, *draw.shape(3)), axes=[1])


class _OverEnd(_Reduction):
    inputs = "X lengths:index?"
    checks_values = True
    end: ClassVar[str]
    num_reduce_dim: int = 1

    def reduced_axes(self, rank: int) -> tuple[int, ...]:
        n = self.num_reduce_dim
        require(0 <= n <= rank, f"num_reduce_dim={n} is out of range for {rank} axes")
        return tuple(range(n) if self.end == "Front" else range(rank - n, rank))

    def summed(self, g: Backward, blob: str) -> Any:
        return g.add(f"Reduce{self.end}Sum", [blob], **g.args)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, m = draw.shape(2)
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(*draw.shape(3)), num_reduce_dim=draw.dim(2, 3))
        yield case(draw.floats(n, m, n), draw.ints(n, n * m) + 1)


class _OverFront(_OverEnd):
    end = "Front"


class _OverBack(_OverEnd):
    end = "Back"


class _OverMatrices(_Reduction):
    """Reduces the rows or the columns of each matrix in a batch."""

    along: ClassVar[int]

    def infer(self, x: Tensor, *lengths: Tensor) -> Any:
        require_rank(x, "X", 3)
        return super().infer(x)

    def reduced_axes(self, rank: int) -> tuple[int, ...]:
        return (self.along,)

    def summed(self, g: Backward, blob: str) -> Any:
        return g.ReduceSum([blob], axes=(self.along,), keepdims=False)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape(3)))


class _OverRows(_OverMatrices):
    along = 2


class _OverColumns(_OverMatrices):
    along = 1


class _OverAll(_Reduction):
    average: bool = False

    def setup(self) -> None:
        self.averages = self.average

    def infer(self, x: Tensor, *lengths: Tensor) -> Any:
        return Tensor((), require_float(x))

    def reduced_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank))

    def summed(self, g: Backward, blob: str) -> Any:
        return g.SumElements([blob])

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(*draw.shape()), average=1)


_reduction("ReduceSum", "The sum over `axes`, or over all.", Total, _OverAxes, "dY X Y")
_reduction("ReduceMean", "The mean over `axes`, or over all.", Average, _OverAxes, "dY X Y")
_reduction("ReduceMax", "The maximum over `axes`, or over all.", Largest, _OverAxes, "dY X Y")
_reduction("ReduceMin", "The minimum over `axes`, or over all.", Smallest, _OverAxes, "dY X Y")
_reduction("ReduceL1", "The L1 norm over `axes`, or over all.", L1Norm, _OverAxes, "dY X Y")
_reduction("ReduceL2", "The L2 norm over `axes`, or over all.", L2Norm, _OverAxes, "dY X Y")
_reduction("ReduceFrontSum", "The sum over the first axes.", Total, _OverFront, "dY X")
_reduction("ReduceFrontMean", "The mean over the first axes.", Average, _OverFront, "dY X")
_reduction("ReduceFrontMax", "The maximum over the first axes.", Largest, _OverFront, "dY X Y")
_reduction("ReduceBackSum", "The sum over the last axes.", Total, _OverBack, "dY X")
_reduction("ReduceBackMean", "The mean over the last axes.", Average, _OverBack, "dY X")
_reduction("ReduceBackMax", "The maximum over the last axes.", Largest, _OverBack, "dY X Y")
_reduction("RowwiseMax", "The maximum of each row of each matrix.", Largest, _OverRows, "X Y dY")
_reduction(
    "ColwiseMax", "The maximum of each column of each matrix.", Largest, _OverColumns, "X Y dY"
)
_reduction("SumElements", "The sum, or the `average`, of all elements.", Total, _OverAll, "X dY")


@register_op
class SumSqrElements(SumOfSquares, _OverAll):
    """The sum, or the `average`, of the squares of all elements."""

    def gradient(self, g: Backward) -> Gradients:
        x, doubled = g.inputs[0], g.Scale([g.grad()], scale=2.0)
        return [g.Mul([x, g.SumElementsGradient([x, doubled], **g.args)])]
