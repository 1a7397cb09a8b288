"""Convolution, pooling, padding and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paramreg.formats.translation import with_ranks
from paramreg.ops.arguments import Ints
from paramreg.ops.vision.geometry import ROUND_UP, SAME, Axis
from paramreg.torch.source import Node, Numbers, callable_in_source, formulas, translates, writes
from paramreg.torch.translators.layout import channels_first, in_order, trailed

formulas({"NHWC2NCHW": "{0}.movedim(-1, 1)", "NCHW2NHWC": "{0}.movedim(1, -1)"})


def _axes(
    x: Tensor, kernels: Ints, strides: Ints, pads: Ints, legacy_pad: int, dilations: Ints = ()
) -> list[Axis]:
    """How the window slides along each spatial axis of X, which has its channels first."""
    n = len(kernels)
    ones, pads = (1,) * n, pads or (0,) * 2 * n
    settings = zip(kernels, strides or ones, dilations or ones, pads[:n], pads[n:])
    axes = [Axis(*setting) for setting in settings]
    if legacy_pad == SAME:
        return [axis.same(size) for axis, size in zip(axes, x.shape[2:])]
    return [axis.rounded_up() for axis in axes] if legacy_pad == ROUND_UP else axes


def _padded(x: Tensor, axes: Sequence[Axis], value: float = 0.0) -> Tensor:
    return F.pad(x, [pad for a in reversed(axes) for pad in (a.head, a.tail)], value=value)


def _is_plain(axes: Sequence[Axis], legacy_pad: int) -> bool:
    """Whether PyTorch's functions can pad by themselves. Asking that of SAME would fix sizes."""
    return legacy_pad != SAME and all(a.head == a.tail and 2 * a.head <= a.span for a in axes)


def _function(name: str, x: Tensor) -> Any:
    return getattr(F, f"{name}{x.ndim - 2}d")


@writes(with_ranks("Conv"))
def _conv(node: Node) -> str:
    """Where PyTorch's own function will do, the source says so."""
    op, n = node.op, len(node.inputs[1].type.shape or ()) - 2
    if not 1 <= n <= 3 or op.order != "NCHW" or op.legacy_pad or op.pads[:n] != op.pads[n:]:
        return node.call(conv)
    settings = {
        "stride": (op.strides, 1),
        "padding": (op.pads[:n], 0),
        "dilation": (op.dilations, 1),
    }
    arguments = [x.tensor for x in node.inputs]
    arguments += [
        f"{name}={given}" for name, (given, usual) in settings.items() if {*given} - {usual}
    ]
    arguments += [f"groups={op.group}"] if op.group > 1 else []
    return f"F.conv{n}d({', '.join(arguments)})"


@callable_in_source
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    legacy_pad: int = 0,
    group: int = 1,
    order: str = "NCHW",
) -> Tensor:
    x, w = channels_first(x, order), channels_first(w, order)
    axes = _axes(x, w.shape[2:], strides, pads, legacy_pad, dilations)
    x, heads = (x, pads[: len(axes)]) if _is_plain(axes, legacy_pad) else (_padded(x, axes), ())
    y = _function("conv", x)(x, w, b, strides or 1, heads or 0, dilations or 1, group)
    return in_order(y, order)


@translates("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Ints = (),
    pads: Ints = (),
    adjs: Ints = (),
    group: int = 1,
    order: str = "NCHW",
) -> Tensor:
    x, w = channels_first(x, order), channels_first(w, order)
    axes, adjs = _axes(x, w.shape[2:], strides, pads, 0), adjs or (0,) * (x.ndim - 2)
    function = _function("conv_transpose", x)
    if all(a.head == a.tail and adj < a.stride for a, adj in zip(axes, adjs)):
        return in_order(function(x, w, b, strides or 1, pads[: len(axes)] or 0, adjs, group), order)
    margins = [a._replace(head=-a.head, tail=adj - a.tail) for a, adj in zip(axes, adjs)]
    y = _padded(function(x, w, None, strides or 1, groups=group), margins)
    return in_order(y if b is None else y + trailed(b, x.ndim - 1), order)


@translates(with_ranks("MaxPool"))
def max_pool(
    x: Tensor,
    *,
    kernels: Ints = (),
    strides: Ints = (),
    pads: Ints = (),
    legacy_pad: int = 0,
    order: str = "NCHW",
) -> Tensor:
    """Without `kernels`, the window is the whole image."""
    x = channels_first(x, order)
    if not kernels:
        return in_order(trailed(x.flatten(2).max(2).values, x.ndim), order)
    axes = _axes(x, kernels, strides, pads, legacy_pad)
    is_plain = _is_plain(axes, legacy_pad)
    x, heads = (x, pads[: len(axes)]) if is_plain else (_padded(x, axes, -math.inf), ())
    return in_order(_function("max_pool", x)(x, kernels, strides or 1, heads or 0), order)


@translates(with_ranks("AveragePool"))
def avg_pool(
    x: Tensor,
    *,
    kernels: Ints = (),
    strides: Ints = (),
    pads: Ints = (),
    legacy_pad: int = 0,
    count_include_pad: bool = False,
    order: str = "NCHW",
) -> Tensor:
    """Without `kernels`, the window is the whole image."""
    x = channels_first(x, order)
    if not kernels:
        return in_order(x.mean(list(range(2, x.ndim)), keepdim=True), order)
    axes, pool = _axes(x, kernels, strides, pads, legacy_pad), _function("avg_pool", x)
    if _is_plain(axes, legacy_pad) and x.ndim < 5:  # In 3-D it refuses an X below the kernel.
        y = pool(x, kernels, strides or 1, pads[: len(axes)] or 0, False, count_include_pad)
    else:
        y = pool(_padded(x, axes), kernels, strides or 1)
        if not count_include_pad:
            y = y / pool(_padded(x.new_ones(1, 1, *x.shape[2:]), axes), kernels, strides or 1)
    return in_order(y, order)


@translates("LpPool")
def lp_pool(
    x: Tensor,
    *,
    p: float = 2.0,
    kernels: Ints = (),
    strides: Ints = (),
    pads: Ints = (),
    legacy_pad: int = 0,
    order: str = "NCHW",
) -> Tensor:
    windows = channels_first(x, order)
    if kernels:
        axes = _axes(windows, kernels, strides, pads, legacy_pad)
        windows = _padded(windows, axes)
        for position, axis in enumerate(axes, 2):
            windows = windows.unfold(position, axis.kernel, axis.stride)
    norms = torch.linalg.vector_norm(windows, p, (-2, -1), keepdim=True)
    return in_order(norms[..., 0, 0] if kernels else norms, order)


@translates("PadImage")
def pad_image(
    x: Tensor, *, pads: Ints, mode: str = "constant", value: float = 0.0, order: str = "NCHW"
) -> Tensor:
    x, (top, left, bottom, right) = channels_first(x, order), pads or (0, 0, 0, 0)
    mode, fill = mode.replace("edge", "replicate"), value if mode == "constant" else None
    return in_order(F.pad(x, (left, right, top, bottom), mode, fill), order)


def _scaled(size: int, scale: float) -> int:
    """Caffe2 multiplies in single precision, which reaches whole numbers that double misses."""
    if scale % 1 == 0:
        return size * int(scale)
    exact = size * scale
    if scale * 256 % 1 == 0:
        return math.floor(exact)
    return math.floor(exact + 2.0 ** (math.ceil(math.log2(exact + 2**-30)) - 25))


def _factors(node: Node) -> Sequence[float]:
    return () if node.inputs[1:] else tuple(node.op.factors(None).tolist())


@translates("ResizeNearest", factors=_factors)
def resize_nearest(
    x: Tensor, scales: Numbers | None = None, *, factors: Sequence[float] = (), order: str = "NCHW"
) -> Tensor:
    x, factors = channels_first(x, order), scales or factors
    if all(factor in (1, 2, 4, 8) for factor in factors):  # For others PyTorch rounds differently.
        return in_order(F.interpolate(x, list(map(_scaled, x.shape[2:], factors))), order)
    for axis, factor in enumerate(factors, 2):
        places = torch.arange(_scaled(x.shape[axis], factor), device=x.device).float()
        sources = places / torch.full_like(places, factor)  # A GPU would invert a plain number.
        x = x.index_select(axis, sources.long().clamp(max=x.shape[axis] - 1))
    return in_order(x, order)


@translates("UpsampleNearest")
def upsample_nearest(x: Tensor, *, scale: int) -> Tensor:
    return x.repeat_interleave(scale, -1).repeat_interleave(scale, -2)


@translates("UpsampleBilinear", factors=_factors)
def upsample_bilinear(
    x: Tensor, scales: Numbers | None = None, *, factors: Sequence[float] = ()
) -> Tensor:
    sizes = list(map(_scaled, x.shape[2:], scales or factors))
    y: Tensor = F.interpolate(x, sizes, mode="bilinear", align_corners=True)
    return y


@translates("ChannelShuffle")
def channel_shuffle(x: Tensor, *, group: int, order: str = "NCHW") -> Tensor:
    groups = torch.unflatten(channels_first(x, order), 1, (group, -1))
    return in_order(groups.transpose(1, 2).flatten(1, 2), order)
