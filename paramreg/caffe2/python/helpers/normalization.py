"""Normalization layers, and softmax."""

from typing import Any

from paramreg.caffe2.python.helpers.common import Blob, Model, constant, parameter
from paramreg.caffe2.python.modeling.initializers import Initializer
from paramreg.caffe2.python.modeling.parameter_info import ParameterTags, dimensions


def _scale_and_bias(
    model: Model, name: Blob, size: int, values: tuple[float, float], kinds: tuple[Any, Any]
) -> list[Blob]:
    scale, bias = (constant(float(value)) for value in values)
    return [
        parameter(model, name + "_s", [size], scale, ParameterTags.WEIGHT, kinds[0]),
        parameter(model, name + "_b", [size], bias, ParameterTags.BIAS, kinds[1]),
    ]


def _running_statistics(model: Model, name: Blob, size: int, kinds: tuple[Any, Any]) -> list[Blob]:
    tag = ParameterTags.COMPUTED_PARAM
    return [
        parameter(model, name + "_rm", [size], constant(0.0), tag, kinds[0]),
        parameter(model, name + "_riv", [size], constant(1.0), tag, kinds[1]),
    ]


def _always_filled(model: Model, name: Blob, shape: Any, value: float, tag: str) -> Blob:
    """A parameter that Caffe2 fills even in a model with `init_params=False`."""
    return model.create_param(name, shape, Initializer("ConstantFill", value=float(value)), tag)


def lrn(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    order: str = "NCHW",
    use_cudnn: bool = False,
    **kwargs: Any,
) -> Blob:
    """Local response normalization."""
    return model.net.LRN(blob_in, [blob_out, "_" + blob_out + "_scale"], order=order, **kwargs)[0]


def softmax(
    model: Model, blob_in: Blob, blob_out: Blob = None, use_cudnn: bool = False, **kwargs: Any
) -> Blob:
    """Softmax over everything from `axis` on."""
    if use_cudnn:
        kwargs["engine"] = "CUDNN"
    return model.net.Softmax(blob_in, blob_out, **kwargs)


def instance_norm(
    model: Model, blob_in: Blob, blob_out: Blob, dim_in: int, order: str = "NCHW", **kwargs: Any
) -> Blob:
    """Normalize each channel of each image."""
    blob_out = blob_out or model.net.NextName()
    inputs = [
        blob_in,
        _always_filled(model, blob_out + "_s", [dim_in], 1.0, ParameterTags.WEIGHT),
        _always_filled(model, blob_out + "_b", [dim_in], 0.0, ParameterTags.BIAS),
    ]
    if kwargs.get("is_test"):
        return model.net.InstanceNorm(inputs, [blob_out], order=order, **kwargs)
    outputs = [blob_out, blob_out + "_sm", blob_out + "_siv"]
    return model.net.InstanceNorm(inputs, outputs, order=order, **kwargs)[0]


def spatial_bn(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: Any = None,
    BiasInitializer: Any = None,
    RunningMeanInitializer: Any = None,
    RunningVarianceInitializer: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Blob:
    """Batch normalization, with the running statistics `<blob_out>_rm` and `<blob_out>_riv`."""
    blob_out = blob_out or model.net.NextName()
    learned = _scale_and_bias(
        model, blob_out, dim_in, (init_scale, init_bias), (ScaleInitializer, BiasInitializer)
    )
    running = _running_statistics(
        model, blob_out, dim_in, (RunningMeanInitializer, RunningVarianceInitializer)
    )
    inputs = [blob_in, *learned, *running]
    if kwargs.get("is_test"):
        return model.net.SpatialBN(inputs, [blob_out], order=order, **kwargs)
    outputs = [blob_out, *running, blob_out + "_sm", blob_out + "_siv"]
    return model.net.SpatialBN(inputs, outputs, order=order, **kwargs)[0]


def spatial_gn(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: Any = None,
    BiasInitializer: Any = None,
    RunningMeanInitializer: Any = None,
    RunningVarianceInitializer: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Blob:
    """Group normalization. It keeps no running statistics, so it ignores their initializers."""
    blob_out = blob_out or model.net.NextName()
    learned = _scale_and_bias(
        model, blob_out, dim_in, (init_scale, init_bias), (ScaleInitializer, BiasInitializer)
    )
    if order != "NCHW":
        kwargs["order"] = order
    outputs = [blob_out, blob_out + "_mean", blob_out + "_std"]
    return model.net.GroupNorm([blob_in, *learned], outputs, **kwargs)[0]


def layer_norm(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: Any,
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> Any:
    """Layer normalization. Returns the result, the mean and the standard deviation."""
    shape = list(dimensions(dim_in))
    inputs = [
        blob_in,
        _always_filled(model, f"{blob_out}_scale", shape, initial_scale, ParameterTags.WEIGHT),
        _always_filled(model, f"{blob_out}_bias", shape, initial_bias, ParameterTags.BIAS),
    ]
    outputs = [blob_out, blob_out + "_mean", blob_out + "_std"]
    return model.net.LayerNorm(inputs, outputs, axis=axis, epsilon=epsilon, elementwise_affine=True)


def moments_with_running_stats(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    RunningMeanInitializer: Any = None,
    RunningVarianceInitializer: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Each channel's mean and variance. The caller updates the running statistics."""
    kinds = RunningMeanInitializer, RunningVarianceInitializer
    _running_statistics(model, blob_out, dim_in, kinds)
    channel = 1 if order == "NCHW" else 3
    net, over = model.net, {"axes": [axis for axis in range(4) if axis != channel], "keepdims": 0}
    mean = net.ReduceMean(blob_in, blob_out + "_sm", **over)
    centered = net.Sub([blob_in, mean], blob_out + "_centered", broadcast=1, axis=channel)
    return mean, net.ReduceMean(net.Sqr(centered, blob_out + "_squared"), blob_out + "_sv", **over)
