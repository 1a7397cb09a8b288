"""A learned scale and shift."""

from typing import Any

from paramreg.caffe2.python.helpers.common import Blob, Model, constant, parameter
from paramreg.caffe2.python.modeling.initializers import Fill
from paramreg.caffe2.python.modeling.parameter_info import ParameterTags


def elementwise_linear(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    dim: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    **kwargs: Any,
) -> Blob:
    """Multiply each of `dim` columns by a weight, and add a bias."""
    blob_out = blob_out or model.net.NextName()
    w = parameter(model, blob_out + "_w", [dim], weight_init or constant(1.0), ParameterTags.WEIGHT)
    b = parameter(model, blob_out + "_b", [dim], bias_init or constant(0.0), ParameterTags.BIAS)
    return model.net.ElementwiseLinear([blob_in, w, b], blob_out, **kwargs)
