"""Convolution as matrix products with image patches. All arrays here have NCHW shapes.

In memory, a batch is a stack of slabs with the axes (channel, *spatial, image). A large batch
is one slab, so that patches are copied in long runs and all images share each product. A small
one has a slab per image, which is plain NCHW. Results are views of slabs, so the next
convolution finds its input already in place.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from paramreg import kernels
from paramreg.graph import Array
from paramreg.ops.vision.geometry import Axis

#: From this batch size on, the images lie innermost.
_LARGE_BATCH = 8
#: Patches are made in pieces of about this many elements, which stay in the cache,
_PIECE_ELEMENTS = 1 << 18
#: but of enough columns to pay for BLAS repacking the weights for each piece.
_PIECE_COLUMNS = 768


def convolve(
    x: Array, w: Array, b: Array | None, axes: Sequence[Axis], groups: int, sizes: Sequence[int]
) -> Array:
    """The convolution of `x` with `w`, plus `b`, at the spatial `sizes`."""
    y = _new_slabs((len(x), len(w), *sizes), x)
    if _is_compiled(x, w, sizes):
        windows = _windows(_padded_slabs(x, axes), axes, sizes)
        if kernels.convolve(windows, w, b, y, groups):
            return _as_batch(y)
    outputs, weights = _matrices(y, groups), _matrices(w[None], groups)[0]
    for slab, columns, patches in _patches(x, axes, groups, sizes):
        piece = outputs[slab, :, :, columns]
        np.matmul(weights, patches, out=piece)
        if b is not None:
            piece += b.reshape(groups, -1, 1)
    return _as_batch(y)


def convolve_scaled(
    x: Array,
    w: Array,
    axes: Sequence[Axis],
    groups: int,
    factors: tuple[Array, Array],
    shortcut: Sequence[Array],
    relu: bool,
) -> Array | None:
    """A convolution, its gain and shift, a shortcut and Relu at once, if a compiled loop can."""
    sizes = [axis.steps(size) for axis, size in zip(axes, x.shape[2:])]
    shape = (len(x), len(w), *sizes)
    is_alike = all(other.shape == shape for other in shortcut)
    if not (is_alike and _is_compiled(x, w, sizes, *factors, *shortcut)):
        return None
    y, windows = _new_slabs(shape, x), _windows(_padded_slabs(x, axes), axes, sizes)
    scaling = *factors, _as_slabs(shortcut[0]) if shortcut else None, relu
    return _as_batch(y) if kernels.convolve(windows, w, None, y, groups, scaling) else None


def weight_gradient(x: Array, dy: Array, axes: Sequence[Axis], groups: int) -> Array:
    """The gradient of `convolve` for its weights."""
    shape = (dy.shape[1], x.shape[1] // groups, *(axis.kernel for axis in axes))
    if x.size and kernels.multiplies(math.prod(shape) * dy[:, 0].size, x, dy):
        windows = _windows(_padded_slabs(x, axes), axes, dy.shape[2:])
        if (dw := kernels.convolution_weight_gradient(windows, _as_slabs(dy), groups)) is not None:
            return dw
    dw = np.zeros(shape, x.dtype)
    total, outputs = _matrices(dw[None], groups)[0], _matrices(_as_slabs(dy), groups)
    for slab, columns, patches in _patches(x, axes, groups, dy.shape[2:]):
        total += outputs[slab, :, :, columns] @ patches.swapaxes(1, 2)
    return dw


def input_gradient(
    dy: Array, w: Array, axes: Sequence[Axis], groups: int, sizes: Sequence[int]
) -> Array:
    """The gradient of `convolve` for an input of the spatial `sizes`."""
    weights = _matrices(w[None], groups)[0].swapaxes(1, 2)
    outputs = _matrices(_as_slabs(dy), groups)
    padded = _new_slabs((len(dy), w.shape[1] * groups, *_padded_sizes(sizes, axes)), dy)
    is_compiled = kernels.multiplies(w.size * dy[:, 0].size, dy, w)
    if not is_compiled and _is_pointwise(axes) and dy.shape[2:] == tuple(sizes):
        np.matmul(weights, outputs, out=_matrices(padded, groups))
        return _as_batch(padded)
    padded.fill(0)
    if not is_compiled or not kernels.add_convolution_input_gradient(
        _windows(padded, axes, dy.shape[2:]), w, _as_slabs(dy), groups
    ):
        for slab, columns, windows, buffer in _pieces(padded, axes, dy.shape[2:]):
            patches = buffer.reshape(groups, weights.shape[1], -1)
            _multiply(weights, outputs[slab, :, :, columns], out=patches)
            for tap in np.ndindex(*w.shape[2:]):
                target = windows[(slice(None), *tap)]
                target += buffer[(slice(None), *tap)]
    return _as_batch(np.ascontiguousarray(padded[_interior(sizes, axes)]))


def channel_sums(dy: Array) -> Array:
    """The gradient of `convolve` for its bias."""
    return np.asarray(np.einsum("sgck->c", _matrices(_as_slabs(dy), 1)))


def arranged(x: Array) -> Array:
    """`x` in the memory order that the functions here use without a copy."""
    return _as_batch(_as_slabs(x))


def _is_compiled(x: Array, w: Array, sizes: Sequence[int], *others: Array) -> bool:
    """Slabs of one window make products with a vector, which BLAS does better."""
    if not x.size or (len(x) < _LARGE_BATCH and math.prod(sizes) == 1):
        return False
    return kernels.multiplies(w.size * len(x) * math.prod(sizes), x, w, *others)


def _multiply(a: Array, b: Array, out: Array) -> None:
    """`a @ b`. Depthwise kernels make it an outer product, for which matmul is slow."""
    (np.multiply if a.shape[-1] == 1 else np.matmul)(a, b, out=out)


def _new_slabs(shape: Sequence[int], like: Array) -> Array:
    batch, *rest = shape
    return np.empty((1, *rest, batch) if batch >= _LARGE_BATCH else (batch, *rest, 1), like.dtype)


def _slab_view(x: Array) -> Array:
    return x[..., None].swapaxes(0, -1) if len(x) >= _LARGE_BATCH else x[..., None]


def _as_slabs(x: Array) -> Array:
    return np.ascontiguousarray(_slab_view(x))


def _as_batch(slabs: Array) -> Array:
    return (slabs.swapaxes(0, -1) if slabs.shape[-1] > 1 else slabs)[..., 0]


def _matrices(slabs: Array, groups: int) -> Array:
    """For each slab and group, a matrix with a row per channel."""
    count, channels, *rest = slabs.shape
    return slabs.reshape(count, groups, channels // groups, math.prod(rest))


def _is_pointwise(axes: Sequence[Axis]) -> bool:
    """Whether the input is its own matrix of patches."""
    return all(axis.kernel == axis.stride == 1 and axis.head == axis.tail == 0 for axis in axes)


def _padded_sizes(sizes: Sequence[int], axes: Sequence[Axis]) -> list[int]:
    return [max(axis.head, 0) + size + axis.tail for size, axis in zip(sizes, axes)]


def _interior(sizes: Sequence[int], axes: Sequence[Axis]) -> tuple[slice, ...]:
    """Where the input lies in its padded slabs."""
    starts = [max(axis.head, 0) for axis in axes]
    return (slice(None), slice(None), *[slice(at, at + size) for at, size in zip(starts, sizes)])


def _padded_slabs(x: Array, axes: Sequence[Axis]) -> Array:
    sizes = _padded_sizes(x.shape[2:], axes)
    if tuple(sizes) == x.shape[2:]:
        return _as_slabs(x)
    padded = _new_slabs((*x.shape[:2], *sizes), x)
    padded.fill(0)
    padded[_interior(x.shape[2:], axes)] = _slab_view(x)
    return padded


def _patches(
    x: Array, axes: Sequence[Axis], groups: int, sizes: Sequence[int]
) -> Iterator[tuple[int, slice, Array]]:
    """Pieces of the matrices that have a column per window: (slab, columns, piece by group)."""
    if _is_pointwise(axes) and x.shape[2:] == tuple(sizes):
        for slab, matrices in enumerate(_matrices(_as_slabs(x), groups)):
            yield slab, slice(None), matrices
        return
    for slab, columns, windows, buffer in _pieces(_padded_slabs(x, axes), axes, sizes):
        buffer[...] = windows
        yield slab, columns, buffer.reshape(groups, -1, columns.stop - columns.start)


def _windows(padded: Array, axes: Sequence[Axis], sizes: Sequence[int]) -> Array:
    """A view of `padded` with the axes (slab, channel, *kernel, *output, image)."""
    steps = padded.strides[2:-1]
    return np.ndarray(
        (*padded.shape[:2], *(axis.kernel for axis in axes), *sizes, padded.shape[-1]),
        padded.dtype,
        buffer=padded,
        offset=sum(max(-axis.head, 0) * step for axis, step in zip(axes, steps)),
        strides=(
            *padded.strides[:2],
            *(axis.dilation * step for axis, step in zip(axes, steps)),
            *(axis.stride * step for axis, step in zip(axes, steps)),
            padded.itemsize,
        ),
    )


def _pieces(
    padded: Array, axes: Sequence[Axis], sizes: Sequence[int]
) -> Iterator[tuple[int, slice, Array, Array]]:
    """A slab's windows, some output rows at a time: (slab, columns, windows, scratch like them)."""
    if not padded.size or 0 in sizes:
        return
    slabs, channels, *_, images = padded.shape
    windows = _windows(padded, axes, sizes)
    depth = channels * math.prod(axis.kernel for axis in axes)
    per_row = math.prod(sizes[1:]) * images
    pieces = max(sizes[0] * per_row // max(_PIECE_ELEMENTS // depth, _PIECE_COLUMNS), 1)
    rows = -(-sizes[0] // pieces)
    scratch = np.empty(depth * rows * per_row, padded.dtype)
    whole = (slice(None),) * (1 + len(axes))
    for slab in range(slabs):
        for first in range(0, sizes[0], rows):
            last = min(first + rows, sizes[0])
            piece = windows[slab][(*whole, slice(first, last))]
            columns = slice(first * per_row, last * per_row)
            yield slab, columns, piece, scratch[: piece.size].reshape(piece.shape)
