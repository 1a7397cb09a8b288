"""Sums and means over bags: runs of consecutive rows or ids, whose sizes `lengths` lists."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from paramreg.arrays import FLOAT16, FLOAT32, INT32, INT64
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType, GradientSlice
from paramreg.ops.base import KeepsDtype, Operator, define, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import require_room
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.linear import as_matrix
from paramreg.ops.shapes import (
    Tensor,
    require,
    require_float,
    require_integer_vector,
    require_rank,
    same_dim,
)
from paramreg.ops.sparse.lookups import check_ids, take
from paramreg.ops.sparse.segments import segment_sum


def check_lengths(lengths: Array, total: int | None = None) -> Array:
    """`lengths` as int64, refusing negative ones and, if `total` is given, any other sum."""
    lengths = lengths.astype(INT64, copy=False)
    if lengths.size and lengths.min() < 0:
        raise ParamregError(f"lengths must not be negative, but one is {lengths.min()}")
    if total is None:
        require_room("the result", int(lengths.sum(dtype=float)) * INT32.itemsize)
    elif lengths.max(initial=0) > total or lengths.sum() != total:
        found = sum(lengths.tolist())
        raise ParamregError(f"the lengths add up to {found}, but there are {total} entries")
    return lengths


def scaled(rows: Array, factors: Array) -> Any:
    """Each row times its factor."""
    return rows * factors.astype(rows.dtype, copy=False).reshape(-1, *[1] * (rows.ndim - 1))


def averaged(sums: Array, lengths: Array) -> Any:
    """Each row divided by its length, unless that is zero."""
    return scaled(sums, 1 / np.maximum(lengths, 1))


def _bag_numbers(lengths: Array) -> Array:
    return np.arange(len(lengths), dtype=INT32).repeat(lengths)


class _Pooling(Operator):
    """Takes data, then weights if `weighted`, then ids if `sparse`, then lengths."""

    checks_values = True
    sparse: ClassVar[bool] = False
    weighted: ClassVar[bool] = False
    mean: ClassVar[bool] = False

    def result_dtype(self, dtype: DType) -> DType:
        """Lookups in a float16 table give float32, as in Caffe2."""
        return FLOAT32 if self.sparse and dtype == FLOAT16 else dtype

    def infer(self, data: Tensor, *rest: Tensor) -> Tensor:
        require(data.rank, "data must have at least one axis")
        require_integer_vector(rest[-1], "lengths")
        if self.sparse:
            require_integer_vector(rest[-2], "indices")
        result = Tensor((*rest[-1].shape, *data.shape[1:]), self.result_dtype(require_float(data)))
        if self.weighted:
            require_rank(rest[0], "weights", 1)
            require_float(result, rest[0])
            entries = rest[-2] if self.sparse else data
            same_dim("the numbers of weights and of entries", rest[0].shape[0], entries.shape[0])
        return result

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [None if dtypes[0] is None else self.result_dtype(dtypes[0])]

    def run(self, data: Array, *rest: Array) -> Any:
        ids = check_ids(rest[-2], len(data)) if self.sparse else None
        lengths = check_lengths(rest[-1], len(data if ids is None else ids))
        if self.weighted or data.dtype != self.result_dtype(data.dtype):
            rows = data if ids is None else take(data, ids)
            rows = rows.astype(self.result_dtype(data.dtype), copy=False)
            data, ids = scaled(rows, rest[0]) if self.weighted else rows, None
        sums = segment_sum(data, _bag_numbers(lengths), len(lengths), ids)
        return averaged(sums, lengths) if self.mean else sums

    def gradient(self, g: Backward) -> Gradients:
        data, lengths, ids = g.inputs[0], g.inputs[-1], g.inputs[-2:-1] if self.sparse else ()
        family = "SparseLengthsIndicesInGradient" if self.sparse else "Lengths"
        for_weights = None
        if not self.weighted:
            kind = "MeanGradient" if self.mean else "SumGradient"
            rows = g.add(family + kind, [g.grad(), lengths, *ids])
        elif g.needs[1] and (g.args.get("grad_on_weights") or not g.weights_on_request):
            inputs = [g.inputs[1], g.grad(), lengths, data, *ids]
            rows, for_weights = g.add(family + "WeightedSumWithMainInputGradient", inputs, 2)
        else:
            rows = g.add(family + "WeightedSumGradient", [g.inputs[1], g.grad(), lengths, *ids])
        if not self.sparse:
            return [rows, for_weights]
        is_half = g.type_of(data).dtype == FLOAT16
        g.listed.add(for_table := GradientSlice(ids[0], g.FloatToHalf([rows]) if is_half else rows))
        return [for_table, for_weights]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for rank in range(3):
            lengths = draw.rng.permutation(np.array([0, 1, draw.dim()], INT32))
            total = int(lengths.sum())
            data = draw.floats(4 if cls.sparse else total, *draw.shape(rank))
            weights = [draw.floats(total)] * cls.weighted
            ids = [draw.ints(4, total, dtype=draw.choice(["int32", "int64"]))] * cls.sparse
            yield case(data, *weights, *ids, lengths)


class _WeightedPooling(_Pooling):
    weighted = True
    #: Caffe2's API differentiates the weights only with it. The native API always can.
    grad_on_weights: bool = False


@register_op
class LengthsSum(_Pooling):
    """The sum of each bag of rows."""

    inputs = "data lengths:index"


@register_op
class LengthsMean(_Pooling):
    """The mean of each bag of rows, or zeros for an empty bag."""

    inputs = "data lengths:index"
    mean = True


@register_op
class LengthsWeightedSum(_WeightedPooling):
    """The weighted sum of each bag of rows."""

    inputs = "data weights lengths:index"


@register_op
class SparseLengthsSum(_Pooling):
    """The sum of the table's rows for each bag of ids."""

    inputs = "data:table indices:index lengths:index"
    sparse = True


@register_op
class SparseLengthsMean(_Pooling):
    """The mean of the table's rows for each bag of ids, or zeros for an empty bag."""

    inputs = "data:table indices:index lengths:index"
    sparse = mean = True


@register_op
class SparseLengthsWeightedSum(_WeightedPooling):
    """The weighted sum of the table's rows for each bag of ids."""

    inputs = "data:table weights indices:index lengths:index"
    sparse = True


class _Numbering(Operator):
    inputs = "lengths:index"
    stops_gradient = True
    checks_values = True

    def infer(self, lengths: Tensor) -> Tensor:
        require_integer_vector(lengths, "lengths")
        return Tensor((None,), INT32)

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [INT32]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.ints(4, 5))


@register_op
class LengthsToSegmentIds(_Numbering):
    """The number of each entry's bag: lengths [2, 0, 1] give [0, 0, 2]."""

    def run(self, lengths: Array) -> Array:
        return _bag_numbers(check_lengths(lengths))


@register_op
class LengthsRangeFill(_Numbering):
    """The place of each entry in its bag: lengths [2, 0, 1] give [0, 1, 0]."""

    def run(self, lengths: Array) -> Array:
        lengths = check_lengths(lengths)
        starts = (lengths.cumsum() - lengths).repeat(lengths)
        return np.asarray(np.arange(len(starts)) - starts, INT32)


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


for _kind in ("Sum", "Mean"):
    _name = f"Lengths{_kind}"
    for _family, _summary in {
        "Lengths": f"The gradient of {_name}.",
        "LengthsIndicesInGradient": f"The gradient of {_name}, as Caffe2 writes it.",
        "SparseLengthsIndicesInGradient": f"The values of the sparse gradient of Sparse{_name}.",
    }.items():
        define(f"{_family}{_kind}Gradient", _summary, _Spreading, mean=_kind == "Mean")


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
            for_weights = np.einsum("ij,ij->i", as_matrix(spread, 1), as_matrix(rows, 1))
        return scaled(spread, weights) if self.wanted[0] else None, for_weights


@register_op
class SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient(
    LengthsWeightedSumWithMainInputGradient
):
    """The gradients of SparseLengthsWeightedSum for the rows it read and for its weights."""

    inputs = "weights dY lengths:index data:table indices:index"
