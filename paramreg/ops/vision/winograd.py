"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Each 6x6 tile of the input and each filter is transformed to 36 numbers. Those multiply pairwise,
summed over channels, and a third transform gives a 4x4 tile of the output. Every step is a matrix
product. Rounding errors are about three times those of the direct method and vary within a tile,
so a flat input gives no exact ties. A NaN or an infinity spreads over its tiles.
"""

import functools
from collections.abc import Sequence

import numpy as np

from paramreg.graph import Array
from paramreg.ops.vision.geometry import Axis

_OUT, _IN = 4, 6
#: Tiles are transformed in bands of about this many, which bounds the memory.
_BAND_TILES = 256


def suits(x: Array, w: Array, axes: Sequence[Axis]) -> bool:
    """Whether the products saved outweigh the transforms."""
    return (
        x.ndim == 4
        and x.dtype == np.float32
        and all(axis.kernel == axis.span == 3 and axis.stride == 1 for axis in axes)
        and x.shape[1] == w.shape[1]
        and min(w.shape[:2]) >= 32
        and min(x.shape[2:]) >= 24
    )


@functools.cache
def _transforms() -> list[Array]:
    """The matrices for input tiles, filters and output tiles.

    They evaluate and interpolate polynomials at five points and at infinity.
    """
    points = np.array([0, 0.75, -0.75, 1.5, -1.5])

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    matrices = (np.linalg.inv(evaluation(_IN)).T, evaluation(3), evaluation(_OUT).T)
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in matrices]


def convolve(
    x: Array, w: Array, b: Array | None, axes: Sequence[Axis], sizes: Sequence[int]
) -> Array:
    """The convolution of the NCHW array `x` with `w`, plus `b`, at the spatial `sizes`."""
    for_input, for_filter, for_output = _transforms()
    features, channels = w.shape[:2]
    filters = (for_filter @ w.reshape(-1, 9).T).reshape(-1, features, channels)
    rows, columns = (-(-size // _OUT) for size in sizes)
    padded = np.zeros((channels, rows * _OUT + 2, columns * _OUT + 2), x.dtype)
    interior = padded[:, axes[0].head :, axes[1].head :][:, : x.shape[2], : x.shape[3]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, (_IN, _IN), (1, 2))
    tiles = windows[:, ::_OUT, ::_OUT].transpose(3, 4, 0, 1, 2)
    y = np.empty((len(x), features, rows, _OUT, columns, _OUT), x.dtype)
    band = -(-rows // max(rows * columns // _BAND_TILES, 1))
    for image, output in zip(x, y):
        interior[...] = image
        for first in range(0, rows, band):
            part = for_input @ tiles[..., first : first + band, :].reshape(_IN**2, -1)
            part = filters @ part.reshape(_IN**2, channels, -1)
            part = for_output @ part.reshape(_IN**2, -1)
            part = part.reshape(_OUT, _OUT, features, -1, columns)
            for j in range(_OUT):
                output[:, first : first + band, :, :, j] = part[:, j].transpose(1, 2, 0, 3)
    y = y.reshape(len(x), features, rows * _OUT, columns * _OUT)[:, :, : sizes[0], : sizes[1]]
    y = np.ascontiguousarray(y)
    if b is not None:
        y += b[:, None, None]
    return y
