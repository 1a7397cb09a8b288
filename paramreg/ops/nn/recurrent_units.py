"""The elementwise part of one LSTM or GRU step."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import (
    Tensor,
    count,
    require,
    require_float,
    require_integer,
    require_rank,
    same_dim,
    same_shape,
)


def _sigmoid(x: Array) -> Array:
    result: Array = np.tanh(x * 0.5)
    result += 1
    result *= 0.5
    return result


def _split(gates: Array, parts: int) -> list[Array]:
    size = gates.shape[-1] // parts
    return [gates[..., i * size : (i + 1) * size] for i in range(parts)]


class _Unit(Operator):
    """Takes the previous states, the gates, each sequence's length if any, and the time step.

    A sequence that has ended keeps its states, or with `drop_states` gets zeros.
    """

    states: ClassVar[int]
    gates: ClassVar[int]
    #: A gradient operator also takes each new state and its gradient.
    is_backward: ClassVar[bool] = False

    sequence_lengths: bool = True
    drop_states: bool = False
    forget_bias: float = 0.0

    def setup(self) -> None:
        self._end_of_clock = self.states + 2 + self.sequence_lengths
        expected = self._end_of_clock + 2 * self.states * self.is_backward
        if self.n_inputs != expected:
            raise ParamregError(
                f"takes {expected} inputs with sequence_lengths={self.sequence_lengths}, "
                f"not {self.n_inputs}"
            )

    def infer(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *states, gates = inputs[: self.states + 1]
        *lengths, timestep = inputs[self.states + 1 : self._end_of_clock]
        dtype = require_float(*states, gates)
        require_rank(states[0], "a state", 3)
        require_rank(gates, "the gates", 3)
        *rows, size = same_shape(*(state.shape for state in states))
        steps, batch = same_shape(tuple(rows), gates.shape[:2])
        require(steps in (1, None), f"takes one time step, not {steps}")
        what = f"the gates' width and {self.gates} times the state's"
        same_dim(what, gates.shape[2], size and self.gates * size)
        require_integer(timestep, "the time step")
        require(count(timestep.shape) in (1, None), "the time step must be one number")
        for given in lengths:
            require_integer(given, "the lengths")
            batch = same_dim("the batch and the number of lengths", batch, count(given.shape))
        new = (Tensor((1, batch, size), dtype),) * self.states
        return (*new, gates) if self.is_backward else new

    def _carry(self, clock: Sequence[Array], *pairs: tuple[Array, Array | None]) -> None:
        """In each pair's first array, set the rows of ended sequences to the second, or to 0."""
        if self.sequence_lengths:
            ended = clock[0].reshape(-1) <= clock[1].item()
            if ended.any():
                for target, kept in pairs:
                    target[:, ended] = 0 if kept is None or self.drop_states else kept[:, ended]

    def gradient(self, g: Backward) -> Gradients:
        if self.is_backward:
            return super().gradient(g)
        inputs = [*g.inputs, *g.outputs, *map(g.grad, range(self.states))]
        grads = g.add(f"{type(self).__name__}Gradient", inputs, self.states + 1, **g.args)
        return [*grads, None, None]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        if cls.is_backward:
            return
        n, d = draw.shape(2)
        floats = [draw.floats(1, n, size) for size in [d] * cls.states + [cls.gates * d]]
        lengths, step = np.arange(1, n + 1, dtype=np.int32), np.ones(1, np.int32)
        yield case(*floats, lengths, step)
        yield case(*floats, lengths, step, drop_states=True, forget_bias=0.5)
        yield case(*floats, step, sequence_lengths=False)


class _LSTM(_Unit):
    states, gates = 2, 4

    def _activations(self, gates: Array) -> tuple[Array, Array, Array, Array]:
        i, f, o, new = _split(gates, 4)
        return _sigmoid(i), _sigmoid(f + self.forget_bias), _sigmoid(o), np.tanh(new)


@register_op
class LSTMUnit(_LSTM):
    """One LSTM step, from the input, forget and output gates and the candidate, side by side."""

    inputs = "H_prev C_prev gates lengths:index timestep:index?"
    outputs = "H C"

    def run(self, h_prev: Array, c_prev: Array, gates: Array, *clock: Array) -> tuple[Any, ...]:
        i, f, o, new = self._activations(gates)
        c = f * c_prev + i * new
        h = o * np.tanh(c)
        self._carry(clock, (h, h_prev), (c, c_prev))
        return h, c


@register_op
class LSTMUnitGradient(_LSTM):
    """The gradients of LSTMUnit."""

    inputs = "H_prev C_prev gates lengths timestep H C dH dC?"
    outputs = "dH_prev dC_prev dgates"
    is_backward = True

    def run(self, h_prev: Array, c_prev: Array, gates: Array, *rest: Array) -> tuple[Any, ...]:
        *clock, _, c, dh, dc = rest
        i, f, o, new = self._activations(gates)
        squashed = np.tanh(c)
        total = dc + dh * o * (1 - squashed * squashed)
        parts = (
            total * new * i * (1 - i),
            total * c_prev * f * (1 - f),
            dh * squashed * o * (1 - o),
            total * i * (1 - new * new),
        )
        dh_prev, dc_prev, dgates = np.zeros_like(h_prev), total * f, np.concatenate(parts, -1)
        self._carry(clock, (dh_prev, dh), (dc_prev, dc), (dgates, None))
        return dh_prev, dc_prev, dgates


class _GRU(_Unit):
    states, gates = 1, 3

    @staticmethod
    def _activations(gates: Array) -> tuple[Array, Array]:
        _, update, new = _split(gates, 3)
        return _sigmoid(update), np.tanh(new)


@register_op
class GRUUnit(_GRU):
    """One GRU step, from the reset and update gates and the candidate, side by side."""

    inputs = "H_prev gates lengths:index timestep:index?"
    outputs = "H"

    def run(self, h_prev: Array, gates: Array, *clock: Array) -> Array:
        update, new = self._activations(gates)
        h: Array = h_prev * update + new * (1 - update)
        self._carry(clock, (h, h_prev))
        return h


@register_op
class GRUUnitGradient(_GRU):
    """The gradients of GRUUnit."""

    inputs = "H_prev gates lengths timestep H dH?"
    outputs = "dH_prev dgates"
    is_backward = True

    def run(self, h_prev: Array, gates: Array, *rest: Array) -> tuple[Any, ...]:
        *clock, _, dh = rest
        update, new = self._activations(gates)
        taken = dh * (1 - update)
        parts = np.zeros_like(dh), taken * (h_prev - new) * update, taken * (1 - new * new)
        dh_prev, dgates = dh * update, np.concatenate(parts, -1)
        self._carry(clock, (dh_prev, dh), (dgates, None))
        return dh_prev, dgates
