"""Rectifiers with a threshold, a cap or a smooth gate."""

from typing import Any

import numpy as np

from paramreg.graph import Array
from paramreg.ops.elementwise import Term, Unary, masked, unary
from paramreg.ops.shapes import require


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


@unary("X Y dY")
class Mish(Unary):
    """X · tanh(softplus(X))."""

    def forward(self, x: Array) -> Any:
        return x * np.tanh(np.logaddexp(x, 0))

    def slope(self, x: Array) -> Any:
        soft = np.logaddexp(x, 0)
        gate = np.tanh(soft)
        return gate - x * (1 - gate * gate) * np.expm1(-soft)

    def bend(self, x: Term) -> Term:
        gate, rate = x.Softplus().Tanh(), x.Sigmoid()
        return (1 - gate * gate) * rate * (2 + x * (1 - rate - 2 * gate * rate))
