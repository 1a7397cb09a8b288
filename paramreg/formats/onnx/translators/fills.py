"""Fills and ranges."""

from typing import Any

from paramreg.arrays import FLOAT32, INT64, is_float
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.table import Results, translates
from paramreg.formats.translation import CONSTANT_FILLS, GIVEN_FILLS


def _shape(g: Builder, op: Any, like: Value | None) -> Value:
    if like is None:
        return g.vector(*op.shape)
    return g.vector(like.cast(INT64) if op.input_as_shape else like.dims(), *op.extra_shape)


@translates(CONSTANT_FILLS)
def _constant(
    g: Builder, op: Any, like: Value | None = None, value: Value | None = None
) -> Results:
    if value is None:
        return g.full(_shape(g, op, like), op.value, op.result_dtype())
    return value.scalar().Expand(_shape(g, op, like))


@translates(f"{GIVEN_FILLS} GivenTensorStringFill")
def _given(g: Builder, op: Any, like: Value | None = None) -> Results:
    if like is None:
        return g.constant(op.flat.reshape(op.shape), op.result_dtype())
    return g.constant(op.flat, op.result_dtype()).reshape(_shape(g, op, like))


@translates("RangeFill")
def _range_fill(g: Builder, op: Any, like: Value | None = None) -> Results:
    shape = _shape(g, op, like)
    return g.arange(shape.reduce("Prod", [0])).reshape(shape)


@translates("DiagonalFill")
def _diagonal(g: Builder, op: Any, like: Value | None = None) -> Results:
    """The diagonal is every so many elements: the sum of the strides."""
    shape = _shape(g, op, like)
    rank = shape.Size()
    stride = shape.Gather(-1).Pow(g.arange(rank)).reduce("Sum", [0])
    on_diagonal = g.arange(shape.reduce("Prod", [0])).Mod(stride).Equal(0).reshape(shape)
    return g.constant([0, op.value], op.result_dtype()).Gather(on_diagonal.cast(INT64))


@translates("Range", widen=True)
def _range(g: Builder, op: Any, *bounds: Value) -> Results:
    given = [bound.scalar().cast(bounds[0].dtype) for bound in bounds]
    return g.node("Range", *([0, *given, 1] if len(given) == 1 else [*given, 1][:3]))


def _zeros(g: Builder, op: Any, like: Value | None) -> Value:
    return g.full(_shape(g, op, like), 0, FLOAT32)


@translates("UniformFill Float16UniformFill UniformIntFill")
def _uniform(g: Builder, op: Any, like: Value | None = None, *given: Value) -> Results:
    bounds = given or [g.constant(bound, FLOAT32) for bound in (op.min, op.max)]
    low, high = (bound.scalar().cast(FLOAT32) for bound in bounds)
    shares = _zeros(g, op, like).RandomUniformLike()
    if is_float(op.result_dtype()):
        return low + shares * (high - low)
    return (low + (shares * (high - low + 1)).Floor()).Min(high)


@translates("GaussianFill")
def _gaussian(g: Builder, op: Any, like: Value | None = None) -> Results:
    return _zeros(g, op, like).RandomNormalLike(mean=op.mean, scale=op.std)


@translates("XavierFill")
def _xavier(g: Builder, op: Any, like: Value | None = None) -> Results:
    zeros = _zeros(g, op, like)
    fan_in = zeros.Size().cast(FLOAT32) / zeros.dim(0).scalar().cast(FLOAT32)
    return zeros.RandomUniformLike(low=-1.0) * (3 / fan_in).Sqrt()


@translates("MSRAFill")
def _msra(g: Builder, op: Any, like: Value | None = None) -> Results:
    zeros = _zeros(g, op, like)
    fan_out = zeros.Size().cast(FLOAT32) / zeros.dim(1).scalar().cast(FLOAT32)
    return zeros.RandomNormalLike() * (2 / fan_out).Sqrt()
