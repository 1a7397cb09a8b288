"""Sums, products and transposes."""

from typing import Any

from paramreg.caffe2.python.helpers.common import Blob, Model, plain

sum = plain("sum", "Sum")
reduce_sum = plain("reduce_sum", "ReduceSum")
sub = plain("sub", "Sub")
mat_mul = plain("mat_mul", "MatMul")
arg_min = plain("arg_min", "ArgMin")


def transpose(
    model: Model, blob_in: Blob, blob_out: Blob, use_cudnn: bool = False, **kwargs: Any
) -> Blob:
    """Permute the axes."""
    if use_cudnn:
        kwargs["engine"] = "CUDNN"
    return model.net.Transpose(blob_in, blob_out, **kwargs)


def batch_mat_mul(
    model: Model, blob_in: Blob, blob_out: Blob, enable_tensor_core: bool = False, **kwargs: Any
) -> Blob:
    """Multiply two batches of matrices."""
    if enable_tensor_core:
        kwargs["engine"] = "TENSORCORE"
    return model.net.BatchMatMul(blob_in, blob_out, **kwargs)
