"""Cross entropies of logits under a sigmoid."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.nn.cross_entropy import needs_float
from paramreg.ops.nn.standardize import widened
from paramreg.ops.shapes import Tensor, require_float, same_shape


def _softplus(x: Array, linear: Any = 0) -> Any:
    """log(1 + eˣ) − `linear`. The large terms cancel before the small one is added."""
    tail = np.abs(x)
    np.negative(tail, out=tail)
    np.log1p(np.exp(tail, out=tail), out=tail)
    tail += np.maximum(x, 0) - linear
    return tail


def _sigmoid(x: Array) -> Any:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


class _Logistic(KeepsDtype):
    """A loss per logit, which is weighted if there are weights and averaged over the last axis."""

    def losses(self, logits: Array, targets: Array) -> Any:
        return _softplus(logits, logits * targets)

    def slopes(self, logits: Array, targets: Array) -> Any:
        return _sigmoid(logits) - targets


class _Variants(_Logistic):
    log_D_trick: bool = False
    unjoined_lr_loss: bool = False

    def setup(self) -> None:
        if self.log_D_trick and self.unjoined_lr_loss:
            raise ParamregError("log_D_trick and unjoined_lr_loss exclude each other")

    def losses(self, logits: Array, targets: Array) -> Any:
        if self.log_D_trick:
            return (2 * targets - 1) * _softplus(-logits)
        if self.unjoined_lr_loss:
            return (1 - targets) * _softplus(logits) - targets * logits
        return super().losses(logits, targets)

    def slopes(self, logits: Array, targets: Array) -> Any:
        if self.log_D_trick:
            return (1 - 2 * targets) * _sigmoid(-logits)
        if self.unjoined_lr_loss:
            return (1 - targets) * _sigmoid(logits) - targets
        return super().slopes(logits, targets)


class _Loss(_Logistic):
    def infer(self, *inputs: Tensor) -> Tensor:
        return Tensor(same_shape(*[x.shape for x in inputs])[:-1], require_float(*inputs))

    @widened
    def run(self, logits: Array, targets: Array, *weights: Array) -> Any:
        losses = self.losses(np.atleast_1d(logits), np.atleast_1d(targets))
        if weights:
            losses *= weights[0]
        return losses.sum(-1) / losses.dtype.type(losses.shape[-1] or 1)


class _LossGradient(_Logistic):
    outputs = "dlogits"

    def infer(self, dy: Tensor, logits: Tensor, *_: Tensor) -> Tensor:
        return logits

    @widened
    def run(self, dy: Array, logits: Array, targets: Array, *weights: Array) -> Any:
        slopes = self.slopes(np.atleast_1d(logits), np.atleast_1d(targets))
        if weights:
            slopes *= weights[0]
        slopes *= dy[..., None] / (slopes.shape[-1] or 1)
        return slopes.reshape(logits.shape)


def _shares(g: Backward) -> str:
    """The gradient of each logit's loss: the slope is 1 at the logit 0 and the target −0.5."""
    constants = [g.filled(g.inputs[1], value) for value in (0.0, -0.5)]
    return str(g.SigmoidCrossEntropyWithLogitsGradient([g.grad(), *constants]))


@register_op
class SigmoidCrossEntropyWithLogits(_Variants, _Loss):
    """The binary cross entropy of sigmoid(logits) and targets, averaged over the last axis."""

    inputs = "logits targets"

    def gradient(self, g: Backward) -> Gradients:
        dlogits = g.SigmoidCrossEntropyWithLogitsGradient([g.grad(), *g.inputs], **g.args)
        if not needs_float(g, 1):
            return [dlogits, None]
        slopes = g.Negative([g.inputs[0]])
        if self.log_D_trick:
            slopes = g.Scale([g.Softplus([slopes])], scale=2.0)
        elif self.unjoined_lr_loss:
            slopes = g.Sub([slopes, g.Softplus([g.inputs[0]])])
        return [dlogits, g.Mul([slopes, _shares(g)])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for shape in ((), draw.shape()):
            inputs = draw.floats(*shape), draw.floats(*shape, low=0, high=1)
            yield case(*inputs)
            yield case(*inputs, log_D_trick=1)
            yield case(*inputs, unjoined_lr_loss=1)


@register_op
class SigmoidCrossEntropyWithLogitsGradient(_Variants, _LossGradient):
    """The gradient of SigmoidCrossEntropyWithLogits."""

    inputs = "dY logits targets"


@register_op
class WeightedSigmoidCrossEntropyWithLogits(_Loss):
    """SigmoidCrossEntropyWithLogits with a weight for each logit."""

    inputs = "logits targets weights"

    def gradient(self, g: Backward) -> Gradients:
        logits, targets, weights = g.inputs
        dlogits = g.WeightedSigmoidCrossEntropyWithLogitsGradient([g.grad(), *g.inputs])
        shares = _shares(g)
        dtargets = g.Mul([g.Mul([g.Negative([logits]), weights]), shares])
        losses = g.Sub([g.Softplus([logits]), g.Mul([logits, targets])])
        return [
            dlogits,
            dtargets if needs_float(g, 1) else None,
            g.Mul([losses, shares]) if needs_float(g, 2) else None,
        ]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        shape = draw.shape()
        yield case(draw.floats(*shape), draw.floats(*shape, low=0, high=1), draw.positive(*shape))


@register_op
class WeightedSigmoidCrossEntropyWithLogitsGradient(_LossGradient):
    """The gradient of WeightedSigmoidCrossEntropyWithLogits."""

    inputs = "dY logits targets weights"
