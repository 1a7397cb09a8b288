"""Layers with a weight: fully connected, convolutions, embeddings and PRelu."""

from collections.abc import Sequence
from typing import Any

from paramreg import init
from paramreg.arrays import FLOAT16, as_shape
from paramreg.errors import ParamregError, ShapeError
from paramreg.init import Initializer
from paramreg.layers.base import XAVIER, Layer
from paramreg.model import BlobReference, ModelHelper
from paramreg.registry import ParameterTags, ParameterType

Sizes = int | Sequence[int]
_SLOPE = init.Constant(0.25)
_BAG_OPERATORS = {"sum": "SparseLengthsSum", "mean": "SparseLengthsMean"}


def fc(
    model: ModelHelper,
    x: str,
    name: str,
    dim_out: int,
    *,
    dim_in: int | None = None,
    axis: int = 1,
    bias: bool = True,
    weight_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """x·wᵀ + b with `x` flattened from `axis` on. `axis=-1` applies it at every position.

    The weight has the shape (dim_out, dim_in).
    """
    with Layer(model, x, name, reuse) as layer:
        dim_in = layer.size(axis, onwards=True) if dim_in is None else dim_in
        w = layer.weight("w", (dim_out, dim_in), weight_init)
        if bias:
            b = layer.bias((dim_out,), bias_init)
        else:
            b = model.net.ConstantFill(shape=(dim_out,), dtype=layer.dtype)
        axis = axis + len(layer.shape) if axis < 0 else axis
        return layer.output("FC", [layer.x, w, b], **({} if axis == 1 else {"axis": axis}))


def conv(
    model: ModelHelper,
    x: str,
    name: str,
    dim_out: int,
    kernel: Sizes,
    *,
    stride: Sizes = 1,
    pad: Sizes = 0,
    dilation: Sizes = 1,
    group: int = 1,
    order: str = "NCHW",
    bias: bool = True,
    weight_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """A 1-D, 2-D or 3-D convolution, by the rank of `x`.

    Each size is one number or one per spatial axis; `pad` may list all starts and then all ends.
    """
    with Layer(model, x, name, reuse) as layer:
        args = _geometry(layer, kernel, pad, group, order, strides=stride, dilations=dilation)
        shape = _filter(dim_out, _per_group(layer, layer.channels(order), group), args, order)
        inputs = [layer.x, layer.weight("w", shape, weight_init)]
        inputs += [layer.bias((dim_out,), bias_init)] if bias else []
        return layer.output("Conv", inputs, **args)


def conv_transpose(
    model: ModelHelper,
    x: str,
    name: str,
    dim_out: int,
    kernel: Sizes,
    *,
    stride: Sizes = 1,
    pad: Sizes = 0,
    adj: Sizes = 0,
    group: int = 1,
    order: str = "NCHW",
    bias: bool = True,
    weight_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """A transposed convolution. `adj` adds to the output's size, like PyTorch's output_padding."""
    with Layer(model, x, name, reuse) as layer:
        args = _geometry(layer, kernel, pad, group, order, strides=stride, adjs=adj)
        shape = _filter(layer.channels(order), _per_group(layer, dim_out, group), args, order)
        inputs = [layer.x, layer.weight("w", shape, weight_init)]
        inputs += [layer.bias((dim_out,), bias_init)] if bias else []
        return layer.output("ConvTranspose", inputs, **args)


def _geometry(
    layer: Layer, kernel: Sizes, pad: Sizes, group: int, order: str, **others: Sizes
) -> dict[str, Any]:
    axes = len(layer.shape) - 2
    if not 1 <= axes <= 3:
        raise ShapeError(
            f"The layer {layer.name!r} needs 3 to 5 axes, but {layer.x!r} has the shape "
            f"{layer.shape}."
        )
    args: dict[str, Any] = {"order": order, "group": None if group == 1 else group}
    for key, value in {"kernels": kernel, "pads": pad, **others}.items():
        sizes, length = as_shape(value), axes * (2 if key == "pads" else 1)
        if len(sizes) not in (1, axes, length):
            raise ShapeError(
                f"The layer {layer.name!r} has {axes} spatial axes, but its {key} are {sizes}."
            )
        args[key] = sizes * (length // len(sizes))
    return args


def _per_group(layer: Layer, channels: int, group: int) -> int:
    if not isinstance(group, int) or group < 1 or channels % group:
        raise ShapeError(
            f"The layer {layer.name!r} cannot split {channels} channels into {group} groups."
        )
    return channels // group


def _filter(first: int, second: int, args: dict[str, Any], order: str) -> tuple[int, ...]:
    kernel = args["kernels"]
    return (first, *kernel, second) if order == "NHWC" else (first, second, *kernel)


def embedding(
    model: ModelHelper,
    x: str,
    name: str,
    num_embeddings: int,
    dim_out: int,
    *,
    param_type: ParameterType | None = None,
    weight_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """The rows that the ids `x` name, of the table `<name>_w`.

    The table has the shape of an `fc` weight, so a rule such as `{"head_w": "embed_w"}` ties them.
    """
    with Layer(model, x, name, reuse) as layer:
        shape = (num_embeddings, dim_out)
        table = layer.declare("w", shape, ParameterTags.WEIGHT, weight_init, XAVIER, param_type)
        if table.dtype == FLOAT16:
            return layer.output("HalfToFloat", [model.net.Gather([table, layer.x], wrap_indices=0)])
        return layer.output("Gather", [table, layer.x], wrap_indices=0)


def embedding_bag(
    model: ModelHelper,
    x: str,
    name: str,
    num_embeddings: int,
    dim_out: int,
    *,
    lengths: str | None = None,
    weights: str | None = None,
    mode: str = "sum",
    param_type: ParameterType | None = None,
    weight_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """The "sum" or "mean" of each bag's rows of the table `<name>_w`.

    `x` holds a bag of ids in each row, or all ids in one axis with each bag's size in `lengths`.
    `weights` has the shape of `x` and scales the rows of a sum.
    """
    if mode not in _BAG_OPERATORS or (weights is not None and mode != "sum"):
        raise ParamregError(f"mode is 'sum' or, without weights, 'mean'; got {mode!r}.")
    net = model.net
    with Layer(model, x, name, reuse) as layer:
        shape = (num_embeddings, dim_out)
        table = layer.declare("w", shape, ParameterTags.WEIGHT, weight_init, XAVIER, param_type)
        inputs: list[Any] = [layer.x] if weights is None else [weights, layer.x]
        if lengths is None:
            if len(layer.shape) != 2:
                raise ShapeError(f"The layer {layer.name!r} needs lengths=, or ids of two axes.")
            ones = net.ConstantFill(layer.x, value=1, dtype="int32")
            lengths = net.ReduceSum(ones, axes=(1,), keepdims=0)
            inputs = [net.FlattenToVec(blob) for blob in inputs]
        kind = _BAG_OPERATORS[mode] if weights is None else "SparseLengthsWeightedSum"
        return layer.output(kind, [table, *inputs, lengths])


def prelu(
    model: ModelHelper,
    x: str,
    name: str,
    *,
    shared: bool = False,
    order: str = "NCHW",
    slope_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """Relu with a learned slope `<name>_slope` per channel, or one for all if `shared`."""
    with Layer(model, x, name, reuse) as layer:
        slope = layer.weight("slope", (1 if shared else layer.channels(order),), slope_init, _SLOPE)
        return layer.output("PRelu", [layer.x, slope], order=order)
