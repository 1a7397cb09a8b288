"""Fills and ranges."""

import math

import torch
from torch import Tensor

from paramreg.formats.translation import CONSTANT_FILLS, GIVEN_FILLS
from paramreg.torch.source import Code, Node, Numbers, callable_in_source, dtype_of, writes


def _shape(node: Node) -> str:
    op, like = node.op, node.inputs[:1]
    if not like:
        return str(op.shape)
    shape = like[0].numbers if op.input_as_shape else f"{like[0].tensor}.shape"
    return f"(*{shape}, *{op.extra_shape})" if op.extra_shape else shape


def _options(node: Node) -> str:
    return f"dtype={dtype_of(node.op.result_dtype())}, device=device"


def _empty(node: Node) -> str:
    return f"torch.empty({_shape(node)}, {_options(node)})"


@writes(CONSTANT_FILLS)
def _constant(node: Node) -> str:
    if node.inputs[1:]:
        return f"{_empty(node)}.copy_({node.inputs[1].tensor}.detach().reshape(()))"
    return f"torch.full({_shape(node)}, {node.op.value}, {_options(node)})"


@writes(GIVEN_FILLS)
def _given(node: Node) -> str:
    constants, dtype = node.script.constants, dtype_of(node.op.result_dtype())
    if node.op.flat.size == 1 and node.op.flat.dtype.kind in "bif":
        return f"torch.full({_shape(node)}, {node.op.flat.item()}, {_options(node)})"
    constants.append(node.op.flat)
    return f"self.constants[{len(constants) - 1}].to(device, {dtype}).reshape({_shape(node)})"


@writes("RangeFill")
def _range_fill(node: Node) -> str:
    return f"ops.numbered({_shape(node)}, device)"


@callable_in_source
def numbered(shape: Numbers, device: torch.device) -> Tensor:
    """Always float32, since half precision cannot count far."""
    return torch.arange(math.prod(shape), dtype=torch.float32, device=device).reshape(shape)


@writes("DiagonalFill")
def _diagonal(node: Node) -> str:
    return f"ops.diagonal({_empty(node)}, {node.op.value})"


@callable_in_source
def diagonal(like: Tensor, value: float) -> Tensor:
    """The diagonal is every so many elements: the sum of the strides."""
    places = torch.arange(like.numel(), device=like.device).reshape_as(like)
    stride = sum([like.shape[-1] ** power for power in range(like.ndim)])
    return torch.zeros_like(like).masked_fill(places % stride == 0, value)


@writes("Range")
def _range(node: Node) -> str:
    dtype = node.inputs[0].type.dtype
    kind = f"{node.inputs[0].tensor}.dtype" if dtype is None else dtype_of(dtype)
    return node.call(arange, dtype=Code(kind))


@callable_in_source
def arange(*bounds: Numbers, dtype: torch.dtype, device: torch.device) -> Tensor:
    given = [bound[0] for bound in bounds]
    start, stop, step = [0, *given, 1] if len(given) == 1 else [*given, 1][:3]
    stop = max(start, stop) if step > 0 else min(start, stop)
    return torch.arange(start, stop, step, dtype=dtype, device=device)


@writes("UniformFill Float16UniformFill UniformIntFill")
def _uniform(node: Node) -> str:
    given = [f"{x.tensor}.detach().reshape(())" for x in node.inputs[1:]]
    low, high = given or (node.op.min, node.op.max)
    return f"ops.uniform({_empty(node)}, {low}, {high})"


@callable_in_source
def uniform(like: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    if like.is_floating_point():
        return low + torch.rand_like(like) * (high - low)
    shares = torch.rand_like(like, dtype=torch.float64)
    return (low + (shares * (1.0 + high - low)).floor()).to(like.dtype)


@writes("GaussianFill")
def _gaussian(node: Node) -> str:
    return f"torch.randn({_shape(node)}, {_options(node)}) * {node.op.std} + {node.op.mean}"


@writes("XavierFill MSRAFill")
def _scaled(node: Node) -> str:
    return f"ops.{node.source.type.removesuffix('Fill').lower()}({_empty(node)})"


@callable_in_source
def xavier(like: Tensor) -> Tensor:
    limit = (3 * like.shape[0] / like.numel()) ** 0.5
    return uniform(like, -limit, limit)


@callable_in_source
def msra(like: Tensor) -> Tensor:
    return torch.randn_like(like).mul((2 * like.shape[1] / like.numel()) ** 0.5)
