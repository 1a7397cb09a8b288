"""Copies, casts, and operators that reshape, join and cut."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paramreg.formats.translation import COPIES
from paramreg.ops.arguments import Ints
from paramreg.ops.tensor.reshaping import resolve_shape
from paramreg.ops.tensor.slicing import python_bound
from paramreg.torch.source import (
    Node,
    Numbers,
    callable_in_source,
    dtype_of,
    formulas,
    translates,
    writes,
)

formulas(
    {
        COPIES: "{0}",
        "StopGradient": "{0}.detach()",
        "HalfToFloat": "{0}.to(dtype)",
        "ResizeLike": "{0}.reshape_as({1})",
        "Flatten": "ops.matrix({0}, {op.axis})",
        "FlattenToVec": "{0}.flatten()",
        "PrependDim": "{0}.unflatten(0, ({op.dim_size}, -1))",
        "MergeDim": "{0}.flatten(0, 1)",
    }
)


@writes("Cast")
def _cast(node: Node) -> str:
    return f"{node.inputs[0].tensor}.to({dtype_of(node.op.dtype)})"


@translates("FloatToHalf")
def to_half(x: Tensor, *, clip: bool = False) -> Tensor:
    """Clipping does not stop the gradient."""
    if clip:
        x = x.clone()
        x.detach().clamp_(-65504, 65504)
    return x.half()


@writes("Squeeze")
def _squeeze(node: Node) -> str:
    axes = sorted(set(node.op.dims), reverse=True)
    return node.inputs[0].tensor + "".join(f".squeeze({axis})" for axis in axes)


@writes("ExpandDims")
def _unsqueeze(node: Node) -> str:
    axes = sorted(set(node.op.dims))
    return node.inputs[0].tensor + "".join(f".unsqueeze({axis})" for axis in axes)


@writes("Transpose")
def _transpose(node: Node) -> str:
    x = node.inputs[0].tensor
    return f"{x}.permute{node.op.axes}" if node.op.axes else node.call(reverse_axes)


@callable_in_source
def reverse_axes(x: Tensor) -> Tensor:
    return x.permute(list(range(x.ndim))[::-1])


@translates("Reshape")
def reshape(x: Tensor, given: Numbers | None = None, *, shape: Ints | None = None) -> Tensor:
    wish = tuple(given or ()) if shape is None else shape
    if any(isinstance(size, int) and size == 0 for size in x.shape):
        return x.reshape(resolve_shape(tuple(x.shape), wish))
    return x.reshape([x.shape[i] if i < x.ndim and n == 0 else n for i, n in enumerate(wish)])


@translates("Expand")
def expand(x: Tensor, shape: Numbers) -> Tensor:
    wish = [1 if size == -1 else size for size in shape]
    return x.expand(torch.broadcast_shapes(x.shape, wish))  # type: ignore[no-untyped-call]


def _tiled_axis(node: Node) -> int:
    axis: int = node.op.default_axis([x.type for x in node.inputs[1:]])
    return axis


@translates("Tile", axis=_tiled_axis)
def tile(x: Tensor, *given: Numbers, tiles: int = 1, axis: int = 0) -> Tensor:
    tiles, axis = given[0][0] if given else tiles, given[1][0] if given[1:] else axis
    return x.repeat([tiles if place == axis % x.ndim else 1 for place in range(x.ndim)])


@translates("NumpyTile")
def repeat(x: Tensor, repeats: Numbers) -> Tensor:
    return x.repeat(repeats)


@writes("Concat DepthConcat")
def _concat(node: Node) -> str:
    parts = ", ".join(x.tensor for x in node.inputs)
    return f"torch.{'stack' if node.op.add_axis else 'cat'}([{parts}], {node.op.axis})"


@translates("Split DepthSplit", slice(None))
def split(
    x: Tensor,
    sizes: Numbers | None = None,
    *,
    n_outputs: int,
    axis: int,
    split: Ints = (),
    add_axis: bool = False,
) -> Sequence[Tensor]:
    parts = torch.split(x, list(sizes or split or [x.shape[axis] // n_outputs] * n_outputs), axis)
    return [part.squeeze(axis) for part in parts] if add_axis else parts


@writes("Slice")
def _slice(node: Node) -> str:
    if node.inputs[1:]:
        return node.call(window)
    return f"{node.inputs[0].tensor}[{subscript(node.op.starts, node.op.ends)}]"


def subscript(starts: Ints, ends: Ints) -> str:
    """Slice's bounds as Python writes them."""
    spans = [
        f"{python_bound(start) or ''}:{'' if end == -1 else python_bound(end)}"
        for start, end in zip(starts, ends)
    ]
    return ", ".join(spans) or "..."


@callable_in_source
def window(x: Tensor, starts: Numbers, ends: Numbers) -> Tensor:
    return x[tuple([slice(python_bound(a), python_bound(b)) for a, b in zip(starts, ends)])]
