"""Activations."""

from typing import Any

from paramreg.caffe2.python.helpers.common import Blob, Model, constant, ordered, parameter
from paramreg.caffe2.python.modeling.initializers import Fill

relu = ordered("relu", "Relu")
tanh = ordered("tanh", "Tanh")


def prelu(
    model: Model,
    blob_in: Blob,
    blob_out: Blob,
    num_channels: int = 1,
    slope_init: Fill | None = None,
    **kwargs: Any,
) -> Blob:
    """A leaky rectifier that learns its slope, `<blob_out>_slope`."""
    slope = parameter(model, blob_out + "_slope", [num_channels], slope_init or constant(0.25))
    layout = {"order": "NHWC"} if kwargs.get("order") == "NHWC" else {}
    return model.net.PRelu([blob_in, slope], [blob_out], **layout)
