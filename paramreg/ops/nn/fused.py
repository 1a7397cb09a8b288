"""Operators that plans put in place of several, to pass over memory once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.graph import Array
from paramreg.ops import jit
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
        is_plain = all(
            other.shape == x.shape and other.flags.c_contiguous for other in (x, *shortcut)
        )
        if self.order == "NCHW" and is_plain and jit.worthwhile(x, scale, *shortcut):
            y = x if overwrites else x.copy()
            planes = [array.reshape(len(x) * len(scale), -1) for array in (y, *shortcut)]
            statistics = tuple(
                [jit.operand(vector, x.dtype) for vector in (scale, bias, mean, var)]
            )
            others = jit.operand(planes[-1]), bool(shortcut), self.relu, statistics, self.epsilon
            _in_place(len(planes[0]), jit.parts(y.size), planes[0], *others)
            return y
        gain = scale / np.sqrt(var + self.epsilon)
        y = np.multiply(x, self.along_channels(gain, x), out=x if overwrites else None)
        y += self.along_channels(bias - mean * gain, x)
        for other in shortcut:
            y = np.add(y, other, out=y if other.shape == y.shape else None)
        return np.maximum(y, 0, out=y) if self.relu else y

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x = draw.floats(2, 3, *draw.shape(2))
        inputs = x, *draw.floats(3, 3), draw.positive(3)
        yield case(*inputs, relu=1)
        yield case(*inputs, draw.floats(*x.shape))


@jit.shared
def _in_place(
    start: int,
    stop: int,
    y: Array,
    shortcut: Array,
    adds: bool,
    rectifies: bool,
    statistics: tuple[Array, ...],
    epsilon: float,
) -> None:
    scale, bias, mean, var = statistics
    floor = np.float32(0 if rectifies else -np.inf)
    for plane in range(start, stop):
        channel = plane % len(scale)
        gain = np.float32(scale[channel] / np.sqrt(var[channel] + epsilon))
        shift = bias[channel] - mean[channel] * gain
        row, other = y[plane], shortcut[plane]
        if adds:
            for at in range(len(row)):
                value = row[at] * gain + shift + other[at]
                row[at] = floor if value < floor else value
        else:
            for at in range(len(row)):
                value = row[at] * gain + shift
                row[at] = floor if value < floor else value
