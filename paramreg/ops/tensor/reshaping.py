"""Operators that give the same elements another shape, as views where strides allow."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from paramreg.arrays import INT64
from paramreg.errors import ParamregError
from paramreg.graph import Array, Dim, DType, Shape, TensorType
from paramreg.ops.arguments import Ints
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import (
    Tensor,
    canonical_axis,
    count,
    matrix_shape,
    require,
    require_integer_vector,
    same_dim,
)


class _SameElements(KeepsDtype):
    def gradient(self, g: Backward) -> Gradients:
        return [g.ResizeLike([g.grad(), g.inputs[0]])]


class _Reshaping(_SameElements):
    """A family whose members differ only in how the new shape follows from the old."""

    def new_shape(self, old: Shape) -> Shape:
        """The output's shape, or a `ShapeError`."""
        raise NotImplementedError

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(self.new_shape(x.shape), x.dtype)

    def run(self, x: Array) -> Array:
        return x.reshape(cast(Ints, self.new_shape(x.shape)))


def resolve_shape(old: Shape, wish: Any) -> Any:
    """`wish`, with each 0 taken from `old` and a -1 worked out."""
    valid = wish.count(-1) <= 1 and min(wish, default=0) >= -1
    require(valid, f"the shape {wish} may hold one -1 and no other negative number")
    if -1 in wish and 0 not in wish and (total := count(old)) and not total % math.prod(wish):
        return tuple([total // -math.prod(wish) if dim == -1 else dim for dim in wish])
    copied = {axis for axis, dim in enumerate(wish[: len(old)]) if dim == 0}
    if 0 in old and 0 in wish and -1 not in wish and all(old[axis] for axis in copied):
        return wish  # Only literal zeros can hold an empty tensor here.
    have = [dim for axis, dim in enumerate(old) if axis not in copied]
    asked = math.prod([dim for axis, dim in enumerate(wish) if axis not in copied and dim != -1])
    size, rest = count(have), None
    if -1 in wish:
        fits = asked > 0 and (size is None or size % asked == 0)
        rest = size // asked if fits and size is not None else None
    elif size is None:
        fits = asked % math.prod(dim for dim in have if dim) == 0
    else:
        fits = size == asked or any(old[axis] == 0 for axis in copied)
    require(fits, f"cannot reshape {old} to {wish}")
    return tuple(
        old[axis] if axis in copied else rest if dim == -1 else dim for axis, dim in enumerate(wish)
    )


@register_op
class Reshape(_SameElements):
    """X in the `shape` of the argument or second input. 0 keeps a size; -1 takes what is left."""

    inputs = "X shape:index?"
    outputs = "Y old_shape~"
    checks_values = True
    shape: Ints | None = None

    def setup(self) -> None:
        if (self.shape is None) == (self.n_inputs == 1):
            raise ParamregError("needs either the argument 'shape' or a second input, not both")

    def infer(self, x: Tensor, shape: Tensor | None = None) -> tuple[Tensor | TensorType, Tensor]:
        if shape is None:
            return Tensor(resolve_shape(x.shape, self.shape), x.dtype), Tensor((x.rank,), INT64)
        return shaped_by(shape, x.dtype), Tensor((x.rank,), shape.dtype)

    def run(self, x: Array, shape: Array | None = None) -> tuple[Array, Array | None]:
        wish = self.shape if shape is None else tuple(shape.tolist())
        y = x.reshape(resolve_shape(x.shape, wish))
        if not any(self.wanted[1:]):
            return y, None
        return y, np.array(x.shape, INT64 if shape is None else shape.dtype)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b, c = draw.shape(3)
        for shape in [(c, a * b), (0, -1), (-1, c), (0, 0, 1, c), (-1,), (-1, 0, 1)]:
            yield case(draw.floats(a, b, c), shape=shape)
        yield case(draw.floats(), shape=(1, 1))
        yield case(draw.floats(0, b), np.array([b, 0]))
        yield case(draw.floats(a, b, c), np.array([0, -1], draw.choice(["int32", "int64"])))


def shaped_by(shape: Tensor, dtype: DType, least_rank: int = 0) -> TensorType:
    """The type of a tensor whose dimensions are the values of the input `shape`."""
    require_integer_vector(shape, "shape")
    rank = shape.shape[0]
    require(rank is None or rank <= 32, f"shape may list 32 dimensions, not {rank}")
    return TensorType(None if rank is None else (None,) * max(rank, least_rank), dtype)


@register_op
class ResizeLike(_SameElements):
    """X in the shape of the second input."""

    inputs = "X like"

    def infer(self, x: Tensor, like: Tensor) -> Tensor:
        same_dim("the sizes of both inputs", count(x.shape), count(like.shape))
        return Tensor(like.shape, x.dtype)

    def run(self, x: Array, like: Array) -> Array:
        return x.reshape(like.shape)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b = draw.shape(2)
        yield case(draw.floats(a, b), draw.ints(2, b, 1, a))
        yield case(draw.floats(a, b), draw.floats(a, b))


@register_op
class Flatten(_Reshaping):
    """X as a matrix: the axes before `axis` make the rows, and the others the columns."""

    axis: int = 1

    def new_shape(self, old: Shape) -> Shape:
        axis = self.axis if self.axis == len(old) else canonical_axis(self.axis, len(old))
        return matrix_shape(old, axis)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(*draw.shape(3)), axis=draw.dim(0, 3))
        yield case(draw.floats(0, 2, 3))


@register_op
class FlattenToVec(_Reshaping):
    """X with one axis."""

    def new_shape(self, old: Shape) -> Shape:
        return (count(old),)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(), caffe2="nothing")


class _UnitAxes(_Reshaping):
    dims: Ints

    def axes(self, rank: int) -> set[int]:
        """`dims`, checked against the rank of the tensor that has those axes."""
        fits = all(0 <= axis < rank for axis in self.dims)
        require(fits, f"dims={self.dims} must be at least 0 and below {rank}")
        return set(self.dims)


@register_op
class Squeeze(_UnitAxes):
    """X without the axes `dims`, which must have size 1."""

    def new_shape(self, old: Shape) -> Shape:
        axes = self.axes(len(old))
        for axis in axes:
            require(old[axis] in (1, None), f"axis {axis} must have size 1, not {old[axis]}")
        return tuple(dim for axis, dim in enumerate(old) if axis not in axes)

    def gradient(self, g: Backward) -> Gradients:
        return [g.ExpandDims([g.grad()], dims=self.dims)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(draw.dim(), 1, draw.dim(), 1), dims=(3, 1))
        yield case(draw.floats(1), dims=(0, 0))


@register_op
class ExpandDims(_UnitAxes):
    """X with new axes of size 1, at the places `dims` of the result."""

    def new_shape(self, old: Shape) -> Shape:
        shape: list[Dim] = list(old)
        for axis in sorted(self.axes(len(old) + len(set(self.dims)))):
            shape.insert(axis, 1)
        return tuple(shape)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Squeeze([g.grad()], dims=self.dims)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape(2)), dims=(3, 0))
        yield case(draw.floats(), dims=(0, 0))


@register_op
class PrependDim(_Reshaping):
    """X with its first axis split in two, of which the first has `dim_size` entries."""

    dim_size: int

    def new_shape(self, old: Shape) -> Shape:
        require(old, "X must have at least one axis")
        first, size = old[0], self.dim_size
        divides = size > 0 and (first is None or first % size == 0)
        require(divides, f"dim_size={size} must be positive and divide the first size, {first}")
        return (size, None if first is None else first // size, *old[1:])

    def gradient(self, g: Backward) -> Gradients:
        return [g.MergeDim([g.grad()])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b, c = draw.shape(3)
        yield case(draw.floats(a * b, c), dim_size=a)


@register_op
class MergeDim(_Reshaping):
    """X with its first two axes merged."""

    def new_shape(self, old: Shape) -> Shape:
        require(len(old) > 1, f"X must have at least 2 axes, not {len(old)}")
        return (count(old[:2]), *old[2:])

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape(draw.dim())))
