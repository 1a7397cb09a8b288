"""Normalization and softmax."""

from typing import Any

from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.images import channels_first, in_order
from paramreg.formats.onnx.translators.table import Results, family, translates


def _per_channel(vector: Value, rank: int, order: str = "NCHW") -> Value:
    return vector.unsqueeze(range(1, rank - 1)) if order == "NCHW" else vector


def _moments(x: Value, axis: int, epsilon: float) -> tuple[Value, Value]:
    """The mean and the standard deviation along one axis, which stays."""
    mean = x.reduce("Mean", [axis], keep=True)
    centered = x - mean
    return mean, ((centered * centered).reduce("Mean", [axis], keep=True) + epsilon).Sqrt()


@translates("SpatialBN", widen=True)
def _batch_norm(g: Builder, op: Any, x: Value, *vectors: Value) -> Results:
    y = channels_first(x, op.order).BatchNormalization(*vectors, epsilon=op.epsilon)
    return in_order(y, op.order, x.rank)


@translates("AffineChannel", widen=True)
def _affine_channel(g: Builder, op: Any, x: Value, scale: Value, bias: Value) -> Results:
    return x * _per_channel(scale, x.rank, op.order) + _per_channel(bias, x.rank, op.order)


@translates("LayerNorm", widen=True)
def _layer_norm(g: Builder, op: Any, x: Value, *affine: Value) -> Results:
    inner = x.dims(op.axis)
    vectors = [v if v.shape == x.shape[op.axis :] else v.reshape(inner) for v in affine]
    y = x.LayerNormalization(
        *vectors or [g.full(inner, 1, x.dtype)], axis=op.axis, epsilon=op.epsilon
    )
    moments = _moments(x.matrix(op.axis), 1, op.epsilon)
    return [y, *[moment.reshape(x.dims(0, op.axis), 1) for moment in moments]]


@family({"GroupNorm": True, "InstanceNorm": False}, widen=True)
def _group_norm(grouped: bool, g: Builder, op: Any, x: Value, scale: Value, bias: Value) -> Results:
    x = channels_first(x, op.order)
    groups = g.vector(op.group) if grouped else x.dim(1)
    rows = x.reshape(x.dim(0), groups, x.dims(1).reduce("Prod", [0], keep=True) / groups)
    mean, std = _moments(rows, 2, op.epsilon)
    if grouped or x.rank < 3:
        y = ((rows - mean) / std).reshape(x.dims())
        y = y * _per_channel(scale, x.rank) + _per_channel(bias, x.rank)
    else:
        y = x.InstanceNormalization(scale, bias, epsilon=op.epsilon)
    return in_order(y, op.order, x.rank), mean.Squeeze([2]), std.Reciprocal().Squeeze([2])


@translates("LRN", widen=True)
def _local_response(g: Builder, op: Any, x: Value) -> Results:
    x = channels_first(x, op.order)
    squares = (x * x).Pad([op.size // 2] * 2, 0, [1])
    shifted = [squares.Slice([start], x.dim(1) + start, [1]) for start in range(op.size)]
    scale = g.node("Sum", *shifted) * (op.alpha / op.size) + op.bias
    if x.rank == 4 and op.alpha > 0 and op.beta > 0:  # All that ONNX Runtime's LRN takes.
        y = x.LRN(size=op.size, alpha=op.alpha, beta=op.beta, bias=op.bias)
    else:
        y = x * scale.Pow(-op.beta)
    return [in_order(result, op.order, x.rank) for result in (y, scale)]


@translates("Normalize", widen=True)
def _normalize(g: Builder, op: Any, x: Value) -> Results:
    return x / x.reduce("L2", [op.axis % x.rank], keep=True).Max(1e-12)


@translates("NormalizeL1", widen=True)
def _normalize_l1(g: Builder, op: Any, x: Value) -> Results:
    norm = x.reduce("L1", [op.axis % x.rank], keep=True)
    return x / norm.Equal(0).where(1, norm)


@translates("Softmax")
def _softmax(g: Builder, op: Any, x: Value) -> Results:
    """Caffe2 normalizes over all the axes from `axis` on; ONNX over one."""
    if len(x.shape[op.axis :]) == 1:
        return x.Softmax(axis=-1)
    return x.matrix(op.axis).Softmax(axis=-1).reshape(x.dims())
