"""Max pooling and its gradient.

Whatever the order of an array in memory, they see it as (plane, height, width, inner).
"""

import math
from collections.abc import Sequence

import numpy as np

from paramreg.graph import Array
from paramreg.kernels import machine, pool
from paramreg.kernels.machine import floats, words

#: The orders in memory of an NCHW array: plain, with the images innermost, and NHWC.
_ORDERS = ((0, 1, 2, 3), (1, 2, 3, 0), (0, 2, 3, 1))
_ZERO, _LEAST = np.float32(0), np.float32(-np.inf)


def max_pool(x: Array, sizes: Sequence[int], window: tuple[int, ...]) -> Array | None:
    """The largest value of each window, in the memory order of `x`."""
    if (order := _order_of(x)) is None:
        return None
    y = np.empty([(*x.shape[:2], *sizes)[axis] for axis in order], x.dtype)
    planes, numbers = _geometry(x, sizes, window, order)
    pool.run(_pool, planes * sizes[0], pool.parts_for(x.size), [x, y], numbers)
    return y.transpose(np.argsort(order))


def max_pool_gradient(x: Array, y: Array, dy: Array, window: tuple[int, ...]) -> Array | None:
    """Each window's gradient, given to every value that equals its largest."""
    if (order := _order_of(x)) is None:
        return None
    dx = np.empty([x.shape[axis] for axis in order], x.dtype)
    planes, numbers = _geometry(x, y.shape[2:], window, order)
    y, dy = (np.ascontiguousarray(array.transpose(order)) for array in (y, dy))
    pool.run(_spread, planes * x.shape[2], pool.parts_for(x.size), [x, y, dy, dx], numbers)
    return dx.transpose(np.argsort(order))


def _order_of(x: Array) -> tuple[int, ...] | None:
    return next((order for order in _ORDERS if x.transpose(order).flags.c_contiguous), None)


def _geometry(
    x: Array, sizes: Sequence[int], window: Sequence[int], order: Sequence[int]
) -> tuple[int, list[int]]:
    """The number of planes, and the sizes that both loops of pooling take."""
    planes = math.prod(x.shape[axis] for axis in order[: order.index(2)])
    inner = x.size // (planes * x.shape[2] * x.shape[3])
    *vertical, width, across, left = window
    shifts = max(-left, (1 - sizes[1]) * across), min(width - left, x.shape[3])
    return planes, [*x.shape[2:], *sizes, inner, *vertical, across, *shifts]


@machine.helper
def _within(shift: int, step: int, size: int, count: int) -> range:
    """The j below `count` for which j · step + shift lies in `range(size)`."""
    first, last = -(shift // step), (size - 1 - shift) // step + 1
    return range(first if first > 0 else 0, last if last < count else count)


@machine.kernel
def _pool(address: int, start: int, stop: int) -> None:
    x, y, x_rows, x_columns, y_rows, y_columns, inner = words(address, 7)
    height, down, top, across, least_shift, end_shift = words(address + 56, 6)
    for line in range(start, stop):
        target = floats(y + 4 * line * y_columns * inner)
        for j in range(y_columns * inner):
            target[j] = _LEAST
        corner = line % y_rows * down - top
        for row in _within(corner, 1, x_rows, height):
            source = floats(x + 4 * (line // y_rows * x_rows + corner + row) * x_columns * inner)
            for shift in range(least_shift, end_shift):
                span = _within(shift, across, x_columns, y_columns)
                if inner == 1 and across == 2:  # With a constant step, the loop vectorizes.
                    for j in span:
                        new, old = source[2 * j + shift], target[j]
                        target[j] = new if (new > old) | (new != new) else old
                    continue
                run = 1 if across > 1 or span.start >= span.stop else span.stop - span.start
                for j in range(span.start, span.stop, run):
                    to, at = j * inner, (j * across + shift) * inner
                    for k in range(run * inner):
                        new, old = source[at + k], target[to + k]
                        target[to + k] = new if (new > old) | (new != new) else old


@machine.kernel
def _spread(address: int, start: int, stop: int) -> None:
    x, y, dy, dx, x_rows, x_columns, y_rows, y_columns, inner = words(address, 9)
    height, down, top, across, least_shift, end_shift = words(address + 72, 6)
    for line in range(start, stop):
        offset = 4 * line * x_columns * inner
        source, target = floats(x + offset), floats(dx + offset)
        for j in range(x_columns * inner):
            target[j] = _ZERO
        for i in _within(height - 1 - top - line % x_rows, down, height, y_rows):
            offset = 4 * (line // x_rows * y_rows + i) * y_columns * inner
            peaks, grads = floats(y + offset), floats(dy + offset)
            for shift in range(least_shift, end_shift):
                for j in _within(shift, across, x_columns, y_columns):
                    at, to = j * inner, (j * across + shift) * inner
                    for k in range(inner):
                        is_peak = source[to + k] == peaks[at + k]
                        target[to + k] += grads[at + k] * np.float32(is_peak)
