"""Lookups, scatters, and sums over segments and bags."""

from typing import Any

from paramreg.arrays import INT32, INT64
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.reductions import averaged
from paramreg.formats.onnx.translators.table import Results, formulas, translates
from paramreg.formats.translation import BAGS


def _scattered(target: Value, ids: Value, rows: Value, reduction: str) -> Value:
    """`target` with `rows` put or added at `ids`.

    ONNX Runtime's ScatterND splits its work over threads, which repeated ids would confuse.
    """
    rows = rows.reshape(ids.Size().flat(), target.dims(1))
    places = ids.cast(INT64).flat().unsqueeze(range(1, target.rank)).Expand(rows.dims())
    return target.ScatterElements(places, rows, reduction=reduction).shaped(target.shape)


def _segment_sums(rows: Value, ids: Value, segments: Value) -> Value:
    zeros = rows.g.full(rows.g.vector(segments, rows.dims(ids.rank)), 0, rows.widened().dtype)
    return _scattered(zeros.shaped((None, *rows.shape[ids.rank :])), ids, rows.widened(), "add")


def _bag_numbers(lengths: Value) -> Value:
    """For each entry, how many bags end at or before it."""
    g, lengths = lengths.g, lengths.cast(INT64)
    total, ones = lengths.reduce("Sum", [0], keep=True), g.full(lengths.dims(), 1, INT64)
    endings = g.full(total + 1, 0, INT64).ScatterElements(lengths.CumSum(0), ones, reduction="add")
    return endings.CumSum(0).Slice([0], total).shaped((None,))


@translates("Gather BatchGather")
def _gather(g: Builder, op: Any, table: Value, ids: Value) -> Results:
    return table.Gather(ids if ids.dtype == INT32 else ids.cast(INT64), axis=op.axis)


formulas(
    {
        "BatchPermutation": lambda op, x, ids: x.Gather(ids.cast(INT64)),
        "OneHot": lambda op, ids, size: ids.cast(INT64).Unsqueeze([1]).Equal(ids.g.arange(size)),
        "LengthsToSegmentIds": lambda op, lengths: _bag_numbers(lengths),
        "UnsortedSegmentSum": lambda op, x, ids: _segment_sums(x, ids, _segment_count(op, ids)),
        "ScatterAssign": lambda op, data, ids, slices: _scattered(data, ids, slices, "none"),
    }
)


@translates("ReversePackedSegs")
def _reverse(g: Builder, op: Any, data: Value, lengths: Value) -> Results:
    return data.ReverseSequence(lengths.cast(INT64).Max(1), time_axis=0, batch_axis=1)


@translates("Unique")
def _unique(g: Builder, op: Any, ids: Value) -> Results:
    distinct, _, places = g.nodes("Unique", [ids.cast(INT64)], [INT64] * 3)
    return distinct, places


@translates(BAGS)
def _bags(g: Builder, op: Any, data: Value, *rest: Value) -> Results:
    lengths, trailing = rest[-1], range(1, data.rank)
    rows = (data.Gather(rest[-2].cast(INT64)) if op.sparse else data).widened()
    if op.weighted:
        rows *= rest[0].cast(rows.dtype).unsqueeze(trailing)
    sums = _segment_sums(
        rows.shaped((None, *data.shape[1:])), _bag_numbers(lengths), lengths.dim(0)
    )
    return averaged(sums, lengths.unsqueeze(trailing)) if op.mean else sums


@translates("LengthsRangeFill")
def _positions_in_bags(g: Builder, op: Any, lengths: Value) -> Results:
    bags = _bag_numbers(lengths)
    return g.arange(bags.dim(0)) - lengths.cast(INT64).CumSum(0, exclusive=1).Gather(bags)


def _segment_count(op: Any, ids: Value) -> Value:
    if op.rows is not None:
        return ids.g.vector(op.rows)
    return ids.g.vector(ids.cast(INT64).flat(), -1).reduce("Max", [0], keep=True) + 1


@translates("UnsortedSegmentMean")
def _unsorted_segment_mean(g: Builder, op: Any, data: Value, ids: Value) -> Results:
    segments, ones = _segment_count(op, ids), g.full(ids.dims(), 1, INT64).shaped(ids.shape)
    sizes = _segment_sums(ones, ids, segments).unsqueeze(range(1, data.rank - ids.rank + 1))
    return averaged(_segment_sums(data, ids, segments), sizes)


@translates("SparseToDense")
def _to_dense(g: Builder, op: Any, ids: Value, values: Value, *like: Value) -> Results:
    segments = like[0].dim(0) if like and not op.rows else _segment_count(op, ids)
    return _segment_sums(values, ids, segments)


@translates("ScatterWeightedSum", widen=True)
def _scatter_sum(
    g: Builder, op: Any, data: Value, weight: Value, ids: Value, *terms: Value
) -> Results:
    factors = weight.scalar().cast(data.dtype).Expand(data.Gather(ids.cast(INT64)).Shape())
    y = _scattered(data, ids, factors, "mul")
    for slices, factor in zip(terms[::2], terms[1::2]):
        y = _scattered(y, ids, slices * factor.scalar().cast(data.dtype), "add")
    return y
