"""Convolution and pooling, with Caffe2's legacy padding."""

import math
from collections.abc import Sequence
from typing import Any

from paramreg.errors import ParamregError
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.images import channels_first, in_order
from paramreg.formats.onnx.translators.table import Results, family, translates
from paramreg.formats.translation import with_ranks
from paramreg.ops.vision.geometry import ROUND_UP, SAME, Axis


def _axis(op: Any, i: int, size: int | None, kernel: int) -> Axis:
    """One spatial axis. Its pads are right for every size, unless `_pads_vary`."""
    axis: Axis = op.axis(i, kernel if size is None else size, kernel)
    return axis.rounded_up() if size is None and op.legacy_pad == ROUND_UP else axis


def _pads_vary(op: Any, x: Value, axes: Sequence[Axis]) -> bool:
    strided = [size is None and axis.stride > 1 for size, axis in zip(x.shape[2:], axes)]
    return op.legacy_pad == SAME and any(strided)


def _pads(axes: Sequence[Axis]) -> list[int]:
    return [axis.head for axis in axes] + [axis.tail for axis in axes]


def _padding_attributes(op: Any, x: Value, axes: Sequence[Axis]) -> dict[str, Any] | None:
    """The attributes that pad as Caffe2 does, or None if that takes a Pad node."""
    if _pads_vary(op, x, axes):
        is_plain = all(axis.dilation == 1 and axis.stride <= axis.kernel for axis in axes)
        return {"auto_pad": "SAME_UPPER"} if is_plain else None
    fits = all(0 <= pad < axis.span for axis in axes for pad in (axis.head, axis.tail))
    return {"pads": _pads(axes)} if fits else None


def _padded(op: Any, x: Value, axes: Sequence[Axis], fill: float) -> Value:
    pads = x.g.vector(*_pads(axes))
    if _pads_vary(op, x, axes):
        sizes, strides = x.dims(2), [axis.stride for axis in axes]
        total = (sizes - 1) / strides * strides + [axis.span for axis in axes] - sizes
        heads = total / 2
        pads = x.g.vector(heads, (total - heads).Max(0))
    return x.Pad(pads, fill, list(range(2, x.rank)))


def _window(axes: Sequence[Axis]) -> dict[str, Any]:
    return {"kernel_shape": [a.kernel for a in axes], "strides": [a.stride for a in axes]}


def _kernels(op: Any, w: Value) -> Sequence[Any]:
    kernels = op.kernels or w.shape[2:]
    if None in kernels:
        raise ParamregError("ONNX needs the size of the kernel, which is free")
    return kernels


@translates(with_ranks("Conv"))
def _conv(g: Builder, op: Any, x: Value, w: Value, *bias: Value) -> Results:
    x, w = channels_first(x, op.order), channels_first(w, op.order)
    axes = [_axis(op, i, *pair) for i, pair in enumerate(zip(x.shape[2:], _kernels(op, w)))]
    padding = _padding_attributes(op, x, axes)
    source = x if padding else _padded(op, x, axes, 0)
    dilations = [axis.dilation for axis in axes]
    y = source.Conv(w, *bias, group=op.group, dilations=dilations, **_window(axes), **padding or {})
    return in_order(y, op.order, x.rank)


@translates("ConvTranspose")
def _conv_transpose(g: Builder, op: Any, x: Value, w: Value, *bias: Value) -> Results:
    x, w = channels_first(x, op.order), channels_first(w, op.order)
    axes = [op.stated_axis(i, kernel) for i, kernel in enumerate(_kernels(op, w))]
    window = {"group": op.group, **_window(axes)}
    if all(adj < axis.stride for adj, axis in zip(op.adjs, axes)):
        y = x.ConvTranspose(w, *bias, pads=_pads(axes), output_padding=op.adjs or None, **window)
    else:  # ONNX wants output_padding below the stride, so the margins are cut and added by Pad.
        margins = [-axis.head for axis in axes] + [n - axis.tail for n, axis in zip(op.adjs, axes)]
        y = x.ConvTranspose(w, **window).Pad(margins, 0, list(range(2, x.rank)))
        y = y + bias[0].unsqueeze(range(1, x.rank - 1)) if bias else y
    return in_order(y, op.order, x.rank)


@family({with_ranks("MaxPool"): "MaxPool", with_ranks("AveragePool"): "AveragePool"})
def _pool(kind: str, g: Builder, op: Any, x: Value) -> Results:
    x = channels_first(x, op.order)
    if op.global_pooling:
        return in_order(g.node(f"Global{kind}", x), op.order, x.rank)
    axes = [_axis(op, i, *pair) for i, pair in enumerate(zip(x.shape[2:], op.kernels))]
    return in_order((_maxima if kind == "MaxPool" else _averages)(op, x, axes), op.order, x.rank)


@translates("LpPool", widen=True)
def _lp_pool(g: Builder, op: Any, x: Value) -> Results:
    """ONNX's own LpPool takes only whole powers."""
    x = channels_first(x, op.order)
    powers = x.Abs().Pow(op.p).shaped(x.shape)
    if op.global_pooling:
        sums = powers.reduce("Sum", [2, 3], keep=True)
    else:
        axes = [_axis(op, i, *pair) for i, pair in enumerate(zip(x.shape[2:], op.kernels))]
        sums = _padded(op, powers, axes, 0).AveragePool(**_window(axes)) * math.prod(op.kernels)
    return in_order(sums.Pow(1 / op.p), op.order, x.rank)


def _maxima(op: Any, x: Value, axes: Sequence[Axis]) -> Value:
    if padding := _padding_attributes(op, x, axes):
        return x.MaxPool(**_window(axes), **padding)
    return _padded(op, x, axes, -math.inf).MaxPool(**_window(axes))


def _averages(op: Any, x: Value, axes: Sequence[Axis]) -> Value:
    if padding := _padding_attributes(op, x, axes):
        return x.AveragePool(
            count_include_pad=int(op.count_include_pad), **_window(axes), **padding
        )
    y = _padded(op, x, axes, 0).AveragePool(**_window(axes))
    if op.count_include_pad:
        return y
    ones = x.g.full(x.g.vector(1, 1, x.dims(2)), 1, x.dtype).shaped((1, 1, *x.shape[2:]))
    return y / _padded(op, ones, axes, 0).AveragePool(**_window(axes))
