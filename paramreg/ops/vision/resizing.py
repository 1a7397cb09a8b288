"""Resizing images."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import require_room
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.nn.standardize import widened
from paramreg.ops.shapes import Tensor, require, require_float, require_rank, same_dim, same_shape
from paramreg.ops.vision.geometry import Spatial


class _Resize(Spatial):
    checks_values = True

    height_scale: float = 1.0
    width_scale: float = 1.0

    def setup(self) -> None:
        self.factors(None)

    def factors(self, scales: Array | None) -> Array:
        """The scales of height and width, in single precision as Caffe2 rounds with it."""
        given = (self.height_scale, self.width_scale) if scales is None else scales.ravel().tolist()
        if not all(1e-30 < scale < 2**31 for scale in given):
            raise ParamregError(f"the scales must be positive and below 2^31, not {tuple(given)}")
        return np.array(given, np.float32)

    def output(self, x: Tensor, scales: Tensor | None) -> Tensor:
        """The type of Y."""
        require_rank(x, "X", 4)
        batch, channels, sizes = self.split(x.shape)
        if scales is None:
            sizes = tuple(n and _scaled(n, scale) for n, scale in zip(sizes, self.factors(None)))
        else:
            require(scales.shape in ((2,), (None,)), "scales must hold a height and a width scale")
            require_float(scales)
            sizes = (None, None)
        return Tensor(self.join(batch, channels, sizes), x.dtype)


class _Forward(_Resize):
    inputs = "X scales:computed?"

    def infer(self, x: Tensor, scales: Tensor | None = None) -> Tensor:
        return self.output(x, scales)

    def gradient(self, g: Backward) -> Gradients:
        return [g.add(f"{type(self).__name__}Gradient", [g.grad(), *g.inputs], **g.args)]


def _scaled(size: int, scale: np.float32) -> int:
    return int(np.float32(size) * scale)


def _repeats(size: int, scale: np.float32) -> Array:
    """How many outputs each input along an axis is the nearest to."""
    sources = (np.arange(_scaled(size, scale), dtype=np.float32) / scale).astype(np.intp)
    return np.bincount(np.minimum(sources, size - 1), minlength=size)


def _memory_order(x: Array) -> list[int]:
    """The axes of `x`, from the outermost in memory to the innermost."""
    return sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))


@register_op
class ResizeNearest(_Forward):
    """Scales height and width by repeating or dropping pixels. `scales` overrides the arguments."""

    def run(self, x: Array, scales: Array | None = None) -> Array:
        x, factors = self.channels_first(x), self.factors(scales)
        require_room("the resized image", int(x.nbytes * factors.prod(dtype=float)))
        order = _memory_order(x)
        y = x.transpose(order)
        for axis in (3, 2):
            repeats = _repeats(x.shape[axis], factors[axis - 2])
            y = y.take(np.arange(len(repeats)).repeat(repeats), order.index(axis))
        return self.in_order(y.transpose(np.argsort(order)))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for order in ("NCHW", "NHWC"):
            x = draw.floats(*draw.shape(4))
            height, width = draw.floats(2, low=0.5, high=3).tolist()
            yield case(x, height_scale=2.0, width_scale=2.0, order=order)
            yield case(x, height_scale=height, width_scale=width, order=order)
            yield case(x, draw.floats(2, low=0.5, high=3), order=order)


class _ResizeGradient(_Resize):
    inputs = "dY X scales:computed?"
    outputs = "dX"

    def infer(self, dy: Tensor, x: Tensor, scales: Tensor | None = None) -> Tensor:
        require_rank(dy, "dY", 4)
        for pair in zip(dy.shape, self.output(x, scales).shape):
            same_dim("the sizes of dY and Y", *pair)
        return Tensor(x.shape, require_float(dy, x))

    def gradient(self, g: Backward) -> Gradients:
        forward = type(self).__name__.removesuffix("Gradient")
        return [g.add(forward, [g.grad(), *g.inputs[2:]], **g.args)]


@register_op
class ResizeNearestGradient(_ResizeGradient):
    """The gradient of ResizeNearest."""

    def run(self, dy: Array, x: Array, scales: Array | None = None) -> Array:
        dy, x = self.channels_first(dy), self.channels_first(x)
        for axis, scale in enumerate(self.factors(scales), 2):
            repeats = _repeats(x.shape[axis], scale)
            same_dim("the sizes of dY and Y", dy.shape[axis], int(repeats.sum()))
            dx = np.zeros_like(dy, shape=(*dy.shape[:axis], len(repeats), *dy.shape[axis + 1 :]))
            sums, lines = dx.swapaxes(0, axis), dy.swapaxes(0, axis)
            starts, most = repeats.cumsum() - repeats, repeats.max(initial=0)
            for copy in range(most):
                if repeats.min() == most:
                    sums += lines[copy::most]
                else:
                    sums[repeats > copy] += lines[starts[repeats > copy] + copy]
            dy = dx
        return self.in_order(dy)


class _Bilinear(_Resize):
    order: Literal["NCHW"] = "NCHW"


def _neighbors(size: int, resized: int, like: Array) -> tuple[Array, Array, Array]:
    """For each output along an axis: the inputs before and after it, and the latter's share."""
    places = np.linspace(0, size - 1, resized)
    before = places.astype(np.intp)
    return before, np.minimum(before + 1, size - 1), (places - before).astype(like.dtype)


@register_op
class UpsampleBilinear(_Bilinear, _Forward):
    """Scales height and width by linear interpolation, with the corner pixels aligned."""

    def infer(self, x: Tensor, scales: Tensor | None = None) -> Tensor:
        require_float(x)
        return self.output(x, scales)

    @widened
    def run(self, x: Array, scales: Array | None = None) -> Array:
        factors = self.factors(scales)
        require_room("the resized image", int(x.nbytes * factors.prod(dtype=float)))
        for axis in (3, 2):
            size = x.shape[axis]
            before, after, share = _neighbors(size, _scaled(size, factors[axis - 2]), x)
            share = share[:, None] if axis == 2 else share
            x, rest = x.take(before, axis), x.take(after, axis)
            x *= 1 - share
            rest *= share
            x += rest
        return x

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x = draw.floats(*draw.shape(4))
        height, width = draw.floats(2, low=0.5, high=3).tolist()
        yield case(x, height_scale=2.0, width_scale=2.0)
        yield case(x, height_scale=height, width_scale=width)
        yield case(x, draw.floats(2, low=0.5, high=3))
        yield case(draw.floats(2, 2, 1, 3), height_scale=3.0, width_scale=0.5)


@register_op
class UpsampleBilinearGradient(_Bilinear, _ResizeGradient):
    """The gradient of UpsampleBilinear."""

    @widened
    def run(self, dy: Array, x: Array, scales: Array | None = None) -> Any:
        matrices = []
        for size, resized, scale in zip(x.shape[2:], dy.shape[2:], self.factors(scales)):
            same_dim("the sizes of dY and Y", resized, _scaled(size, scale))
            before, after, share = _neighbors(size, resized, dy)
            weights, outputs = np.zeros((resized, size), dy.dtype), np.arange(resized)
            weights[outputs, after] = share
            weights[outputs, before] += 1 - share
            matrices.append(weights)
        return matrices[0].T @ dy @ matrices[1]


class _Upsample(KeepsDtype):
    scale: int = 2

    def setup(self) -> None:
        require(self.scale > 0, f"scale must be at least 1, not {self.scale}")

    def output(self, x: Tensor) -> Tensor:
        """The type of Y."""
        require_rank(x, "X", 3, 4)
        return Tensor((*x.shape[:-2], *(n and n * self.scale for n in x.shape[-2:])), x.dtype)


@register_op
class UpsampleNearest(_Upsample):
    """Repeats each pixel `scale` times along the last two axes.

    Caffe2 has it in its Detectron library.
    """

    def infer(self, x: Tensor) -> Tensor:
        return self.output(x)

    def run(self, x: Array) -> Array:
        require_room("the resized image", x.nbytes * self.scale**2)
        return x.repeat(self.scale, -1).repeat(self.scale, -2)

    def gradient(self, g: Backward) -> Gradients:
        return [g.UpsampleNearestGradient([g.inputs[0], g.grad()], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape(4)), caffe2="nothing")
        yield case(draw.floats(*draw.shape(3)), scale=draw.dim(1, 3), caffe2="nothing")


@register_op
class UpsampleNearestGradient(_Upsample):
    """The gradient of UpsampleNearest."""

    inputs = "X dY"
    outputs = "dX"

    def infer(self, x: Tensor, dy: Tensor) -> Tensor:
        same_shape(self.output(x).shape, dy.shape)
        return Tensor(x.shape, require_float(x, dy))

    def run(self, x: Array, dy: Array) -> Any:
        *leading, height, width = x.shape
        rows = dy.reshape(*leading, height, self.scale, width * self.scale).sum(-2)
        return rows.reshape(*x.shape, self.scale) @ np.ones(self.scale, dy.dtype)

    def gradient(self, g: Backward) -> Gradients:
        return [None, g.UpsampleNearest([g.grad()], **g.args)]
