"""Fully connected layers."""

from typing import Any

from paramreg.caffe2.python.helpers.common import XAVIER, ZEROS, Blob, Model, parameter
from paramreg.caffe2.python.modeling.initializers import Fill
from paramreg.caffe2.python.modeling.parameter_info import ParameterTags

_FROZEN_BIAS = (ParameterTags.BIAS, ParameterTags.COMPUTED_PARAM)


def fc(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    dim_out: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: Any = None,
    BiasInitializer: Any = None,
    enable_tensor_core: bool = False,
    float16_compute: bool = False,
    **kwargs: Any,
) -> Blob:
    """A fully connected layer, with the parameters `<blob_out>_w` and `<blob_out>_b`."""
    blob_out = blob_out or model.net.NextName()
    fill, shape = weight_init or XAVIER, [dim_out, dim_in]
    w = parameter(model, blob_out + "_w", shape, fill, ParameterTags.WEIGHT, WeightInitializer)
    tags = _FROZEN_BIAS if kwargs.get("freeze_bias") else ParameterTags.BIAS
    b = parameter(model, blob_out + "_b", [dim_out], bias_init or ZEROS, tags, BiasInitializer)
    if enable_tensor_core:
        kwargs["engine"] = "TENSORCORE"
    if float16_compute:
        kwargs["float16_compute"] = True
    return model.net.FC([blob_in, w, b], blob_out, **kwargs)


def packed_fc(model: Model, *args: Any, **kwargs: Any) -> Blob:
    """The same as `fc`: packing the weights changes no result."""
    return fc(model, *args, **kwargs)
