"""Kernels that go over the rows of float32 matrices. Rows are contiguous; `pitch` is their step."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from paramreg.kernels import formulas, machine
from paramreg.kernels.formulas import exp
from paramreg.kernels.machine import floats, integer, words
from paramreg.kernels.programs import DETAILS, REFUSED


@machine.helper
def _operands(address: int) -> Any:
    return words(address, REFUSED + 1)


@machine.helper
def _number(details: int, place: int) -> Any:
    """A detail that is a float."""
    return floats(details + 8 * place, 1)[0]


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
        operands = _operands(address)
        width, y_pitch, a_pitch, b_pitch = words(operands[DETAILS], 4)
        number = _number(operands[DETAILS], 4)
        if y_pitch == a_pitch == b_pitch == 4 * width:  # One long row does better than short ones.
            width, stop = width * (stop - start), start + 1
        for row in range(start, stop):
            y = floats(operands[0] + row * y_pitch, width)
            a = floats(operands[1] + row * a_pitch, width)
            b = floats(operands[2] + row * b_pitch, width)
            for j in range(width):
                y[j] = exact(a[j], b[j], number)

    return machine.kernel(machine.named(each, formula))


@machine.kernel
def gather(address: int, start: int, stop: int) -> None:
    """Y is the rows of a table that some ids name."""
    operands = _operands(address)
    width, pitch, rows, id_size = words(operands[DETAILS], 4)
    for row in range(start, stop):
        chosen = integer(operands[2], row, id_size)
        if not 0 <= chosen < rows:
            operands[REFUSED] = 1
            return
        y = floats(operands[0] + 4 * width * row, width)
        x = floats(operands[1] + pitch * chosen, width)
        for j in range(width):
            y[j] = x[j]


@machine.kernel
def column_sums(address: int, start: int, stop: int) -> None:
    """Y is the sum of the rows of X."""
    operands = _operands(address)
    rows, pitch = words(operands[DETAILS], 2)
    y = floats(operands[0] + 4 * start, stop - start)
    y[:] = 0
    for row in range(rows):
        x = floats(operands[1] + pitch * row + 4 * start, len(y))
        for j in range(len(y)):
            y[j] += x[j]


@machine.kernel
def total(address: int, start: int, stop: int) -> None:
    """Y is a number times the sum of the vector X."""
    operands, found = _operands(address), 0.0
    for value in floats(operands[1], words(operands[DETAILS], 1)[0]):
        found += value
    floats(operands[0], 1)[0] = found * _number(operands[DETAILS], 1)


@machine.kernel
def softmax_loss(address: int, start: int, stop: int) -> None:
    """P is the softmax of each row of X, and L the cross entropy of each with its label."""
    operands = _operands(address)
    width, pitch, label_size = words(operands[DETAILS], 3)
    for row in range(start, stop):
        p = floats(operands[0] + 4 * width * row, width)
        x = floats(operands[2] + pitch * row, width)
        label = integer(operands[3], row, label_size)
        if not 0 <= label < width:
            operands[REFUSED] = 1
            return
        largest, found = x[0], np.float32(0)
        for j in range(width):
            largest = max(largest, x[j])
        for j in range(width):
            p[j] = exp(x[j] - largest)
        for j in range(width):
            found += p[j]
        for j in range(width):
            p[j] /= found
        floats(operands[1], stop)[row] = np.log(found) + _difference(largest, x[label])


@machine.kernel
def softmax_loss_gradient(address: int, start: int, stop: int) -> None:
    """dX is P, less one at each row's label, times a number and the loss's gradient."""
    operands = _operands(address)
    width, pitch, label_size = words(operands[DETAILS], 3)
    share = _number(operands[DETAILS], 3) * floats(operands[3], 1)[0]
    for row in range(start, stop):
        dx = floats(operands[0] + 4 * width * row, width)
        p = floats(operands[1] + pitch * row, width)
        label = integer(operands[2], row, label_size)
        if not 0 <= label < width:
            operands[REFUSED] = 1
            return
        for j in range(width):
            dx[j] = p[j] * share
        dx[label] = (p[label] - np.float32(1)) * share
