"""Joining tensors along an axis, and cutting them apart."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from paramreg import kernels
from paramreg.arrays import INT32
from paramreg.errors import ParamregError
from paramreg.graph import Array, Dim, DType, Shape, TensorType
from paramreg.ops.arguments import Ints
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import (
    Tensor,
    canonical_axis,
    count,
    require,
    require_integer,
    same_dim,
    same_dtype,
    same_shape,
)

#: Parts that leave a tape are copied, which beyond this many elements costs more than Python.
_CHEAP_COPY = 1 << 16


def _with_dim(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """`shape` with `dims` in place of the size at `axis`."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


class _AlongAxis(Operator):
    #: By default the channel axis of `order`.
    axis: int = 1
    order: Literal["NCHW", "NHWC"] = "NCHW"
    #: Whether the parts lack the axis. As in Caffe2, it counts only beside `axis`.
    add_axis: bool = False

    def setup(self) -> None:
        if "axis" not in self.args:
            self.axis, self.add_axis = (1 if self.order == "NCHW" else 3), False
        self.placement = {"axis": self.axis, "add_axis": self.add_axis}


@register_op
class Concat(_AlongAxis):
    """The inputs joined along `axis`, or stacked along a new one with `add_axis`."""

    inputs = "X+"
    outputs = "Y split_info~"
    #: Whether the first of two inputs is a cache, which a run takes as empty unless it is fed.
    paramreg_cache: bool = False

    def infer(self, *parts: Tensor) -> tuple[Tensor, Tensor]:
        dtype, info = same_dtype(*parts), Tensor((len(parts),), INT32)
        axis = canonical_axis(self.axis, parts[0].rank + self.add_axis)
        if self.add_axis:
            shape = same_shape(*[part.shape for part in parts])
            return Tensor((*shape[:axis], len(parts), *shape[axis:]), dtype), info
        same_dim("the inputs' numbers of axes", *[part.rank for part in parts])
        dims: list[Dim] = []
        for at, sizes in enumerate(zip(*[part.shape for part in parts])):
            if at == axis:
                dims.append(None if None in sizes else sum(sizes))
            else:
                dims.append(same_dim(f"to join along axis {axis}, the sizes of axis {at}", *sizes))
        return Tensor(tuple(dims), dtype), info

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [next((dtype for dtype in dtypes if dtype is not None), None), INT32]

    def run(self, *parts: Array) -> tuple[Array, Array | None]:
        y = np.stack(parts, self.axis) if self.add_axis else np.concatenate(parts, self.axis)
        if not any(self.wanted[1:]):
            return y, None
        return y, np.array([1 if self.add_axis else x.shape[self.axis] for x in parts], INT32)

    def records(self, *inputs: TensorType) -> bool:
        return not self.add_axis

    def record(self, tape: "kernels.Tape", *parts: Array) -> tuple[Array, Array]:
        sizes, axis = tuple([x.shape[self.axis] for x in parts]), self.axis % parts[0].ndim
        y = tape.new(_with_dim(parts[0].shape, axis, sum(sizes)))
        for part, cut in zip(parts, _cuts(sum(sizes), sizes, len(parts), axis, False)):
            tape.copy(part, y[cut])
        return y, tape.constant(np.array(sizes, INT32))

    def gradient(self, g: Backward) -> Gradients:
        inputs, args = [g.grad()], dict[str, Any](self.placement)
        if not self.add_axis:
            shapes = [g.type_of(blob).shape for blob in g.inputs]
            sizes = tuple(shape[self.axis] if shape else None for shape in shapes)
            if None not in sizes:
                args["split"] = sizes
            elif self.n_outputs > 1:
                inputs.append(g.outputs[1])
            else:
                inputs.append(g.Concat(g.inputs, 2, **args)[1])
        grads = [g.fresh() for _ in g.inputs]
        g.Split(inputs, grads, **args)
        return grads

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b, c = draw.shape(3)
        yield case(draw.floats(a, b), draw.floats(a, c), draw.floats(a, 1))
        yield case(draw.floats(a, b), draw.floats(0, b), axis=0)
        yield case(draw.floats(a, b), draw.floats(a, b), axis=-1)
        yield case(draw.floats(a, b), draw.floats(a, b), axis=draw.dim(-1, 2), add_axis=1)
        yield case(draw.floats(2, a, 2, b), draw.floats(2, a, 2, c), order="NHWC")
        yield case(draw.floats(a, b))


@register_op
class DepthConcat(Concat):
    """An old name of Concat."""


@register_op
class Split(_AlongAxis):
    """X cut along `axis` into parts of the sizes `split`, by default equal ones.

    A second input may give the sizes. With `add_axis`, each part is one entry and lacks the axis.
    """

    inputs = "X split:index?"
    outputs = "Y+"
    checks_values = True
    split: Ints = ()

    def setup(self) -> None:
        super().setup()
        if self.split and self.n_inputs > 1:
            raise ParamregError("takes the argument 'split' or a second input, not both")

    def default_outputs(self) -> int:
        return len(self.split) or 1

    def infer(self, x: Tensor, split: Tensor | None = None) -> list[Tensor]:
        axis, parts = canonical_axis(self.axis, x.rank), self.n_outputs
        sizes: Sequence[Dim] = (None,) * parts
        if split is not None:
            require_integer(split, "split")
            same_dim("the numbers of sizes and of outputs", count(split.shape), parts)
        elif self.split or x.shape[axis] is not None:
            sizes = _part_sizes(x.shape[axis], self.split, parts)
        if self.add_axis:
            same_dim(f"the size of axis {axis} and the number of outputs", x.shape[axis], parts)
            return [Tensor(_with_dim(x.shape, axis), x.dtype)] * parts
        return [Tensor(_with_dim(x.shape, axis, size), x.dtype) for size in sizes]

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return dtypes[:1] * self.n_outputs

    def run(self, x: Array, split: Array | None = None) -> tuple[Array, ...]:
        sizes = self.split if split is None else tuple(split.ravel().tolist())
        cuts = _cuts(x.shape[self.axis], sizes, self.n_outputs, self.axis % x.ndim, self.add_axis)
        return tuple([x[cut] for cut in cuts])

    def records(self, *inputs: TensorType) -> bool:
        return (count(inputs[0].shape or ()) or 0) <= _CHEAP_COPY

    def record(self, tape: "kernels.Tape", x: Array, *split: Array) -> tuple[Array, ...]:
        return self.run(x, *map(tape.known, split))

    def gradient(self, g: Backward) -> Gradients:
        return [g.Concat([g.grad(i) for i in range(self.n_outputs)], **self.placement)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        a, b, c = draw.shape(3)
        yield case(draw.floats(a, 3 * b), outputs=3)
        yield case(draw.floats(a + b, c), split=(a, 0, b), axis=0)
        yield case(draw.floats(a, b + c), np.array([b, c], INT32), axis=-1, outputs=2)
        yield case(draw.floats(a, b, c), axis=1, add_axis=1, outputs=b)
        yield case(draw.floats(2, a, 2, 2 * b), order="NHWC", outputs=2)


@register_op
class DepthSplit(Split):
    """An old name of Split."""


def _part_sizes(size: Dim, split: Ints, parts: int) -> Ints:
    """`split`, checked against the size of the axis; without one, equal sizes."""
    if not split and size is not None:
        require(size % parts == 0, f"cannot cut {size} entries into {parts} equal parts")
        return (size // parts,) * parts
    same_dim("the numbers of sizes and of outputs", len(split), parts)
    require(min(split) >= 0, f"the sizes {split} must not be negative")
    require(size in (None, sum(split)), f"the sizes {split} must add up to {size}")
    return split


def _cuts(size: int, split: Ints, parts: int, axis: int, drop_axis: bool) -> list[Any]:
    """The index that selects each part."""
    bounds = itertools.accumulate(_part_sizes(size, split, parts), initial=0)
    picks = range(parts) if drop_axis else itertools.starmap(slice, itertools.pairwise(bounds))
    return [(*[slice(None)] * axis, pick, ...) for pick in picks]
