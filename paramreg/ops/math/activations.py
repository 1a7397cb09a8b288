"""Sigmoid-shaped activations, and those that gate X with one."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.graph import Array, TensorType
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.elementwise import Term, Unary, blocks, masked, unary
from paramreg.ops.math.erf import erf
from paramreg.ops.math.rectifiers import relu
from paramreg.ops.shapes import Tensor, canonical_axis, require, require_float


def _sigmoid(x: Array) -> Any:
    y = np.negative(x)
    np.exp(y, out=y)
    y += 1
    return np.divide(1, y, out=y)


_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
# The fast Gelu is X · sigmoid(_LINEAR · X + _CUBIC · X³), which equals the usual form with tanh.
_LINEAR = 4 * _NORMAL_PEAK
_CUBIC = 0.044715 * _LINEAR


@unary("dY X")
class Gelu(Unary):
    """X times the normal distribution function of X, approximated with tanh if `fast_gelu`."""

    fast_gelu: bool = False
    variants = ({"fast_gelu": 1},)
    formula = "fast_gelu"

    @staticmethod
    def _fast_gate(x: Array) -> Any:
        inner = x * x
        inner *= _CUBIC
        inner += _LINEAR
        inner *= x
        return _sigmoid(inner)

    def records(self, *inputs: TensorType) -> bool:
        return self.fast_gelu

    def forward(self, x: Array) -> Any:
        if not self.fast_gelu:
            return erf(x, math.sqrt(0.5), gate=True)
        y = self._fast_gate(x)
        y *= x
        return y

    def slope(self, x: Array) -> Any:
        if self.fast_gelu:
            x = x.clip(-20, 20)  # The slope is flat by then, and X³ cannot overflow.
            gate = self._fast_gate(x)
            return gate * (1 + (1 - gate) * x * (_LINEAR + 3 * _CUBIC * x * x))
        slope = erf(x, math.sqrt(0.5))
        for target, piece in blocks(slope, x):
            target += 1 + 2 * _NORMAL_PEAK * piece * np.exp(-0.5 * piece * piece)
            target *= 0.5
        return slope

    def bend(self, x: Term) -> Term:
        square = x * x
        if not self.fast_gelu:
            return _NORMAL_PEAK * (-0.5 * square).Exp() * (2 - square)
        gate, rate = (x * (_LINEAR + _CUBIC * square)).Sigmoid(), _LINEAR + 3 * _CUBIC * square
        inner = 2 * rate + 6 * _CUBIC * square + x * rate * rate * (1 - 2 * gate)
        return gate * (1 - gate) * inner


@unary("Y dY")
class Sigmoid(Unary):
    """1 / (1 + exp(−X))."""

    formula = "sigmoid"

    def forward(self, x: Array) -> Any:
        return _sigmoid(x)

    def slope(self, y: Array) -> Any:
        slope = 1 - y
        slope *= y
        return slope

    def bend(self, y: Term) -> Term:
        return 1 - 2 * y


@unary("Y dY")
class HardSigmoid(Unary):
    """`alpha` · X + `beta`, clipped to the range from 0 to 1."""

    alpha: float = 0.2
    beta: float = 0.5
    variants = ({"alpha": 0.6, "beta": 0.3},)

    def forward(self, x: Array) -> Any:
        y = x * self.alpha
        y += self.beta
        return y.clip(0, 1, out=y)

    def backward(self, y: Array, dy: Array) -> Any:
        return masked(dy * self.alpha, (y > 0) & (y < 1))


@unary("X Y dY")
class Swish(Unary):
    """X · sigmoid(X)."""

    def forward(self, x: Array) -> Any:
        y = _sigmoid(x)
        y *= x
        return y

    def slope(self, x: Array) -> Any:
        gate = _sigmoid(x)
        return gate * (1 + x * (1 - gate))

    def bend(self, x: Term) -> Term:
        gate = x.Sigmoid()
        return gate * (1 - gate) * (2 + x * (1 - 2 * gate))


@register_op
class Glu(KeepsDtype):
    """The first half of X along the axis `dim`, times the sigmoid of the second half."""

    dim: int = -1

    def infer(self, x: Tensor) -> Tensor:
        axis = canonical_axis(self.dim, x.rank, "dim")
        size = x.shape[axis]
        require(size is None or size % 2 == 0, f"axis {axis} must have an even size, not {size}")
        return Tensor((*x.shape[:axis], size and size // 2, *x.shape[axis + 1 :]), require_float(x))

    def run(self, x: Array) -> Any:
        values, gates = np.split(x, 2, self.dim)
        y = _sigmoid(gates)
        y *= values
        return y

    def gradient(self, g: Backward) -> Gradients:
        values, gates = g.Split(g.inputs, 2, axis=self.dim)
        opened, dy = g.Sigmoid([gates]), g.grad()
        halves = [g.Mul([dy, opened]), g.SigmoidGradient([opened, g.Mul([dy, values])])]
        return [g.Concat(halves, axis=self.dim)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b, c = draw.shape(3)
        yield case(draw.floats(a, 2 * b))
        yield case(draw.floats(a, 2 * b, c), dim=1)
        yield case(draw.floats(2 * a, b), dim=-2, caffe2="nothing")


@unary("Y dY")
class Tanh(Unary):
    """The hyperbolic tangent."""

    formula = "tanh"

    def forward(self, x: Array) -> Any:
        return np.tanh(x)

    def slope(self, y: Array) -> Any:
        slope = y * y
        return np.subtract(1, slope, out=slope)

    def bend(self, y: Term) -> Term:
        return -2 * y


@unary("X dY")
class Softsign(Unary):
    """X / (1 + |X|)."""

    def forward(self, x: Array) -> Any:
        return x / (1 + np.abs(x))

    def slope(self, x: Array) -> Any:
        return np.square(1 / (1 + np.abs(x)))

    def bend(self, x: Term) -> Term:
        return -2 * x.Sign() * (1 + x.Abs()) ** -3


@unary("Y dY")
class Softplus(Unary):
    """log(1 + exp(X))."""

    def forward(self, x: Array) -> Any:
        return relu(x) + np.log1p(np.exp(-np.abs(x)))

    def slope(self, y: Array) -> Any:
        return -np.expm1(-y)

    def bend(self, y: Term) -> Term:
        return (-y).Exp()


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
