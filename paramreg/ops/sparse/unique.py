"""Finding the distinct ids among many."""

from collections.abc import Iterator, Sequence

import numpy as np

from paramreg.graph import Array, DType
from paramreg.graph.types import INT32, INT64
from paramreg.ops import jit
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.shapes import Tensor, require_integer_vector

#: For fewer ids, `np.unique` is as quick as anything.
_FEW = 1 << 10
#: A bit for every possible id pays, up to this many for each given one.
_BITS_PER_ID = 1 << 10


def unique(ids: Array) -> tuple[Array, Array]:
    """The distinct values of a vector of ids in ascending order, and the place of each id there."""
    bits = ids.size.bit_length()
    top = int(ids.max()) if ids.size >= _FEW and ids.min() >= 0 else None
    if top is not None and top < _BITS_PER_ID * ids.size and jit.worthwhile(work=32 * ids.size):
        distinct, places = _unique_by_bits(jit.operand(ids, INT64), top // 64 + 1)
        return distinct.astype(ids.dtype, copy=False), places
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


@jit.loop
def _unique_by_bits(ids: Array, words: int) -> tuple[Array, Array]:
    """With a bit set for each id, its place is the number of bits before its own."""
    seen, before, count = np.zeros(words, np.int64), np.empty(words, np.int32), 0
    for value in ids:
        seen[value >> 6] |= 1 << (value & 63)
    for word in range(words):
        before[word] = count
        count += jit.count_bits(seen[word])
    distinct, places = np.empty(count, np.int64), np.empty(len(ids), np.int32)
    for i, value in enumerate(ids):
        word = value >> 6
        places[i] = place = before[word] + jit.count_bits(seen[word] & ~(-1 << (value & 63)))
        distinct[place] = value
    return distinct, places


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
