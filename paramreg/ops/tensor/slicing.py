"""Cutting a window out of a tensor."""

from collections.abc import Iterator, Sequence

import numpy as np

from paramreg.arrays import INT32
from paramreg.errors import ShapeError
from paramreg.graph import Array, Shape
from paramreg.ops.arguments import Ints
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require, require_integer_vector, same_dim, same_shape

#: A bound beyond the end of every axis.
END = 2**63 - 1


def python_bound(at: int) -> int:
    """One of Slice's bounds as Python counts it. In Caffe2, -1 is the very end of an axis."""
    return END if at == -1 else at + 1 if at < 0 else at


class _Slicing(KeepsDtype):
    checks_values = True
    starts: Ints = ()
    ends: Ints = ()
    #: Whether bounds may pass the front of an axis or each other, as in Python.
    paramreg_clamps: bool = False

    def sliced(self, shape: Shape, bounds: Sequence[Tensor]) -> Shape:
        """The shape of the slice."""
        if not bounds:
            require("starts" in self.args, "needs 'starts' and 'ends', as arguments or inputs")
            window = _window(shape, self.starts, self.ends, self.paramreg_clamps)
            return tuple(None if dim is None else s.stop - s.start for dim, s in zip(shape, window))
        require(len(bounds) == 2, "needs both starts and ends as inputs, or neither")
        for tensor, label in zip(bounds, ("starts", "ends")):
            require_integer_vector(tensor, label)
        listed = same_dim("the lengths of starts and ends", *[t.shape[0] for t in bounds])
        return tuple(
            None if listed is None or axis < listed else dim for axis, dim in enumerate(shape)
        )

    def window(self, x: Array, bounds: Sequence[Array]) -> tuple[slice, ...]:
        """The index that selects the slice."""
        starts, ends = [tuple(bound.tolist()) for bound in bounds] or (self.starts, self.ends)
        return _window(x.shape, starts, ends, self.paramreg_clamps)


def _window(shape: Shape, starts: Ints, ends: Ints, clamps: bool) -> tuple[slice, ...]:
    same_dim("the lengths of starts and ends", len(starts), len(ends))
    if len(starts) > len(shape):
        raise ShapeError(f"starts={starts} is longer than the {len(shape)} axes of X")
    window = [slice(0, dim) for dim in shape]
    for axis, (dim, start, end) in enumerate(zip(shape, starts, ends)):
        if dim:
            start = dim + 1 + start if start < 0 else min(start, dim)
            end = dim + 1 + end if end < 0 else min(end, dim)
            if clamps:
                start, end = max(start, 0), max(start, end, 0)
            if not 0 <= start <= end:
                span = f"from {starts[axis]} to {ends[axis]}"
                raise ShapeError(f"cannot slice axis {axis}, of size {dim}, {span}")
            window[axis] = slice(start, end)
    return tuple(window)


@register_op
class Slice(_Slicing):
    """X from `starts` up to `ends`, given as arguments or inputs. -1 is the very end of an axis."""

    inputs = "X starts:index? ends:index?"

    def infer(self, x: Tensor, *bounds: Tensor) -> Tensor:
        return Tensor(self.sliced(x.shape, bounds), x.dtype)

    def run(self, x: Array, *bounds: Array) -> Array:
        return x[self.window(x, bounds)]

    def gradient(self, g: Backward) -> Gradients:
        return [g.SliceGradient([*g.inputs, g.grad()], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x = draw.floats(*draw.shape(3))
        yield case(x, starts=(0, 1, 0), ends=(-1, -1, -1))
        yield case(x, starts=(0, 0, -3), ends=(-1, 9, -2))
        yield case(x, starts=(1,), ends=(2,))
        yield case(x, np.array([0, 1], INT32), np.array([-1, 2], INT32))
        yield case(x, starts=(1, 0, 1), ends=(2, -2, -1), caffe2="nothing")


@register_op
class SliceGradient(_Slicing):
    """The gradient of Slice. dY comes last, after the bounds if they are inputs."""

    inputs = "X rest+"

    def infer(self, x: Tensor, *rest: Tensor) -> Tensor:
        same_shape(self.sliced(x.shape, rest[:-1]), rest[-1].shape)
        return Tensor(x.shape, rest[-1].dtype)

    def run(self, x: Array, *rest: Array) -> Array:
        dx = np.zeros_like(x, rest[-1].dtype)
        dx[self.window(x, rest[:-1])] = rest[-1]
        return dx

    def gradient(self, g: Backward) -> Gradients:
        bounds = g.inputs[1:-1]
        return [None, *[None] * len(bounds), g.Slice([g.grad(), *bounds], **g.args)]
