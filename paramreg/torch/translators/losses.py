"""Distances and losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paramreg.ops.nn.cross_entropy import LEAST_PROBABILITY
from paramreg.torch.source import callable_in_source, formulas, translates
from paramreg.torch.translators.layout import matrix, widened

formulas(
    {
        "SquaredL2Distance": "ops.row_sums(({0} - {1}) ** 2) / 2",
        "L1Distance": "ops.row_sums(({0} - {1}).abs())",
        "DotProduct": "ops.row_sums({0} * {1})",
        "AveragedLoss": "ops.reduce({0}, statistic='sum', averages=True)",
        "MakeTwoClass": "torch.stack([1 - {0}, {0}], -1)",
        "SoftmaxWithLoss": "ops.softmax({0}, axis={op.axis})",
    }
)


@callable_in_source
def row_sums(x: Tensor) -> Tensor:
    return matrix(x, min(x.ndim, 1)).sum(1)


@translates("CosineSimilarity")
def cosine_similarity(x: Tensor, y: Tensor) -> Tensor:
    a, b = widened(x), widened(y)
    lengths = row_sums(a * a).clamp(min=1e-12).sqrt() * row_sums(b * b).clamp(min=1e-12).sqrt()
    return (row_sums(a * b) / lengths).to(x.dtype)


def _examples(x: Tensor) -> Tensor:
    return matrix(x, min(x.ndim - 1, 1))


def _surprise(p: Tensor) -> Tensor:
    return -widened(p).clamp(min=LEAST_PROBABILITY).log().to(p.dtype)


@translates("LabelCrossEntropy")
def label_cross_entropy(x: Tensor, labels: Tensor) -> Tensor:
    return _surprise(_examples(x).gather(1, labels.long().reshape(-1, 1))[:, 0])


@translates("CrossEntropy")
def cross_entropy(x: Tensor, labels: Tensor) -> Tensor:
    return (_surprise(_examples(x)) * _examples(labels)).sum(1)


@translates("SoftmaxWithLoss", 1)
def softmax_loss(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    axis: int = 1,
    scale: float = 1.0,
    label_prob: bool = False,
    average_by_batch_size: bool = False,
) -> Tensor:
    """The loss of no examples, or of examples without weight, is 0."""
    rows = matrix(logits, axis)
    if label_prob:
        shares = labels.reshape_as(rows)
        losses = -(rows.log_softmax(1).nan_to_num(torch.nan) * shares).sum(1)
    elif weights is None and rows.shape[0]:
        loss = F.cross_entropy(rows, labels.flatten().long())
        return loss if scale == 1 else loss * scale
    else:
        losses = F.cross_entropy(rows, labels.flatten().long(), reduction="none")
    if weights is not None:
        is_masked = (weights.flatten() == 0) & losses.isinf()
        losses = losses.masked_fill(is_masked, 0) * weights.flatten()
    total = widened(losses).sum() * scale
    if weights is None or average_by_batch_size:
        return (total / max(rows.shape[0], 1)).to(losses.dtype)
    weight = widened(weights).sum()
    return (total / weight.masked_fill(weight == 0, torch.inf)).to(losses.dtype)


def _mean_of_last(losses: Tensor) -> Tensor:
    return losses.sum(-1) / max(losses.shape[-1], 1) if losses.ndim else losses


@translates("SigmoidCrossEntropyWithLogits")
def logistic_loss(
    logits: Tensor, targets: Tensor, *, log_D_trick: bool = False, unjoined_lr_loss: bool = False
) -> Tensor:
    if log_D_trick:
        return _mean_of_last(F.softplus(-logits) * (2 * targets - 1))
    share = 1 - targets if unjoined_lr_loss else 1
    return _mean_of_last(F.softplus(logits) * share - logits * targets)


@translates("WeightedSigmoidCrossEntropyWithLogits")
def weighted_logistic_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return _mean_of_last((F.softplus(logits) - logits * targets) * weights)


@translates("MarginRankingCriterion")
def margin_ranking(first: Tensor, second: Tensor, labels: Tensor, *, margin: float) -> Tensor:
    return torch.relu(margin - labels.reshape_as(first) * (first - second.reshape_as(first)))


@translates("CosineEmbeddingCriterion")
def cosine_embedding(similarity: Tensor, labels: Tensor, *, margin: float) -> Tensor:
    is_alike = labels.reshape_as(similarity) == 1
    return torch.where(is_alike, 1 - similarity, torch.relu(similarity - margin))


@translates("Accuracy")
def accuracy(scores: Tensor, labels: Tensor, *, top_k: int = 1) -> Tensor:
    """Among equal scores, the class with the lower number ranks first."""
    column = labels.long().reshape(-1, 1)
    own = scores.gather(1, column)
    is_earlier = torch.arange(scores.shape[1], device=scores.device) < column
    ahead = (scores > own) | ((scores == own) & is_earlier)
    return ((ahead.sum(1) < top_k) & ~own[:, 0].isnan()).float().mean()
