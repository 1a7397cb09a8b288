"""Arithmetic on pairs of tensors, scaling and clipping."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from paramreg import kernels
from paramreg.errors import ParamregError
from paramreg.graph import Array, TensorType
from paramreg.ops.base import KeepsDtype, Operator, define, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.broadcasting import Binary, sum_to
from paramreg.ops.math.elementwise import Unary, masked, nonzero, unary
from paramreg.ops.shapes import Tensor, require_float, require_numbers, same_shape


class _Arithmetic(Binary, KeepsDtype):
    function: ClassVar[Any]

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        return Tensor(self.result_shape(a.shape, b.shape), require_numbers(a, b))

    def run(self, a: Array, b: Array) -> Any:
        return self.function(a, self.aligned(b, a.ndim))

    def records(self, *inputs: TensorType) -> bool:
        return isinstance(self.function, np.ufunc) and inputs[0].admits(inputs[1])

    def record(self, tape: "kernels.Tape", a: Array, b: Array) -> Any:
        return tape.apply(type(self).__name__.lower(), a, b)

    def gradient(self, g: Backward) -> Gradients:
        return list(g.add(f"{type(self).__name__}Gradient", [g.grad(), *g.inputs], 2, **g.args))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield from super().examples(draw)
        yield case(draw.ints(20, 3, 4) - 10, draw.choice([-1, 1]) * (draw.ints(4, 4) + 1))


@register_op
class Add(_Arithmetic):
    """A + B."""

    function = np.add

    def gradient(self, g: Backward) -> Gradients:
        summed = super().gradient(g)
        return [g.grad() if self.is_full(g, side) else summed[side] for side in (0, 1)]


define("Sub", "A − B.", _Arithmetic, function=np.subtract)
define("Mul", "A · B, element by element.", _Arithmetic, function=np.multiply)


@register_op
class Div(_Arithmetic):
    """A / B. Quotients of integers round toward zero."""

    checks_values = True

    def function(self, a: Array, b: Array) -> Any:
        if a.dtype.kind not in "iu":
            return np.divide(a, b)
        if not b.all():
            raise ParamregError("B holds a zero, which integers cannot be divided by")
        return (a - np.fmod(a, b)) // b

    def gradient(self, g: Backward) -> Gradients:
        return list(g.DivGradient([g.grad(), *g.inputs, g.outputs[0]], 2, **g.args))


class _ArithmeticGradient(Binary):
    inputs = "dC A B"
    outputs = "dA dB"

    def for_a(self, dc: Array, b: Array) -> Any:
        """The gradient of A before it is summed to A's shape."""
        return dc

    def for_b(self, dc: Array, a: Array) -> Any:
        """The gradient of B before it is summed to B's shape."""
        return dc

    def records(self, *inputs: TensorType) -> bool:
        return inputs[1].admits(inputs[2])

    def infer(self, dc: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        same_shape(dc.shape, self.result_shape(a.shape, b.shape))
        require_numbers(dc, a, b)
        return a, b

    def run(self, dc: Array, a: Array, b: Array) -> tuple[Any, Any]:
        placed = self.aligned(b, a.ndim)
        return (
            sum_to(self.for_a(dc, placed), a.shape) if self.wanted[0] else None,
            sum_to(self.for_b(dc, a), placed.shape).reshape(b.shape) if self.wanted[1] else None,
        )

    def expanded(self, g: Backward, dc: str) -> list[str]:
        """The gradients of dA and dB, broadcast to the shape of `dc`."""
        zeros = g.filled(dc, 0)
        return [
            g.Add([zeros, grad], **self.alignment(side)) if grad else zeros
            for side, grad in enumerate(g.grads)
        ]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        return Operator.examples(draw)


@register_op
class AddGradient(_ArithmeticGradient):
    """The gradients of Add."""

    def record(self, tape: "kernels.Tape", dc: Array, a: Array, b: Array) -> tuple[Any, Any]:
        tape.require(a.shape == b.shape)
        return dc, dc

    def gradient(self, g: Backward) -> Gradients:
        return [g.Add(self.expanded(g, g.inputs[0]))]


@register_op
class SubGradient(_ArithmeticGradient):
    """The gradients of Sub."""

    def for_b(self, dc: Array, a: Array) -> Any:
        return -dc

    def record(self, tape: "kernels.Tape", dc: Array, a: Array, b: Array) -> tuple[Any, Any]:
        tape.require(a.shape == b.shape)
        return dc, tape.apply("scale", dc, number=-1) if self.wanted[1] else None

    def gradient(self, g: Backward) -> Gradients:
        return [g.Sub(self.expanded(g, g.inputs[0]))]


@register_op
class MulGradient(_ArithmeticGradient):
    """The gradients of Mul."""

    def for_a(self, dc: Array, b: Array) -> Any:
        return dc * b

    def for_b(self, dc: Array, a: Array) -> Any:
        return dc * a

    def record(self, tape: "kernels.Tape", dc: Array, a: Array, b: Array) -> tuple[Any, ...]:
        tape.require(a.shape == b.shape)
        return tuple(tape.apply("mul", dc, x) if w else None for x, w in zip((b, a), self.wanted))

    def gradient(self, g: Backward) -> Gradients:
        dc, a, b = g.inputs
        dda, ddb = self.expanded(g, dc)
        return [
            g.Add([g.Mul([dda, b], **self.alignment()), g.Mul([ddb, a])]),
            self.reduced(g, g.Mul([ddb, dc]), a, 0),
            self.reduced(g, g.Mul([dda, dc]), b, 1),
        ]


@register_op
class DivGradient(_ArithmeticGradient):
    """The gradients of Div. Old nets give it just B, C and dC, in that order."""

    inputs = "dC A B C?"

    @staticmethod
    def _operands(*inputs: Any) -> tuple[Any, ...]:
        return inputs if len(inputs) == 4 else (inputs[2], inputs[1], *inputs[:2])

    def infer(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        dc, a, b, c = self._operands(*inputs)
        same_shape(dc.shape, c.shape)
        require_float(dc, c)
        return super().infer(dc, a, b)

    def run(self, *inputs: Array) -> tuple[Any, Any]:
        dc, a, b, c = self._operands(*inputs)
        placed = self.aligned(b, a.ndim)
        da = dc / placed
        return (
            sum_to(da, a.shape) if self.wanted[0] else None,
            -sum_to(da * c, placed.shape).reshape(b.shape) if self.wanted[1] else None,
        )

    def gradient(self, g: Backward) -> Gradients:
        dc, _, b, c = self._operands(*g.inputs)
        dda, ddb = self.expanded(g, dc)
        factor = g.Negative([g.Div([dc, b], **self.alignment())])
        for_dc = g.Div([g.Sub([dda, g.Mul([ddb, c])]), b], **self.alignment())
        for_b, for_c = self.reduced(g, g.Mul([for_dc, factor]), b, 1), g.Mul([ddb, factor])
        return [for_dc, None, for_b, for_c] if self.n_inputs == 4 else [for_b, for_c, for_dc]


@register_op
class Pow(Binary, KeepsDtype):
    """A to the power of `exponent`, or of B."""

    inputs = "A B?"
    exponent: float | None = None

    def setup(self) -> None:
        super().setup()
        if (self.exponent is None) == (self.n_inputs == 1):
            raise ParamregError("needs either the argument 'exponent' or a second input")

    def infer(self, a: Tensor, *b: Tensor) -> Tensor:
        shape = self.result_shape(a.shape, b[0].shape) if b else a.shape
        return Tensor(shape, require_float(a, *b))

    def run(self, a: Array, b: Array | None = None) -> Any:
        if b is not None:
            return np.power(a, self.aligned(b, a.ndim))
        if self.exponent == 3:  # numpy's power is slow on negative numbers.
            return a * a * a
        return np.asarray(a**self.exponent, a.dtype)

    def gradient(self, g: Backward) -> Gradients:
        a, dy = g.inputs[0], g.grad()
        if self.exponent is not None:
            if self.exponent == 0:
                return [g.filled(a, 0)]
            power = a if self.exponent == 2 else g.Pow([a], exponent=self.exponent - 1)
            return [g.Scale([g.Mul([dy, power])], scale=self.exponent)]
        # `nonzero` keeps 0 · ∞ out of both products where A or B is zero.
        b, args = g.inputs[1], self.alignment()
        power = g.Pow([a, g.Sub([nonzero(g, b), g.filled(b, 1)])], **args)
        da = g.Mul([g.Mul([dy, power]), b], **args)
        db = g.Mul([g.Mul([dy, g.outputs[0]]), g.Log([nonzero(g, a)])])
        return [self.reduced(g, da, a, 0), self.reduced(g, db, b, 1)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for example in super().examples(draw):
            a, b = example.inputs
            legacy = example.args or a.shape == b.shape  # Caffe2's Pow lacks numpy's way.
            yield example if legacy else dataclasses.replace(example, caffe2="nothing")
        for exponent in (0.0, 1.0, 2.0, 3.0):
            yield case(draw.floats(*draw.shape()), exponent=exponent)
        yield case(draw.positive(*draw.shape()), exponent=draw.choice([-1.0, 0.5, 2.5]))


@register_op
class Scale(Unary):
    """X times the number `scale`."""

    scale: float = 1.0
    variants = ({"scale": -2.5},)
    formula = "scale"

    def record(self, tape: "kernels.Tape", *inputs: Array) -> Any:
        return tape.apply(self.formula, *inputs, number=self.scale)

    def forward(self, x: Array) -> Any:
        return np.multiply(x, self.scale, dtype=x.dtype)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Scale([g.grad()], scale=self.scale)]


@unary("Y dY")
class Clip(Unary):
    """X, limited to the range from `min` to `max`."""

    min: float = -np.inf
    max: float = np.inf
    variants = ({"min": -0.7, "max": 0.9}, {"min": 0.1}, {"max": 0.3})

    def setup(self) -> None:
        if self.min > self.max:
            raise ParamregError(f"min={self.min} must not exceed max={self.max}")

    def forward(self, x: Array) -> Any:
        return x.clip(x.dtype.type(self.min), x.dtype.type(self.max))

    def backward(self, y: Array, dy: Array) -> Any:
        return masked(dy, (y > y.dtype.type(self.min)) & (y < y.dtype.type(self.max)))
