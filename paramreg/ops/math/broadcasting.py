"""Caffe2's two ways to align operands: numpy's, and the legacy one under `broadcast=1`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array, Shape
from paramreg.ops.base import Operator
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward
from paramreg.ops.shapes import broadcast, require


def total(x: Array, axes: tuple[int, ...]) -> Any:
    """The sum over `axes`, which stay as ones. Half precision adds up in float32."""
    if x.itemsize == 2:
        return np.add.reduce(x, axes, np.float32, keepdims=True).astype(x.dtype)
    return np.add.reduce(x, axes, x.dtype, keepdims=True)


def sum_to(x: Array, shape: tuple[int, ...]) -> Any:
    """`x` summed over the axes along which `shape` broadcasts to it."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple([axis for axis, dim in enumerate(padded) if dim != x.shape[axis]])
    return total(x, axes).reshape(shape)


def placed(shape: tuple[int, ...], rank: int, axis: int) -> tuple[int, ...]:
    """`shape` from `axis` on, or last if that is -1, padded with ones to `rank` axes."""
    if math.prod(shape) == 1:
        return (1,) * rank
    start = rank - len(shape) if axis == -1 else axis
    return (*(1,) * start, *shape, *(1,) * rank)[:rank]


class Aligned(Operator):
    """An operator whose B may cover only some axes of A: the last ones, or those from `axis`."""

    inputs = "A B"
    outputs = "C"
    axis: int = -1
    #: Names the axis by its letter in `order`.
    axis_str: str = ""
    order: str = "NCHW"

    def setup(self) -> None:
        if self.axis_str:
            if self.axis != -1:
                raise ParamregError("takes 'axis' or 'axis_str', not both")
            if self.axis_str not in tuple(self.order):
                raise ParamregError(f"axis_str={self.axis_str!r} is no letter of {self.order!r}")
            self.axis = self.order.index(self.axis_str)

    def placed(self, shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
        """B's shape, padded with ones to A's rank."""
        return placed(shape, rank, self.axis)

    def require_fit(self, a: Shape, b: Shape) -> Shape:
        """A's shape, which B must fit into."""
        if all(dim in (1, None) for dim in b):  # It may be one number, which fits anything.
            return a
        start = len(a) - len(b) if self.axis == -1 else self.axis
        fits = (
            0 <= start < len(a)
            and all(dim in (1, None) for dim in b[len(a) - start :])
            and all(x is None or y in (1, None, x) for x, y in zip(a[start:], b))
        )
        where = "the last axes" if self.axis == -1 else f"the axes from {self.axis} on"
        require(fits, f"the shape of B, {b}, must match {where} of A, {a}")
        return a


def _covers(own: Shape | None, other: Shape | None) -> bool:
    if own is None or other is None or len(own) < len(other):
        return False
    return all(y == 1 or x not in (1, None) for x, y in zip(own[::-1], other[::-1]))


class Binary(Aligned):
    """An operator on pairs of elements."""

    #: Whether to align in the legacy way. Without it, `axis` means nothing.
    broadcast: bool = False

    def result_shape(self, a: Shape, b: Shape) -> Shape:
        """The shape of the result."""
        return self.require_fit(a, b) if self.broadcast else broadcast(a, b)

    def aligned(self, b: Array, rank: int) -> Array:
        """B in a shape that numpy broadcasts as this operator should."""
        return b.reshape(self.placed(b.shape, rank)) if self.broadcast else b

    def is_full(self, g: Backward, side: int) -> bool:
        """Whether the input at `side` is sure to have the shape of the result."""
        if self.broadcast:
            return side == 0
        return _covers(g.type_of(g.inputs[side]).shape, g.type_of(g.inputs[1 - side]).shape)

    def alignment(self, side: int = 1) -> dict[str, Any]:
        """The arguments that align the input at `side` with something shaped as the result."""
        return {"broadcast": True, "axis": self.axis} if self.broadcast and side else {}

    def reduced(self, g: Backward, full: str, like: str, side: int) -> str:
        """`full`, which is shaped as the result, summed to the shape of the input `like`."""
        return str(g.AddGradient([full, full, like], 2, **self.alignment(side))[1])

    @classmethod
    def operand(cls, draw: Draw, *shape: int) -> Array:
        """An input for an example."""
        return draw.positive(*shape)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, c, h, w = full = draw.shape(4)
        pairs: list[tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = [
            ((n, c), (n, c), {}),
            ((), (), {}),
            ((n, c, h), (h,), {}),
            ((c, 1), (n, 1, h), {}),
            (full, (h, w), {"broadcast": 1}),
            (full, (1,), {"broadcast": 1}),
            (full, (c, h), {"broadcast": 1, "axis": 1}),
            (full, (1, c, 1, 1), {"broadcast": 1}),
            (full, (c,), {"broadcast": 1, "axis_str": "C"}),
            (full, (w,), {"broadcast": 1, "axis_str": "C", "order": "NHWC"}),
        ]
        for a, b, args in pairs:
            yield case(cls.operand(draw, *a), cls.operand(draw, *b), **args)
