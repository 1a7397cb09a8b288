"""Caffe2's ways to read a tensor: as a matrix, with channels first or last, and in float32."""

from torch import Tensor

from paramreg.torch.source import callable_in_source


@callable_in_source
def matrix(x: Tensor, axis: int = 1) -> Tensor:
    """X flattened before and from `axis`."""
    if x.ndim == 2 and axis in (1, -1):
        return x
    axis += x.ndim if axis < 0 else 0
    return x[None, ..., None].flatten(axis + 1).flatten(0, axis)


def channels_first(x: Tensor, order: str) -> Tensor:
    """A tensor in `order`, with its axes as PyTorch's image functions take them."""
    return x if order == "NCHW" else x.movedim(-1, 1)


def in_order(y: Tensor, order: str) -> Tensor:
    """The inverse of `channels_first`."""
    return y if order == "NCHW" else y.movedim(1, -1)


def trailed(x: Tensor, rank: int) -> Tensor:
    """X with axes of size 1 after its own, up to `rank`."""
    return x.reshape((*x.shape, *[1] * (rank - x.ndim)))


def widened(x: Tensor) -> Tensor:
    """X in float32, if it is in a narrower float."""
    return x.float() if x.is_floating_point() and x.dtype.itemsize < 4 else x
