"""Rearranging the channels of images."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require
from paramreg.ops.vision.geometry import Spatial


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


class _Reorder(KeepsDtype):
    #: Where the channel axis is, and where it goes.
    move: ClassVar[tuple[int, int]]
    inverse: ClassVar[str]

    def infer(self, x: Tensor) -> Tensor:
        require(x.rank >= 3, f"X must have at least 3 axes, not {x.rank}")
        shape = list(x.shape)
        shape.insert(self.move[1] % x.rank, shape.pop(self.move[0]))
        return Tensor(tuple(shape), x.dtype)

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
