"""RMSProp, as Caffe2 and as PyTorch define it."""

from collections.abc import Iterator, Sequence

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.updates.stepping import Update, blend


@register_op
class RmsProp(Update):
    """Caffe2's RMSProp step: momentum·moment + lr·grad / √(mean_square + epsilon)."""

    inputs = "grad mean_square moment lr"
    outputs = "step mean_square moment"
    updates = ((1, 1), (2, 2))
    decay: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-5

    def rule(
        self, factors: Sequence[float], grad: Array, square: Array, moment: Array
    ) -> Sequence[Array]:
        blend(square, grad * grad, self.decay)
        moment *= self.momentum
        moment += factors[0] * grad / np.sqrt(square + self.epsilon)
        return [moment]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        grad, moment = draw.floats(2, *draw.shape())
        inputs = grad, draw.positive(*grad.shape), moment, draw.floats(1)
        yield case(*inputs)
        yield case(*inputs, decay=0.7, momentum=0.5, epsilon=0.1)


@register_op
class RMSPropUpdate(Update):
    """PyTorch's RMSprop. After lr: momentum_buffer if momentum > 0, then grad_avg if centered."""

    inputs = "param square_avg grad lr momentum_buffer? grad_avg?"
    outputs = "param square_avg momentum_buffer? grad_avg?"
    updates = ((0, 0), (1, 1), (4, 2), (5, 3))
    in_caffe2 = False
    alpha: float = 0.99
    epsilon: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    def setup(self) -> None:
        super().setup()
        extra = (self.momentum > 0) + self.centered
        if self.n_inputs != 4 + extra or self.n_outputs > 2 + extra:
            raise ParamregError(
                f"with momentum={self.momentum} and centered={self.centered} it takes "
                f"{4 + extra} inputs and gives {2 + extra} outputs"
            )

    def rule(
        self, factors: Sequence[float], grad: Array, param: Array, square: Array, *rest: Array
    ) -> Sequence[Array]:
        blend(square, grad * grad, self.alpha)
        if self.centered:
            blend(rest[-1], grad, self.alpha)
            square = np.maximum(square - rest[-1] * rest[-1], 0)  # Rounding can take it below.
        step = grad / (np.sqrt(square) + self.epsilon)
        if self.momentum > 0:
            step = np.add(self.momentum * rest[0], step, out=rest[0])
        param -= factors[0] * step
        return ()

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        param, grad, buffer, mean = draw.floats(4, *draw.shape())
        inputs = param, mean * mean + 1, grad, draw.positive(1)
        yield case(*inputs)
        yield case(*inputs, buffer, momentum=0.9, alpha=0.8, epsilon=0.1)
        yield case(*inputs, mean, centered=True)
        yield case(*inputs, buffer, mean, momentum=0.9, centered=True)
