"""The memory that a net asks for, whatever it is fed."""

import math
from collections.abc import Iterable, Mapping

from paramreg.graph import Op, TensorType
from paramreg.passes.shapes import with_types


def memory_estimate(ops: Iterable[Op], known: Mapping[str, TensorType]) -> int:
    """By how much the operators' results outgrow their largest inputs, temporaries included.

    A fill counts in full, and a reshape or an update not at all. Nor do results of unknown size,
    which their operators check when they run.
    """
    types, total = dict(known), 0
    for op, inputs in with_types(ops, types, strict=False):
        largest = max(map(_nbytes, inputs), default=0)
        total += sum(max(0, _nbytes(types[name]) - largest) for name in op.outputs)
    return total


def _nbytes(kind: TensorType) -> int:
    if kind.shape is None or kind.dtype is None:
        return 0
    return math.prod(dim or 0 for dim in kind.shape) * kind.dtype.itemsize
