"""Writing by ids."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import (
    Tensor,
    canonical_axis,
    count,
    require,
    require_float,
    require_integer,
    same_dim,
    same_dtype,
    same_shape,
)
from paramreg.ops.sparse.lookups import check_ids, take
from paramreg.ops.sparse.segments import segment_sum, unique


class _Scattering(KeepsDtype):
    """Changes some rows of the first input in place, at a cost that ignores the others."""

    updates = ((0, 0),)
    checks_values = True

    @staticmethod
    def check_slices(data: Tensor, ids: Tensor, slices: Tensor) -> None:
        """Demand one row of `slices` for each id."""
        require(data.rank, "data must have at least one axis")
        require_integer(ids, "indices")
        same_dtype(data, slices)
        needed = count((*ids.shape, *data.shape[1:]))
        same_dim("the sizes of the slices and of the rows they go to", count(slices.shape), needed)


@register_op
class ScatterAssign(_Scattering):
    """`data` with the rows `indices` replaced in place. Of repeated ids, the last wins."""

    inputs = "data:table indices:index slices"

    def infer(self, data: Tensor, ids: Tensor, slices: Tensor) -> Tensor:
        self.check_slices(data, ids, slices)
        return data

    def run(self, data: Array, ids: Array, slices: Array) -> Array:
        data[check_ids(ids, len(data)).ravel()] = slices.reshape(ids.size, *data.shape[1:])
        return data

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b = draw.shape(2)
        yield case(draw.floats(a, b), draw.ints(a, 5), draw.floats(5, b))
        yield case(draw.ints(9, 6), draw.ints(6, 2, 2, dtype="int64"), draw.ints(9, 4))


@register_op
class ScatterWeightedSum(_Scattering):
    """Scales the rows `indices` of `data` by `weight` in place, then adds weighted slices.

    Pairs of slices and their weight follow the ids. A row is scaled as often as it is named.
    """

    inputs = "data:table weight indices:index slices slices_weight more*"

    def infer(self, data: Tensor, weight: Tensor, ids: Tensor, *terms: Tensor) -> Tensor:
        require(len(terms) % 2 == 0, "needs a weight after each input of slices")
        require_float(data)
        for slices in terms[::2]:
            self.check_slices(data, ids, slices)
        for factor in (weight, *terms[1::2]):
            require_float(factor)
            require(count(factor.shape) in (1, None), "each weight must hold one number")
        return data

    def run(self, data: Array, weight: Array, ids: Array, *terms: Array) -> Array:
        rows, places = unique(check_ids(ids, len(data)).ravel())
        result = take(data, rows)
        if weight.item() != 1:
            factors = weight.item() ** np.bincount(places).astype(np.float64)
            result *= factors.reshape(-1, *[1] * (data.ndim - 1))
        for slices, factor in zip(terms[::2], terms[1::2]):
            change = segment_sum(slices.reshape(ids.size, *data.shape[1:]), places, len(rows))
            change *= factor.item()
            result += change
        data[rows] = result
        return data

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b = draw.shape(2)
        data, one = draw.floats(a + 3, b), np.ones(1, "float32")
        yield case(data, one, draw.ints(a, 2, 3), draw.floats(2, 3, b), draw.floats(1))
        yield case(data, draw.floats(1), draw.ints(2, 5), draw.floats(5, b), draw.floats(1))
        terms = [draw.floats(*shape) for shape in [(3, b), (1,), (3, b), ()]]
        yield case(data, draw.floats(1), draw.rng.permutation(a + 3)[:3], *terms)


@register_op
class BatchGatherGradient(KeepsDtype):
    """The dense gradient of BatchGather, and of Gather along any axis."""

    inputs = "data indices:index dY"
    checks_values = True
    axis: int = 1
    match_outer: Literal[0] = 0

    def infer(self, data: Tensor, ids: Tensor, dy: Tensor) -> Tensor:
        require_integer(ids, "indices")
        axis = canonical_axis(self.axis, data.rank)
        same_shape((*data.shape[:axis], *ids.shape, *data.shape[axis + 1 :]), dy.shape)
        return Tensor(data.shape, dy.dtype)

    def run(self, data: Array, ids: Array, dy: Array) -> Array:
        axis, rows = self.axis % data.ndim, data.shape[self.axis]
        ids = check_ids(ids, rows, wrap=True).ravel()
        dy = dy.reshape(*data.shape[:axis], ids.size, *data.shape[axis + 1 :])
        return segment_sum(dy.swapaxes(0, axis), ids, rows).swapaxes(0, axis)

    def gradient(self, g: Backward) -> Gradients:
        return [None, None, g.Gather([g.grad(), g.inputs[1]], axis=self.axis, wrap_indices=True)]
