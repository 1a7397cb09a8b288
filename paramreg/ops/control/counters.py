"""Counting iterations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paramreg.arrays import INT64, UNKNOWN
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType, TensorType
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import Context
from paramreg.ops.shapes import Tensor, count, require


@dataclass(frozen=True)
class Mutex:
    """Stands where Caffe2 keeps a lock. One net runs on one thread, so it locks nothing."""

    # With a type of its own, it lets the shape rules of everything after AtomicIter apply.
    shape = ()
    dtype = np.dtype(object)


def require_counter(counter: Tensor, label: str = "iter") -> None:
    """Demand one int64."""
    fits = counter.dtype == INT64 and count(counter.shape) in (1, None)
    require(fits, f"{label} must hold one int64")


class _Counting(Operator):
    outputs = "iter:computed"
    stops_gradient = True

    def infer(self, *inputs: Tensor) -> Tensor:
        counter = inputs[-1] if inputs else Tensor((1,), INT64)
        require_counter(counter)
        return counter

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [INT64]

    @staticmethod
    def following(counter: Array) -> Array:
        """`counter` plus one, in a new array."""
        if getattr(counter, "dtype", None) != INT64 or counter.size != 1:
            raise ParamregError(f"iter must hold one int64, but is {TensorType.of(counter)}")
        return np.asarray(counter + 1)


@register_op
class Iter(_Counting):
    """`iter` plus one. Without an input it counts on from its output, which starts at 0."""

    inputs = "iter:computed?"
    takes_context = True

    def run(self, context: Context, counter: Array | None = None) -> Array:
        if counter is not None:
            return self.following(counter)
        name, blobs = context.op.outputs[0], context.environment.blobs
        earlier = (context.memory if blobs is None else blobs).get(name)
        if not isinstance(earlier, np.ndarray):
            earlier = np.zeros(1, INT64)
        context.memory[name] = result = self.following(earlier)
        return result.copy()

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case()
        yield case(draw.ints(99, 1, dtype="int64"), caffe2="nothing")  # It insists on one name.


@register_op
class AtomicIter(_Counting):
    """`iter` plus one."""

    inputs = "mutex iter:computed"

    def run(self, mutex: Mutex, counter: Array) -> Array:
        return self.following(counter)


@register_op
class CreateMutex(Operator):
    """The lock that AtomicIter takes."""

    inputs = ""
    outputs = "mutex"
    stops_gradient = True

    def infer(self) -> list[TensorType]:
        return [UNKNOWN]

    def run(self) -> Mutex:
        return Mutex()
