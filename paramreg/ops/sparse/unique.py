"""Finding the distinct ids among many."""

from collections.abc import Iterator, Sequence

import numpy as np

from paramreg.arrays import INT32, INT64
from paramreg.graph import Array, DType
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.shapes import Tensor, require_integer_vector

#: For fewer ids, `np.unique` is as quick as anything.
_FEW = 1 << 10


def unique(ids: Array) -> tuple[Array, Array]:
    """The distinct values of a vector of ids in ascending order, and the place of each id there."""
    bits = ids.size.bit_length()
    top = int(ids.max()) if ids.size >= _FEW and ids.min() >= 0 else None
    if top is None or top >> (63 - bits):
        distinct, inverse = np.unique(ids, return_inverse=True)
        return distinct, inverse.astype(INT32)
    # Sorting ids with their positions in the low bits is several times faster than argsort.
    keys = ids.astype(INT64) << bits
    keys |= np.arange(ids.size)
    keys.sort()
    ordered = keys >> bits
    is_first = np.ones(ids.size, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    places = np.empty(ids.size, INT32)
    places[keys & ((1 << bits) - 1)] = is_first.cumsum(dtype=INT32) - 1
    return ordered[is_first].astype(ids.dtype, copy=False), places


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
        yield case(draw.ints(_FEW, 2 * _FEW), outputs=2)
