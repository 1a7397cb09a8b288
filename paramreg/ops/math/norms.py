"""Vector norms, and dividing by them."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.nn.standardize import divisor, sum_over, widened
from paramreg.ops.shapes import Tensor, canonical_axis, require_float

#: Normalize divides by at least this.
_LEAST_NORM = 1e-12


class _AlongAxis(KeepsDtype):
    axis: int = -1

    def infer(self, x: Tensor, *others: Tensor) -> Tensor:
        canonical_axis(self.axis, x.rank)
        return Tensor(x.shape, require_float(x, *others))

    def dot(self, a: Array, b: Array) -> Array:
        return sum_over((self.axis % a.ndim,), a, b)


@register_op
class Normalize(_AlongAxis):
    """X divided by its Euclidean norm along `axis`."""

    @widened
    def run(self, x: Array) -> Any:
        return x / np.maximum(np.sqrt(self.dot(x, x)), _LEAST_NORM)

    def gradient(self, g: Backward) -> Gradients:
        return [g.NormalizeGradient([g.inputs[0], g.grad()], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(*draw.shape(3)), axis=draw.dim(-3, 1))


@register_op
class NormalizeGradient(_AlongAxis):
    """The gradient of Normalize."""

    inputs = "X dY"
    outputs = "dX"

    @widened
    def run(self, x: Array, dy: Array) -> Any:
        norm = np.maximum(np.sqrt(self.dot(x, x)), _LEAST_NORM)
        dx = x * (self.dot(x, dy) * (norm > _LEAST_NORM) / -np.square(norm))
        dx += dy
        dx /= norm
        return dx


@register_op
class NormalizeL1(_AlongAxis):
    """X divided by the sum of its magnitudes along `axis`. Zero vectors stay as they are."""

    @widened
    def run(self, x: Array) -> Any:
        norm = np.abs(x).sum(self.axis, keepdims=True)
        return x / (norm + (norm == 0))

    def gradient(self, g: Backward) -> Gradients:
        (x,), dy = g.inputs, g.grad()
        norm = g.ReduceSum([g.Abs([x])], axes=(self.axis,))
        along = g.ReduceSum([g.Mul([dy, g.outputs[0]])], axes=(self.axis,))
        return [g.Div([g.Sub([dy, g.Mul([g.Sign([x]), along])]), divisor(g, norm, x)])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        return Normalize.examples(draw)


class _LpNorm(KeepsDtype):
    p: Literal[1, 2] = 2
    average: bool = False

    def share(self, x: Array) -> float:
        """The weight of one element."""
        return 1 / x.size if self.average and x.size else 1.0


@register_op
class LpNorm(_LpNorm):
    """The sum, or the `average`, of |X|ᵖ, with shape (1,). No root is taken."""

    def infer(self, x: Tensor) -> Tensor:
        return Tensor((1,), require_float(x))

    @widened
    def run(self, x: Array) -> Any:
        powers = np.abs(x) if self.p == 1 else np.square(x)
        return powers.sum().reshape(1) * self.share(x)

    def gradient(self, g: Backward) -> Gradients:
        return [g.LpNormGradient([g.inputs[0], g.grad()], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.floats(*draw.shape()), p=1)
        yield case(draw.floats(*draw.shape()), p=draw.dim(1, 2), average=1)


@register_op
class LpNormGradient(_LpNorm):
    """The gradient of LpNorm."""

    inputs = "X dY"
    outputs = "dX"

    @widened
    def run(self, x: Array, dy: Array) -> Any:
        factor = x.dtype.type(self.p * self.share(x) * dy.item())
        return (np.sign(x) if self.p == 1 else x) * factor
