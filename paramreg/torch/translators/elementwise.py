"""Arithmetic, comparisons, mathematical functions and activations."""

import math

import torch
from torch import Tensor

from paramreg.arrays import is_float
from paramreg.ops.math.broadcasting import placed
from paramreg.torch.source import Node, callable_in_source, formulas, translates, writes

_SAME_NAME = (
    "Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Floor Log Log1p Negative Reciprocal Relu Rsqrt "
    "Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)
formulas({name: f"torch.{name.lower()}({{0}})" for name in _SAME_NAME.split()})
formulas(
    {
        "Not": "~{0}",
        "IsNaN": "torch.isnan({0}).byte()",
        "Sqr": "{0} * {0}",
        "Cube": "{0} ** 3",
        "Cbrt": "{0}.sign() * {0}.abs() ** (1 / 3)",
        "Scale": "{0} * {op.scale}",
        "ReplaceNaN": "{0}.masked_fill({0}.isnan(), {op.value})",
        "Logit": "torch.logit({0}, {op.eps})",
        "Softplus": "F.softplus({0})",
        "Softsign": "F.softsign({0})",
        "Swish": "F.silu({0})",
        "Mish": "F.mish({0})",
        "ReluN": "F.hardtanh({0}, 0, {op.n})",
        "ThresholdedRelu": "F.threshold({0}, {op.alpha}, 0)",
        "LeakyRelu": "F.leaky_relu({0}, {op.alpha})",
        "Elu": "F.elu({0}, {op.alpha})",
        "Selu": "{op.scale} * F.elu({0}, {op.alpha})",
        "HardSigmoid": "F.hardtanh({op.alpha} * {0} + {op.beta}, 0, 1)",
        "Glu": "F.glu({0}, {op.dim})",
    }
)
#: Python's symbol for each operator on pairs of elements.
SYMBOLS = {
    "Add": "+",
    "Sub": "-",
    "Mul": "*",
    "Div": "/",
    "Pow": "**",
    "EQ": "==",
    "NE": "!=",
    "LT": "<",
    "LE": "<=",
    "GT": ">",
    "GE": ">=",
    "And": "&",
    "Or": "|",
    "Xor": "^",
}


@callable_in_source
def aligned(b: Tensor, a: Tensor, axis: int = -1) -> Tensor:
    """B in the shape that broadcasts against A as Caffe2's legacy rule has it."""
    return b.reshape(placed(tuple(b.shape), a.ndim, axis))


@callable_in_source
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers are divided as in C."""
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@writes(" ".join(SYMBOLS))
def _binary(node: Node) -> str:
    op, kind, a = node.op, node.source.type, node.inputs[0].tensor
    if len(node.inputs) == 1:
        return f"{a} ** {op.exponent}"
    b = node.inputs[1].tensor
    if op.broadcast:
        b = f"ops.aligned({b}, {a}{'' if op.axis == -1 else f', axis={op.axis}'})"
    if kind == "Div" and not is_float(node.inputs[0].type.dtype):
        return f"ops.divide({a}, {b})"
    return f"{a} {SYMBOLS[kind]} {b}"


@writes("Sum Mean")
def _sum(node: Node) -> str:
    """Python's compiler recurses into a chain of additions, so a long one is a call."""
    terms = [x.tensor for x in node.inputs]
    total = " + ".join(terms) if len(terms) < 8 else f"ops.add({', '.join(terms)})"
    return total if node.source.type == "Sum" else f"({total}) / {len(terms)}"


@callable_in_source
def add(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)


@translates("Max")
def maximum(y: Tensor, *others: Tensor) -> Tensor:
    for x in others:
        y = torch.maximum(y, x)
    return y


@translates("Min")
def minimum(y: Tensor, *others: Tensor) -> Tensor:
    for x in others:
        y = torch.minimum(y, x)
    return y


@translates("WeightedSum")
def weighted_sum(*pairs: Tensor) -> Tensor:
    return add(*[x * weight.reshape(()) for x, weight in zip(pairs[::2], pairs[1::2])])


@translates("Clip")
def clip(x: Tensor, *, min: float = -math.inf, max: float = math.inf) -> Tensor:
    """As in Caffe2, an element that equals a bound gets no gradient."""
    return torch.nn.functional.hardtanh(x, min, max)


@writes("Gelu")
def _gelu(node: Node) -> str:
    options = ", approximate='tanh'" if node.op.fast_gelu else ""
    return f"F.gelu({node.inputs[0].tensor}{options})"


@writes("Mod")
def _mod(node: Node) -> str:
    function = "remainder" if node.op.sign_follow_divisor else "fmod"
    return f"torch.{function}({node.inputs[0].tensor}, {node.op.divisor})"


@translates("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(aligned(condition, x, 0), x, y)
