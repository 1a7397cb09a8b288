"""Summing the gradients of one blob: dense with dense, sparse with sparse, and both."""

from collections.abc import Sequence

from paramreg.arrays import INT32, INT64
from paramreg.graph import GradientSlice
from paramreg.ops.arguments import dtype_code
from paramreg.ops.emit import Backward, Emitter, Gradient


def total(g: Backward, blob: str, parts: Sequence[Gradient]) -> Gradient:
    """The sum of the gradients of all uses of `blob`. It is sparse if all of them are."""
    if len(parts) == 1:
        return parts[0]
    dense = [part for part in parts if isinstance(part, str)]
    sparse = [part for part in parts if isinstance(part, GradientSlice)]
    if not dense:
        return _joined(g, blob, sparse)
    if sparse:
        dense.append(densified(g, blob, _joined(g, blob, sparse)))
    return str(g.Sum(dense))


def densified(g: Backward, blob: str, gradient: Gradient) -> str:
    """The gradient of `blob` as a tensor of its shape."""
    if isinstance(gradient, str):
        return gradient
    return str(g.SparseToDense([*flattened(g, blob, gradient), blob]))


def merged(g: Emitter, gradient: GradientSlice) -> GradientSlice:
    """A flat slice with each row once, in ascending order."""
    rows, places = g.Unique([gradient.indices], 2)
    return GradientSlice(rows, g.UnsortedSegmentSum([gradient.values, places]))


def flattened(g: Backward, blob: str, gradient: GradientSlice) -> GradientSlice:
    """The slice with one axis of int64 ids, whatever rank and integer type the lookup had."""
    indices, values = gradient
    if indices in g.flat:
        return gradient
    shape, dtype = g.type_of(indices)
    if (shape is None or len(shape) != 1) and gradient not in g.listed:
        indices = g.Reshape([indices], shape=(-1,))
        table = g.type_of(blob).shape
        if table is not None and all(table[1:]):
            values = g.Reshape([values], shape=(-1, *table[1:]))
        else:
            values = g.Reshape([values, _rows_shape(g, blob)])
    if dtype is None or dtype != INT64:
        indices = g.Cast([indices], to=dtype_code(INT64))
    return GradientSlice(indices, values)


def _rows_shape(g: Backward, table: str) -> str:
    """The blob of the shape of any number of a table's rows, made once."""
    if table not in g.rows_shapes:
        row = g.Slice([g.Shape([table])], starts=(1,), ends=(-1,))
        g.rows_shapes[table] = g.Concat([g.ConstantFill([], shape=(1,), value=-1), row], axis=0)
    return g.rows_shapes[table]


def _joined(g: Backward, blob: str, slices: Sequence[GradientSlice]) -> GradientSlice:
    if len(slices) == 1:
        return slices[0]
    kinds = {g.type_of(part.indices) for part in slices}
    if all(kind.shape and len(kind.shape) == 1 and kind.dtype == INT32 for kind in kinds):
        indices, values = zip(*slices)  # One Cast will do for all.
        ids = g.Cast([g.Concat(indices, axis=0)], to=dtype_code(INT64))
    else:
        indices, values = zip(*[flattened(g, blob, part) for part in slices])
        ids = g.Concat(indices, axis=0)
    joined = GradientSlice(ids, g.Concat(values, axis=0))
    g.flat.add(joined.indices)
    return joined
