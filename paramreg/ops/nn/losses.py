"""Margin losses, the mean of a loss, and accuracy."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType
from paramreg.ops.base import KeepsDtype, Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.nn.cross_entropy import label_places, labelled_rows
from paramreg.ops.nn.standardize import widened
from paramreg.ops.shapes import Tensor, count, require_float, require_rank, same_dim


@register_op
class AveragedLoss(KeepsDtype):
    """The mean of all elements, as a scalar. That of no elements is 0."""

    def infer(self, x: Tensor) -> Tensor:
        return Tensor((), require_float(x))

    @widened
    def run(self, x: Array) -> Array:
        return np.array(float(np.add.reduce(x, None)) / (x.size or 1), x.dtype)

    def gradient(self, g: Backward) -> Gradients:
        return [g.AveragedLossGradient([g.inputs[0], g.grad()])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for shape in (draw.shape(), (), (0, 3)):
            yield case(draw.floats(*shape))


@register_op
class AveragedLossGradient(KeepsDtype):
    """The gradient of AveragedLoss."""

    inputs = "X dY"
    outputs = "dX"

    def run(self, x: Array, dy: Array) -> Array:
        return np.full(x.shape, dy.item() / (x.size or 1), x.dtype)

    def gradient(self, g: Backward) -> Gradients:
        return [None, g.AveragedLoss([g.grad()])]


class _MarginRanking(KeepsDtype):
    margin: float = 1.0

    def shortfalls(self, first: Array, second: Array, labels: Array) -> tuple[Any, Any]:
        """The labels as floats, and by how much each pair misses the margin, both flat."""
        signs = labels.ravel().astype(first.dtype)
        return signs, self.margin - signs * (first.ravel() - second.ravel())


@register_op
class MarginRankingCriterion(_MarginRanking):
    """max(0, margin − label·(X1 − X2)), where a label is 1 if X1 should rank higher, else −1."""

    inputs = "X1 X2 labels:index"

    def infer(self, first: Tensor, second: Tensor, labels: Tensor) -> Tensor:
        size = same_dim("the sizes of X1 and X2", count(first.shape), count(second.shape))
        labelled_rows(size, labels)
        return Tensor(first.shape, require_float(first, second))

    def run(self, first: Array, second: Array, labels: Array) -> Any:
        return np.maximum(self.shortfalls(first, second, labels)[1], 0).reshape(first.shape)

    def gradient(self, g: Backward) -> Gradients:
        return [*g.MarginRankingCriterionGradient([*g.inputs, g.grad()], 2, **g.args), None]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(*draw.floats(2, 8), 2 * draw.ints(2, 8) - 1)
        yield case(*draw.floats(2, 8, 1), 2 * draw.ints(2, 8) - 1, margin=0.3)


@register_op
class MarginRankingCriterionGradient(_MarginRanking):
    """The gradients of MarginRankingCriterion."""

    inputs = "X1 X2 labels:index dY"
    outputs = "dX1 dX2"

    def infer(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs[:2]

    def run(self, first: Array, second: Array, labels: Array, dy: Array) -> tuple[Any, ...]:
        signs, shortfalls = self.shortfalls(first, second, labels)
        slopes = signs * dy.ravel() * (shortfalls >= 0)
        return -slopes.reshape(first.shape), slopes.reshape(second.shape)


@register_op
class CosineEmbeddingCriterion(KeepsDtype):
    """1 − similarity where the label is 1, and max(0, similarity − margin) where it is −1."""

    inputs = "similarity labels:index"
    margin: float = 0.0

    def infer(self, similarity: Tensor, labels: Tensor) -> Tensor:
        labelled_rows(count(similarity.shape), labels)
        return Tensor(similarity.shape, require_float(similarity))

    def run(self, similarity: Array, labels: Array) -> Array:
        flat = similarity.ravel()
        losses = np.where(labels.ravel() == 1, 1 - flat, np.maximum(flat - self.margin, 0))
        return losses.reshape(similarity.shape)

    def gradient(self, g: Backward) -> Gradients:
        return [g.CosineEmbeddingCriterionGradient([*g.inputs, g.grad()], **g.args), None]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(8, low=-1, high=1), 2 * draw.ints(2, 8) - 1)
        yield case(draw.floats(8, 1, low=-1, high=1), 2 * draw.ints(2, 8) - 1, margin=0.3)


@register_op
class CosineEmbeddingCriterionGradient(KeepsDtype):
    """The gradient of CosineEmbeddingCriterion."""

    inputs = "similarity labels:index dY"
    outputs = "dsimilarity"
    margin: float = 0.0

    def run(self, similarity: Array, labels: Array, dy: Array) -> Array:
        return np.where(labels.reshape(dy.shape) == 1, -dy, dy * (similarity >= self.margin))


@register_op
class Accuracy(Operator):
    """The share of examples whose label is among the `top_k` scores. Earlier classes win ties."""

    inputs = "scores labels:index"
    outputs = "accuracy:computed"
    stops_gradient = True
    checks_values = True
    top_k: int = 1

    def setup(self) -> None:
        if self.top_k < 1:
            raise ParamregError(f"top_k must be 1 or more, not {self.top_k}")

    def infer(self, scores: Tensor, labels: Tensor) -> Tensor:
        require_rank(scores, "scores", 2)
        require_float(scores)
        labelled_rows(scores.shape[0], labels)
        return Tensor((), FLOAT32)

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [FLOAT32]

    def run(self, scores: Array, labels: Array) -> Array:
        own = scores.take(label_places(scores, labels))[:, None]
        ahead = scores > own
        ahead |= (scores == own) & (np.arange(scores.shape[1]) < labels.reshape(-1, 1))
        right = (ahead.sum(1) < self.top_k) & ~np.isnan(own[:, 0])
        return np.array(right.mean() if right.size else np.nan, FLOAT32)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(20, 3), draw.ints(3, 20))
        yield case(draw.floats(20, 5).round(), draw.ints(5, 20), top_k=draw.dim(1, 3))
