"""Max, average and Lp pooling. Kernels work on slices, pad nothing, and keep the memory order."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg import kernels
from paramreg.errors import ParamregError
from paramreg.graph import Array, Shape
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require, require_float, same_shape
from paramreg.ops.vision.geometry import Axis, Sliding, register_ranks


def _taps(axis: Axis, size: int) -> tuple[tuple[slice, slice], ...]:
    """For each place in the window: the outputs for which it is no padding, and their inputs."""
    taps, steps = [], axis.steps(size)
    lowest = max(-axis.head, -(steps - 1) * axis.stride)
    for offset in range(lowest, min(axis.kernel - axis.head, size)):
        first = max(-(offset // axis.stride), 0)
        last = min((size - 1 - offset) // axis.stride, steps - 1)
        if first <= last:
            inputs = slice(
                first * axis.stride + offset, last * axis.stride + offset + 1, axis.stride
            )
            taps.append((slice(first, last + 1), inputs))
    return tuple(taps)


def _sizes(x: Array, axes: Sequence[Axis]) -> list[int]:
    return [axis.steps(size) for axis, size in zip(axes, x.shape[2:])]


def _window(axes: Sequence[Axis]) -> kernels.Window:
    return tuple([number for axis in axes for number in (axis.kernel, axis.stride, axis.head)])


def _resized(x: Array, position: int, size: int) -> Array:
    """An empty array like `x`, memory order included, but for the size of one axis."""
    return np.empty_like(x, shape=(*x.shape[:position], size, *x.shape[position + 1 :]))


def _pool(x: Array, axes: Sequence[Axis], combine: np.ufunc, neutral: float) -> Array:
    """Combine the values of each window, one axis after another."""
    if all(a.head == a.tail == 0 and a.kernel == size for a, size in zip(axes, x.shape[2:])):
        return np.asarray(combine.reduce(x, axis=tuple(range(2, x.ndim)), keepdims=True))
    for position, axis in enumerate(axes, 2):
        size, before = x.shape[position], (slice(None),) * position
        y = _resized(x, position, axis.steps(size))
        parts = [(y[(*before, to)], x[(*before, at)]) for to, at in _taps(axis, size)]
        parts.sort(key=lambda part: part[0].shape != y.shape)
        if len(parts) > 1 and parts[1][0].shape == y.shape:
            combine(parts.pop(0)[1], parts.pop(0)[1], out=y)
        else:
            y.fill(neutral)
        for target, values in parts:
            combine(target, values, out=target)
        x = y
    return x


def _spread(dy: Array, axes: Sequence[Axis], sizes: Sequence[int]) -> Array:
    """Add each value to all of its window: the transpose of pooling by sums."""
    for position in reversed(range(2, dy.ndim)):
        size, before = sizes[position - 2], (slice(None),) * position
        dx = _resized(dy, position, size)
        dx.fill(0)
        for to, at in _taps(axes[position - 2], size):
            target = dx[(*before, at)]
            target += dy[(*before, to)]
        dy = dx
    return dy


def _ordered_like(x: Array, model: Array) -> Array:
    """`x` in the memory order of `model`, which has its shape."""
    if x.strides == model.strides:
        return x
    copy = np.empty_like(model)
    copy[...] = x
    return copy


class _Pool(Sliding, KeepsDtype):
    global_pooling: bool = False

    def setup(self) -> None:
        super().setup()
        if set(self.dilations) - {1}:
            raise ParamregError(f"pooling has no dilation, but got {self.dilations}")
        if self.global_pooling:
            if any(self.pads):
                raise ParamregError(f"global_pooling takes no pads, but got {self.pads}")
        elif not self.kernels:
            raise ParamregError("needs kernel, kernels, kernel_h and kernel_w, or global_pooling")
        elif any(pad >= kernel for pad, kernel in zip(self.pads, self.kernels * 2)):
            raise ParamregError(f"the pads {self.pads} must be less than the kernel {self.kernels}")

    def spelled(self, name: str, sides: str, default: int | None) -> tuple[int, ...]:
        ignored = self.global_pooling and name != "pad"
        return () if ignored else super().spelled(name, sides, default)

    def axes(self, x_shape: Shape, w_shape: Shape | None = None) -> tuple[Axis, ...]:
        if not self.global_pooling:
            return super().axes(x_shape)
        sizes = self.split(x_shape)[2]
        require(None not in sizes, "the kernel of global_pooling depends on a free dimension")
        return tuple(Axis(size or 0, 1, 1, 0, 0) for size in sizes)

    def output(self, x: Tensor) -> Tensor:
        """The type of Y."""
        self.check_rank(x)
        batch, channels, sizes = self.split(x.shape)
        require(0 not in sizes, "the spatial axes of X must not be empty")
        pooled = [
            1 if self.global_pooling else self.output_size(i, size, self.kernels[i])
            for i, size in enumerate(sizes)
        ]
        return Tensor(self.join(batch, channels, pooled), require_float(x))


class _Forward(_Pool):
    def infer(self, x: Tensor) -> Tensor:
        return self.output(x)

    def gradient(self, g: Backward) -> Gradients:
        kind = f"{type(self).__name__}Gradient"
        return [g.add(kind, [g.inputs[0], g.outputs[0], g.grad()], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        def example(rank: int, **args: Any) -> Case:
            x = draw.floats(*draw.shape(2), *(draw.dim(4, 7) for _ in range(rank)))
            args |= {flag: draw.dim(0, 1) for flag in ("count_include_pad",) if hasattr(cls, flag)}
            return case(np.moveaxis(x, 1, -1) if args.get("order") == "NHWC" else x, **args)

        for order in ("NCHW", "NHWC"):
            for rank in [cls.spatial_rank] if cls.spatial_rank else [1, 2, 3]:
                sizes, strides = ([draw.dim(1, 3) for _ in range(rank)] for _ in range(2))
                pads = [draw.dim(0, kernel - 1) for kernel in sizes * 2]
                yield example(rank, kernels=sizes, strides=strides, pads=pads, order=order)
                yield example(rank, global_pooling=1, order=order)
            if cls.spatial_rank is None:
                yield example(2, kernel=2, stride=2, order=order)
                yield example(2, kernel=3, stride=2, pad=draw.dim(0, 1), legacy_pad=3, order=order)
                yield example(2, kernel_h=3, kernel_w=2, stride=2, legacy_pad=2, order=order)
                yield example(2, kernel=3, stride_h=1, stride_w=2, legacy_pad=1, order=order)


class _Backward(_Pool):
    inputs = "X Y dY"
    outputs = "dX"

    def infer(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        same_shape(self.output(x).shape, y.shape, dy.shape)
        return Tensor(x.shape, require_float(x, y, dy))


class _Max(_Pool):
    first_only: bool = False


@register_op
class MaxPool(_Max, _Forward):
    """The largest value of each window.

    As in Caffe2, every value that ties for it gets the window's whole gradient. With
    `first_only`, which Caffe2 ignores, only the first one does, as in PyTorch.
    """

    def run(self, x: Array) -> Array:
        axes, x = self.axes(x.shape), self.channels_first(x)
        y = None if self.global_pooling else kernels.max_pool(x, _sizes(x, axes), _window(axes))
        return self.in_order(_pool(x, axes, np.maximum, -np.inf) if y is None else y)


@register_op
class MaxPoolGradient(_Max, _Backward):
    """The gradient of MaxPool."""

    def run(self, x: Array, y: Array, dy: Array) -> Array:
        axes = self.axes(x.shape)
        x, y, dy = map(self.channels_first, (x, y, dy))
        pooled = (*x.shape[:2], *_sizes(x, axes))
        require(y.shape == dy.shape == pooled, "Y and dY must have the shape of the pooled X")
        dx = None if self.first_only else kernels.max_pool_gradient(x, y, dy, _window(axes))
        if dx is not None:
            return self.in_order(dx)
        dy, dx = _ordered_like(dy, y), np.zeros_like(x)
        if self.first_only:
            dy = dy.copy("K")
        overlapping = any(axis.stride < axis.kernel for axis in axes)
        for taps in itertools.product(*map(_taps, axes, x.shape[2:])):
            to, at = ((..., *slices) for slices in zip(*taps))
            target, left = dx[at], dy[to]
            share = np.multiply(x[at] == y[to], left, out=None if overlapping else target)
            if overlapping:
                target += share
            if self.first_only:
                left -= share
        return self.in_order(dx)


class _Average(_Pool):
    count_include_pad: bool = False

    def counts(self, x: Array, axes: Sequence[Axis]) -> Array:
        """How many values each window of the NCHW array `x` averages, in float32 or wider."""
        dtype = np.float32 if x.itemsize < 4 else x.dtype
        if self.count_include_pad or not any(axis.head or axis.tail for axis in axes):
            return np.array(math.prod(axis.kernel for axis in axes), dtype)
        return _pool(np.ones((1, 1, *x.shape[2:]), dtype), axes, np.add, 0)


@register_op
class AveragePool(_Average, _Forward):
    """The mean of each window. Padding is left out of it, unless `count_include_pad` is set."""

    def run(self, x: Array) -> Array:
        axes, x = self.axes(x.shape), self.channels_first(x)
        counts = self.counts(x, axes)
        y = _pool(x.astype(counts.dtype, copy=False), axes, np.add, 0)
        y /= counts
        return self.in_order(y.astype(x.dtype, copy=False))


@register_op
class AveragePoolGradient(_Average, _Backward):
    """The gradient of AveragePool."""

    def run(self, x: Array, y: Array, dy: Array) -> Array:
        axes = self.axes(x.shape)
        x, y, dy = map(self.channels_first, (x, y, dy))
        counts = self.counts(x, axes)
        shares = np.divide(dy, counts, out=np.empty_like(y, counts.dtype), dtype=counts.dtype)
        if not self.global_pooling:
            return self.in_order(_spread(shares, axes, x.shape[2:]).astype(x.dtype, copy=False))
        dx = np.empty_like(x)
        dx[...] = shares
        return self.in_order(dx)

    def gradient(self, g: Backward) -> Gradients:
        return [None, None, g.AveragePool([g.grad()], **g.args)]


class _Lp(_Pool):
    spatial_rank = 2
    p: float = 2.0

    def setup(self) -> None:
        super().setup()
        require(0 < self.p < math.inf, f"p must be positive and finite, not {self.p}")

    def powers(self, x: Array, exponent: float) -> Array:
        """|x| to a power, or 0 where x is 0. They are NCHW, and float64 against overflow."""
        sizes: Array = np.abs(self.channels_first(x), dtype=np.float64)
        if exponent > 0:
            sizes **= exponent
        else:
            np.power(sizes, exponent, out=sizes, where=sizes != 0)
        return sizes


@register_op
class LpPool(_Lp, _Forward):
    """The `p`-norm of each window."""

    def run(self, x: Array) -> Array:
        y = _pool(self.powers(x, self.p), self.axes(x.shape), np.add, 0)
        y **= 1 / self.p
        return self.in_order(y.astype(x.dtype, copy=False))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for example in super().examples(draw):
            yield example
            yield case(*example.inputs, p=draw.choice([1.0, 1.5, 3.0]), **example.args)


@register_op
class LpPoolGradient(_Lp, _Backward):
    """The gradient of LpPool, which is 0 where X is."""

    def run(self, x: Array, y: Array, dy: Array) -> Array:
        shares = self.powers(y, 1 - self.p)
        shares *= self.channels_first(dy)
        dx = _spread(shares, self.axes(x.shape), self.split(x.shape)[2])
        dx *= np.copysign(self.powers(x, self.p - 1), self.channels_first(x))
        return self.in_order(dx.astype(x.dtype, copy=False))


register_ranks(MaxPool, MaxPoolGradient)
register_ranks(AveragePool, AveragePoolGradient)
