"""Summing the rows that share an id."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg import kernels
from paramreg.arrays import FLOAT32, INT32, STRING
from paramreg.graph import Array, Dim, DType, GradientSlice
from paramreg.ops.base import KeepsDtype, Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import require_room
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import (
    Tensor,
    require,
    require_float,
    require_integer,
    require_integer_vector,
    same_shape,
)
from paramreg.ops.sparse.lookups import check_ids, take

#: Below this many elements, setting up a cleverer method costs more than it saves.
_FEW = 1 << 11


def segment_sum(
    values: Array, segment_ids: Array, count: int, chosen: Array | None = None
) -> Array:
    """`count` rows, each the sum of the `values` with its id. Ids out of range are refused.

    The axes of `segment_ids` are the leading axes of `values`, or of its rows `chosen`.
    """
    ids, tail = check_ids(segment_ids, count).ravel(), values.shape[segment_ids.ndim :]
    if chosen is not None and (values.dtype != FLOAT32 or not _is_plain(values)):
        values, chosen = take(values, chosen), None  # So that a large table is never copied.
    rows = values.reshape(ids.size if chosen is None else len(values), math.prod(tail))
    if rows.itemsize == 2 and rows.dtype.kind not in "iu":  # Half precision drops small terms.
        rows = rows.astype(FLOAT32)
    sums = kernels.segment_sum(rows, chosen, ids, count)
    if sums is None:
        sums = _sum_rows(rows if chosen is None else take(rows, chosen), ids, count)
    return sums.astype(values.dtype, copy=False).reshape(count, *tail)


def _is_plain(x: Array) -> bool:
    return bool(x.flags.c_contiguous and x.flags.aligned)


def _sum_rows(rows: Array, ids: Array, count: int) -> Array:
    if rows.size < _FEW:
        sums = np.zeros((count, rows.shape[1]), rows.dtype)
        np.add.at(sums, ids, rows)
        return sums
    from scipy.sparse import csc_matrix

    ones, columns = np.ones(ids.size, rows.dtype), np.arange(ids.size + 1)
    return np.asarray(csc_matrix((ones, ids, columns), (count, ids.size)) @ rows)


def _summed_type(values: Tensor, ids: Tensor, rows: Dim) -> Tensor:
    require_integer(ids, "the ids")
    require(values.dtype != STRING, "cannot sum strings")
    same_shape(ids.shape, values.shape[: ids.rank])
    return Tensor((rows, *values.shape[ids.rank :]), values.dtype)


def _summed(values: Array, ids: Array, rows: int | None, chosen: Array | None = None) -> Any:
    """`segment_sum`, by default into as many rows as the largest id needs."""
    if rows is None:
        rows = max(int(ids.max()) + 1, 0) if ids.size else 0
    width = math.prod(values.shape[ids.ndim :])
    require_room("the result", rows * width * values.itemsize)
    return segment_sum(values, ids, rows, chosen)


@register_op
class UnsortedSegmentSum(KeepsDtype):
    """Row i sums the rows of `data` whose segment id is i, for `num_segments` or all ids."""

    inputs = "data segment_ids:index"
    checks_values = True
    num_segments: int = -1

    def setup(self) -> None:
        self.rows = self.num_segments if self.num_segments >= 0 else None

    def infer(self, data: Tensor, ids: Tensor) -> Tensor:
        return _summed_type(data, ids, self.rows)

    def run(self, data: Array, ids: Array) -> Any:
        return _summed(data, ids, self.rows)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Gather([g.grad(), g.inputs[1]])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(6, *draw.shape(draw.dim(0, 2))), draw.ints(4, 6))
        yield case(draw.floats(6, 2), draw.ints(4, 6), num_segments=5)


@register_op
class SparseUnsortedSegmentSum(UnsortedSegmentSum):
    """UnsortedSegmentSum of the rows `indices` of `data`."""

    inputs = "data:table indices:index segment_ids:index"

    def infer(self, data: Tensor, chosen: Tensor, ids: Tensor) -> Tensor:  # type: ignore[override]
        require(data.rank, "data must have at least one axis")
        require_integer_vector(chosen, "indices")
        require_integer_vector(ids, "segment_ids")
        return super().infer(Tensor((*chosen.shape, *data.shape[1:]), data.dtype), ids)

    def run(self, data: Array, chosen: Array, ids: Array) -> Any:  # type: ignore[override]
        require(chosen.shape == ids.shape, f"has {len(chosen)} indices but {len(ids)} segment ids")
        return _summed(data, ids, self.rows, check_ids(chosen, len(data)))

    def gradient(self, g: Backward) -> Gradients:
        return [GradientSlice(g.inputs[1], g.Gather([g.grad(), g.inputs[2]]))]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(5, *draw.shape(draw.dim(0, 2))), draw.ints(5, 6), draw.ints(4, 6))
        yield case(draw.floats(3, 2), draw.ints(3, 6), draw.ints(4, 6), num_segments=5)


@register_op
class UnsortedSegmentMean(UnsortedSegmentSum):
    """Row i averages the rows of `data` whose segment id is i. Without any, it is zero."""

    def infer(self, data: Tensor, ids: Tensor) -> Tensor:
        require_float(data)
        return super().infer(data, ids)

    def run(self, data: Array, ids: Array) -> Array:
        total = super().run(data, ids)
        sizes = np.bincount(ids.ravel(), minlength=len(total)).clip(1)
        return np.asarray((total.T / sizes).T, data.dtype)

    def gradient(self, g: Backward) -> Gradients:
        data, ids = g.inputs
        sizes = g.UnsortedSegmentSum([g.filled(data, 1), ids])
        return [g.Div([g.Gather([g.grad(), ids]), g.Gather([sizes, ids])])]


@register_op
class UnsortedSegmentSumGradient(KeepsDtype):
    """The gradient of UnsortedSegmentSum, as Caffe2 writes it."""

    inputs = "dY segment_ids:index"
    checks_values = True

    def infer(self, dy: Tensor, ids: Tensor) -> Tensor:
        require_integer(ids, "segment_ids")
        return Tensor((*ids.shape, *dy.shape[1:]), dy.dtype)

    def run(self, dy: Array, ids: Array) -> Any:
        return dy[check_ids(ids, len(dy))]


@register_op
class SparseToDense(Operator):
    """Zeros with `values` added at the rows `indices`.

    It has `output_first_dim` rows, or as many as the third input, or as the largest id needs.
    """

    inputs = "indices:index values like?"
    checks_values = True
    output_first_dim: int = 0

    def setup(self) -> None:
        self.rows = self.output_first_dim if self.output_first_dim > 0 else None

    def infer(self, ids: Tensor, values: Tensor, like: Tensor | None = None) -> Tensor:
        if like is None:
            return _summed_type(values, ids, self.rows)
        require(like.rank, "the third input must have at least one axis")
        return _summed_type(values, ids, self.rows or like.shape[0])

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return dtypes[1:2]

    def run(self, ids: Array, values: Array, like: Array | None = None) -> Any:
        return _summed(values, ids, self.rows if like is None else self.rows or len(like))

    def gradient(self, g: Backward) -> Gradients:
        return [None, g.Gather([g.grad(), g.inputs[0]])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        values = draw.floats(6, *draw.shape(draw.dim(0, 2)))
        yield case(draw.ints(4, 6), values)
        yield case(draw.ints(4, 6, dtype="int64"), values, output_first_dim=7)
        yield case(draw.ints(4, 6), values, draw.floats(*values.shape))
        yield case(draw.ints(4, 6), draw.ints(9, 6, 2))


def unique(ids: Array) -> tuple[Array, Array]:
    """The distinct values of a vector of ids in ascending order, and the place of each id there."""
    distinct, places = np.unique(ids, return_inverse=True)
    return distinct, places.astype(INT32)


@register_op
class Unique(Operator):
    """The distinct ids in ascending order, and optionally the place of each id among them."""

    inputs = "indices:index"
    outputs = "unique remapping?"
    stops_gradient = True

    def infer(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        require_integer_vector(ids, "indices")
        return Tensor((None,), ids.dtype), Tensor(ids.shape, INT32)

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [dtypes[0], INT32]

    def run(self, ids: Array) -> tuple[Array, Array]:
        return unique(ids)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.ints(6, 9) - 2)
        yield case(draw.ints(6, draw.dim(0, 9), dtype="int64"), outputs=2)
        yield case(draw.ints(50, 100), outputs=2)
