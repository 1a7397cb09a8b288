"""Loops over images: max pooling and its gradient, and scaling each channel.

Whatever the order of an array in memory, pooling sees it as (outer, height, width, inner).
Indices are unsigned, which spares the check for negative ones and lets the loops vectorize.
"""

import math
from collections.abc import Sequence

import numpy as np

from paramreg.graph import Array
from paramreg.kernels import pool
from paramreg.kernels.machine import operand

#: The orders in memory of an NCHW array: plain, with the images innermost, and NHWC.
_ORDERS = ((0, 1, 2, 3), (1, 2, 3, 0), (0, 2, 3, 1))


def max_pool(x: Array, sizes: Sequence[int], window: tuple[int, ...]) -> Array | None:
    """The largest value of each window, in the memory order of `x`."""
    if (order := _order_of(x)) is None:
        return None
    y = _new((*x.shape[:2], *sizes), order, x)
    planes = _planes(y, order)
    _pool(
        len(planes) * sizes[0], pool.parts_for(x.size), operand(_planes(x, order)), planes, window
    )
    return y


def max_pool_gradient(x: Array, y: Array, dy: Array, window: tuple[int, ...]) -> Array | None:
    """Each window's gradient, given to every value that equals its largest."""
    if (order := _order_of(x)) is None:
        return None
    dx = _new(x.shape, order, x)
    planes, inputs = _planes(dx, order), [operand(_planes(a, order)) for a in (x, y, dy)]
    _spread(len(planes) * x.shape[2], pool.parts_for(x.size), *inputs, planes, window)
    return dx


def _order_of(x: Array) -> tuple[int, ...] | None:
    return next((order for order in _ORDERS if x.transpose(order).flags.c_contiguous), None)


def _new(shape: Sequence[int], order: Sequence[int], like: Array) -> Array:
    stored = np.empty([shape[axis] for axis in order], like.dtype)
    return stored.transpose([order.index(axis) for axis in range(4)])


def _planes(x: Array, order: Sequence[int]) -> Array:
    stored = x.transpose(order)
    return stored.reshape(math.prod(stored.shape[: order.index(2)]), *x.shape[2:], -1)


@pool.shared
def _pool(start: int, stop: int, x: Array, y: Array, window: tuple[int, ...]) -> None:
    height, down, top, width, across, left = window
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


@pool.shared
def _spread(
    start: int, stop: int, x: Array, y: Array, dy: Array, dx: Array, window: tuple[int, ...]
) -> None:
    height, down, top, width, across, left = window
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


def scale_channels(
    y: Array, gain: Array, shift: Array, shortcut: Array | None, relu: bool
) -> Array:
    """Set the contiguous `y` to y · gain + shift + shortcut, and then apply Relu if asked."""
    planes = y.reshape(len(y) * len(gain), -1)
    others = planes if shortcut is None else shortcut.reshape(planes.shape)
    inputs, floor = map(operand, (gain, shift, others)), np.float32(0 if relu else -np.inf)
    _scale(len(planes), pool.parts_for(y.size), planes, *inputs, shortcut is not None, floor)
    return y


@pool.shared
def _scale(
    start: int, stop: int, y: Array, gains: Array, shifts: Array, z: Array, adds: bool, floor: float
) -> None:
    for plane in range(start, stop):
        row, other = y[plane], z[plane]
        gain, shift = gains[plane % len(gains)], shifts[plane % len(gains)]
        if adds:
            for at in range(len(row)):
                value = row[at] * gain + shift + other[at]
                row[at] = floor if value < floor else value
        else:
            for at in range(len(row)):
                value = row[at] * gain + shift
                row[at] = floor if value < floor else value
