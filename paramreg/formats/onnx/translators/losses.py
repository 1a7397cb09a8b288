"""Distances and losses."""

from collections.abc import Callable
from typing import Any

from paramreg.arrays import FLOAT32, INT64
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.reductions import averaged
from paramreg.formats.onnx.translators.table import Results, family, translates
from paramreg.ops.nn.cross_entropy import LEAST_PROBABILITY


def _length(rows: Value) -> Value:
    return rows.reduce("SumSquare", [1]).Max(1e-12).Sqrt()


_MEASURES: dict[str, Callable[[Value, Value], Value]] = {
    "SquaredL2Distance": lambda x, y: (x - y).reduce("SumSquare", [1]) / 2,
    "L1Distance": lambda x, y: (x - y).reduce("L1", [1]),
    "DotProduct": lambda x, y: (x * y).reduce("Sum", [1]),
    "CosineSimilarity": lambda x, y: (x * y).reduce("Sum", [1]) / (_length(x) * _length(y)),
}


@family(_MEASURES, widen=True)
def _pairwise(measure: Callable[..., Value], g: Builder, op: Any, *pair: Value) -> Results:
    return measure(*[x.matrix(min(x.rank, 1)) for x in pair])


def _examples(x: Value) -> Value:
    return x.matrix(min(x.rank - 1, 1))


def _column(labels: Value) -> Value:
    return labels.cast(INT64).reshape(-1, 1)


@translates("AveragedLoss", widen=True)
def _averaged_loss(g: Builder, op: Any, x: Value) -> Results:
    return averaged(x.flat().reduce("Sum", [0]), x.Size())


@translates("LabelCrossEntropy", widen=True)
def _label_cross_entropy(g: Builder, op: Any, x: Value, labels: Value) -> Results:
    chosen = _examples(x).GatherElements(_column(labels), axis=1).flat()
    return chosen.Max(LEAST_PROBABILITY).Log().Neg()


@translates("CrossEntropy", widen=True)
def _cross_entropy(g: Builder, op: Any, x: Value, labels: Value) -> Results:
    logs = _examples(x).Max(LEAST_PROBABILITY).Log()
    return (logs * _examples(labels)).reduce("Sum", [1]).Neg()


@translates("MakeTwoClass")
def _two_classes(g: Builder, op: Any, x: Value) -> Results:
    column = x.Unsqueeze([-1])
    return (1 - column).Concat(column, axis=-1)


@translates("SoftmaxWithLoss", widen=True)
def _softmax_loss(g: Builder, op: Any, logits: Value, labels: Value, *weights: Value) -> Results:
    rows = logits.matrix(op.axis)
    logs = rows.LogSoftmax(axis=1)
    if op.label_prob:
        shares = labels.reshape(rows.dims())
        chosen = shares.Equal(0).where(0, logs * shares).reduce("Sum", [1])
    else:
        chosen = logs.GatherElements(_column(labels), axis=1).flat()
    examples = chosen.Size().cast(logits.dtype)
    if weights:
        chosen = weights[0].flat().Equal(0).where(0, chosen * weights[0].flat())
        if not op.average_by_batch_size:
            examples = weights[0].flat().reduce("Sum", [0])
    loss = examples.Equal(0).where(0, chosen.reduce("Sum", [0]) * -op.scale / examples)
    return rows.Softmax(axis=1).reshape(logits.dims()), loss


@translates("SigmoidCrossEntropyWithLogits WeightedSigmoidCrossEntropyWithLogits", widen=True)
def _logistic_loss(g: Builder, op: Any, logits: Value, targets: Value, *weights: Value) -> Results:
    if weights:
        losses = (logits.Softplus() - logits * targets) * weights[0]
    elif op.log_D_trick:
        losses = logits.Neg().Softplus() * (2 * targets - 1)
    elif op.unjoined_lr_loss:
        losses = logits.Softplus() * (1 - targets) - logits * targets
    else:
        losses = logits.Softplus() - logits * targets
    if not logits.rank:
        return losses
    return averaged(losses.reduce("Sum", [logits.rank - 1]), logits.dim(-1).scalar())


@translates("MarginRankingCriterion")
def _margin_ranking(g: Builder, op: Any, first: Value, second: Value, labels: Value) -> Results:
    lead = labels.flat().cast(first.dtype) * (first.flat() - second.flat())
    return g.node("Sub", op.margin, lead).Relu().reshape(first.dims())


@translates("CosineEmbeddingCriterion")
def _cosine_embedding(g: Builder, op: Any, similarity: Value, labels: Value) -> Results:
    is_alike = labels.cast(INT64).reshape(similarity.dims()).Equal(1)
    return is_alike.where(1 - similarity, (similarity - op.margin).Relu())


@translates("Accuracy", widen=True)
def _accuracy(g: Builder, op: Any, scores: Value, labels: Value) -> Results:
    """Among equal scores, the class with the lower number ranks first."""
    own = scores.GatherElements(_column(labels), axis=1)
    is_earlier = g.arange(scores.dim(1)).Less(_column(labels))
    ahead = scores.Greater(own).Or(scores.Equal(own).And(is_earlier)).cast(INT64)
    right = ahead.reduce("Sum", [1]).Less(op.top_k).And(own.flat().IsNaN().Not())
    return right.cast(FLOAT32).reduce("Sum", [0]) / right.Size().cast(FLOAT32)
