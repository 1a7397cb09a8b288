"""Repeating a tensor along its axes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import INT64
from paramreg.errors import ShapeError
from paramreg.graph import Array, Dim, TensorType
from paramreg.ops.arguments import dtype_code
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import require_room
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, broadcast, canonical_axis, count, require, require_integer
from paramreg.ops.tensor.reshaping import shaped_by


@register_op
class Expand(KeepsDtype):
    """X broadcast against the shape that the second input lists, where -1 keeps a size."""

    inputs = "X shape:index"
    checks_values = True

    def infer(self, x: Tensor, shape: Tensor) -> TensorType:
        free = shaped_by(shape, x.dtype, x.rank).shape
        return TensorType(None if free is None else broadcast(x.shape, free), x.dtype)

    def run(self, x: Array, shape: Array) -> Array:
        wish = tuple(1 if dim == -1 else dim for dim in shape.tolist())
        if min(wish, default=0) < 0:
            raise ShapeError(f"the shape {shape.tolist()} may hold no negative number but -1")
        result: Any = broadcast(x.shape, wish)
        require_room("the result", (count(result) or 0) * x.itemsize)
        return np.broadcast_to(x, result)

    def gradient(self, g: Backward) -> Gradients:
        return [g.ExpandGradient([g.grad(), g.inputs[0]])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b, c = draw.shape(3)
        yield case(draw.floats(b, 1), np.array([a, 1, c], INT64))
        yield case(draw.floats(a, 1, c), np.array([b, -1], INT64))


@register_op
class ExpandGradient(KeepsDtype):
    """The gradient of Expand."""

    inputs = "dY X"

    def infer(self, dy: Tensor, x: Tensor) -> Tensor:
        broadcast(dy.shape, x.shape)
        return Tensor(x.shape, dy.dtype)

    def run(self, dy: Array, x: Array) -> Array:
        padded = (1,) * (dy.ndim - x.ndim) + x.shape
        spread = tuple(axis for axis, dim in enumerate(padded) if dim == 1)
        return np.reshape(dy.sum(spread, dy.dtype), x.shape)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Expand([g.grad(), g.Shape([g.inputs[0]])])]


class _Tiling(KeepsDtype):
    checks_values = True
    tiles: int = 1
    axis: int = 0

    def resized(self, dim: int) -> int:
        """The size that the tiled axis gets."""
        raise NotImplementedError

    def infer(self, x: Tensor, *given: Tensor) -> Tensor:
        for tensor, label in zip(given, ("tiles", "axis")):
            require_integer(tensor, label)
            require(count(tensor.shape) in (1, None), f"{label} must hold one number")
        if len(given) == 2:
            return Tensor((None,) * x.rank, x.dtype)
        require(self.tiles > 0, f"tiles must be positive, not {self.tiles}")
        axis = canonical_axis(self.default_axis(given), x.rank)
        shape: list[Dim] = list(x.shape)
        dim = shape[axis]
        shape[axis] = None if given or dim is None else self.resized(dim)
        return Tensor(tuple(shape), x.dtype)

    def settings(self, x: Array, given: Sequence[Array]) -> tuple[int, int]:
        """`tiles` and `axis`, from the inputs that give them or else from the arguments."""
        tiles = given[0].item() if given else self.tiles
        require(tiles > 0, f"tiles must be positive, not {tiles}")
        axis = given[1].item() if len(given) > 1 else self.default_axis(given)
        return tiles, canonical_axis(axis, x.ndim)

    def default_axis(self, given: Sequence[Array | Tensor]) -> int:
        """Caffe2 takes axis 0 when the input `tiles` is int64, and published nets rely on it."""
        return 0 if given and given[0].dtype == INT64 else self.axis


@register_op
class Tile(_Tiling):
    """`tiles` copies of X, end to end along `axis`. Inputs may give both numbers."""

    inputs = "X tiles:index? axis:index?"

    def resized(self, dim: int) -> int:
        return dim * self.tiles

    def run(self, x: Array, *given: Array) -> Array:
        tiles, axis = self.settings(x, given)
        require_room("the result", x.nbytes * tiles)
        return np.tile(x, (tiles,) + (1,) * (x.ndim - axis - 1))

    def gradient(self, g: Backward) -> Gradients:
        return [g.TileGradient([g.grad(), *g.inputs[1:]], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x, tiles = draw.floats(*draw.shape(3)), np.array([draw.dim()], "int32")
        yield case(x, tiles=draw.dim(1, 3), axis=draw.dim(-1, 2))
        yield case(x, tiles, axis=1)
        yield case(x, tiles.astype(INT64), axis=1, caffe2="values")
        yield case(x, tiles, draw.ints(3, 1))


@register_op
class TileGradient(_Tiling):
    """The gradient of Tile."""

    inputs = "dY tiles:index? axis:index?"

    def resized(self, dim: int) -> int:
        return dim // self.tiles

    def run(self, dy: Array, *given: Array) -> Any:
        tiles, axis = self.settings(dy, given)
        shape = (*dy.shape[:axis], tiles, dy.shape[axis] // tiles, *dy.shape[axis + 1 :])
        return dy.reshape(shape).sum(axis, dy.dtype)

    def gradient(self, g: Backward) -> Gradients:
        return [g.Tile([g.grad(), *g.inputs[1:]], **g.args)]


@register_op
class NumpyTile(KeepsDtype):
    """Copies of X, end to end: along each axis, as many as `repeats` lists for it."""

    inputs = "X repeats:index"
    checks_values = True

    def infer(self, x: Tensor, repeats: Tensor) -> Tensor:
        require_integer(repeats, "repeats")
        require(repeats.shape in ((x.rank,), (None,)), f"repeats must list all {x.rank} axes")
        return Tensor((None,) * x.rank, x.dtype)

    def run(self, x: Array, repeats: Array) -> Array:
        copies = repeats.tolist()
        require(min(copies, default=0) >= 0, f"the repeats {copies} must not be negative")
        require_room("the result", x.nbytes * (count(copies) or 0))
        return np.tile(x, copies)

    def gradient(self, g: Backward) -> Gradients:
        # With an axis of copies before each axis of X, tiling is broadcasting.
        x, int64 = g.inputs[0], dtype_code(INT64)

        def with_copies(blob: str, copies: str) -> Any:
            pairs = g.Concat([copies, g.Shape([x])], axis=1, add_axis=True)
            return g.Reshape([blob, g.FlattenToVec([pairs])])

        dy = with_copies(g.grad(), g.Cast([g.inputs[1]], to=int64))
        single = with_copies(x, g.ConstantFill([g.inputs[1]], value=1, dtype=int64))
        return [g.ResizeLike([g.ExpandGradient([dy, single]), x])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x = draw.floats(*draw.shape(draw.dim(1, 3)))
        yield case(x, draw.ints(3, x.ndim, dtype="int64") + 1)
        yield case(x, draw.ints(3, x.ndim) + 1, caffe2="nothing")
        yield case(draw.floats(2, 3), np.array([0, 2], INT64), caffe2="values")
