"""Steps of an LSTM or a GRU, and RecurrentNetwork as a loop over a nested function."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paramreg.arrays import INT32
from paramreg.errors import ParamregError
from paramreg.formats.translation import step_links
from paramreg.graph import TensorType
from paramreg.torch.source import Node, Value, callable_in_source, translates, writes


def _carried(new: Tensor, old: Tensor, clock: Sequence[Tensor], drop_states: bool) -> Tensor:
    """`new`, but for the sequences that have ended, if `clock` has lengths before the time."""
    if len(clock) < 2:
        return new
    return new.where(clock[0].reshape(-1, 1) > clock[1].reshape(()), 0 if drop_states else old)


@translates("LSTMUnit", slice(2))
def lstm_unit(
    h: Tensor,
    c: Tensor,
    gates: Tensor,
    *clock: Tensor,
    forget_bias: float = 0.0,
    drop_states: bool = False,
) -> tuple[Tensor, Tensor]:
    admit, forget, emit, candidate = gates.chunk(4, -1)
    new_c = (forget + forget_bias).sigmoid() * c + admit.sigmoid() * candidate.tanh()
    new_h = emit.sigmoid() * new_c.tanh()
    return _carried(new_h, h, clock, drop_states), _carried(new_c, c, clock, drop_states)


@translates("GRUUnit")
def gru_unit(h: Tensor, gates: Tensor, *clock: Tensor, drop_states: bool = False) -> Tensor:
    _, update, candidate = gates.chunk(3, -1)
    kept = update.sigmoid()
    return _carried(h * kept + candidate.tanh() * (1 - kept), h, clock, drop_states)


@writes("RecurrentNetwork", slice(-1))
def _network(node: Node) -> str:
    op, script, x = node.op, node.script, node.inputs[0]
    read, written = step_links(op, "PyTorch")
    initial = [node.inputs[position] for position in op.initial_recurrent_state_ids]
    for shape in [h.type.shape for h in initial]:
        if shape and len(shape) == 3 and shape[0] not in (1, None):
            raise ParamregError(f"PyTorch needs initial states of one step, not {shape[0]}")

    def parameter(name: str, like: Value) -> Value:
        return Value(script.names.fresh(name), TensorType(None, like.type.dtype))

    entry = parameter(f"{node.source.inputs[0]}_t", x)
    clock = Value(script.names.fresh(op.timestep), TensorType((1,), INT32))
    before = {state: parameter(state, h) for state, h in zip(op.recurrent_states, initial)}
    blobs = {name: node.inputs[i] for name, i in op.constants(node.source.inputs).items()}
    blobs |= {inner: before.get(outer, entry) for inner, outer in read.items()}
    blobs[op.timestep] = clock

    def body() -> list[str]:
        script.translate(op.step_net.ops, blobs, written.values())
        return [blobs[written[state]].tensor for state in before]

    step = script.define("step", [v.tensor for v in (clock, entry, *before.values())], body)
    states = script.assign(
        "states", f"ops.scan({step}, {', '.join(v.tensor for v in (x, *initial))})"
    )
    aliases = zip(op.alias_src, op.alias_offset)
    return "".join(f"{states}[{list(before).index(s)}][{at}:], " for s, at in aliases).strip()


@writes("RecurrentNetwork", -1)
def _key(node: Node) -> str:
    """The key of the steps' random numbers, which PyTorch does not need."""
    return "torch.zeros((), dtype=torch.int64, device=device)"


@callable_in_source
def scan(step: Callable[..., list[Tensor]], x: Tensor, *initial: Tensor) -> list[Tensor]:
    """Each state's sequence: its initial value, then what `step` gives for each entry of X."""
    states = [h.expand(1, x.shape[1], -1) for h in initial]
    sequences = [states]
    times = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
    for time, entry in zip(times[:, None].unbind(), x[:, None].unbind()):
        states = [new.reshape_as(old) for new, old in zip(step(time, entry, *states), states)]
        sequences.append(states)
    return [torch.cat(sequence) for sequence in zip(*sequences)]
