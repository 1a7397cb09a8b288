"""Steps of an LSTM or a GRU, and RecurrentNetwork as a Scan."""

from collections.abc import Sequence
from typing import Any

from paramreg.arrays import INT32, INT64
from paramreg.errors import ParamregError
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.table import Results, translate_ops, translates
from paramreg.formats.translation import step_links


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


def _first_entry(initial: Value, x: Value) -> Value:
    """An initial state in the shape (1, batch, size)."""
    if initial.rank == 3 and initial.shape[0] not in (1, None):
        raise ParamregError(f"ONNX needs initial states of one step, not {initial.shape[0]}")
    entry = initial.Expand(x.g.vector(1, x.dim(1), initial.dim(-1)))
    return entry.shaped((1, x.shape[1], initial.shape[-1]))


@translates("RecurrentNetwork")
def _network(g: Builder, op: Any, *inputs: Value) -> Results:
    x, (read, written) = inputs[0], step_links(op, "ONNX")
    places = zip(op.recurrent_states, op.initial_recurrent_state_ids)
    firsts = {state: _first_entry(inputs[position], x) for state, position in places}
    before = {state: g.value(h.dtype, state).shaped(h.shape) for state, h in firsts.items()}
    entry = g.value(x.dtype, "entry").shaped((1, *x.shape[1:]))
    clock = g.value(INT32, op.timestep).shaped((1,))
    blobs = {name: inputs[i] for name, i in op.constants(g.source.inputs).items()}
    blobs |= {inner: before.get(outer, entry) for inner, outer in read.items()}
    blobs[op.timestep] = clock

    def step() -> list[Value]:
        translate_ops(g, op.step_net.ops, blobs)
        after = [blobs[written[s]].reshape(h.dims()).shaped(h.shape) for s, h in before.items()]
        return [*after, *after]  # Once to carry on, and once to collect.

    body = g.body([*before.values(), entry, clock], step)
    scanned = [values.Unsqueeze([1]) for values in (x, g.arange(x.dim(0)).cast(INT32))]
    dtypes = [y.dtype for y in body.outputs]
    results = g.nodes("Scan", [*firsts.values(), *scanned], dtypes, body=body, num_scan_inputs=2)
    sequences = {
        state: first.Concat(later.Squeeze([1]), axis=0)
        for (state, first), later in zip(firsts.items(), results[len(firsts) :])
    }
    aliases = zip(op.alias_src, op.alias_offset)
    outputs = [sequences[state].Slice([offset], x.dim(0) + 1) for state, offset in aliases]
    return [*outputs, g.constant(0, INT64)]  # The last stands for the key of random numbers.
