"""Kernels that go over the rows of float32 matrices. Rows are contiguous; `pitch` is their step."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from paramreg.kernels import formulas, machine
from paramreg.kernels.formulas import exp
from paramreg.kernels.machine import floats, integer, store, word, words
from paramreg.kernels.programs import DETAILS, REFUSED

_ZERO, _ONE = np.float32(0), np.float32(1)


@functools.partial(machine.helper, fastmath=False)
def _difference(a: Any, b: Any) -> Any:
    """`a - b`, which the compiler may not regroup with the terms around it."""
    return a - b


@functools.cache
def elementwise(name: str) -> Callable[[], int]:
    """The kernel that sets Y to one of `formulas`, for each element of A and B."""
    formula = getattr(formulas, name)
    exact = machine.helper(formula, fastmath=False)  # So that it rounds as numpy does.

    def each(address: int, start: int, stop: int) -> None:
        (y_at, a_at, b_at), details = words(address, 3), word(address, DETAILS)
        width, y_pitch, a_pitch, b_pitch, is_dense = words(details, 5)
        number = floats(details + 40)[0]
        if is_dense:  # One long row does better than short ones.
            width, stop = width * (stop - start), start + 1
        for row in range(start, stop):
            y = floats(y_at + row * y_pitch)
            a, b = floats(a_at + row * a_pitch), floats(b_at + row * b_pitch)
            for j in range(width):
                y[j] = exact(a[j], b[j], number)

    return machine.kernel(machine.named(each, formula))


@machine.kernel
def gather(address: int, start: int, stop: int) -> None:
    """Y is the rows of a table that some ids name."""
    y_at, table, ids = words(address, 3)
    width, pitch, rows, id_size = words(word(address, DETAILS), 4)
    for row in range(start, stop):
        chosen = integer(ids, row, id_size)
        if not 0 <= chosen < rows:
            store(address, REFUSED, 1)
            return
        y, x = floats(y_at + 4 * width * row), floats(table + pitch * chosen)
        for j in range(width):
            y[j] = x[j]


@machine.kernel
def column_sums(address: int, start: int, stop: int) -> None:
    """Y is the sum of the rows of X."""
    y_at, x_at = words(address, 2)
    rows, pitch = words(word(address, DETAILS), 2)
    y = floats(y_at)
    for row in range(rows):
        x = floats(x_at + pitch * row)
        for j in range(start, stop):
            y[j] = y[j] + x[j] if row else x[j]


@machine.kernel
def total(address: int, start: int, stop: int) -> None:
    """Y is a number times the sum of the vector X."""
    (y_at, x_at), details = words(address, 2), word(address, DETAILS)
    found = 0.0
    for j in range(word(details, 0)):
        found += floats(x_at)[j]
    floats(y_at)[0] = found * floats(details + 8)[0]


@machine.kernel
def softmax_loss(address: int, start: int, stop: int) -> None:
    """P is the softmax of each row of X, and L the cross entropy of each with its label."""
    p_at, losses, x_at, labels = words(address, 4)
    width, pitch, label_size = words(word(address, DETAILS), 3)
    for row in range(start, stop):
        p, x = floats(p_at + 4 * width * row), floats(x_at + pitch * row)
        label = integer(labels, row, label_size)
        if not 0 <= label < width:
            store(address, REFUSED, 1)
            return
        largest, found = x[0], _ZERO
        for j in range(width):
            largest = x[j] if x[j] > largest else largest
        for j in range(width):
            p[j] = exp(x[j] - largest)
        for j in range(width):
            found += p[j]
        for j in range(width):
            p[j] /= found
        floats(losses)[row] = np.log(found) + _difference(largest, x[label])


@machine.kernel
def softmax_loss_gradient(address: int, start: int, stop: int) -> None:
    """dX is P, less one at each row's label, times a number and the loss's gradient."""
    (dx_at, p_at, labels, dloss), details = words(address, 4), word(address, DETAILS)
    width, pitch, label_size = words(details, 3)
    share = floats(details + 24)[0] * floats(dloss)[0]
    for row in range(start, stop):
        dx, p = floats(dx_at + 4 * width * row), floats(p_at + pitch * row)
        label = integer(labels, row, label_size)
        if not 0 <= label < width:
            store(address, REFUSED, 1)
            return
        for j in range(width):
            dx[j] = p[j] * share
        dx[label] = (p[label] - _ONE) * share
