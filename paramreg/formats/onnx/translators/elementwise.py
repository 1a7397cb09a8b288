"""Arithmetic, comparisons, mathematical functions and activations."""

import functools
import math
from typing import Any

from paramreg.arrays import BOOL, INT32, INT64, count, is_float
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.table import Results, family, formulas, translates

_SAME_NAME = (
    "Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Floor IsNaN Log Not Reciprocal Relu Sigmoid Sign Sin "
    "Sinh Softplus Softsign Sqrt Tan Tanh"
)
formulas({name: lambda op, x, kind=name: x.g.node(kind, x) for name in _SAME_NAME.split()})
formulas(
    {
        "Negative": lambda op, x: x.Neg(),
        "Sqr": lambda op, x: x * x,
        "Cube": lambda op, x: x * x * x,
        "Cbrt": lambda op, x: x.Sign() * x.Abs().Pow(1 / 3),
        "Rsqrt": lambda op, x: x.Sqrt().Reciprocal(),
        "Scale": lambda op, x: x * op.scale,
        "Clip": lambda op, x: x.Clip(op.min, op.max),
        "ReplaceNaN": lambda op, x: x.IsNaN().where(op.value, x),
        "Swish": lambda op, x: x * x.Sigmoid(),
        "Mish": lambda op, x: x * x.Softplus().Tanh(),
        "ReluN": lambda op, x: x.Clip(0, op.n),
        "ThresholdedRelu": lambda op, x: x.Greater(op.alpha).where(x, 0),
        "LeakyRelu": lambda op, x: x.LeakyRelu(alpha=op.alpha),
        "Elu": lambda op, x: x.Elu(alpha=op.alpha),
        "Selu": lambda op, x: x.Selu(alpha=op.alpha, gamma=op.scale),
        "HardSigmoid": lambda op, x: x.HardSigmoid(alpha=op.alpha, beta=op.beta),
        "Mod": lambda op, x: _remainder(x.cast(INT64), op.divisor, op.sign_follow_divisor),
        "NE": lambda op, a, b: a.Equal(_aligned(op, a, b)).Not(),
        "Pow": lambda op, a, b=None: a.Pow(op.exponent if b is None else _aligned(op, a, b)),
    }
)
_BINARY = {
    **{name: name for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    "EQ": "Equal",
    "LT": "Less",
    "LE": "LessOrEqual",
    "GT": "Greater",
    "GE": "GreaterOrEqual",
}


def _remainder(x: Value, divisor: int, follows_divisor: bool) -> Value:
    # ONNX Runtime computes fmod=1 in floating point, which rounds large ids.
    return x.Mod(divisor) if follows_divisor else x - x / divisor * divisor


@translates("Log1p", widen=True)
def _log1p(g: Builder, op: Any, x: Value) -> Results:
    """Near zero, the logarithm is corrected by the share of X that survives adding 1."""
    rounded = 1 + x
    small = rounded.Equal(1).where(x, rounded.Log() * (x / (rounded - 1)))
    return x.Less(1).where(small, rounded.Log())


@translates("Logit")
def _logit(g: Builder, op: Any, x: Value) -> Results:
    p = x.Clip(op.eps, 1 - op.eps)
    return (p / (1 - p)).Log()


@translates("Gelu")
def _gelu(g: Builder, op: Any, x: Value) -> Results:
    if op.fast_gelu:
        gate = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).Tanh()
    else:
        gate = (x / math.sqrt(2)).Erf()
    return x * (gate + 1) * 0.5


@translates("Glu")
def _glu(g: Builder, op: Any, x: Value) -> Results:
    half = x.dim(op.dim) / 2
    values, gates = g.nodes("Split", [x, g.vector(half, half)], [x.dtype] * 2, axis=op.dim)
    return values * gates.Sigmoid()


@translates("PRelu")
def _prelu(g: Builder, op: Any, x: Value, slopes: Value) -> Results:
    if x.rank < 2:
        return x.PRelu(slopes.scalar())
    return x.PRelu(slopes.reshape(-1, *[1] * (x.rank - 2 if op.order == "NCHW" else 0)))


def _aligned(op: Any, a: Value, b: Value) -> Value:
    """B with the axes that make numpy's broadcasting place it as Caffe2's legacy rule does."""
    if not op.broadcast:
        return b
    if count(b.shape) == 1:
        return b.scalar()
    room = a.rank if op.axis == -1 else max(a.rank - op.axis, 0)
    if b.rank > room:
        return b.Squeeze(list(range(b.rank - room) if op.axis == -1 else range(room, b.rank)))
    return b if op.axis == -1 else b.unsqueeze(range(b.rank, room))


@family(_BINARY)
def _binary(kind: str, g: Builder, op: Any, a: Value, b: Value) -> Results:
    if a.dtype == BOOL and kind.startswith(("Less", "Greater")):
        a, b = a.cast(INT32), b.cast(INT32)
    return g.node(kind, a, _aligned(op, a, b))


@translates("Where")
def _where(g: Builder, op: Any, condition: Value, x: Value, y: Value) -> Results:
    if x.dtype == BOOL:  # ONNX Runtime selects only among numbers.
        x, y = x.cast(INT32), y.cast(INT32)
    return condition.unsqueeze(range(condition.rank, x.rank)).where(x, y)


@family({name: name for name in ("Sum", "Mean", "Max", "Min")})
def _fold(kind: str, g: Builder, op: Any, *inputs: Value) -> Results:
    if kind == "Sum" and not is_float(inputs[0].dtype):
        return functools.reduce(Value.__add__, inputs)
    return g.node(kind, *inputs)


@translates("WeightedSum")
def _weighted_sum(g: Builder, op: Any, *pairs: Value) -> Results:
    terms = [x * weight.scalar().cast(x.dtype) for x, weight in zip(pairs[::2], pairs[1::2])]
    return g.node("Sum", *terms)
