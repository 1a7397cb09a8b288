"""Relu and its relatives: activations that treat positive and negative values apart."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.broadcasting import sum_to
from paramreg.ops.math.elementwise import Term, Unary, masked, unary
from paramreg.ops.shapes import Tensor, count, require, require_float, same_dim, same_shape


def relu(x: Array) -> Any:
    """max(x, 0)."""
    kind = x.dtype.type
    return x.clip(kind(0), kind(np.inf))  # Quicker than `np.maximum` with a scalar.


def _leak(values: Array, signs: Array, slope: Any) -> Any:
    """`values`, times `slope` where `signs` is not positive."""
    positive = signs > 0
    leaked = masked(values, ~positive)
    leaked *= slope
    leaked += masked(values, positive)
    return leaked


@unary("Y dY")
class Relu(Unary):
    """max(X, 0)."""

    formula = "relu"

    def forward(self, x: Array) -> Any:
        return relu(x)

    def backward(self, y: Array, dy: Array) -> Any:
        return masked(dy, y > 0)


@unary("Y dY")
class LeakyRelu(Unary):
    """X where it is positive, and `alpha` · X elsewhere."""

    alpha: float = 0.01
    variants = ({"alpha": 0.2}, {"alpha": 1.5}, {"alpha": -0.5})

    def forward(self, x: Array) -> Any:
        y = x * self.alpha
        return (np.maximum if self.alpha <= 1 else np.minimum)(x, y, out=y)

    def backward(self, y: Array, dy: Array) -> Any:
        return _leak(dy, y, self.alpha)

    def gradient(self, g: Backward) -> Gradients:
        signs = g.inputs[0] if self.alpha < 0 else g.outputs[0]
        return [g.LeakyReluGradient([signs, g.grad()], **g.args)]


class _Exponential(Unary):
    """scale · X where X is positive, and scale · alpha · (exp(X) − 1) elsewhere."""

    def factors(self) -> tuple[float, float]:
        """The scale, and scale · alpha."""
        raise NotImplementedError

    def forward(self, x: Array) -> Any:
        scale, floor = self.factors()
        y = np.minimum(x, 0)
        np.expm1(y, out=y)
        y *= floor
        y += relu(x) * scale
        return y

    def slope(self, y: Array) -> Any:
        scale, floor = self.factors()
        return _leak(np.full_like(y, scale), y, (np.minimum(y, 0) + floor) / scale)

    def bend(self, y: Term) -> Term:
        return 1 - y.Relu().Sign()

    def gradient(self, g: Backward) -> Gradients:
        if min(self.factors()) < 0:
            raise ParamregError("has no gradient when 'alpha' is negative")
        return super().gradient(g)


@unary("Y dY")
class Elu(_Exponential):
    """X where it is positive, and `alpha` · (exp(X) − 1) elsewhere."""

    alpha: float = 1.0
    variants = ({"alpha": 0.4},)

    def factors(self) -> tuple[float, float]:
        return 1.0, self.alpha


@unary("Y dY")
class Selu(_Exponential):
    """Elu times `scale`. The defaults keep activations normalized."""

    alpha: float = 1.6732632423543772
    scale: float = 1.0507009873554805
    variants = ({"alpha": 0.7, "scale": 1.5},)

    def setup(self) -> None:
        if self.scale <= 0:
            raise ParamregError(f"'scale' must be positive, not {self.scale}")

    def factors(self) -> tuple[float, float]:
        return self.scale, self.scale * self.alpha


class _ChannelSlopes(KeepsDtype):
    order: Literal["NCHW", "NHWC"] = "NCHW"

    def require_fit(self, x: Tensor, slopes: Tensor) -> None:
        """Demand one slope, or one per channel."""
        require_float(x, slopes)
        if count(slopes.shape) not in (1, None):
            require(x.rank >= 2, f"X must have a channel axis for its slopes, not shape {x.shape}")
            channels = x.shape[1 if self.order == "NCHW" else -1]
            same_dim("the numbers of channels and slopes", channels, count(slopes.shape))

    def aligned(self, slopes: Array, rank: int) -> Array:
        """The slopes, shaped to broadcast with X."""
        if slopes.size == 1:
            return slopes.reshape(())
        return slopes.reshape((slopes.size,) + (1,) * (rank - 2 if self.order == "NCHW" else 0))


@register_op
class PRelu(_ChannelSlopes):
    """LeakyRelu with a learned slope for each channel, or one for all."""

    inputs = "X slope:weight"

    def infer(self, x: Tensor, slopes: Tensor) -> Tensor:
        self.require_fit(x, slopes)
        return x

    def run(self, x: Array, slopes: Array) -> Any:
        y = x.clip(x.dtype.type(-np.inf), x.dtype.type(0))
        y *= self.aligned(slopes, x.ndim)
        y += relu(x)
        return y

    def gradient(self, g: Backward) -> Gradients:
        return list(g.PReluGradient([g.outputs[0], g.grad(), *g.inputs], 2, **g.args))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, c, h, w = draw.shape(4)
        yield case(draw.floats(n, c), draw.floats(c))
        for slopes in (1, c):
            yield case(draw.floats(n, c, h, w), draw.floats(slopes))
            yield case(draw.floats(n, h, w, c), draw.floats(slopes), order="NHWC")


@register_op
class PReluGradient(_ChannelSlopes):
    """The gradients of PRelu."""

    inputs = "Y dY X slope"
    outputs = "dX dslope"

    def infer(self, y: Tensor, dy: Tensor, x: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        self.require_fit(x, slopes)
        return Tensor(same_shape(dy.shape, x.shape), require_float(dy, x)), slopes

    def run(self, y: Array, dy: Array, x: Array, slopes: Array) -> tuple[Any, Any]:
        placed = self.aligned(slopes, x.ndim)
        for_slopes = sum_to(masked(dy * x, x <= 0), placed.shape) if self.wanted[1] else None
        return (
            _leak(dy, x, placed) if self.wanted[0] else None,
            None if for_slopes is None else for_slopes.reshape(slopes.shape),
        )

    def gradient(self, g: Backward) -> Gradients:
        (y, dy, x, slopes), ddx, dds = g.inputs, g.grad(0), g.grad(1)

        def again(*inputs: str) -> Any:
            return g.PReluGradient([y, *inputs], 2, **g.args)

        def where_negative(blob: str) -> Any:
            return g.Sub([blob, g.ReluGradient([x, blob])])

        for_dy = g.Add([again(ddx, x, slopes)[0], where_negative(g.PRelu([x, dds], **g.args))])
        for_x = where_negative(again(dy, x, dds)[0])
        # With X at −1 throughout, dslope is minus the sum over each channel.
        negated = again(where_negative(g.Mul([dy, ddx])), g.filled(x, -1), slopes)[1]
        return [None, for_dy, for_x, g.Negative([negated])]


@unary("Y dY")
class ThresholdedRelu(Unary):
    """X where it exceeds `alpha`, and 0 elsewhere."""

    alpha: float = 1.0
    variants = ({"alpha": 0.3},)

    def forward(self, x: Array) -> Any:
        return masked(x, x > self.alpha)

    def backward(self, y: Array, dy: Array) -> Any:
        return masked(dy, y != 0)


@unary("Y dY")
class ReluN(Unary):
    """X clipped to the range from 0 to `n`."""

    n: float = 6.0
    variants = ({"n": 1.0},)

    def setup(self) -> None:
        require(self.n > 0, f"'n' must be positive, not {self.n}")

    def forward(self, x: Array) -> Any:
        return x.clip(x.dtype.type(0), x.dtype.type(self.n))

    def backward(self, y: Array, dy: Array) -> Any:
        return masked(dy, (y > 0) & (y < y.dtype.type(self.n)))
