"""Image layouts, padding and resizing."""

from collections.abc import Sequence
from typing import Any

from paramreg.arrays import FLOAT32, INT64
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.table import Results, formulas, translates


def _moved(x: Value, order: Sequence[int]) -> Value:
    return x.Transpose(perm=order).shaped(tuple([x.shape[axis] for axis in order]))


def channels_first(x: Value, order: str) -> Value:
    """A tensor in `order`, laid out as ONNX's image operators take it."""
    return x if order == "NCHW" else _moved(x, [0, x.rank - 1, *range(1, x.rank - 1)])


def in_order(y: Value, order: str, rank: int) -> Value:
    """The inverse of `channels_first`."""
    return y if order == "NCHW" else y.Transpose(perm=[0, *range(2, rank), 1])


formulas(
    {
        "NHWC2NCHW": lambda op, x: channels_first(x, "NHWC"),
        "NCHW2NHWC": lambda op, x: in_order(x, "NHWC", x.rank),
        "UpsampleNearest": lambda op, x: _repeated(x, [*[1] * (x.rank - 2), op.scale, op.scale]),
    }
)


def _spatial_axes(op: Any) -> list[int]:
    return [2, 3] if op.order == "NCHW" else [1, 2]


@translates("PadImage")
def _pad_image(g: Builder, op: Any, x: Value) -> Results:
    heads, tails = zip(*op.margins)
    return x.Pad([*heads, *tails], op.value, _spatial_axes(op), mode=op.mode)


def _repeated(x: Value, factors: Sequence[float]) -> Value:
    """`x` with each element repeated a whole number of times along each axis."""
    scales = x.g.constant(factors, FLOAT32)
    return x.Resize(None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@translates("ResizeNearest")
def _resize(g: Builder, op: Any, x: Value, scales: Value | None = None) -> Results:
    """Resize serves whole factors. For the others, runtimes round differently from Caffe2."""
    stated = op.factors(None)
    if scales is None and not (stated % 1).any():
        return in_order(_repeated(channels_first(x, op.order), [1, 1, *stated]), op.order, 4)
    y, factors = x, g.constant(stated, FLOAT32) if scales is None else scales.cast(FLOAT32)
    for position, axis in enumerate(_spatial_axes(op)):
        size, factor = x.dim(axis), factors.Gather([position])
        sources = g.arange(size.cast(FLOAT32) * factor).cast(FLOAT32) / factor
        y = y.Gather(sources.cast(INT64).Min(size - 1), axis=axis)
    return y


@translates("UpsampleBilinear", widen=True)
def _upsample_bilinear(g: Builder, op: Any, x: Value, scales: Value | None = None) -> Results:
    """Resize is given sizes, as it would align the corners by the unrounded ones otherwise."""
    factors = g.constant(op.factors(None), FLOAT32) if scales is None else scales.cast(FLOAT32)
    sizes = g.vector(x.dims(0, 2), (x.dims(2).cast(FLOAT32) * factors).cast(INT64))
    return x.Resize(
        None, None, sizes, mode="linear", coordinate_transformation_mode="align_corners"
    )


@translates("ChannelShuffle")
def _shuffle(g: Builder, op: Any, x: Value) -> Results:
    axis = 1 if op.order == "NCHW" else x.rank - 1
    order = g.arange(x.dim(axis)).reshape(op.group, -1).Transpose().flat()
    return x.Gather(order, axis=axis)
