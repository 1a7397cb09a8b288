"""Adam, as Caffe2 and as PyTorch define it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from paramreg import kernels
from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.updates.stepping import Update, blend, require_fraction

_DROWNING = 2.0**50


class _Adam(Update):
    """Adds lr·correction·mean / (√square + epsilon). Subclasses choose those three factors."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-5

    def setup(self) -> None:
        super().setup()
        require_fraction(beta1=self.beta1, beta2=self.beta2)
        self.decays = self.beta1, 1 - self.beta1, self.beta2, 1 - self.beta2

    def biases(self, step: int) -> tuple[float, float]:
        """How far the mean and the root of the square fall short in this step, as factors."""
        if step < 1:
            raise ParamregError(f"steps count from 1, but this is step {step}")
        return 1 - self.beta1**step, math.sqrt(1 - self.beta2**step)

    def rule(
        self,
        factors: Sequence[float],
        grad: Array,
        param: Array,
        mean: Array,
        square: Array,
        peak: Array | None = None,
    ) -> Sequence[Array]:
        lr, correction, epsilon = factors[:3]
        squares = grad * grad
        blend(mean, grad, self.beta1)
        by_row = self.row_state is not None
        blend(square, squares.mean(1, keepdims=True) if by_row else squares, self.beta2)
        root = np.sqrt(square if peak is None else np.maximum(peak, square, out=peak))
        root += epsilon
        step = np.divide(mean, root, out=squares)
        step *= correction
        param += lr * step
        return [step]

    def compiled_rule(self, by_products: bool) -> kernels.UpdateRule | None:
        return "adam" if self.row_state is None and not by_products else None


@register_op
class Adam(_Adam):
    """Caffe2's Adam at step iter + 1. It adds the step, so lr is negative."""

    inputs = "param moment_1 moment_2 grad lr iter"
    outputs = "param moment_1 moment_2 step?"
    updates = ((0, 0), (1, 1), (2, 2))

    def factors(self, lr: float, *counter: int) -> tuple[float, ...]:
        first, second = self.biases(counter[0] + 1)
        return lr, second / first, self.epsilon, *self.decays

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        param, mean, grad = draw.floats(3, *draw.shape())
        state, counter = (param, mean, draw.positive(*param.shape)), draw.ints(9, 1, dtype="int64")
        inputs = *state, grad, draw.floats(1), counter
        yield case(*inputs)
        yield case(*inputs, outputs=4, beta1=0.5, beta2=0.8, epsilon=0.1)


@register_op
class SparseAdam(Adam):
    """Adam on the rows `indices`, one after another. `enableRAdam` rectifies the early steps."""

    inputs = "param moment_1 moment_2 indices:index grad lr iter"
    checks_values = True
    enableRAdam: bool = False

    def factors(self, lr: float, *counter: int) -> tuple[float, ...]:
        lr, correction, *rest = super().factors(lr, *counter)
        if self.enableRAdam:
            step, limit = counter[0] + 1, 2 / (1 - self.beta2) - 1
            length = limit - 2 * step * self.beta2**step / (1 - self.beta2**step)
            if length < 5:  # Too few steps to trust the squares: a huge epsilon drowns them.
                return lr, _DROWNING / self.biases(step)[0], _DROWNING, *self.decays
            spread, full = ((n - 4) * (n - 2) / n for n in (length, limit))
            correction *= math.sqrt(spread / full)
        return lr, correction, *rest

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b = draw.shape(2)
        square = draw.positive(a, b) if cls.row_state is None else draw.positive(a)
        state, lr = (*draw.floats(2, a, b), square), draw.floats(1)
        rows, counter = (draw.ints(a, 7), draw.floats(7, b)), draw.ints(9, 1, dtype="int64")
        yield case(*state, draw.ints(a, 2, 3), draw.floats(2, 3, b), lr, counter)
        yield case(*state, *rows, lr, counter, outputs=4, beta1=0.5, beta2=0.8, epsilon=0.1)
        if cls.row_state is None:
            yield case(*state, *rows, lr, np.array([1]), beta2=0.9, enableRAdam=True)
            yield case(*state, *rows, lr, counter + 20, beta2=0.9, enableRAdam=True)


@register_op
class RowWiseSparseAdam(SparseAdam):
    """SparseAdam with one second moment per row, of the row's mean squared gradient."""

    row_state = 2


@register_op
class AdamUpdate(_Adam):
    """PyTorch's Adam. `step` counts this step too; with max_exp_avg_sq it is AMSGrad."""

    inputs = "param exp_avg exp_avg_sq grad lr step max_exp_avg_sq?"
    outputs = "param exp_avg exp_avg_sq max_exp_avg_sq?"
    updates = ((0, 0), (1, 1), (2, 2), (6, 3))
    in_caffe2 = False
    epsilon: float = 1e-8

    def setup(self) -> None:
        super().setup()
        self.is_amsgrad = self.n_inputs == 7
        if self.n_outputs == 4 and not self.is_amsgrad:
            raise ParamregError("gives max_exp_avg_sq only if it also takes it")

    def factors(self, lr: float, *counter: int) -> tuple[float, ...]:
        first, second = self.biases(counter[0])
        return -lr, second / first, self.epsilon * second, *self.decays

    def compiled_rule(self, by_products: bool) -> kernels.UpdateRule | None:
        return None if self.is_amsgrad else "adam"

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        param, mean, square, peak, grad = draw.positive(5, *draw.shape())
        inputs = param, mean, square, grad, draw.positive(1), np.array([draw.dim()], "int64")
        yield case(*inputs)
        yield case(*inputs, peak, beta1=0.5, beta2=0.8, epsilon=0.1)
