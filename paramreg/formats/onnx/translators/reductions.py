"""Reductions and ranking."""

from typing import Any

from paramreg.arrays import INT64
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.table import Results, family, translates
from paramreg.formats.translation import REDUCTIONS


def averaged(total: Value, size: Value) -> Value:
    """`total / size`, where the mean of nothing is 0."""
    return total / size.cast(INT64).Max(1).cast(total.dtype)


@family({names: statistic for statistic, names in REDUCTIONS.items()}, widen=True)
def _reduce(statistic: str, g: Builder, op: Any, x: Value, lengths: Value | None = None) -> Results:
    axes = sorted(op.reduced_axes(x.rank))
    if lengths is None:
        if op.averages and statistic == "Sum" and all(x.shape[axis] for axis in axes):
            return x.reduce("Mean", axes, keep=op.keeps_axes())
        y, size = x.reduce(statistic, axes, keep=op.keeps_axes()), x.dims().Gather(axes)
        return averaged(y, size.reduce("Prod", [0])) if op.averages else y
    (axis,) = axes
    lengths = lengths.cast(INT64).reshape(x.dims(0, axis), x.dims(axis + 1))
    positions = g.arange(x.dim(axis)).unsqueeze(range(1, x.rank - axis))
    filler = x.Slice([0], [1], [axis]) if op.selects else 0
    y = positions.Less(lengths.Unsqueeze([axis])).where(x, filler).reduce(statistic, axes)
    return averaged(y, lengths) if op.averages else y


@translates("SumReduceLike", widen=True)
def _sum_like(g: Builder, op: Any, a: Value, b: Value) -> Results:
    """Which axes are summed depends on which sizes of B are 1, so it is found at run time."""
    start = a.rank - b.rank if op.axis == -1 else op.axis
    padded = g.vector(*[1] * max(start, 0), b.dims(max(-start, 0)), *[1] * (a.rank + 1))
    is_summed = padded.Slice([0], [a.rank + 1]).Equal(1)
    axes = g.vector(*range(a.rank + 1)).Compress(is_summed)
    return a.Unsqueeze([a.rank]).ReduceSum(axes).reshape(b.dims())


@translates("LpNorm", widen=True)
def _norm(g: Builder, op: Any, x: Value) -> Results:
    total = x.flat().reduce("L1" if op.p == 1 else "SumSquare", [0], keep=True)
    return averaged(total, x.Size()) if op.average else total


@family({"ArgMax": "ArgMax", "ArgMin": "ArgMin"})
def _position(kind: str, g: Builder, op: Any, x: Value) -> Results:
    return g.node(kind, x, axis=op.axis % x.rank, keepdims=int(op.keepdims))


@translates("TopK")
def _top_k(g: Builder, op: Any, x: Value, given: Value | None = None) -> Results:
    """Where k exceeds the axis, Caffe2 fills up the values with 0 and the indices with -1."""
    axis = op.axis % x.rank
    k = g.vector(op.k) if given is None else given.cast(INT64).flat()
    fits = given is None and op.k <= (x.shape[axis] or 0)
    found = k if fits else k.Min(x.dim(axis))
    values, indices = g.nodes("TopK", [x, found], [x.dtype, INT64], axis=axis)
    offsets = g.arange(x.Size()).reshape(x.dims()).GatherElements(indices, axis=axis)
    if not fits:
        pads = g.vector(0, k - found)
        values = values.Pad(pads, 0, [axis])
        indices, offsets = (places.Pad(pads, -1, [axis]) for places in (indices, offsets))
    return values, indices, offsets.flat()
