"""Matrix products, normalization, softmax and dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paramreg.torch.source import Code, Node, callable_in_source, translates, writes
from paramreg.torch.translators.layout import channels_first, in_order, matrix, trailed, widened


@writes("FC FCTransposed")
def _linear(node: Node) -> str:
    ranks = [len(x.type.shape or ()) for x in node.inputs]
    if node.source.type == "FC" and ranks == [node.op.axis + 1, 2, 1] and node.op.axis_w == 1:
        return f"F.linear({', '.join(x.tensor for x in node.inputs)})"
    return node.call(linear, transposed=node.source.type == "FCTransposed")


@callable_in_source
def linear(
    x: Tensor, w: Tensor, b: Tensor, *, axis: int = 1, axis_w: int = 1, transposed: bool = False
) -> Tensor:
    w = matrix(w, axis_w)
    return F.linear(x.flatten(axis), w.T if transposed else w, b.flatten())


@translates("MatMul")
def matmul(
    a: Tensor,
    b: Tensor,
    *like: Tensor,
    axis_a: int = 1,
    axis_b: int = 1,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    y = batch_matmul(matrix(a, axis_a), matrix(b, axis_b), trans_a=trans_a, trans_b=trans_b)
    return y.reshape_as(like[0]) if like else y


@translates("BatchMatMul")
def batch_matmul(a: Tensor, b: Tensor, *, trans_a: bool = False, trans_b: bool = False) -> Tensor:
    y = (a.mT if trans_a and a.ndim > 1 else a) @ (b.mT if trans_b and b.ndim > 1 else b)
    return y if y.ndim else y[None]


@translates("ElementwiseLinear")
def elementwise_linear(x: Tensor, w: Tensor, b: Tensor, *, axis: int = 1) -> Tensor:
    return torch.addcmul(b, matrix(x, axis), w).reshape_as(x)


@translates("PRelu")
def prelu(x: Tensor, slopes: Tensor, *, order: str = "NCHW") -> Tensor:
    order = order if x.ndim > 1 else "NCHW"
    return in_order(F.prelu(channels_first(x, order), slopes.flatten()), order)


@translates("Softmax")
def softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    """Caffe2 normalizes over all the axes from `axis` on."""
    return x.flatten(axis).softmax(-1).reshape_as(x)


def _training(node: Node) -> Code | bool:
    return False if node.op.is_test else Code("self.training")


@writes("Dropout", slice(2))
def _dropout(node: Node) -> str:
    """Without a reader of the mask, it is PyTorch's own."""
    arguments = f"{node.inputs[0].tensor}, {node.op.ratio}, {_training(node)}"
    if any(node.op.wanted[1:]):
        return f"ops.dropout_with_mask({arguments})"
    return f"F.dropout({arguments})" + (", None" if node.op.n_outputs > 1 else ",")


@callable_in_source
def dropout_with_mask(x: Tensor, ratio: float, training: bool) -> tuple[Tensor, Tensor]:
    factors = F.dropout(torch.ones_like(x), ratio, training)
    return x * factors, factors != 0


def _updates(node: Node) -> bool:
    """Whether the new running statistics go to the buffers that the old ones come from."""
    in_place = node.source.inputs[3:] == node.source.outputs[1:3]
    return node.op.is_test or (
        in_place and all(x.tensor.startswith("self.") for x in node.inputs[3:])
    )


@translates("SpatialBN", training=_training, updates=_updates)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *statistics: Tensor,
    training: bool = False,
    updates: bool = True,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    order: str = "NCHW",
) -> Tensor:
    mean, var = [None if training and not updates else s.detach() for s in statistics]
    x = channels_first(x, order)
    return in_order(F.batch_norm(x, mean, var, scale, bias, training, 1 - momentum, epsilon), order)


@translates("AffineChannel")
def affine_channel(x: Tensor, scale: Tensor, bias: Tensor, *, order: str = "NCHW") -> Tensor:
    rank = x.ndim - 1 if order == "NCHW" else 1
    return torch.addcmul(trailed(bias, rank), x, trailed(scale, rank)).to(x.dtype)


@translates("LayerNorm")
def layer_norm(x: Tensor, *affine: Tensor, axis: int = 1, epsilon: float = 1e-5) -> Tensor:
    scale, bias = [vector.reshape(x.shape[axis:]) for vector in affine] if affine else (None, None)
    return F.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


@translates("LayerNorm", 1)
def layer_mean(x: Tensor, *affine: Tensor, axis: int = 1) -> Tensor:
    return x.flatten(axis).mean(-1, keepdim=True)


@translates("LayerNorm", 2)
def layer_std(x: Tensor, *affine: Tensor, axis: int = 1, epsilon: float = 1e-5) -> Tensor:
    return (x.flatten(axis).var(-1, correction=0, keepdim=True) + epsilon).sqrt()


def _group(node: Node) -> int:
    """How many groups there are, or 0 for one per channel."""
    return getattr(node.op, "group", 0)


def _groups(x: Tensor, group: int, order: str) -> Tensor:
    x = channels_first(x, order)
    return torch.unflatten(x, 1, (group or x.shape[1], -1)).flatten(2)


@translates("GroupNorm InstanceNorm", group=_group)
def group_norm(
    x: Tensor, *affine: Tensor, group: int = 0, epsilon: float = 1e-5, order: str = "NCHW"
) -> Tensor:
    x, (scale, bias) = channels_first(x, order), affine
    return in_order(torch.group_norm(x, group or x.shape[1], scale, bias, epsilon), order)


@translates("GroupNorm InstanceNorm", 1, group=_group)
def group_mean(x: Tensor, *affine: Tensor, group: int = 0, order: str = "NCHW") -> Tensor:
    return _groups(x, group, order).mean(2)


@translates("GroupNorm InstanceNorm", 2, group=_group)
def group_inverse_std(
    x: Tensor, *affine: Tensor, group: int = 0, epsilon: float = 1e-5, order: str = "NCHW"
) -> Tensor:
    return (_groups(x, group, order).var(2, correction=0) + epsilon).rsqrt()


@translates("LRN", 1)
def response_scale(
    x: Tensor, *, size: int, alpha: float, bias: float = 1.0, order: str = "NCHW"
) -> Tensor:
    x = channels_first(x, order)
    squares = F.pad(x * x, [0, 0] * (x.ndim - 2) + [size // 2] * 2)
    shifted = [squares.narrow(1, start, x.shape[1]) for start in range(size)]
    return in_order(sum(shifted[1:], shifted[0]) * (alpha / size) + bias, order)


@translates("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float, beta: float, bias: float = 1.0, order: str = "NCHW"
) -> Tensor:
    scale = response_scale(widened(x), size=size, alpha=alpha, bias=bias, order=order)
    return (x * scale.pow(-beta)).to(x.dtype)


@translates("Normalize")
def normalize(x: Tensor, *, axis: int = -1) -> Tensor:
    return F.normalize(widened(x), dim=axis).to(x.dtype)


@translates("NormalizeL1")
def normalize_l1(x: Tensor, *, axis: int = -1) -> Tensor:
    norm = x.abs().sum(axis, keepdim=True)
    return x / norm.masked_fill(norm == 0, 1)
