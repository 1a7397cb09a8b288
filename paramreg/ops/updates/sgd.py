"""Gradient descent with momentum."""

from collections.abc import Iterator, Sequence
from typing import Any

from paramreg import kernels
from paramreg.graph import Array
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.updates.stepping import Update


class _Momentum(Update):
    momentum: float = 0.0
    nesterov: bool = False

    def factors(self, lr: float, *counter: int) -> tuple[float, ...]:
        return lr, self.momentum, self.nesterov

    def rule(
        self, factors: Sequence[float], grad: Array, moment: Array, param: Array | None = None
    ) -> Sequence[Array]:
        step = grad * factors[0]
        moment *= self.momentum
        moment += step
        if self.nesterov:
            step += self.momentum * moment
        else:
            step = moment
        if param is not None:
            param -= step
        return [step]


@register_op
class MomentumSGD(_Momentum):
    """Sets moment to momentum·moment + lr·grad, and gives the step to subtract."""

    inputs = "grad moment lr"
    outputs = "step moment"
    updates = ((1, 1),)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        shape = draw.shape()
        inputs = draw.floats(*shape), draw.floats(*shape), draw.floats(1)
        yield case(*inputs)
        yield case(*inputs, momentum=0.9, nesterov=draw.dim(0, 1))


@register_op
class MomentumSGDUpdate(_Momentum):
    """MomentumSGD, which also subtracts the step from the parameter."""

    inputs = "grad moment lr param"
    outputs = "step moment param"
    updates = ((1, 1), (3, 2))

    def compiled_rule(self, by_products: bool) -> kernels.UpdateRule | None:
        if by_products:  # Caffe2's optimizers keep the step, in the gradient's blob.
            return "momentum_steps" if self.n_inputs == 4 else None
        return "momentum"

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        shape = draw.shape()
        inputs = draw.floats(*shape), draw.floats(*shape), draw.floats(), draw.floats(*shape)
        yield case(*inputs, momentum=0.9)
        yield case(*inputs, momentum=0.8, nesterov=True)


@register_op
class SparseMomentumSGDUpdate(MomentumSGDUpdate):
    """MomentumSGDUpdate on the rows `indices`, one after another."""

    inputs = "grad moment lr param indices:index"
    checks_values = True

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b = draw.shape(2)
        state = draw.floats(a, b), draw.floats(1), draw.floats(a, b)
        yield case(draw.floats(7, b), *state, draw.ints(a, 7), momentum=0.9)
        yield case(draw.floats(2, 3, b), *state, draw.ints(a, 2, 3), momentum=0.8, nesterov=True)


@register_op
class FP32MomentumSGDUpdate(_Momentum):
    """MomentumSGDUpdate with `weight_decay`·param added to the gradient."""

    inputs = "grad moment lr param"
    outputs = "step moment param"
    updates = ((1, 1), (3, 2))
    weight_decay: float = 0.0

    def rule(
        self, factors: Sequence[float], grad: Array, moment: Array, param: Any = None
    ) -> Sequence[Array]:
        return super().rule(factors, grad + self.weight_decay * param, moment, param)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for example in MomentumSGDUpdate.examples(draw):  # Caffe2 has it on GPUs only.
            yield case(*example.inputs, caffe2="nothing", weight_decay=0.1, **example.args)


@register_op
class FP16MomentumSGDUpdate(FP32MomentumSGDUpdate):
    """FP32MomentumSGDUpdate for halves. It computes in float32, whatever `fp32_update` says."""

    fp32_update: bool = False
