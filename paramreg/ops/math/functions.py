"""Elementary functions of each element."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import define, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.elementwise import Term, Unary, masked, unary
from paramreg.ops.math.erf import erf
from paramreg.ops.shapes import Tensor, require_integer

_POSITIVE = (0.3, 2.0)
_WITHIN_ONE = (-0.8, 0.8)


def _smooth(
    name: str,
    summary: str,
    gradient_inputs: str,
    forward: Callable[[Array], Any],
    slope: Callable[[Array], Any],
    bend: Callable[[Term], Term | None],
    **members: Any,
) -> None:
    """Register a function that has no arguments, and its gradient operator. See `Unary`."""
    methods: dict[str, Any] = {"forward": forward, "slope": slope, "bend": bend}
    members.update({label: staticmethod(method) for label, method in methods.items()})
    unary(gradient_inputs)(
        type(name, (Unary,), {"__doc__": summary, "__module__": __name__, **members})
    )


def _asin_slope(x: Array) -> Any:
    return 1 / np.sqrt((1 - x) * (1 + x))


def _asin_bend(x: Term) -> Term:
    return x * (1 - x * x) ** -1.5


# fmt: off
_smooth("Abs", "The absolute value.", "X dY",
        np.abs, np.sign, lambda x: None, takes_integers=True)
_smooth("Cube", "X³.", "dY X",
        lambda x: x * x * x, lambda x: 3 * x * x, lambda x: 6 * x, takes_integers=True)
_smooth("Cbrt", "The cube root.", "dY Y",
        np.cbrt, lambda y: 1 / (3 * y * y), lambda y: -2 / 3 * y**-3, domain=_POSITIVE)
_smooth("Rsqrt", "1 / √X.", "dY Y",
        lambda x: 1 / np.sqrt(x), lambda y: -0.5 * y * y * y, lambda y: -1.5 * y * y,
        domain=_POSITIVE)
_smooth("Reciprocal", "1 / X.", "Y dY",
        np.reciprocal, lambda y: -y * y, lambda y: -2 * y, domain=_POSITIVE)
_smooth("Log1p", "log(1 + X), exact near zero.", "X dY",
        np.log1p, lambda x: 1 / (1 + x), lambda x: -((1 + x) ** -2), domain=_WITHIN_ONE)
_smooth("Sin", "The sine.", "X dY",
        np.sin, np.cos, lambda x: -x.Sin())
_smooth("Cos", "The cosine.", "X dY",
        np.cos, lambda x: -np.sin(x), lambda x: -x.Cos())
_smooth("Tan", "The tangent.", "X dY",
        np.tan, lambda x: 1 / np.cos(x) ** 2, lambda x: 2 * x.Tan() * x.Cos() ** -2,
        domain=_WITHIN_ONE)
_smooth("Asin", "The inverse sine.", "X dY",
        np.arcsin, _asin_slope, _asin_bend, domain=_WITHIN_ONE)
_smooth("Acos", "The inverse cosine.", "X dY",
        np.arccos, lambda x: -_asin_slope(x), lambda x: -_asin_bend(x), domain=_WITHIN_ONE)
_smooth("Atan", "The inverse tangent.", "X dY",
        np.arctan, lambda x: 1 / (1 + x * x), lambda x: -2 * x * (1 + x * x) ** -2)
_smooth("Sinh", "The hyperbolic sine.", "dY X",
        np.sinh, np.cosh, lambda x: x.Sinh())
_smooth("Cosh", "The hyperbolic cosine.", "dY X",
        np.cosh, np.sinh, lambda x: x.Cosh())
_smooth("Erf", "The error function.", "X dY",
        erf, lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x),
        lambda x: -4 / math.sqrt(math.pi) * x * (-x * x).Exp())
# fmt: on


@register_op
class Negative(Unary):
    """−X."""

    takes_integers = True

    def forward(self, x: Array) -> Any:
        return np.negative(x)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Negative([g.grad()])]


@register_op
class Sqr(Unary):
    """X²."""

    takes_integers = True

    def forward(self, x: Array) -> Any:
        return np.square(x)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Mul([g.Scale([g.grad()], scale=2.0), g.inputs[0]])]


@register_op
class Sqrt(Unary):
    """The square root."""

    domain = _POSITIVE

    def forward(self, x: Array) -> Any:
        return np.sqrt(x)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Div([g.Scale([g.grad()], scale=0.5), g.outputs[0]])]


@register_op
class Exp(Unary):
    """e to the power of X."""

    def forward(self, x: Array) -> Any:
        return np.exp(x)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Mul([g.outputs[0], g.grad()])]


@register_op
class Log(Unary):
    """The natural logarithm."""

    domain = _POSITIVE

    def forward(self, x: Array) -> Any:
        return np.log(x)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Div([g.grad(), g.inputs[0]])]


class _Steps(Unary):
    """A function that is flat between its jumps."""

    stops_gradient = True

    def gradient(self, g: Backward) -> Gradients:
        return [None]


define("Sign", "−1, 0 or 1, by the sign of X.", _Steps, forward=np.sign, takes_integers=True)
define("Floor", "X rounded down.", _Steps, forward=np.floor)
define("Ceil", "X rounded up.", _Steps, forward=np.ceil)


@register_op
class Mod(_Steps):
    """The remainder of integers by `divisor`. It has X's sign unless `sign_follow_divisor`."""

    divisor: int
    sign_follow_divisor: bool = False

    def setup(self) -> None:
        if not self.divisor:
            raise ParamregError("'divisor' must not be 0")

    def infer(self, x: Tensor) -> Tensor:
        require_integer(x, "X")
        return x

    def forward(self, x: Array) -> Any:
        remainder = np.mod if self.sign_follow_divisor else np.fmod
        return remainder(x.astype(np.int64, copy=False), self.divisor).astype(x.dtype, copy=False)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        divisor = draw.choice([-3, 4])
        yield case(draw.ints(40, 3, 4) - 20, divisor=divisor)
        yield case(draw.ints(40, 9, dtype="int64") - 20, divisor=divisor, sign_follow_divisor=1)


@unary("X dY")
class Logit(Unary):
    """log(X / (1 − X)), with X clipped to the range from `eps` to 1 − `eps`."""

    eps: float = 1e-6

    def setup(self) -> None:
        if not 0 <= self.eps < 0.5:
            raise ParamregError(f"'eps' must be at least 0 and below 0.5, not {self.eps}")

    def forward(self, x: Array) -> Any:
        p = x.clip(self.eps, 1 - self.eps)
        return np.log(p / (1 - p))

    def slope(self, x: Array) -> Any:
        return masked(1 / (x * (1 - x)), (x >= self.eps) & (x <= 1 - self.eps))

    def bend(self, x: Term) -> Term:
        return (2 * x - 1) * x.LogitGradient(1, eps=self.eps).Sqr()

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape(), low=0.05, high=0.95))
        yield case(draw.floats(*draw.shape(), low=-0.2, high=1.2), eps=0.3)


@register_op
class ReplaceNaN(Unary):
    """X with `value` in place of each NaN."""

    value: float = 0.0

    def forward(self, x: Array) -> Any:
        return np.where(np.isnan(x), x.dtype.type(self.value), x)

    def gradient(self, g: Backward) -> Gradients:
        x = g.inputs[0]
        return [g.Where([g.NE([x, x]), g.filled(x, 0), g.grad()])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x = np.append(draw.floats(3), np.float32("nan"))
        yield case(x)
        yield case(x, value=2.5)
