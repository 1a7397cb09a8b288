"""Distances and similarities between the examples of two batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.linear import as_matrix
from paramreg.ops.nn.standardize import widened
from paramreg.ops.shapes import Tensor, require_float, same_shape

#: CosineSimilarity takes squared norms to be at least this.
_LEAST_SQUARE = 1e-12


def _dots(a: Array, b: Array) -> Any:
    return np.einsum("ij,ij->i", a, b)


class _Pairwise(KeepsDtype):
    """One number for each pair of examples. A vector's elements are examples, as is a scalar."""

    inputs = "X Y"
    outputs = "Z"

    def measure(self, x: Array, y: Array) -> Any:
        """The result for each row of two matrices."""
        raise NotImplementedError

    def infer(self, x: Tensor, y: Tensor) -> Tensor:
        return Tensor(same_shape(x.shape, y.shape)[:1] or (1,), require_float(x, y))

    @widened
    def run(self, x: Array, y: Array) -> Any:
        return self.measure(as_matrix(x, 1), as_matrix(y, 1))

    def gradient(self, g: Backward) -> Gradients:
        return list(g.add(f"{type(self).__name__}Gradient", [*g.inputs, g.grad()], 2))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for rank in range(4):
            yield case(*draw.floats(2, *draw.shape(rank)))


class _PairwiseGradient(KeepsDtype):
    inputs = "X Y dZ"
    outputs = "dX dY"

    def slopes(self, x: Array, y: Array, dz: Array) -> Any:
        """The gradient of the matrix `x`, given a column `dz`. Swap x and y for that of y."""
        raise NotImplementedError

    def infer(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs[:2]

    @widened
    def run(self, x: Array, y: Array, dz: Array) -> tuple[Any, ...]:
        shape, x, y, dz = x.shape, as_matrix(x, 1), as_matrix(y, 1), dz.reshape(-1, 1)
        return (
            self.slopes(x, y, dz).reshape(shape) if self.wanted[0] else None,
            self.slopes(y, x, dz).reshape(shape) if self.wanted[1] else None,
        )


@register_op
class SquaredL2Distance(_Pairwise):
    """Half the squared Euclidean distance between X and Y, for each example."""

    def measure(self, x: Array, y: Array) -> Any:
        difference = x - y
        return _dots(difference, difference) / 2


@register_op
class SquaredL2DistanceGradient(_PairwiseGradient):
    """The gradients of SquaredL2Distance."""

    def slopes(self, x: Array, y: Array, dz: Array) -> Any:
        difference = x - y
        difference *= dz
        return difference

    def gradient(self, g: Backward) -> Gradients:
        (x, y, dz), heads = g.inputs, [g.grad(0), g.grad(1)]
        for_dz = g.DotProduct([g.Sub(heads), g.Sub([x, y])])
        return [*g.SquaredL2DistanceGradient([*heads, dz], 2), for_dz]


@register_op
class L1Distance(_Pairwise):
    """The sum of |X − Y|, for each example."""

    def measure(self, x: Array, y: Array) -> Any:
        difference = x - y
        return np.abs(difference, out=difference).sum(1)


@register_op
class L1DistanceGradient(_PairwiseGradient):
    """The gradients of L1Distance."""

    def slopes(self, x: Array, y: Array, dz: Array) -> Any:
        signs = np.sign(x - y)
        signs *= dz
        return signs


@register_op
class DotProduct(_Pairwise):
    """The sum of X·Y, for each example."""

    def measure(self, x: Array, y: Array) -> Any:
        return _dots(x, y)


@register_op
class DotProductGradient(_PairwiseGradient):
    """The gradients of DotProduct."""

    def slopes(self, x: Array, y: Array, dz: Array) -> Any:
        return y * dz

    def gradient(self, g: Backward) -> Gradients:
        (x, y, dz), ddx, ddy = g.inputs, g.grad(0), g.grad(1)
        for_dz = g.Add([g.DotProduct([ddx, y]), g.DotProduct([ddy, x])])
        return [*g.DotProductGradient([ddx, ddy, dz], 2), for_dz]


def _squares(x: Array) -> Any:
    return np.maximum(_dots(x, x), _LEAST_SQUARE)


@register_op
class CosineSimilarity(_Pairwise):
    """The cosine of the angle between X and Y, for each example."""

    def measure(self, x: Array, y: Array) -> Any:
        return _dots(x, y) / (np.sqrt(_squares(x)) * np.sqrt(_squares(y)))


@register_op
class CosineSimilarityGradient(_PairwiseGradient):
    """The gradients of CosineSimilarity."""

    def slopes(self, x: Array, y: Array, dz: Array) -> Any:
        squares = _squares(x)
        dx = x * (_dots(x, y) * (squares > _LEAST_SQUARE) / -squares)[:, None]
        dx += y
        dx *= dz / (np.sqrt(squares) * np.sqrt(_squares(y)))[:, None]
        return dx
