"""Adagrad and Adadelta. As in Caffe2, these add the step, so lr is negative."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from paramreg import kernels
from paramreg.graph import Array
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.updates.stepping import Update, blend, require_fraction


class _Adagrad(Update):
    outputs = "param moment"
    updates = ((0, 0), (1, 1))
    epsilon: float = 1e-5
    decay: float = 1.0
    weight_decay: float = 0.0

    def factors(self, lr: float, *counter: int) -> tuple[float, ...]:
        return lr, self.epsilon, self.decay, self.weight_decay

    def rule(
        self, factors: Sequence[float], grad: Array, param: Array, moment: Array
    ) -> Sequence[Array]:
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        squares = grad * grad
        if self.decay != 1:
            moment *= self.decay
        moment += squares if self.row_state is None else squares.mean(1, keepdims=True)
        rate = np.sqrt(moment)
        rate += self.epsilon
        np.divide(factors[0], rate, out=rate)
        step = np.multiply(rate, grad, out=squares)
        param += step
        return rate, step

    def compiled_rule(self, by_products: bool) -> kernels.UpdateRule | None:
        if by_products:
            return None
        return "adagrad" if self.row_state is None else "row_wise_adagrad"


@register_op
class Adagrad(_Adagrad):
    """Adds grad² to decay·moment, then lr·grad / (√moment + epsilon) to the parameter."""

    inputs = "param moment grad lr"
    outputs = "param moment effective_lr? step?"

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        shape = draw.shape()
        inputs = draw.floats(*shape), draw.positive(*shape), draw.floats(*shape), draw.floats(1)
        yield case(*inputs)
        for outputs in (2, 3, 4):
            yield case(*inputs, outputs=outputs, epsilon=0.1, decay=0.9, weight_decay=0.2)


@register_op
class SparseAdagrad(_Adagrad):
    """Adagrad on the rows `indices`, one after another."""

    inputs = "param moment indices:index grad lr"
    checks_values = True

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b = draw.shape(2)
        state = (
            draw.floats(a, b),
            draw.positive(a, b) if cls.row_state is None else draw.positive(a),
        )
        yield case(*state, draw.ints(a, 7), draw.floats(7, b), draw.floats(1))
        ids, grad = draw.ints(a, 2, 3, dtype="int64"), draw.floats(2, 3, b)
        yield case(*state, ids, grad, draw.floats(), epsilon=0.1, weight_decay=0.2)
        yield case(draw.floats(a), draw.positive(a), ids, draw.floats(2, 3), draw.floats(1))


@register_op
class RowWiseSparseAdagrad(SparseAdagrad):
    """SparseAdagrad with one moment per row, which sums the row's mean squared gradient."""

    row_state = 1
    counter_halflife: Literal[-1] = -1


@register_op
class Adadelta(Update):
    """Adds lr·grad, times the ratio of the root mean squares of past steps and gradients."""

    inputs = "param moment moment_delta grad lr"
    outputs = "param moment moment_delta"
    updates = ((0, 0), (1, 1), (2, 2))
    epsilon: float = 1e-5
    decay: float = 0.95

    def setup(self) -> None:
        super().setup()
        require_fraction(decay=self.decay)

    def rule(
        self, factors: Sequence[float], grad: Array, param: Array, moment: Array, delta: Array
    ) -> Sequence[Array]:
        blend(moment, grad * grad, self.decay)
        step = np.sqrt((delta + self.epsilon) / (moment + self.epsilon)) * grad
        blend(delta, step * step, self.decay)
        param += factors[0] * step
        return ()

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        inputs = *draw.positive(3, *(shape := draw.shape())), draw.floats(*shape), draw.floats(1)
        yield case(*inputs)
        yield case(*inputs, epsilon=0.1, decay=0.7)


@register_op
class SparseAdadelta(Adadelta):
    """Adadelta on the rows `indices`, one after another."""

    inputs = "param moment moment_delta indices:index grad lr"
    checks_values = True

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b = draw.shape(2)
        state = draw.positive(3, a, b)
        yield case(*state, draw.ints(a, 7), draw.floats(7, b), draw.floats(1))
        yield case(*state, draw.ints(a, 2, 3), draw.floats(2, 3, b), draw.floats(1), decay=0.7)
