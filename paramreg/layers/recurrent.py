"""Recurrent cells, and `unroll`, whose steps share through ordinary sharing rules.

A cell is `cell(model, x, name, state, dim_out) -> (output, state)`. A state is a tuple of blobs,
or None for zeros. Parameters are those of the `fc` layers `i2h` and `h2h` in the scope `name`,
with their gates in PyTorch's order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from paramreg.errors import ParamregError, ShapeError
from paramreg.layers.base import Layer
from paramreg.layers.dense import fc
from paramreg.model import BlobReference, ModelHelper
from paramreg.model.blob import full_name
from paramreg.registry.rules import NameScope, ParameterSharing

State = tuple[BlobReference, ...]
Cell = Callable[..., tuple[BlobReference, State]]


def _references(blobs: str | Sequence[str]) -> State:
    return tuple(
        BlobReference(full_name(b)) for b in ([blobs] if isinstance(blobs, str) else blobs)
    )


@contextmanager
def _step(
    layer: Layer, state: Any, dim_out: int, gates: int, parts: int, reuse: bool | None
) -> Iterator[tuple[BlobReference, BlobReference, State]]:
    """The projections of the input and of the last output, and the state, in the cell's scope."""
    model, net = layer.model, layer.net
    given = None if state is None else _references(state)
    if given is not None and len(given) != parts:
        raise ShapeError(f"The state of {layer.name!r} has {parts} blobs, not {len(given)}.")
    with layer, NameScope(layer.name, reset=True):
        from_input = fc(model, layer.x, "i2h", gates * dim_out, reuse=reuse)
        if given is None:
            like = net.Slice(from_input, starts=(0, 0), ends=(-1, dim_out))
            given = (net.ConstantFill(like, dtype=layer.dtype),) * parts
        yield from_input, fc(model, given[0], "h2h", gates * dim_out, reuse=reuse), given


def rnn_cell(
    model: ModelHelper,
    x: str,
    name: str,
    state: Sequence[str] | None,
    dim_out: int,
    *,
    activation: str = "Tanh",
    reuse: bool | None = None,
) -> tuple[BlobReference, State]:
    """One step of an Elman network. The state is `(h,)`."""
    with _step(Layer(model, x, name, reuse), state, dim_out, 1, 1, reuse) as (new, old, _):
        h = model.net.add(activation, new + old)
    return h, (h,)


def lstm_cell(
    model: ModelHelper,
    x: str,
    name: str,
    state: Sequence[str] | None,
    dim_out: int,
    *,
    reuse: bool | None = None,
) -> tuple[BlobReference, State]:
    """One step of an LSTM. The state is `(h, c)`."""
    net = model.net
    with _step(Layer(model, x, name, reuse), state, dim_out, 4, 2, reuse) as (new, old, (_, c)):
        let_in, forget, candidate, let_out = net.Split(new + old, 4, axis=1)
        c = net.Sigmoid(forget) * c + net.Sigmoid(let_in) * net.Tanh(candidate)
        h = net.Sigmoid(let_out) * net.Tanh(c)
    return h, (h, c)


def gru_cell(
    model: ModelHelper,
    x: str,
    name: str,
    state: Sequence[str] | None,
    dim_out: int,
    *,
    reuse: bool | None = None,
) -> tuple[BlobReference, State]:
    """One step of a GRU. The state is `(h,)`."""
    net = model.net
    with _step(Layer(model, x, name, reuse), state, dim_out, 3, 1, reuse) as (new, old, (h,)):
        new_parts, old_parts = (net.Split(blob, 3, axis=1) for blob in (new, old))
        reset, keep = (net.Sigmoid(new_parts[i] + old_parts[i]) for i in (0, 1))
        candidate = net.Tanh(new_parts[2] + reset * old_parts[2])
        h = candidate + keep * (h - candidate)
    return h, (h,)


_CELLS: dict[str, Cell] = {"rnn": rnn_cell, "lstm": lstm_cell, "gru": gru_cell}


def unroll(
    model: ModelHelper,
    x: str,
    name: str,
    dim_out: int,
    *,
    cell: Cell | str = "lstm",
    lengths: str | None = None,
    num_layers: int = 1,
    bidirectional: bool = False,
    initial_states: Sequence[Sequence[str]] | None = None,
    reuse: bool | None = None,
) -> tuple[BlobReference, list[State]]:
    """Runs a cell along `x`, shaped (batch, time, features) with a fixed time.

    `cell` is "rnn", "lstm", "gru" or a function like `lstm_cell`. Returns the outputs, shaped
    (batch, time, dim_out) and twice as wide if `bidirectional`, and the last state of each layer
    and direction, in the order of `initial_states`. Beyond a sequence's length in `lengths`, its
    outputs are zero and its state stays.

    Step t of layer k is the scope `<name>/layer<k>/step_<t>` (`layer<k>_reverse` for the second
    direction), and the rule `step_* -> cell` ties the steps.
    """
    step = _CELLS.get(cell) if isinstance(cell, str) else cell
    if step is None:
        raise ParamregError(f"cell is 'rnn', 'lstm', 'gru' or a function, not {cell!r}.")
    net, directions = model.net, ("", "_reverse")[: 1 + bidirectional]
    with Layer(model, x, name, reuse) as layer:
        if len(layer.shape) != 3 or not layer.size(1) or num_layers < 1:
            raise ShapeError(
                f"The layer {layer.name!r} needs a layer or more and (batch, time, features), "
                f"but {layer.x!r} has the shape {layer.shape}."
            )
        runs = num_layers * len(directions)
        starts = [None] * runs if initial_states is None else list(map(_references, initial_states))
        if len(starts) != runs:
            raise ShapeError(
                f"The layer {layer.name!r} needs {runs} initial states, not {len(starts)}."
            )
        limits = None if lengths is None else _references(lengths)[0]
        finals: list[State] = []
        with NameScope(layer.name, reset=True):
            time = range(layer.size(1))
            inputs = list(_references(net.Split(layer.x, len(time), axis=1, add_axis=1)))
            masks = [None] * len(time) if limits is None else _masks(model, limits, len(time))
            # Padding may hold anything, and NaN would survive being multiplied by zero.
            inputs = [_either(model, mask, blob, None) for mask, blob in zip(masks, inputs)]

            def run(scope: str, order: Sequence[int], state: Any) -> list[BlobReference]:
                outputs = list(inputs)
                with NameScope(scope), ParameterSharing({"step_*": "cell"}):
                    for t in order:
                        options = {"reuse": True} if reuse else {}
                        y, new = step(model, inputs[t], f"step_{t}", state, dim_out, **options)
                        outputs[t] = _either(model, masks[t], y, None)
                        pairs = zip(new, state or [None] * len(new))
                        state = tuple(_either(model, masks[t], *pair) for pair in pairs)
                finals.append(state)
                return outputs

            for depth in range(num_layers):
                ways = [
                    run(
                        f"layer{depth}{suffix}", time[::-1] if suffix else time, starts[len(finals)]
                    )
                    for suffix in directions
                ]
                inputs = [net.Concat(ys, axis=1) if bidirectional else ys[0] for ys in zip(*ways)]
        return layer.output("Concat", inputs, axis=1, add_axis=1), finals


def _masks(model: ModelHelper, lengths: BlobReference, steps: int) -> list[Any]:
    """Per step, which sequences have it."""
    net, dtype = model.net, model.net.type_of(lengths).dtype
    return [net.GT([lengths, net.constant(t, dtype)]) for t in range(steps)]


def _either(
    model: ModelHelper, mask: str | None, new: BlobReference, old: BlobReference | None
) -> BlobReference:
    """The rows of `new` where `mask` holds, else those of `old` or zeros."""
    if mask is None:
        return new
    other = old or model.net.ConstantFill(new, dtype=model.net.type_of(new).dtype)
    chosen: BlobReference = model.net.Where([mask, new, other], broadcast_on_rows=True)
    return chosen
