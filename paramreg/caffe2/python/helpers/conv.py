"""Convolutions."""

from collections.abc import Sequence
from typing import Any

from paramreg.caffe2.errors import Caffe2ValueError, require
from paramreg.caffe2.python.helpers.array_helpers import concat
from paramreg.caffe2.python.helpers.common import XAVIER, ZEROS, Blob, Helper, Model, parameter
from paramreg.caffe2.python.modeling.initializers import Fill
from paramreg.caffe2.python.modeling.parameter_info import ParameterTags


def _engine_arguments(
    use_cudnn: bool = False,
    cudnn_exhaustive_search: bool = False,
    ws_nbytes_limit: int | None = None,
    float16_compute: bool = False,
    **kwargs: Any,
) -> dict[str, Any]:
    """`kwargs`, with the settings for a GPU spelled as the operator takes them."""
    engine = kwargs.get("engine")
    if engine is not None and (engine == "CUDNN") != bool(use_cudnn):
        raise Caffe2ValueError(f"engine={engine!r} contradicts use_cudnn={use_cudnn}.")
    if use_cudnn:
        kwargs.update(engine="CUDNN", exhaustive_search=cudnn_exhaustive_search)
        if ws_nbytes_limit:
            kwargs["ws_nbytes_limit"] = ws_nbytes_limit
    if float16_compute:
        kwargs["float16_compute"] = True
    return kwargs


def _filter_shape(first: int, channels: int, window: Sequence[int], order: str) -> list[int]:
    return [first, channels, *window] if order == "NCHW" else [first, *window, channels]


def _check_groups(name: Blob, dim_in: int, dim_out: int, group: int) -> None:
    if group < 1 or dim_in % group or dim_out % group:
        raise Caffe2ValueError(
            f"{str(name)!r}: group={group} must divide dim_in={dim_in} and dim_out={dim_out}."
        )


def conv(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: Any = None,
    BiasInitializer: Any = None,
    group: int = 1,
    transform_inputs: Helper | None = None,
    *,
    order: str = "NCHW",
    no_bias: bool = False,
    **kwargs: Any,
) -> Blob:
    """A 2-D convolution. `kernel` is one size, or a height and a width."""
    blob_out = blob_out or model.net.NextName()
    _check_groups(blob_out, dim_in, dim_out, group)
    if "kernels" in kwargs:
        window, geometry = kwargs["kernels"], {}
    elif isinstance(kernel, list | tuple):
        require(len(kernel) == 2, f"conv takes a 2-D kernel, not {kernel}; use conv_nd.")
        window, geometry = kernel, {"kernel_h": kernel[0], "kernel_w": kernel[1]}
    else:
        window, geometry = (kernel, kernel), {"kernel": kernel}
    args = _engine_arguments(**geometry, order=order, **kwargs)
    if group != 1:
        args["group"] = group

    fill, shape = weight_init or XAVIER, _filter_shape(dim_out, int(dim_in // group), window, order)
    w = parameter(model, blob_out + "_w", shape, fill, ParameterTags.WEIGHT, WeightInitializer)
    inputs = [blob_in, w]
    if not no_bias:
        fill, tag = bias_init or ZEROS, ParameterTags.BIAS
        inputs.append(parameter(model, blob_out + "_b", [dim_out], fill, tag, BiasInitializer))
    if transform_inputs is not None:
        transform_inputs(model, blob_out, inputs)
    return model.net.Conv(inputs, blob_out, **args)


def conv_nd(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    *args: Any,
    **kwargs: Any,
) -> Blob:
    """Like `conv`, over as many axes as `kernel` has sizes."""
    kernels = list(kernel) if isinstance(kernel, list | tuple) else [kernel]
    return conv(model, blob_in, blob_out, dim_in, dim_out, kernel, *args, kernels=kernels, **kwargs)


def conv_transpose(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    dim_out: int,
    kernel: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    use_cudnn: bool = False,
    order: str = "NCHW",
    cudnn_exhaustive_search: bool = False,
    ws_nbytes_limit: int | None = None,
    **kwargs: Any,
) -> Blob:
    """A transposed 2-D convolution."""
    blob_out = blob_out or model.net.NextName()
    group = kwargs.get("group", 1)
    _check_groups(blob_out, dim_in, dim_out, group)
    args = _engine_arguments(use_cudnn, cudnn_exhaustive_search, ws_nbytes_limit, **kwargs)
    shape = _filter_shape(dim_in, int(dim_out // group), (kernel, kernel), order)
    w = parameter(model, blob_out + "_w", shape, weight_init or XAVIER, ParameterTags.WEIGHT)
    b = parameter(model, blob_out + "_b", [dim_out], bias_init or ZEROS, ParameterTags.BIAS)
    return model.net.ConvTranspose([blob_in, w, b], blob_out, kernel=kernel, order=order, **args)


def group_conv(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    group: int = 1,
    **kwargs: Any,
) -> Blob:
    """`conv`, with `group` earlier among the arguments."""
    sizes = dim_in, dim_out, kernel
    return conv(model, blob_in, blob_out, *sizes, weight_init, bias_init, group=group, **kwargs)


def group_conv_deprecated(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    dim_out: int,
    kernel: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    group: int = 1,
    use_cudnn: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> Blob:
    """A grouped convolution as one layer per group, named `<blob_out>_gconv_<i>`."""
    _check_groups(blob_out, dim_in, dim_out, group)
    names = ["_" + blob_out + f"_gconv_split_{i}" for i in range(group)]
    parts = model.net.Split(blob_in, names, order=order)
    layer = dim_in // group, dim_out // group, kernel, weight_init, bias_init
    kwargs.update(use_cudnn=use_cudnn, order=order)
    outputs = [
        conv(model, part, blob_out + f"_gconv_{i}", *layer, **kwargs)
        for i, part in enumerate(parts if group > 1 else [parts])
    ]
    return concat(model, outputs, blob_out, order=order)
