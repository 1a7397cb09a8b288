"""Padding, resizing and rearranging images."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array, Dim
from paramreg.graph.types import require_memory
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.geometry import Padded, Spatial
from paramreg.ops.shapes import Tensor, require, require_float, require_rank, same_dim


class _Pad(Padded):
    mode: Literal["constant", "reflect", "edge"] = "constant"
    value: float = 0.0
    legacy_pad: Literal[0] = 0

    def setup(self) -> None:
        super().setup()
        pads = self.pads or (0, 0, 0, 0)
        if len(pads) != 4:
            raise ParamregError(f"pads must list top, left, bottom and right, not {pads}")
        self.margins = (pads[0::2], pads[1::2])

    def grown(self, x: Tensor, sign: int) -> Tensor:
        """The type of `x` with the margins added or taken away."""
        require_rank(x, "the image", 4)
        batch, channels, sizes = self.split(x.shape)
        changed: list[Dim] = []
        for size, margin in zip(sizes, self.margins):
            changed.append(None if size is None else size + sign * sum(margin))
            if size is not None:
                inner = min(size, size + sign * sum(margin))
                least = {"constant": 0, "edge": 1, "reflect": max(margin) + 1}[self.mode]
                require(
                    inner >= least,
                    f"{self.mode} padding by {margin} needs a size of {least} or more, not {inner}",
                )
        return Tensor(self.join(batch, channels, changed), x.dtype)

    def borders(self, y: Array) -> Iterator[tuple[Array, Array]]:
        """Each margin of the padded NCHW array `y`, with the part of `y` that it repeats."""
        for position, (head, tail) in enumerate(self.margins, 2):
            lines = y.swapaxes(0, position)
            for side, width in ((lines, head), (lines[::-1], tail)):
                source = (
                    side[2 * width : width : -1] if self.mode == "reflect" else side[width:][:1]
                )
                yield side[:width], source

    def interior(self, y: Array) -> Array:
        """The padded NCHW array `y` without its margins."""
        (top, bottom), (left, right) = self.margins
        return y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right]


@register_op
class PadImage(_Pad):
    """Pads height and width with `value`, with a reflection, or with the edge."""

    def infer(self, x: Tensor) -> Tensor:
        return self.grown(x, 1)

    def run(self, x: Array) -> Array:
        x = self.channels_first(x)
        sizes = [size + sum(margin) for size, margin in zip(x.shape[2:], self.margins)]
        y = np.empty_like(x, shape=(*x.shape[:2], *sizes))
        self.interior(y)[...] = x
        for margin, source in self.borders(y):
            margin[...] = self.value if self.mode == "constant" else source
        return self.in_order(y)

    def gradient(self, g: Backward) -> Gradients:
        return [g.PadImageGradient([g.grad()], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for order in ("NCHW", "NHWC"):
            for mode in ("constant", "reflect", "edge"):
                x = draw.floats(2, *(draw.dim(3, 5) for _ in range(3)))
                pads = [draw.dim(0, 2) for _ in range(4)]
                yield case(x, pads=pads, mode=mode, value=1.5, order=order)
        yield case(draw.floats(*draw.shape(4)), pad=1)
        yield case(draw.floats(*draw.shape(4)), pad_t=0, pad_l=5, pad_b=1, pad_r=2, mode="edge")


@register_op
class PadImageGradient(_Pad):
    """The gradient of PadImage."""

    inputs = "dY"
    outputs = "dX"

    def infer(self, dy: Tensor) -> Tensor:
        require_float(dy)
        return self.grown(dy, -1)

    def run(self, dy: Array) -> Array:
        dy = self.channels_first(dy)
        if self.mode != "constant":
            dy = dy.copy("K")
            for margin, source in self.borders(dy):
                source += margin if self.mode == "reflect" else margin.sum(0)
        return self.in_order(self.interior(dy))

    def gradient(self, g: Backward) -> Gradients:
        return [g.PadImage([g.grad()], **{**g.args, "value": 0.0})]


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
class ResizeNearest(_Resize):
    """Scales height and width by repeating or dropping pixels. `scales` overrides the arguments."""

    inputs = "X scales:computed?"

    def infer(self, x: Tensor, scales: Tensor | None = None) -> Tensor:
        return self.output(x, scales)

    def run(self, x: Array, scales: Array | None = None) -> Array:
        x, factors = self.channels_first(x), self.factors(scales)
        require_memory("the resized image", int(x.nbytes * factors.prod(dtype=float)))
        order = _memory_order(x)
        y = x.transpose(order)
        for axis in (3, 2):
            repeats = _repeats(x.shape[axis], factors[axis - 2])
            y = y.take(np.arange(len(repeats)).repeat(repeats), order.index(axis))
        return self.in_order(y.transpose(np.argsort(order)))

    def gradient(self, g: Backward) -> Gradients:
        dx = g.ResizeNearestGradient([g.grad(), *g.inputs], **g.args)
        return [dx, None][: self.n_inputs]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for order in ("NCHW", "NHWC"):
            x = draw.floats(*draw.shape(4))
            height, width = draw.floats(2, low=0.5, high=3).tolist()
            yield case(x, height_scale=2.0, width_scale=2.0, order=order)
            yield case(x, height_scale=height, width_scale=width, order=order)
            yield case(x, draw.floats(2, low=0.5, high=3), order=order)


@register_op
class ResizeNearestGradient(_Resize):
    """The gradient of ResizeNearest."""

    inputs = "dY X scales:computed?"
    outputs = "dX"

    def infer(self, dy: Tensor, x: Tensor, scales: Tensor | None = None) -> Tensor:
        require_rank(dy, "dY", 4)
        for pair in zip(dy.shape, self.output(x, scales).shape):
            same_dim("the sizes of dY and Y", *pair)
        return Tensor(x.shape, require_float(dy, x))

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

    def gradient(self, g: Backward) -> Gradients:
        return [g.ResizeNearest([g.grad(), *g.inputs[2:]], **g.args), None, None][: self.n_inputs]


class _Shuffle(Spatial):
    #: The operator that undoes this one, and so is its gradient.
    inverse: ClassVar[str]

    group: int = 1

    def infer(self, x: Tensor) -> Tensor:
        require(x.rank >= 2, f"X must have batch and channel axes, but has {x.rank} in all")
        channels = self.split(x.shape)[1]
        require(self.group > 0, f"group must be at least 1, not {self.group}")
        require(
            channels is None or channels % self.group == 0,
            f"group={self.group} must divide the {channels} channels",
        )
        return x

    def transposed(self, x: Array, grid: Sequence[int]) -> Array:
        """`x` with its channels laid out in `grid` by rows, and read by columns."""
        y = np.empty_like(x)
        shape = (len(x), *grid, *self.split(x.shape)[2])
        source = self.channels_first(x).reshape(shape).swapaxes(1, 2)
        self.channels_first(y).reshape(source.shape)[...] = source  # Splitting an axis is a view.
        return y

    def gradient(self, g: Backward) -> Gradients:
        return [g.add(self.inverse, [g.grad()], **g.args)]


@register_op
class ChannelShuffle(_Shuffle):
    """Interleaves `group` groups of channels."""

    inverse = "ChannelShuffleGradient"

    def run(self, x: Array) -> Array:
        return self.transposed(x, (self.group, self.split(x.shape)[1] // self.group))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, groups, each, height = draw.shape(4)
        yield case(draw.floats(n, groups * each, height, 3), group=groups)
        yield case(draw.floats(n, height, 3, groups * each), group=groups, order="NHWC")


@register_op
class ChannelShuffleGradient(_Shuffle):
    """The gradient of ChannelShuffle, which is also its inverse."""

    inputs = "dY"
    outputs = "dX"
    inverse = "ChannelShuffle"

    def run(self, dy: Array) -> Array:
        return self.transposed(dy, (self.split(dy.shape)[1] // self.group, self.group))


class _Reorder(Operator):
    #: Where the channel axis is, and where it goes.
    move: ClassVar[tuple[int, int]]
    inverse: ClassVar[str]

    def infer(self, x: Tensor) -> Tensor:
        require(x.rank >= 3, f"X must have at least 3 axes, not {x.rank}")
        shape = list(x.shape)
        shape.insert(self.move[1] % x.rank, shape.pop(self.move[0]))
        return Tensor(tuple(shape), x.dtype)

    def infer_dtypes(self, *dtypes: Any) -> Sequence[Any]:
        return dtypes

    def run(self, x: Array) -> Array:
        return np.moveaxis(x, *self.move)

    def gradient(self, g: Backward) -> Gradients:
        return [g.add(self.inverse, [g.grad()])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for rank in (3, 4, 5):
            yield case(draw.floats(*draw.shape(rank)))


@register_op
class NCHW2NHWC(_Reorder):
    """Moves the channel axis from second to last."""

    move = (1, -1)
    inverse = "NHWC2NCHW"


@register_op
class NHWC2NCHW(_Reorder):
    """Moves the channel axis from last to second."""

    move = (-1, 1)
    inverse = "NCHW2NHWC"
