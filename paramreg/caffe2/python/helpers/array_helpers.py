"""Concatenation."""

from typing import Any

from paramreg.caffe2.python.helpers.common import Blob, Model


def concat(model: Model, blobs_in: Any, blob_out: Blob, **kwargs: Any) -> Blob:
    """Join blobs along `axis`, or else along the channels of `order`."""
    if kwargs.get("axis") is not None:
        kwargs.pop("order", None)
    return model.net.Concat(blobs_in, [blob_out, "_" + blob_out + "_concat_dims"], **kwargs)[0]


def depth_concat(model: Model, blobs_in: Any, blob_out: Blob, **kwargs: Any) -> Blob:
    """The older name of `concat`."""
    return concat(model, blobs_in, blob_out, **kwargs)
