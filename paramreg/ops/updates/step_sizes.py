"""Scaling gradients and learning rates by their norms."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.shapes import Tensor, count, require_float, same_dim
from paramreg.ops.updates.stepping import require_number


@register_op
class ClipTensorByScaling(KeepsDtype):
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
class LearningRateAdaption(KeepsDtype):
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
class Lars(KeepsDtype):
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
