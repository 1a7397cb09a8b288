"""The optimizers' rules, and the loop that applies one to a parameter and its state.

A rule takes its factors, a width, and that many floats of the gradient and of three tables.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, INT64
from paramreg.graph import Array
from paramreg.kernels import machine, pool
from paramreg.kernels.machine import floats, word, words

#: Scattered rows miss the cache, so the start of each is asked for this many ids ahead.
_AHEAD = 24
_ZERO = np.float32(0)


def adagrad(factors: Any, width: int, g: Any, w: Any, h: Any, _: Any) -> None:
    lr, epsilon, decay, weight_decay = factors[0], factors[1], factors[2], factors[3]
    for j in range(width):
        weight = w[j]
        slope = g[j] + weight_decay * weight
        h[j] = total = decay * h[j] + slope * slope
        w[j] = weight + lr * slope / (np.sqrt(total) + epsilon)


def row_wise_adagrad(factors: Any, width: int, g: Any, w: Any, h: Any, _: Any) -> None:
    lr, epsilon, decay, weight_decay = factors[0], factors[1], factors[2], factors[3]
    squares = _ZERO
    for j in range(width):
        slope = g[j] + weight_decay * w[j]
        squares += slope * slope
    h[0] = decay * h[0] + squares / np.float32(width)
    rate = lr / (np.sqrt(h[0]) + epsilon)
    for j in range(width):
        w[j] += rate * (g[j] + weight_decay * w[j])


def adam(factors: Any, width: int, g: Any, w: Any, m: Any, v: Any) -> None:
    rate, epsilon = factors[0] * factors[1], factors[2]
    beta1, rest1, beta2, rest2 = factors[3], factors[4], factors[5], factors[6]
    for j in range(width):
        m[j] = first = beta1 * m[j] + rest1 * g[j]
        v[j] = second = beta2 * v[j] + rest2 * (g[j] * g[j])
        w[j] += rate * first / (np.sqrt(second) + epsilon)


def momentum(factors: Any, width: int, g: Any, m: Any, w: Any, _: Any) -> None:
    lr, inertia, nesterov = factors[0], factors[1], factors[2]
    for j in range(width):
        step = lr * g[j]
        m[j] = velocity = inertia * m[j] + step
        w[j] -= inertia * velocity + step if nesterov else velocity


def momentum_steps(factors: Any, width: int, g: Any, m: Any, w: Any, steps: Any) -> None:
    lr, inertia, nesterov = factors[0], factors[1], factors[2]
    for j in range(width):
        step = lr * g[j]
        m[j] = velocity = inertia * m[j] + step
        steps[j] = step = inertia * velocity + step if nesterov else velocity
        w[j] -= step


def apply(
    rule: str, factors: Sequence[float], ids: Array | None, grad: Array, state: Sequence[Array]
) -> None:
    """Apply a rule to the rows `ids`, or without ids to all elements."""
    tables = (*state, state[-1])[:3]
    rows = len(state[0]) if state[0].ndim else 1
    sizes = [state[0].size, rows if rule == "row_wise_adagrad" else state[0].size, state[0].size]
    wanted = sizes[0] if ids is None else sizes[0] // rows * len(ids)
    if grad.size != wanted or [x.size for x in state] != sizes[: len(state)]:
        raise ValueError("the sizes of the gradient, the ids and the state do not fit")
    arrays = [np.array(factors, FLOAT32), np.ascontiguousarray(grad), *tables]
    if ids is None:
        pool.run(loop(rule), grad.size, pool.parts_for(grad.size), arrays, [0] * 6)
    else:
        parts, pitches = pool.size(), [x.nbytes // rows for x in tables]
        arrays.append(np.ascontiguousarray(ids, INT64))
        pool.run(loop(rule), parts, parts, arrays, [len(ids), parts, *pitches])


@functools.cache
def loop(name: str) -> Callable[[], int]:
    """The kernel of a rule. All uses of a row fall to one thread, so they keep their order."""
    rule = globals()[name]
    step = machine.helper(rule)

    def walk(address: int, start: int, stop: int) -> None:
        factors, grad, a, b, c, ids, count, parts, a_pitch, b_pitch, c_pitch = words(address, 11)
        for i in range(count if ids else 1):
            width, in_grad = stop - start, 4 * start
            in_a = in_b = in_c = in_grad
            if ids:
                row, ahead = word(ids, i), word(ids, i + _AHEAD if i + _AHEAD < count else i)
                if _owner(ahead, parts) == start:
                    machine.prefetch_row(a + a_pitch * ahead, a_pitch)
                    machine.prefetch_row(b + b_pitch * ahead, b_pitch)
                    machine.prefetch_row(c + c_pitch * ahead, c_pitch * (c != b))
                if _owner(row, parts) != start:
                    continue
                width, in_grad = a_pitch >> 2, a_pitch * i
                in_a, in_b, in_c = a_pitch * row, b_pitch * row, c_pitch * row
            g = floats(grad + in_grad)
            step(floats(factors), width, g, floats(a + in_a), floats(b + in_b), floats(c + in_c))

    return machine.kernel(machine.named(walk, rule))


@machine.helper
def _owner(row: int, parts: int) -> int:
    """A part for each row, as if at random, so that no pattern of ids leaves a thread idle."""
    return (row * 0x9E3779B1 & 0xFFFFFFFF) * parts >> 32
