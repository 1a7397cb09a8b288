"""The positions of the largest and smallest elements."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import INT64
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType
from paramreg.ops.base import KeepsDtype, Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import require_room
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import (
    Tensor,
    canonical_axis,
    count,
    require,
    require_integer,
    require_numbers,
    same_dtype,
    same_shape,
)


class _Position(Operator):
    stops_gradient = True
    axis: int = -1
    keepdims: bool = True

    def infer(self, x: Tensor) -> Tensor:
        require_numbers(x)
        axis = canonical_axis(self.axis, x.rank)
        require(x.shape[axis] != 0, f"axis {axis} must not be empty")
        return Tensor((*x.shape[:axis], *[1] * self.keepdims, *x.shape[axis + 1 :]), INT64)

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return (INT64,)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.ints(3, *draw.shape(3)), axis=draw.dim(0, 2), keepdims=0)


@register_op
class ArgMax(_Position):
    """The position of the first maximum along `axis`."""

    def run(self, x: Array) -> Any:
        return np.argmax(x, self.axis, keepdims=self.keepdims)


@register_op
class ArgMin(_Position):
    """The position of the first minimum along `axis`."""

    def run(self, x: Array) -> Any:
        return np.argmin(x, self.axis, keepdims=self.keepdims)


def _largest(x: Array, k: int) -> Array:
    """The positions of the `k` largest values along the last axis. Among equals, the first win."""
    keys = ~x if x.dtype.kind in "iu" else -x
    if 4 * k < x.shape[-1]:  # Sort just the winners, unless a tie at the cut leaves them open.
        chosen = np.sort(np.argpartition(keys, k - 1)[..., :k])
        best = np.take_along_axis(keys, chosen, -1)
        if ((keys <= best.max(-1, keepdims=True)).sum(-1) == k).all():
            return np.take_along_axis(chosen, np.argsort(best, kind="stable"), -1)
    return np.argsort(keys, kind="stable")[..., :k]


@register_op
class TopK(Operator):
    """The `k` largest values along `axis`, in descending order, and their positions.

    If there are fewer than `k`, the rest are zeros at position −1.
    """

    inputs = "X k:index?"
    outputs = "values indices flat_indices?"
    checks_values = True
    k: int = -1
    axis: int = -1

    def setup(self) -> None:
        if self.n_inputs == 1 and self.k < 1:
            raise ParamregError("needs a 'k' of at least 1, as an argument or a second input")

    def infer(self, x: Tensor, *k: Tensor) -> tuple[Tensor, ...]:
        for given in k:
            require_integer(given, "k")
            require(count(given.shape) in (1, None), f"k is one number, not {given.shape}")
        axis = canonical_axis(self.axis, x.rank)
        shape = (*x.shape[:axis], None if k else self.k, *x.shape[axis + 1 :])
        flat = Tensor((count(shape),), INT64)
        return Tensor(shape, require_numbers(x)), Tensor(shape, INT64), flat

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return dtypes[0], INT64, INT64

    def run(self, x: Array, given: Array | None = None) -> tuple[Any, ...]:
        k = self.k if given is None else given.item()
        if k < 1:
            raise ParamregError(f"k must be at least 1, not {k}")
        lanes = x.swapaxes(self.axis, -1)
        positions = _largest(lanes, k)
        missing = k - positions.shape[-1]
        if missing:
            require_room(f"k={k}", math.prod(lanes.shape[:-1]) * k * INT64.itemsize)

        def arranged(picked: Array, padding: int) -> Array:
            if missing:
                widths = [(0, 0)] * (x.ndim - 1) + [(0, missing)]
                picked = np.pad(picked, widths, constant_values=padding)
            return picked.swapaxes(self.axis, -1)

        flat = None
        if any(self.wanted[2:]):
            offsets = np.arange(x.size).reshape(x.shape).swapaxes(self.axis, -1)
            flat = arranged(np.take_along_axis(offsets, positions, -1), -1).ravel()
        return arranged(np.take_along_axis(lanes, positions, -1), 0), arranged(positions, -1), flat

    def gradient(self, g: Backward) -> Gradients:
        return [g.TopKGradient([g.grad(), g.outputs[1], g.inputs[0]], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, m = draw.shape(2)
        yield case(draw.floats(n, 20), k=m)
        yield case(draw.floats(n, 5, m), k=2, axis=1, outputs=3)
        yield case(draw.floats(n, m), k=m + 2, outputs=3)
        yield case(draw.floats(n, 6), np.array([m], np.int64))


class _AtIndices(KeepsDtype):
    """Moves values along `axis`, between their places in X and in TopK's result."""

    checks_values = True
    axis: int = -1

    def require_fit(self, indices: Tensor, x: Tensor) -> None:
        """Demand indices that differ from X's shape along `axis` alone."""
        require_integer(indices, "indices")
        axis = canonical_axis(self.axis, x.rank)
        same_shape(indices.shape, (*x.shape[:axis], None, *x.shape[axis + 1 :]))

    def lanes(self, indices: Array, x: Array) -> tuple[Array, Array]:
        """The indices, and zeros like X with an extra place for index −1, both with `axis` last."""
        *others, size = x.swapaxes(self.axis, -1).shape
        wrong = indices[(indices < -1) | (indices >= size)]
        if wrong.size:
            raise ParamregError(f"the index {wrong[0]} is out of range for {size} elements")
        return indices.swapaxes(self.axis, -1), np.zeros((*others, size + 1), x.dtype)


@register_op
class TopKGradient(_AtIndices):
    """The gradient of TopK."""

    inputs = "dvalues indices:index X"
    outputs = "dX"

    def infer(self, dy: Tensor, indices: Tensor, x: Tensor) -> Tensor:
        self.require_fit(indices, x)
        same_shape(dy.shape, indices.shape)
        return Tensor(x.shape, same_dtype(dy, x))

    def run(self, dy: Array, indices: Array, x: Array) -> Array:
        positions, dx = self.lanes(indices, x)
        np.put_along_axis(dx, positions, dy.swapaxes(self.axis, -1), -1)
        return dx[..., :-1].swapaxes(self.axis, -1)

    def gradient(self, g: Backward) -> Gradients:
        return [g.TopKGradientGradient([g.grad(), g.inputs[1]], axis=self.axis)]


@register_op
class TopKGradientGradient(_AtIndices):
    """The gradient of TopKGradient: the elements at TopK's indices."""

    inputs = "X indices:index"
    in_caffe2 = False

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        self.require_fit(indices, x)
        return Tensor(indices.shape, x.dtype)

    def run(self, x: Array, indices: Array) -> Array:
        positions, padded = self.lanes(indices, x)
        padded[..., :-1] = x.swapaxes(self.axis, -1)
        return np.take_along_axis(padded, positions, -1).swapaxes(self.axis, -1)
