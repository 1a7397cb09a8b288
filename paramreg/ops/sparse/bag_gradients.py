"""The gradients of sums and means over bags, under each name that Caffe2 has for them."""

from typing import Any, ClassVar

import numpy as np

from paramreg.graph import Array
from paramreg.ops.base import register_op
from paramreg.ops.dtypes import KeepsDtype
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require_float, require_integer_vector, same_dim
from paramreg.ops.sparse.bags import averaged, check_lengths, scaled
from paramreg.ops.sparse.lookups import check_ids, take
from paramreg.ops.sparse.segments import as_rows


def _spread_type(dy: Tensor, lengths: Tensor, *entries: Tensor) -> Tensor:
    """The type of one row of dY for each entry."""
    require_integer_vector(lengths, "lengths")
    same_dim("the numbers of bags in dY and lengths", dy.shape[0], lengths.shape[0])
    total = same_dim("the numbers of entries", *[tensor.shape[0] for tensor in entries])
    return Tensor((total, *dy.shape[1:]), require_float(dy))


class _Spreading(KeepsDtype):
    """Repeats each bag's gradient for its entries. A third input tells only how many there are."""

    inputs = "dY lengths:index entries?"
    checks_values = True
    mean: ClassVar[bool] = False

    def infer(self, dy: Tensor, lengths: Tensor, *entries: Tensor) -> Tensor:
        return _spread_type(dy, lengths, *entries)

    def run(self, dy: Array, lengths: Array, entries: Array | None = None) -> Array:
        lengths = check_lengths(lengths, None if entries is None else len(entries))
        same_dim("the numbers of bags in dY and lengths", len(dy), len(lengths))
        return np.repeat(averaged(dy, lengths) if self.mean else dy, lengths, 0)

    def gradient(self, g: Backward) -> Gradients:
        return [g.add("LengthsMean" if self.mean else "LengthsSum", [g.grad(), g.inputs[1]])]


@register_op
class LengthsSumGradient(_Spreading):
    """The gradient of LengthsSum."""


@register_op
class LengthsIndicesInGradientSumGradient(_Spreading):
    """The gradient of LengthsSum, as Caffe2 writes it."""


@register_op
class SparseLengthsIndicesInGradientSumGradient(_Spreading):
    """The values of the sparse gradient of SparseLengthsSum."""


@register_op
class LengthsMeanGradient(_Spreading):
    """The gradient of LengthsMean."""

    mean = True


@register_op
class LengthsIndicesInGradientMeanGradient(LengthsMeanGradient):
    """The gradient of LengthsMean, as Caffe2 writes it."""


@register_op
class SparseLengthsIndicesInGradientMeanGradient(LengthsMeanGradient):
    """The values of the sparse gradient of SparseLengthsMean."""


@register_op
class LengthsWeightedSumGradient(KeepsDtype):
    """The gradient of LengthsWeightedSum for its data."""

    inputs = "weights dY lengths:index"
    checks_values = True

    def infer(self, weights: Tensor, dy: Tensor, lengths: Tensor, *ids: Tensor) -> Tensor:
        return _spread_type(dy, lengths, weights, *ids)

    def run(self, weights: Array, dy: Array, lengths: Array, *_: Array) -> Any:
        return scaled(dy.repeat(check_lengths(lengths, len(weights)), 0), weights)


@register_op
class SparseLengthsIndicesInGradientWeightedSumGradient(LengthsWeightedSumGradient):
    """The values of the sparse gradient of SparseLengthsWeightedSum."""

    inputs = "weights dY lengths:index indices:index"


@register_op
class LengthsWeightedSumWithMainInputGradient(KeepsDtype):
    """The gradients of LengthsWeightedSum for its data and its weights."""

    inputs = "weights dY lengths:index data"
    outputs = "dData dWeights"
    checks_values = True

    def infer(
        self, weights: Tensor, dy: Tensor, lengths: Tensor, data: Tensor, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        require_float(weights, dy)
        return _spread_type(dy, lengths, weights, data if ids is None else ids), weights

    def run(
        self, weights: Array, dy: Array, lengths: Array, data: Array, ids: Array | None = None
    ) -> tuple[Any, Any]:
        spread = dy.repeat(check_lengths(lengths, len(weights)), 0)
        for_weights = None
        if self.wanted[1]:
            rows = data if ids is None else take(data, check_ids(ids, len(data)))
            for_weights = np.einsum("ij,ij->i", as_rows(spread), as_rows(rows))
        return scaled(spread, weights) if self.wanted[0] else None, for_weights


@register_op
class SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient(
    LengthsWeightedSumWithMainInputGradient
):
    """The gradients of SparseLengthsWeightedSum for the rows it read and for its weights."""

    inputs = "weights dY lengths:index data:table indices:index"
