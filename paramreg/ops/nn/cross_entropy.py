"""Cross entropies of probabilities."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.arrays import is_float
from paramreg.errors import ParamregError
from paramreg.graph import Array, Dim
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.linear import as_matrix
from paramreg.ops.nn.standardize import sum_over, widened
from paramreg.ops.shapes import (
    Tensor,
    count,
    matrix_shape,
    require,
    require_float,
    require_integer,
    same_dim,
    same_shape,
)

#: Probabilities count as at least this, so that their logarithms are finite.
LEAST_PROBABILITY = 1e-20


def label_places(scores: Array, labels: Array) -> Array:
    """Where each row's label is in the flattened matrix `scores`."""
    labels = labels.ravel()
    try:
        return np.ravel_multi_index((np.arange(len(scores)), labels), scores.shape)
    except ValueError:
        classes = scores.shape[1]
        wrong = labels[(labels < 0) | (labels >= classes)][0]
        raise ParamregError(
            f"the label {wrong} is out of range: {classes} classes allow 0 to {classes - 1}"
        ) from None


def labelled_rows(rows: Dim, labels: Tensor) -> Dim:
    """The number of examples, given that `labels` must hold one integer for each."""
    require_integer(labels, "labels")
    return same_dim("the numbers of examples and labels", rows, count(labels.shape))


def needs_float(g: Backward, position: int) -> bool:
    """Whether to add a gradient that Caffe2 leaves out: that of soft labels or weights."""
    return any(g.needs[position : position + 1]) and is_float(g.type_of(g.inputs[position]).dtype)


def clipped_log(g: Backward, probabilities: str) -> str:
    """The logarithms that a cross entropy takes."""
    return str(g.Log([g.Clip([probabilities], min=LEAST_PROBABILITY)]))


def _examples_by_classes(x: Tensor) -> tuple[Dim, Dim]:
    require(x.rank, "X must have at least one axis")
    return matrix_shape(x.shape, min(x.rank - 1, 1))


def _as_rows(x: Array) -> Array:
    """One example per row. A vector is one example."""
    return as_matrix(x, min(x.ndim - 1, 1))


@register_op
class LabelCrossEntropy(KeepsDtype):
    """For each example, −log of the probability that X gives to its label."""

    inputs = "X labels:index"
    checks_values = True

    def infer(self, x: Tensor, labels: Tensor) -> Tensor:
        return Tensor((labelled_rows(_examples_by_classes(x)[0], labels),), require_float(x))

    @widened
    def run(self, x: Array, labels: Array) -> Any:
        return -np.log(np.maximum(x.take(label_places(_as_rows(x), labels)), LEAST_PROBABILITY))

    def gradient(self, g: Backward) -> Gradients:
        return [g.LabelCrossEntropyGradient([*g.inputs, g.grad()]), None]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, k = draw.shape(2)
        yield case(draw.positive(n, k), draw.ints(k, n))
        yield case(draw.positive(n, k, 2), draw.ints(2 * k, n, 1))
        yield case(draw.positive(k), draw.ints(k, 1))
        yield case(draw.positive(n, k), draw.ints(k, n, dtype="uint64"), caffe2="nothing")


@register_op
class LabelCrossEntropyGradient(KeepsDtype):
    """The gradient of LabelCrossEntropy."""

    inputs = "X labels:index dY"
    outputs = "dX"
    checks_values = True

    @widened
    def run(self, x: Array, labels: Array, dy: Array) -> Array:
        places, dx = label_places(_as_rows(x), labels), np.zeros(x.shape, x.dtype)
        dx.put(places, -dy / np.maximum(x.take(places), LEAST_PROBABILITY))
        return dx


@register_op
class CrossEntropy(KeepsDtype):
    """For each example, −Σ labels·log X, where both hold probabilities."""

    inputs = "X labels"
    checks_values = True

    def infer(self, x: Tensor, labels: Tensor) -> Tensor:
        rows, _ = same_shape(_examples_by_classes(x), _examples_by_classes(labels))
        return Tensor((rows,), require_float(x, labels))

    @widened
    def run(self, x: Array, labels: Array) -> Any:
        if (wrong := labels[(labels < 0) | (labels > 1)]).size:
            raise ParamregError(f"labels must be probabilities from 0 to 1, not {wrong[0]:g}")
        logs = np.maximum(_as_rows(x), LEAST_PROBABILITY)
        return -sum_over((1,), np.log(logs, out=logs), _as_rows(labels)).ravel()

    def gradient(self, g: Backward) -> Gradients:
        (x, labels), dy = g.inputs, g.grad()
        dlabels = None
        if needs_float(g, 1):  # The gradient operator computes −dY·second/first.
            logs = g.ResizeLike([clipped_log(g, x), labels])
            dlabels = g.CrossEntropyGradient([g.filled(labels, 1.0), logs, dy])
        return [g.CrossEntropyGradient([x, labels, dy]), dlabels]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, k = draw.shape(2)
        x, labels = draw.floats(2, n, 2 * k, low=0.1, high=0.9)
        yield case(x, labels)
        yield case(x.reshape(n, k, 2), labels)
        yield case(x[0], labels[0], caffe2="nothing")


@register_op
class CrossEntropyGradient(KeepsDtype):
    """The gradient of CrossEntropy."""

    inputs = "X labels dY"
    outputs = "dX"

    @widened
    def run(self, x: Array, labels: Array, dy: Array) -> Any:
        dx = _as_rows(labels) * -dy[:, None]
        dx /= np.maximum(_as_rows(x), LEAST_PROBABILITY)
        return dx.reshape(x.shape)


@register_op
class MakeTwoClass(KeepsDtype):
    """The probabilities 1 − X and X, along a new last axis."""

    def infer(self, x: Tensor) -> Tensor:
        return Tensor((*x.shape, 2), require_float(x))

    def run(self, x: Array) -> Array:
        return np.stack([x.dtype.type(1) - x, x], axis=-1)

    def gradient(self, g: Backward) -> Gradients:
        return [g.MakeTwoClassGradient([g.grad()])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape(), low=0, high=1))


@register_op
class MakeTwoClassGradient(KeepsDtype):
    """The gradient of MakeTwoClass."""

    inputs = "dY"
    outputs = "dX"

    def infer(self, dy: Tensor) -> Tensor:
        return Tensor(dy.shape[:-1], dy.dtype)

    def run(self, dy: Array) -> Any:
        return dy[..., 1] - dy[..., 0]
