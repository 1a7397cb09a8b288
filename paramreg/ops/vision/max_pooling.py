"""Compiled loops for max pooling over two axes, and for its gradient.

Whatever the order of an array in memory, they see it as (outer, height, width, inner).
Indices are unsigned, which spares the check for negative ones and lets the loops vectorize.
"""

import math
from collections.abc import Sequence

import numpy as np

from paramreg.graph import Array
from paramreg.ops import jit
from paramreg.ops.shapes import require
from paramreg.ops.vision.geometry import Axis

#: The orders in memory of an NCHW array: plain, with the images innermost, and NHWC.
_ORDERS = ((0, 1, 2, 3), (1, 2, 3, 0), (0, 2, 3, 1))


def order_of(x: Array) -> tuple[int, ...] | None:
    """The order of the NCHW array `x` in memory, if the loops suit it."""
    if x.ndim != 4 or not jit.worthwhile(x):
        return None
    return next((order for order in _ORDERS if x.transpose(order).flags.c_contiguous), None)


def pool(x: Array, axes: Sequence[Axis], order: tuple[int, ...]) -> Array:
    """The largest value of each window."""
    y = _new(shape := _pooled_shape(x, axes), order, x)
    planes = _planes(y, order)
    inputs = jit.operand(_planes(x, order))
    _pool(len(planes) * shape[2], jit.parts(x.size), inputs, planes, _geometry(axes))
    return y


def gradient(x: Array, y: Array, dy: Array, axes: Sequence[Axis], order: tuple[int, ...]) -> Array:
    """Each window's gradient, given to every value that equals its largest."""
    shape = _pooled_shape(x, axes)
    require(y.shape == dy.shape == shape, "Y and dY must have the shape of the pooled X")
    dx = _new(x.shape, order, x)
    planes, inputs = _planes(dx, order), [jit.operand(_planes(a, order)) for a in (x, y, dy)]
    _spread(len(planes) * x.shape[2], jit.parts(x.size), *inputs, planes, _geometry(axes))
    return dx


def _pooled_shape(x: Array, axes: Sequence[Axis]) -> tuple[int, ...]:
    return (*x.shape[:2], *(axis.steps(size) for axis, size in zip(axes, x.shape[2:])))


def _new(shape: Sequence[int], order: Sequence[int], like: Array) -> Array:
    stored = np.empty([shape[axis] for axis in order], like.dtype)
    return stored.transpose([order.index(axis) for axis in range(4)])


def _planes(x: Array, order: Sequence[int]) -> Array:
    stored = x.transpose(order)
    return stored.reshape(math.prod(stored.shape[: order.index(2)]), *x.shape[2:], -1)


def _geometry(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(number for axis in axes for number in (axis.kernel, axis.stride, axis.head))


@jit.shared
def _pool(start: int, stop: int, x: Array, y: Array, geometry: tuple[int, ...]) -> None:
    height, down, top, width, across, left = geometry
    shifts = range(max(-left, (1 - y.shape[2]) * across), min(width - left, x.shape[2]))
    for line in range(start, stop):
        plane, i = divmod(line, y.shape[1])
        target = y[plane, i]
        target[:] = -np.inf
        for row in range(max(i * down - top, 0), min(i * down - top + height, x.shape[1])):
            source = x[plane, row]
            for shift in shifts:
                first = max(-(shift // across), 0)
                last = min((len(source) - 1 - shift) // across + 1, len(target))
                if x.shape[3] == 1:
                    for j in range(first, last):
                        new, old = source[np.uintp(j * across + shift), 0], target[np.uintp(j), 0]
                        target[np.uintp(j), 0] = new if (new > old) | (new != new) else old
                    continue
                for j in range(first, last):
                    values, largest = source[j * across + shift], target[j]
                    for at in range(len(values)):
                        new, old = values[at], largest[at]
                        largest[at] = new if (new > old) | (new != new) else old


@jit.shared
def _spread(
    start: int, stop: int, x: Array, y: Array, dy: Array, dx: Array, geometry: tuple[int, ...]
) -> None:
    height, down, top, width, across, left = geometry
    shifts = range(max(-left, (1 - y.shape[2]) * across), min(width - left, x.shape[2]))
    for line in range(start, stop):
        plane, row = divmod(line, x.shape[1])
        source, target = x[plane, row], dx[plane, row]
        target[:] = 0
        highest = max((row + top - height) // down + 1, 0)
        for i in range(highest, min((row + top) // down + 1, y.shape[1])):
            peaks, grads = y[plane, i], dy[plane, i]
            for shift in shifts:
                first = max(-(shift // across), 0)
                last = min((len(source) - 1 - shift) // across + 1, len(peaks))
                if x.shape[3] == 1:
                    for j in range(first, last):
                        to, at = np.uintp(j * across + shift), np.uintp(j)
                        target[to, 0] += grads[at, 0] * np.float32(source[to, 0] == peaks[at, 0])
                    continue
                for j in range(first, last):
                    values, sums = source[j * across + shift], target[j * across + shift]
                    largest, shares = peaks[j], grads[j]
                    for k in range(len(values)):
                        sums[k] += shares[k] * np.float32(values[k] == largest[k])
