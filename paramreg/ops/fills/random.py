"""Random fills."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT16, FLOAT32, INT32, as_dtype
from paramreg.graph import Array, DType
from paramreg.ops.arguments import DTypeCode, Ints
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import Context
from paramreg.ops.fills.constant import Fill
from paramreg.ops.fills.random_blocks import FRACTION, RandomFill, check_stream, fractions, integers
from paramreg.ops.shapes import require


# Both round their arguments to float32 first, as saving a net does.
def _uniform(generator: Any, low: float, high: float, out: Array) -> None:
    out[:] = fractions(generator, out.size)
    out *= (np.float32(high) - np.float32(low)) * FRACTION
    out += np.float32(low)


def _normal(generator: Any, mean: float, std: float, out: Array) -> None:
    generator.standard_normal(dtype=FLOAT32, out=out)
    out *= np.float32(std)
    out += np.float32(mean)


@register_op
class UniformFill(RandomFill):
    """Uniform between `min` and `max`, which may also be the second and third input."""

    inputs = "like? min? max?"
    min: float = 0.0
    max: float = 1.0

    def setup(self) -> None:
        super().setup()
        require(self.n_inputs != 2, "takes both min and max as inputs, or neither")
        require(self.min <= self.max, f"min={self.min} is above max={self.max}")

    def fill(self, context: Context, shape: Ints, *bounds: Array) -> Array:
        if not bounds:
            return super().fill(context, shape)
        low, high = (bound.item() for bound in bounds)
        if low > high:
            return np.empty((0, *shape[1:]), self.result_dtype())
        return type(self)({"min": low, "max": high}, 0, 1).fill(context, shape)

    def draw(self, generator: Any, shape: Ints, out: Array) -> None:
        _uniform(generator, self.min, self.max, out)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=draw.shape(), min=-draw.dim(), max=draw.dim())
        yield case(draw.floats(2, 3))


@register_op
class UniformIntFill(UniformFill):
    """Uniform int32 values from `min` to `max`, both included."""

    min: int = 0
    max: int = 1

    def setup(self) -> None:
        super().setup()
        require(self.min >= -(2**31) and self.max < 2**31, "min and max must fit in int32")

    def result_dtype(self) -> DType:
        return INT32

    def draw(self, generator: Any, shape: Ints, out: Array) -> None:
        out[:] = integers(generator, self.max + 1 - self.min, out.size) + self.min

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield from super().examples(draw)
        yield case(np.array([4, 2], "int64"), np.int32(3), np.int32(9), input_as_shape=1)


@register_op
class Float16UniformFill(UniformFill):
    """Uniform float16 values between `min` and `max`."""

    def result_dtype(self) -> DType:
        return FLOAT16

    def draw(self, generator: Any, shape: Ints, out: Array) -> None:
        wide = np.empty(out.size, FLOAT32)
        super().draw(generator, shape, wide)
        out[:] = wide

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=draw.shape(), min=-1.0, max=2.0)


@register_op
class XavierFill(RandomFill):
    """Uniform within sqrt(3 / fan-in), where the fan-in is the size over `shape[0]`."""

    def draw(self, generator: Any, shape: Ints, out: Array) -> None:
        bound = math.sqrt(3 / math.prod(shape[1:]))
        _uniform(generator, -bound, bound, out)


@register_op
class GaussianFill(RandomFill):
    """Normal with `mean` and `std`."""

    method = "float32 normal"
    mean: float = 0.0
    std: float = 1.0

    def setup(self) -> None:
        super().setup()
        require(self.std >= 0, f"std={self.std} is negative")

    def draw(self, generator: Any, shape: Ints, out: Array) -> None:
        _normal(generator, self.mean, self.std, out)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        peer: Any = "all" if cls.in_caffe2 else "nothing"
        yield case(shape=(3, draw.dim()), mean=1, std=draw.dim(), caffe2=peer)


class _MatrixFill(Fill):
    def setup(self) -> None:
        super().setup()
        require(self.n_inputs or len(self.shape) > 1, "needs a shape of two or more axes")


@register_op
class MSRAFill(_MatrixFill, RandomFill):
    """Normal with a deviation of sqrt(2 / fan-out), where the fan-out is size over `shape[1]`."""

    method = "float32 normal"

    def draw(self, generator: Any, shape: Ints, out: Array) -> None:
        _normal(generator, 0, math.sqrt(2 * shape[1] / math.prod(shape)), out)


@register_op
class TruncatedNormalFill(GaussianFill):
    """Normal with `mean` and `std`, redrawn where it lies beyond two deviations."""

    in_caffe2 = False

    def draw(self, generator: Any, shape: Ints, out: Array) -> None:
        pending = np.arange(out.size)
        while pending.size:
            fresh = np.empty(pending.size, FLOAT32)
            generator.standard_normal(dtype=FLOAT32, out=fresh)
            out[pending] = fresh
            pending = pending[np.abs(fresh) > 2]
        out *= np.float32(self.std)
        out += np.float32(self.mean)


@register_op
class OrthogonalFill(_MatrixFill):
    """Orthonormal rows or columns times `gain`, with all axes after the first taken as one."""

    in_caffe2 = False
    is_random = True
    gain: float = 1.0

    def fill(self, context: Context, shape: Ints) -> Array:
        rows, columns = shape[0], math.prod(shape[1:])
        check_stream("float64 normal")
        basis = context.generator().standard_normal((min(rows, columns), max(rows, columns)))
        # Gram-Schmidt in einsum's own loops: LAPACK's QR rounds differently on other thread counts.
        for index, vector in enumerate(basis):
            for _ in range(2):  # The second round removes what rounding left of the first.
                overlap = np.einsum("ij,j->i", basis[:index], vector)
                vector -= np.einsum("ij,i->j", basis[:index], overlap)
            vector /= math.sqrt(np.square(vector).sum())
        matrix = basis if rows <= columns else basis.T
        return np.ascontiguousarray(matrix.reshape(shape) * np.float32(self.gain), FLOAT32)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=draw.shape(3), gain=2.0)


@register_op
class UniqueUniformFill(Fill):
    """Distinct integers from `min` to `max` that avoid those of a second input."""

    inputs = "like? avoid?"
    is_random = checks_values = True
    min: int
    max: int
    dtype: DTypeCode = "int32"

    def result_dtype(self) -> DType:
        return as_dtype(self.dtype)

    def fill(self, context: Context, shape: Ints, *avoid: Array) -> Array:
        size, span = math.prod(shape), self.max - self.min + 1
        banned = np.concatenate([np.empty(0, np.int64), *[ids.ravel() for ids in avoid]])
        check_stream("distinct")
        drawn = context.generator().choice(span, min(span, size + banned.size), False) + self.min
        allowed = drawn[~np.isin(drawn, banned)][:size]
        require(allowed.size == size, f"only {allowed.size} values are left for {size} places")
        return np.asarray(allowed.reshape(shape), self.result_dtype())

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(np.zeros(1, "int32"), np.array([4], "int32"), min=4, max=5)
        yield case(draw.floats(3), np.array([1, 2], "int32"), min=0, max=9, caffe2="nothing")
