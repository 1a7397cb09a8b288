"""Softmax, alone and fused with its cross entropy."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from paramreg import kernels
from paramreg.arrays import is_float
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType, TensorType
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.linear import as_matrix
from paramreg.ops.nn.cross_entropy import (
    LEAST_PROBABILITY,
    clipped_log,
    label_places,
    labelled_rows,
    needs_float,
)
from paramreg.ops.nn.standardize import divisor, sum_over, widened
from paramreg.ops.shapes import (
    Tensor,
    canonical_axis,
    count,
    matrix_shape,
    require,
    require_float,
    same_dim,
    same_shape,
)

#: How far from 1 soft labels may sum, which allows for rounding to half precision.
_LABEL_TOLERANCE = 1e-2


def softmax(logits: Array) -> Any:
    """The softmax of each row of a matrix."""
    if not logits.size:
        return logits.copy()
    powers = logits - logits.max(1, keepdims=True)
    np.exp(powers, out=powers)
    powers /= sum_over((1,), powers)
    return powers


def _surprises(logits: Array) -> Any:
    """−log softmax of each row, also where the softmax itself underflows."""
    gaps = logits.max(1, keepdims=True, initial=-np.inf) - logits
    gaps += np.log(np.exp(-gaps).sum(1, keepdims=True))
    return gaps


class _Flattening(KeepsDtype):
    axis: int = 1

    def flattened(self, g: Backward, blob: str) -> str:
        """`blob`, which has the rank of the node's first input, as a matrix."""
        shape = g.type_of(g.inputs[0]).shape
        return str(g.Flatten([blob], axis=self.axis % len(shape) if shape else self.axis))


@register_op
class Softmax(_Flattening):
    """eˣ divided by its sum over all the axes from `axis` on."""

    def infer(self, x: Tensor) -> Tensor:
        canonical_axis(self.axis, x.rank)
        return Tensor(x.shape, require_float(x))

    @widened
    def run(self, x: Array) -> Any:
        return softmax(as_matrix(x, self.axis)).reshape(x.shape)

    def gradient(self, g: Backward) -> Gradients:
        return [g.SoftmaxGradient([g.outputs[0], g.grad()], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape(2)))
        yield case(draw.floats(*draw.shape(4)))
        yield case(draw.floats(*draw.shape(3)), axis=draw.dim(0, 2))
        yield case(draw.floats(*draw.shape()) + draw.choice([-200, 200]), axis=-1)


@register_op
class SoftmaxGradient(_Flattening):
    """The gradient of Softmax."""

    inputs = "Y dY"
    outputs = "dX"

    @widened
    def run(self, y: Array, dy: Array) -> Any:
        rows, dy = as_matrix(y, self.axis), as_matrix(dy, self.axis)
        dx = dy - sum_over((1,), rows, dy)
        dx *= rows
        return dx.reshape(y.shape)

    def gradient(self, g: Backward) -> Gradients:
        y, dy, ddx = (self.flattened(g, blob) for blob in (*g.inputs, g.grad()))
        for_y = g.Mul([ddx, dy])
        for a, b in ((ddx, dy), (dy, ddx)):
            for_y = g.Sub([for_y, g.Mul([a, g.DotProduct([y, b])], broadcast=True, axis=0)])
        for_dy = g.SoftmaxGradient([g.inputs[0], g.grad()], **g.args)
        return [g.ResizeLike([for_y, g.inputs[0]]), for_dy]


class _SoftmaxLoss(_Flattening):
    checks_values = True
    scale: float = 1.0
    label_prob: bool = False
    average_by_batch_size: bool = False
    order: Literal["NCHW"] = "NCHW"

    def setup(self) -> None:
        if not self.scale >= 0:
            raise ParamregError(f"scale must be 0 or more, not {self.scale}")

    def share(self, examples: int, weights: Sequence[Array]) -> float:
        """What an example of weight 1 counts in the loss."""
        total = float(weights[0].sum()) if weights and not self.average_by_batch_size else examples
        return self.scale / total if total else 0.0

    def records(self, *inputs: TensorType) -> bool:
        has_weights = len(inputs) == len(self.signature()[0])
        return not (self.label_prob or has_weights)


@register_op
class SoftmaxWithLoss(_SoftmaxLoss):
    """The softmax P of the logits, and `scale` times its weighted mean cross entropy.

    Labels are class numbers, or with `label_prob` a distribution over the classes. The weighted
    sum is divided by the total weight, or with `average_by_batch_size` by the number of examples.
    """

    inputs = "logits labels:index weights?"
    outputs = "P loss"

    def infer(self, logits: Tensor, labels: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        axis = canonical_axis(self.axis, logits.rank)
        rows, classes = matrix_shape(logits.shape, axis)
        if self.label_prob:
            require_float(logits, labels)
            same_shape((rows, classes), matrix_shape(labels.shape, axis))
        else:
            require(not is_float(labels.dtype), "labels must hold integers, unless label_prob=1")
            rows = labelled_rows(rows, labels)
        if weights:
            same_dim("the numbers of examples and weights", rows, count(weights[0].shape))
        return logits, Tensor((), require_float(logits, *weights))

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return dtypes[:1] * 2

    @widened
    def run(self, logits: Array, labels: Array, *weights: Array) -> tuple[Any, ...]:
        rows = as_matrix(logits, self.axis)
        p, loss = softmax(rows), None
        if self.wanted[1]:
            losses = _soft_losses(rows, labels) if self.label_prob else _losses(rows, p, labels)
            if weights:
                losses[weights[0].ravel() == 0] = 0  # Its label's logit may be −∞.
                losses *= weights[0].ravel()
            total = float(np.add.reduce(losses))
            loss = np.array(total * self.share(len(rows), weights), p.dtype)
        return p.reshape(logits.shape), loss

    def record(self, tape: "kernels.Tape", logits: Array, labels: Array) -> tuple[Any, ...]:
        rows = as_matrix(logits, self.axis)
        p, loss = tape.softmax_loss(rows, labels, self.share(len(rows), ()))
        return p.reshape(logits.shape), loss

    def gradient(self, g: Backward) -> Gradients:
        (logits, labels, *weights), p, (dp, dloss) = g.inputs, g.outputs[0], g.grads
        through_p = g.SoftmaxGradient([p, dp], axis=self.axis) if dp else None
        if not dloss:
            return [through_p, None, None]
        dlogits = g.SoftmaxWithLossGradient([*g.inputs, p, dloss], **g.args)
        dlabels = None
        if self.label_prob and needs_float(g, 1):  # The gradient operator weights P − labels.
            inputs = [logits, clipped_log(g, p), *weights, g.filled(p, 0.0), dloss]
            dlabels = g.ResizeLike([g.SoftmaxWithLossGradient(inputs, **g.args), labels])
        return [
            g.Add([dlogits, through_p]) if dp else dlogits,
            dlabels,
            self._weights_gradient(g, dloss) if needs_float(g, 2) else None,
        ]

    def _weights_gradient(self, g: Backward, dloss: str) -> Any:
        (_, labels, weights), (p, loss) = g.inputs, g.outputs
        rows = self.flattened(g, p)
        if self.label_prob:
            losses = g.CrossEntropy([rows, g.ResizeLike([labels, rows])])
        else:
            losses = g.LabelCrossEntropy([rows, g.FlattenToVec([labels])])
        losses = g.Scale([g.ResizeLike([losses, weights])], scale=self.scale)
        if self.average_by_batch_size:
            return g.Mul([losses, g.AveragedLossGradient([weights, dloss])])
        total = divisor(g, g.SumElements([weights]), loss)
        return g.Mul([g.Sub([losses, loss]), g.Div([dloss, total])])

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, t, k = draw.shape(3)
        logits, labels, weights = draw.floats(n, k), draw.ints(k, n), draw.positive(n)
        soft = softmax(draw.floats(n, k))
        yield case(logits, labels)
        yield case(logits * 100, labels[:, None], scale=0.5)
        yield case(logits, labels.astype("int64"), caffe2="nothing")
        yield case(logits, labels, weights, scale=2)
        yield case(logits, labels, weights[:, None], average_by_batch_size=1)
        yield case(logits, soft, label_prob=1)
        yield case(logits, soft, weights, label_prob=1, scale=2)
        yield case(draw.floats(n, t, k), draw.ints(t * k, n))
        yield case(draw.floats(n, t, k), draw.ints(k, n, t), draw.positive(n, t), axis=-1)


def _losses(logits: Array, p: Array, labels: Array) -> Any:
    places = label_places(p, labels)
    chosen = p.take(places)
    if np.minimum.reduce(chosen, initial=1) > LEAST_PROBABILITY:
        return -np.log(chosen)
    return _surprises(logits).take(places)


def _soft_losses(logits: Array, labels: Array) -> Any:
    labels = labels.reshape(logits.shape)
    if (least := labels.min(initial=0)) < -_LABEL_TOLERANCE:
        raise ParamregError(f"with label_prob=1, labels must be 0 or more, not {least:g}")
    totals = labels.sum(1)
    if (wrong := totals[np.abs(totals - 1) > _LABEL_TOLERANCE]).size:
        raise ParamregError(f"with label_prob=1, each row's labels must sum to 1, not {wrong[0]:g}")
    surprises = _surprises(logits)
    surprises[labels == 0] = 0  # A class may be masked with a logit of −∞.
    return sum_over((1,), surprises, labels).ravel()


@register_op
class SoftmaxWithLossGradient(_SoftmaxLoss):
    """The gradient of the loss of SoftmaxWithLoss."""

    inputs = "logits labels:index weights? P dloss"
    outputs = "dlogits"

    @widened
    def run(self, logits: Array, labels: Array, *others: Array) -> Any:
        *weights, p, dloss = others
        p = as_matrix(p, self.axis)
        if self.label_prob:
            dlogits = p - labels.reshape(p.shape)
        else:
            dlogits = p.copy()
            dlogits.ravel()[label_places(p, labels)] -= 1
        share = self.share(len(p), weights) * dloss.item()
        dlogits *= weights[0].reshape(-1, 1) * share if weights else share
        return dlogits.reshape(logits.shape)

    def record(
        self, tape: "kernels.Tape", logits: Array, labels: Array, p: Array, dloss: Array
    ) -> Any:
        p = as_matrix(p, self.axis)
        dlogits = tape.softmax_loss_gradient(p, labels, dloss, self.share(len(p), ()))
        return dlogits.reshape(logits.shape)
