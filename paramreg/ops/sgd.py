"""Gradient descent with momentum, and the scaling of gradients and learning rates."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops import jit
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.casts import KeepsDType
from paramreg.ops.shapes import Tensor, count, require_float, same_dim
from paramreg.ops.stepping import Update, require_number


@jit.loop
def _momentum_loop(factors: Any, ids: Any, grad: Any, moment: Any, param: Any) -> None:
    lr, momentum, nesterov = factors
    for i in range(len(ids)):
        g, m, w = grad[i], moment[ids[i]], param[ids[i]]
        for j in range(len(g)):
            step = lr * g[j]
            m[j] = velocity = momentum * m[j] + step
            w[j] -= momentum * velocity + step if nesterov else velocity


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

    def compiled_rule(self) -> Callable[..., Any] | None:
        return _momentum_loop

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


@register_op
class ClipTensorByScaling(KeepsDType):
    """X, scaled by threshold / value if the value, usually a norm, is over the threshold."""

    inputs = "X value threshold_factor?"
    threshold: float

    def setup(self) -> None:
        if not self.threshold > 0:
            raise ParamregError(f"'threshold' must be positive, not {self.threshold}")

    def infer(self, x: Tensor, *numbers: Tensor) -> Tensor:
        require_float(x)
        for number, label in zip(numbers, ("value", "threshold_factor")):
            require_number(number, label)
        return x

    def run(self, x: Array, value: Array, factor: Array | None = None) -> Any:
        threshold = self.threshold * (1 if factor is None else factor.item())
        if value.item() > threshold:
            return np.asarray(x * np.divide(threshold, value.item()).item(), x.dtype)
        return x

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x = draw.floats(*draw.shape())
        yield case(x, draw.positive(1), threshold=0.2)
        yield case(x, draw.positive(), threshold=3.0)
        yield case(x, draw.positive(1), draw.positive(1), threshold=0.1)


def _dot(a: Array, b: Array) -> float:
    wide = np.promote_types(a.dtype, np.float32)
    return float(np.vdot(np.asarray(a, wide), np.asarray(b, wide)))


@register_op
class LearningRateAdaption(KeepsDType):
    """lr minus `lr_alpha`·⟨grad, step⟩; if normalized, minus `lr_alpha`·lr·cos(grad, step)."""

    inputs = "lr grad step"
    stops_gradient = True
    lr_alpha: float = 0.01
    normalized_lr_adaption: bool = True

    def infer(self, lr: Tensor, grad: Tensor, step: Tensor) -> Tensor:
        require_number(lr, "lr")
        require_float(grad, step)
        same_dim("the sizes of grad and step", count(grad.shape), count(step.shape))
        return lr

    def run(self, lr: Array, grad: Array, step: Array) -> Any:
        agreement = _dot(grad, step)
        if self.normalized_lr_adaption:
            norms = math.prod(max(math.sqrt(_dot(v, v)), 1e-12) for v in (grad, step))
            agreement *= lr.item() / norms
        return np.asarray(lr - self.lr_alpha * agreement, lr.dtype)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        inputs = draw.floats(1), *draw.floats(2, *draw.shape())
        yield case(*inputs)
        yield case(*inputs, lr_alpha=0.2, normalized_lr_adaption=False)


@register_op
class Lars(KeepsDType):
    """A layer's learning rate factor: trust / (‖dX‖ / ‖X‖ + weight_decay + offset), clipped."""

    inputs = "X dX weight_decay trust lr_max"
    outputs = "lr_factor"
    stops_gradient = True
    offset: float = 0.5
    lr_min: float = 0.02

    def infer(self, x: Tensor, dx: Tensor, *numbers: Tensor) -> Tensor:
        same_dim("the sizes of X and dX", count(x.shape), count(dx.shape))
        for number, label in zip(numbers, ("weight_decay", "trust", "lr_max")):
            require_number(number, label)
        return Tensor((1,), require_float(x, dx))

    def run(self, x: Array, dx: Array, decay: Array, trust: Array, lr_max: Array) -> Array:
        size, slope = math.sqrt(_dot(x, x)), math.sqrt(_dot(dx, dx))
        factor = np.divide(trust.item(), slope / size + decay.item() + self.offset) if size else 1
        return np.array([max(min(factor, lr_max.item()), self.lr_min)], x.dtype)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x, dx = draw.floats(2, *draw.shape())
        numbers = draw.positive(3, 1)
        yield case(x, dx, *numbers)
        yield case(x, dx, *numbers, offset=0.1, lr_min=0.4)
        yield case(0 * x, dx, *numbers)
