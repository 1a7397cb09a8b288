"""The optimizers' rules, and the loop that applies one to a parameter and its state.

A rule takes its factors, and a row of the gradient and of each of three tables.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paramreg.graph import Array
from paramreg.graph.types import FLOAT32, INT64
from paramreg.kernels import machine, pool

#: Scattered rows miss the cache, so the start of each is asked for this many ids ahead.
_AHEAD = 24
_NO_IDS = machine.operand(np.zeros(0, INT64))


def _adagrad(factors: Any, g: Array, w: Array, h: Array, _: Array) -> None:
    lr, epsilon, decay, weight_decay = factors
    for j in range(len(g)):
        weight = w[j]
        slope = g[j] + weight_decay * weight
        h[j] = total = decay * h[j] + slope * slope
        w[j] = weight + lr * slope / (np.sqrt(total) + epsilon)


def _row_wise_adagrad(factors: Any, g: Array, w: Array, h: Array, _: Array) -> None:
    lr, epsilon, decay, weight_decay = factors
    squares = np.float32(0)
    for j in range(len(g)):
        slope = g[j] + weight_decay * w[j]
        squares += slope * slope
    h[0] = decay * h[0] + squares / np.float32(len(g))
    rate = lr / (np.sqrt(h[0]) + epsilon)
    for j in range(len(g)):
        w[j] += rate * (g[j] + weight_decay * w[j])


def _adam(factors: Any, g: Array, w: Array, m: Array, v: Array) -> None:
    lr, correction, epsilon, beta1, rest1, beta2, rest2 = factors
    rate = lr * correction
    for j in range(len(g)):
        m[j] = first = beta1 * m[j] + rest1 * g[j]
        v[j] = second = beta2 * v[j] + rest2 * (g[j] * g[j])
        w[j] += rate * first / (np.sqrt(second) + epsilon)


def _momentum(factors: Any, g: Array, m: Array, w: Array, _: Array) -> None:
    lr, momentum, nesterov = factors
    for j in range(len(g)):
        step = lr * g[j]
        m[j] = velocity = momentum * m[j] + step
        w[j] -= momentum * velocity + step if nesterov else velocity


def _momentum_steps(factors: Any, g: Array, m: Array, w: Array, steps: Array) -> None:
    lr, momentum, nesterov = factors
    for j in range(len(g)):
        step = lr * g[j]
        m[j] = velocity = momentum * m[j] + step
        steps[j] = step = momentum * velocity + step if nesterov else velocity
        w[j] -= step


#: Each rule, and how many factors it takes.
_RULES: dict[str, tuple[Callable[..., None], int]] = {
    "adagrad": (_adagrad, 4),
    "row_wise_adagrad": (_row_wise_adagrad, 4),
    "adam": (_adam, 7),
    "momentum": (_momentum, 3),
    "momentum_steps": (_momentum_steps, 3),
}


def apply(
    name: str, factors: Sequence[float], ids: Array | None, grad: Array, state: Sequence[Array]
) -> None:
    """Apply a rule to the rows `ids`. Without ids, each tensor is one long row."""
    rows = 1 if ids is None else len(state[0])
    tables = tuple([x.reshape(rows, -1) for x in (*state, state[-1])[:3]])
    grad = machine.operand(grad).reshape(1 if ids is None else len(ids), tables[0].shape[1])
    loop, numbers = compiled(name), tuple(map(np.float32, factors))
    if ids is None:
        loop(grad.size, pool.parts_for(grad.size), 0, numbers, _NO_IDS, grad, tables)
    else:
        loop(parts := pool.size(), parts, parts, numbers, machine.operand(ids), grad, tables)


@functools.cache
def compiled(name: str) -> Callable[..., None]:
    """The loop of a rule. All uses of a row fall to one thread, so they keep their order."""
    rule, factors = _RULES[name]
    step = machine.uncounted(rule)

    def body(
        start: int, stop: int, parts: int, factors: Any, ids: Array, grad: Array, tables: Any
    ) -> None:
        a, b, c = tables
        if not parts:
            span = slice(start, stop)
            step(factors, grad[0, span], a[0, span], b[0, span], c[0, span])
            return
        for i in range(len(ids)):
            ahead = ids[min(i + _AHEAD, len(ids) - 1)]
            if _owner(ahead, parts) == start:
                _prefetch_row(a, ahead)
                _prefetch_row(b, ahead)
                if c.ctypes.data != b.ctypes.data:
                    _prefetch_row(c, ahead)
            row = ids[i]
            if _owner(row, parts) == start:
                step(factors, grad[i], a[row], b[row], c[row])

    loop, empty = pool.shared(machine.named(body, rule)), np.empty((1, 0), FLOAT32)
    loop(0, 0, 0, (np.float32(0),) * factors, _NO_IDS, machine.operand(empty), (empty,) * 3)
    return loop


@machine.helper
def _owner(row: int, parts: int) -> int:
    """A part for each row, as if at random, so that no pattern of ids leaves a thread idle."""
    return (row * 0x9E3779B1 & 0xFFFFFFFF) * parts >> 32


@machine.uncounted
def _prefetch_row(table: Array, row: int) -> None:
    machine.prefetch_row(table[row].ctypes.data, table.strides[0])
