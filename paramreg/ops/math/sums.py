"""Sums, means and extremes of several tensors of one shape."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from paramreg import kernels
from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, Operator, define, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.broadcasting import Aligned, sum_to
from paramreg.ops.math.elementwise import blocks, masked
from paramreg.ops.shapes import Tensor, count, require, require_float, require_numbers, same_shape


def _alike(tensors: Sequence[Tensor]) -> Tensor:
    return Tensor(same_shape(*[x.shape for x in tensors]), require_numbers(*tensors))


class _Fold(KeepsDtype):
    """Combines its inputs from left to right."""

    inputs = "X+"
    function: ClassVar[np.ufunc]

    def infer(self, *inputs: Tensor) -> Tensor:
        return _alike(inputs)

    def run(self, *inputs: Array) -> Any:
        if len(inputs) <= 2:
            return functools.reduce(self.function, inputs)
        y = np.asarray(self.function(inputs[0], inputs[1]))
        for x in inputs[2:]:
            self.function(y, x, out=y)
        return y

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for n, shape in ((1, draw.shape()), (2, draw.shape()), (4, draw.shape()), (3, ())):
            yield case(*[draw.floats(*shape) for _ in range(n)])


@register_op
class Sum(_Fold):
    """The sum of its inputs, added from left to right."""

    function = np.add

    def record(self, tape: "kernels.Tape", *inputs: Array) -> Any:
        return functools.reduce(functools.partial(tape.apply, "add"), inputs)

    def gradient(self, g: Backward) -> Gradients:
        return [g.grad()] * self.n_inputs


@register_op
class Mean(_Fold):
    """The mean of its inputs."""

    function = np.add

    def infer(self, *inputs: Tensor) -> Tensor:
        require_float(*inputs)
        return _alike(inputs)

    def run(self, *inputs: Array) -> Any:
        return super().run(*inputs) / inputs[0].dtype.type(len(inputs))

    def gradient(self, g: Backward) -> Gradients:
        return [g.Scale([g.grad()], scale=1 / self.n_inputs)] * self.n_inputs


@register_op
class MeanGradient(Operator):
    """The gradients of Mean."""

    inputs = "dY"
    outputs = "dX+"

    def infer(self, dy: Tensor) -> list[Tensor]:
        return [Tensor(dy.shape, require_float(dy))] * self.n_outputs

    def run(self, dy: Array) -> tuple[Any, ...]:
        return (dy / dy.dtype.type(self.n_outputs),) * self.n_outputs

    def gradient(self, g: Backward) -> Gradients:
        return [g.Mean([g.grad(i) for i in range(self.n_outputs)])]


class _Extreme(_Fold):
    def gradient(self, g: Backward) -> Gradients:
        # The gradient operator gives all of dY to every input that ties, so divide it first.
        y, kind = g.outputs[0], f"{type(self).__name__}Gradient"
        ones = g.filled(y, 1)
        ties = g.Sum([g.add(kind, [y, ones, x]) for x in g.inputs])
        share = g.Div([g.grad(), ties])
        return [g.add(kind, [y, share, x]) for x in g.inputs]


class _ExtremeGradient(Operator):
    inputs = "Y dY X+"
    outputs = "dX+"

    def setup(self) -> None:
        if self.n_outputs != self.n_inputs - 2:
            raise ParamregError(f"gives one output per X, not {self.n_outputs}")

    def infer(self, *inputs: Tensor) -> list[Tensor]:
        return [_alike(inputs)] * self.n_outputs

    def run(self, y: Array, dy: Array, *inputs: Array) -> tuple[Any, ...]:
        return tuple([masked(dy, x == y) for x in inputs])

    def gradient(self, g: Backward) -> Gradients:
        y, _, *inputs = g.inputs
        parts = [g.add(type(self).__name__, [y, d, x]) for d, x in zip(g.grads, inputs) if d]
        return [None, g.Sum(parts)]


define("Max", "The largest of its inputs, element by element.", _Extreme, function=np.maximum)
define("Min", "The smallest of its inputs, element by element.", _Extreme, function=np.minimum)
define("MaxGradient", "The gradients of Max.", _ExtremeGradient)
define("MinGradient", "The gradients of Min.", _ExtremeGradient)


def _weighted(pairs: Sequence[Tensor]) -> Tensor:
    """The type of a weighted sum of tensors that alternate with their weights."""
    require(len(pairs) % 2 == 0, "every X must be followed by its weight")
    for weight in pairs[1::2]:
        require(count(weight.shape) in (1, None), f"a weight is one number, not {weight.shape}")
        require_float(weight)
    require_float(*pairs[::2])
    return _alike(pairs[::2])


@register_op
class WeightedSum(KeepsDtype):
    """X₀·w₀ + X₁·w₁ + …, where each weight is a tensor of one number."""

    inputs = "X w more*"
    updates = ((0, 0),)
    #: Caffe2's API differentiates the weights only with it. The native API always can.
    grad_on_w: bool = False

    def setup(self) -> None:
        if self.n_inputs % 2:
            raise ParamregError(f"takes pairs of a tensor and a weight, not {self.n_inputs} inputs")

    def infer(self, *inputs: Tensor) -> Tensor:
        return _weighted(inputs)

    def run(self, y: Array, *rest: Array) -> Array:
        y = np.asarray(y)
        own, *weights = [weight.item() for weight in rest[::2]]
        if not weights:
            y *= own
            return y
        terms = [x.copy() if np.may_share_memory(x, y) else x for x in rest[1::2]]
        for target, *pieces in blocks(y, *terms):
            if own != 1:
                target *= own
            for piece, weight in zip(pieces, weights):
                target += piece if weight == 1 else piece * weight
        return y

    def gradient(self, g: Backward) -> Gradients:
        # Unlike WeightedSumGradient, these read an X only if its weight needs a gradient.
        dy, grads = g.grad(), []
        for x, weight in zip(g.inputs[::2], g.inputs[1::2]):
            grads.append(g.Mul([dy, weight], broadcast=True))
            is_fixed = g.weights_on_request and not self.grad_on_w
            grads.append(None if is_fixed else g.MulGradient([dy, x, weight], 2, broadcast=True)[1])
        return grads

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        shape, one = draw.shape(), np.ones(1, np.float32)
        yield case(draw.floats(*shape), draw.floats(1))
        yield case(draw.floats(*shape), one, draw.floats(*shape), draw.floats(1))
        yield case(*[x for _ in range(3) for x in (draw.floats(*shape), draw.floats(1))])


@register_op
class WeightedSumGradient(Operator):
    """The gradients of WeightedSum: of each X, and then with `grad_on_w` of each weight."""

    inputs = "dY X w more*"
    outputs = "dX+"
    grad_on_w: bool = False

    def setup(self) -> None:
        expected = (self.n_inputs - 1) // (1 if self.grad_on_w else 2)
        if self.n_outputs != expected:
            raise ParamregError(f"gives {expected} outputs for these inputs, not {self.n_outputs}")

    def infer(self, dy: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        _alike([dy, _weighted(inputs)])
        return inputs[::2] + inputs[1::2]

    def run(self, dy: Array, *inputs: Array) -> tuple[Any, ...]:
        tensors, weights = inputs[::2], inputs[1::2]
        grads = [dy * dy.dtype.type(weight.item()) for weight in weights]
        if self.grad_on_w:
            grads += [np.full_like(w, np.vdot(dy, x)) for x, w in zip(tensors, weights)]
        return tuple(grads)


@register_op
class SumReduceLike(Aligned, KeepsDtype):
    """A summed to the shape of B: the reverse of legacy broadcasting."""

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        self.require_fit(a.shape, b.shape)
        return Tensor(b.shape, require_numbers(a))

    def run(self, a: Array, b: Array) -> Any:
        return sum_to(a, self.placed(b.shape, a.ndim)).reshape(b.shape)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Add([g.filled(g.inputs[0], 0), g.grad()], broadcast=True, axis=self.axis)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        _, c, h, w = full = draw.shape(4)
        yield case(draw.floats(c, h), draw.floats(c, h))
        yield case(draw.floats(*full), draw.floats(1))
        yield case(draw.floats(*full), draw.floats(h, w))
        yield case(draw.floats(*full), draw.floats(c, h), axis=1)
        yield case(draw.floats(*full), draw.floats(c), axis_str="C")
