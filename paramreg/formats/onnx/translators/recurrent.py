"""One step of an LSTM or a GRU, from gates that are already computed."""

from collections.abc import Sequence
from typing import Any

from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.table import Results, translates
from paramreg.graph.types import INT64


def _parts(gates: Value, number: int) -> list[Value]:
    return gates.g.nodes("Split", [gates], [gates.dtype] * number, axis=-1, num_outputs=number)


def _carried(op: Any, clock: Sequence[Value], new: Value, old: Value) -> Value:
    """`new`, but for the sequences that have ended."""
    if not op.sequence_lengths:
        return new
    lengths, step = (value.cast(INT64).reshape(-1, 1) for value in clock)
    return lengths.Greater(step).where(new, 0 if op.drop_states else old)


@translates("LSTMUnit")
def _lstm(g: Builder, op: Any, h: Value, c: Value, gates: Value, *clock: Value) -> Results:
    admit, forget, emit, candidate = _parts(gates, 4)
    new_c = (forget + op.forget_bias).Sigmoid() * c + admit.Sigmoid() * candidate.Tanh()
    return _carried(op, clock, emit.Sigmoid() * new_c.Tanh(), h), _carried(op, clock, new_c, c)


@translates("GRUUnit")
def _gru(g: Builder, op: Any, h: Value, gates: Value, *clock: Value) -> Results:
    _, update, candidate = _parts(gates, 3)
    kept = update.Sigmoid()
    return _carried(op, clock, h * kept + candidate.Tanh() * (1 - kept), h)
