"""Dropout."""

from typing import Any

from paramreg.caffe2.errors import require
from paramreg.caffe2.python.helpers.common import Blob, Model


def dropout(
    model: Model, blob_in: Blob, blob_out: Blob, use_cudnn: bool = False, **kwargs: Any
) -> Blob:
    """Zero a random `ratio` of the elements, unless `is_test`."""
    require("is_test" in kwargs, f"The dropout {str(blob_out)!r} needs the argument 'is_test'.")
    kwargs["engine"] = "CUDNN" if use_cudnn else "DEFAULT"
    return model.net.Dropout(blob_in, [blob_out, "_" + blob_out + "_mask"], **kwargs)[0]
