"""Operators that plans put in place of several, to pass over memory once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg import kernels
from paramreg.graph import Array
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.nn.standardize import PerChannel
from paramreg.ops.shapes import Tensor, broadcast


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

    def run(
        self, x: Array, scale: Array, bias: Array, mean: Array, var: Array, *shortcut: Array
    ) -> Any:
        overwrites = self.paramreg_overwrites and x.flags.writeable
        gain = scale / np.sqrt(var + self.epsilon)
        shift, added = bias - mean * gain, shortcut[0] if shortcut else None
        if self.order == "NCHW":
            y = kernels.scale_channels(x, gain, shift, added, relu=self.relu, in_place=overwrites)
            if y is not None:
                return y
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
