"""Convolution as compiled products with a view of the windows, so that no patches are made.

Batches have the axes (slab, channel, *spatial, image): one slab for all images, or one for each.
The windows of the padded input have the axes (slab, channel, *kernel, *output, image).
"""

import math

import numpy as np

from paramreg.graph import Array
from paramreg.kernels.products import Scaling, multiply

#: With fewer weights than this for each output channel, threads could not share their gradient.
_FEW_WEIGHTS = 256


def convolve(
    windows: Array, w: Array, b: Array | None, y: Array, groups: int, scaling: Scaling | None
) -> None:
    """Set `y` to the convolution, plus `b`."""
    bias = None if b is None else np.ascontiguousarray(b, y.dtype).reshape(len(w))
    if scaling and not scaling[0].shape == scaling[1].shape == (len(w),):
        raise ValueError("the batch norm must have a value for each channel")
    operands = _for_each_slab(w, len(y), groups), _grouped(windows, groups), _grouped(y, groups)
    multiply(*operands, (2, 1), row_bias=bias, scaling=scaling)


def weight_gradient(windows: Array, dy: Array, groups: int) -> Array:
    """The gradient for the weights."""
    windows, dy = _grouped(windows, groups), _grouped(dy, groups)
    rank = dy.ndim - 4
    shape = (groups, dy.shape[2], *windows.shape[2 : 3 + rank])
    # The depth is (first output axis, slab, other output axes, image).
    left = np.moveaxis(dy, (1, 2, 3, 0), (0, 1, 2, 3))
    right = windows.transpose(1, 3 + rank, 0, *range(4 + rank, windows.ndim), *range(2, 3 + rank))
    if groups * math.prod(shape[2:]) >= _FEW_WEIGHTS:
        dw = np.empty(shape, dy.dtype)
        multiply(left.swapaxes(2, 3), right.swapaxes(1, 2), dw, (1, 1))
    else:  # A product for each line of the output.
        dw = np.empty((groups, left.shape[2], *shape[1:]), dy.dtype)
        multiply(left.swapaxes(1, 2), right, dw, (2, 1))
        dw = dw.sum(1)
    return dw.reshape(-1, *shape[2:])


def add_input_gradient(windows: Array, w: Array, dy: Array, groups: int) -> bool:
    """Add the gradient for the input to its windows, if they have room for whole vectors."""
    images = windows.shape[-1]
    is_dense = windows.strides[-2] == images * windows.itemsize
    if images * (windows.shape[-2] if is_dense else 1) < 24:
        return False
    weights = np.moveaxis(_for_each_slab(w, len(dy), groups), 2, -1)
    operands = weights, _grouped(dy, groups), _grouped(windows, groups)
    multiply(*operands, (2, w.ndim - 1), adds=True)
    return True


def _grouped(slabs: Array, groups: int) -> Array:
    """A view with the axes (slab, group, channel, ...)."""
    return slabs.reshape(len(slabs), groups, -1, *slabs.shape[2:])


def _for_each_slab(w: Array, slabs: int, groups: int) -> Array:
    grouped = _grouped(w[None], groups)
    return grouped if slabs == 1 else np.broadcast_to(grouped, (slabs, *grouped.shape[1:]))
