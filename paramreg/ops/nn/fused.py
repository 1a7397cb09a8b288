"""Operators that plans put in place of several, to pass over memory once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32
from paramreg.graph import Array
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.nn.standardize import PerChannel
from paramreg.ops.shapes import Tensor, broadcast
from paramreg.ops.vision import patches
from paramreg.ops.vision.conv import Conv


@register_op
class FusedBatchNorm(PerChannel):
    """SpatialBN in test mode, then the sum with `shortcut` if there is one, then Relu if asked."""

    inputs = "X scale:weight bias:bias mean:computed var:computed shortcut?"
    in_caffe2 = False
    epsilon: float = 1e-5
    relu: bool = False
    #: Set by a plan that knows that nothing else refers to the memory of X.
    paramreg_overwrites: bool = False

    def infer(self, x: Tensor, *others: Tensor) -> Tensor:
        y, _ = self.fit(x, **dict(zip(("scale", "bias", "mean", "var"), others)))
        return Tensor(broadcast(y.shape, others[4].shape), y.dtype) if others[4:] else y

    def factors(self, scale: Array, bias: Array, mean: Array, var: Array) -> tuple[Array, Array]:
        """The gain and the shift of each channel."""
        gain = scale / np.sqrt(var + self.epsilon)
        return gain, bias - mean * gain

    def run(
        self, x: Array, scale: Array, bias: Array, mean: Array, var: Array, *shortcut: Array
    ) -> Any:
        overwrites = self.paramreg_overwrites and x.flags.writeable
        gain, shift = self.factors(scale, bias, mean, var)
        y = np.multiply(x, self.along_channels(gain, x), out=x if overwrites else None)
        y += self.along_channels(shift, x)
        for other in shortcut:
            y = np.add(y, other, out=y if other.shape == y.shape else None)
        return np.maximum(y, 0, out=y) if self.relu else y

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x = draw.floats(2, 3, *draw.shape(2))
        inputs = x, *draw.floats(3, 3), draw.positive(3)
        yield case(*inputs, relu=1)
        yield case(*inputs, draw.floats(*x.shape))


@register_op
class FusedConv(Conv):
    """Conv without a bias, and then FusedBatchNorm."""

    inputs = "X W:weight scale:weight bias:bias mean:computed var:computed shortcut?"
    in_caffe2 = False
    epsilon: float = 1e-5
    relu: bool = False
    stand_in, gradient = Operator.stand_in, Operator.gradient

    def setup(self) -> None:
        super().setup()
        self.norm = FusedBatchNorm(self.args | {"paramreg_overwrites": True}, self.n_inputs - 1, 1)

    def infer(self, x: Tensor, w: Tensor, *others: Tensor) -> Tensor:  # type: ignore[override]
        return self.norm.infer(super().infer(x, w), *others)

    def run(self, x: Array, w: Array, *others: Array) -> Any:  # type: ignore[override]
        if self.order == "NCHW" and x.dtype == FLOAT32:
            axes, factors = self.axes(x.shape, w.shape), self.norm.factors(*others[:4])
            y = patches.convolve_scaled(x, w, axes, self.group, factors, others[4:], self.relu)
            if y is not None:
                return y
        return self.norm.run(super().run(x, w), *others)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x = draw.floats(2, 4, *draw.shape(2))
        inputs = x, draw.floats(4, 2, 3, 3), *draw.floats(3, 4), draw.positive(4)
        yield case(*inputs, kernel=3, pad=1, group=2, relu=1)
        yield case(*inputs, draw.floats(*x.shape), kernel=3, pad=1, group=2)
