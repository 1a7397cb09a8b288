"""Operators that measure or reorder axes."""

from collections.abc import Iterator, Sequence

import numpy as np

from paramreg.arrays import BOOL, INT64
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType
from paramreg.ops.arguments import Ints
from paramreg.ops.base import KeepsDtype, Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, canonical_axis, require


class _Measure(Operator):
    stops_gradient = True

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [INT64]


@register_op
class Shape(_Measure):
    """The sizes of X along `axes`, by default all, as int64."""

    axes: Ints = ()

    def infer(self, x: Tensor) -> Tensor:
        for axis in self.axes:
            canonical_axis(axis, x.rank)
        return Tensor((len(self.axes) or x.rank,), INT64)

    def run(self, x: Array) -> Array:
        return np.array([x.shape[axis] for axis in self.axes] or x.shape, INT64)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(*draw.shape(3)), axes=(2, 0))


@register_op
class Size(_Measure):
    """The number of elements of X, as an int64 scalar."""

    def infer(self, x: Tensor) -> Tensor:
        return Tensor((), INT64)

    def run(self, x: Array) -> Array:
        return np.array(x.size, INT64)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))


@register_op
class IsEmpty(_Measure):
    """Whether X has no elements, as a bool scalar."""

    def infer(self, x: Tensor) -> Tensor:
        return Tensor((), BOOL)

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [BOOL]

    def run(self, x: Array) -> Array:
        return np.array(x.size == 0)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(0, draw.dim()))


@register_op
class Transpose(KeepsDtype):
    """X with its axes in the order `axes`, by default reversed."""

    axes: Ints = ()

    def setup(self) -> None:
        if sorted(self.axes) != list(range(len(self.axes))):
            raise ParamregError(f"axes={self.axes} must list each axis once, counting from 0")

    def infer(self, x: Tensor) -> Tensor:
        require(len(self.axes) in (0, x.rank), f"axes={self.axes} must list all {x.rank} axes")
        return Tensor(tuple(x.shape[axis] for axis in self.axes) or x.shape[::-1], x.dtype)

    def run(self, x: Array) -> Array:
        return x.transpose(self.axes or None)

    def gradient(self, g: Backward) -> Gradients:
        inverse = {"axes": tuple(np.argsort(self.axes).tolist())} if self.axes else {}
        return [g.Transpose([g.grad()], **inverse)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(*draw.shape(4)), axes=draw.rng.permutation(4))
