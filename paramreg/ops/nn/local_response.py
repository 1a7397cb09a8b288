"""Local response normalization."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.nn.standardize import PerChannel, refuse_gradient_of_statistics, widened
from paramreg.ops.shapes import Tensor


class _LocalResponse(PerChannel):
    size: int
    alpha: float = 0.0
    beta: float = 0.0
    bias: float = 1.0

    def setup(self) -> None:
        if self.size < 1 or self.size % 2 == 0:
            raise ParamregError(f"size must be odd and positive, not {self.size}")

    def window_sums(self, x: Array) -> Array:
        """At each channel, the sum of the `size` channels around it."""
        axis, total = self.channel_axis(x.ndim), x.copy(order="K")
        source, target = x.swapaxes(0, axis), total.swapaxes(0, axis)
        for shift in range(1, min(self.size // 2 + 1, len(source))):
            target[shift:] += source[:-shift]
            target[:-shift] += source[shift:]
        return total

    def scale_and_gain(self, x: Array) -> tuple[Array, Array]:
        """bias + alpha · (the mean square in the window), and that to the power of −beta."""
        gain = np.square(x)
        scale = self.window_sums(gain)
        scale *= self.alpha / self.size
        scale += self.bias
        np.log(scale, out=gain)  # Unlike power, log and exp are vectorized on most processors.
        gain *= -self.beta
        return scale, np.exp(gain, out=gain)


@register_op
class LRN(_LocalResponse):
    """X / (bias + alpha · the mean of X² over `size` neighbouring channels) ^ beta."""

    outputs = "Y scale:computed~"

    def infer(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self.fit(x)[0],) * 2

    @widened
    def run(self, x: Array) -> tuple[Any, ...]:
        scale, y = self.scale_and_gain(x)
        y *= x
        return y, scale

    def gradient(self, g: Backward) -> Gradients:
        refuse_gradient_of_statistics(g)
        return [g.LRNGradient([g.inputs[0], g.outputs[0], g.grad()], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for order in ("NCHW", "NHWC"):
            yield case(draw.floats(2, 7, 2, 6), size=3, alpha=0.5, beta=0.75, order=order)
            yield case(draw.floats(*draw.shape(4)), size=5, alpha=1, beta=0.4, bias=2, order=order)


@register_op
class LRNGradient(_LocalResponse):
    """The gradient of LRN."""

    inputs = "X Y dY"
    outputs = "dX"

    @widened
    def run(self, x: Array, y: Array, dy: Array) -> Array:
        scale, dx = self.scale_and_gain(x)
        dx *= dy
        shares = np.divide(y, scale, out=scale)
        shares *= dy
        shares = self.window_sums(shares)
        shares *= x
        shares *= 2 * self.alpha * self.beta / self.size
        dx -= shares
        return dx
