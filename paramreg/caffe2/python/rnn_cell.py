"""Recurrent layers over sequences of the shape (time, batch, size)."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from paramreg.caffe2.errors import require
from paramreg.caffe2.python import brew, core
from paramreg.caffe2.python._absent import stand_ins
from paramreg.caffe2.python._cells import MultiRNNCell, RNNCell, pinned
from paramreg.caffe2.python.helpers.common import Blob, constant, parameter
from paramreg.caffe2.python.model_helper import ModelHelper
from paramreg.caffe2.python.modeling.parameter_sharing import ParameterSharing

__all__ = ["LSTM", "GatedCell", "LSTMCell", "LSTMInitializer", "MultiRNNCell", "RNNCell"]


class LSTMInitializer:
    """Makes the initial states parameters, which start at zero."""

    def __init__(self, hidden_size: int) -> None:
        self.hidden_size = hidden_size

    def create_states(self, model: ModelHelper) -> list[Blob]:
        """The hidden state and the cell state."""
        names = "initial_hidden_state", "initial_cell_state"
        return [parameter(model, name, [self.hidden_size], constant(0.0)) for name in names]


class GatedCell(RNNCell):
    """A cell whose layer `i2h` maps the whole sequence to the inputs of all its gates."""

    gates: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(initializer=initializer, **kwargs)
        self.input_size, self.hidden_size = input_size, hidden_size
        self.gates_size = self.gates * hidden_size
        self.forget_bias, self.drop_states = float(forget_bias), drop_states
        self.memory_optimization = memory_optimization

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        """The input's share of each gate."""
        name = self.scope("i2h")
        return brew.fc(model, input_blob, name, self.input_size, self.gates_size, axis=2)

    def get_output_dim(self) -> int:
        """The size of the hidden state."""
        return self.hidden_size

    def _unit(
        self, operator: Any, inputs: list[Blob], lengths: Blob, timestep: Blob, outputs: list[str]
    ) -> Any:
        return operator(
            [*inputs, timestep] if lengths is None else [*inputs, lengths, timestep],
            outputs,
            forget_bias=self.forget_bias,
            drop_states=self.drop_states,
            sequence_lengths=lengths is not None,
        )


class LSTMCell(GatedCell):
    """One LSTM step, with the layers `i2h` and `gates_t`."""

    gates = 4

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initializer = self.initializer or LSTMInitializer(self.hidden_size)

    def apply_override(self, model: ModelHelper, *step: Any, **_: Any) -> Any:
        """The new hidden state and cell state."""
        input_t, lengths, (hidden, cell), timestep, *extra = step
        x, size = hidden, self.hidden_size
        if extra and extra[0]:
            blobs, sizes = zip(*extra[0])
            x = brew.concat(model, [hidden, *blobs], "gates_concatenated_input_t", axis=2)
            size += sum(sizes)
        gates = brew.fc(model, x, "gates_t", size, self.gates_size, axis=2)
        brew.sum(model, [gates, input_t], gates)
        names = ["hidden_state", "cell_state"]
        return self._unit(model.net.LSTMUnit, [hidden, cell, gates], lengths, timestep, names)

    def get_state_names_override(self) -> Sequence[str]:
        """The hidden state and the cell state."""
        return "hidden_t", "cell_t"

    def get_input_params(self) -> dict[str, str]:
        """The names of the parameters that act on the input."""
        return {"weights": self.scope("i2h_w"), "biases": self.scope("i2h_b")}

    def get_recurrent_params(self) -> dict[str, str]:
        """The names of the parameters that act on the hidden state."""
        return {"weights": self.scope("gates_t_w"), "biases": self.scope("gates_t_b")}


def _unrolled(
    cell: RNNCell, steps: int, model: ModelHelper, inputs: Blob, lengths: Blob, states: Any
) -> tuple[Blob, ...]:
    """Each state's steps and its last one, from `steps` copies of the cell that share weights."""
    states = cell.create_states(model) if states is None else list(map(pinned, states))
    sequence, lengths = cell.prepare_input(model, inputs), pinned(lengths)
    entries = model.net.Split(sequence, [f"{sequence}_timestep_{t}" for t in range(steps)], axis=0)
    history = []
    for t, entry in enumerate(entries if steps > 1 else [entries]):
        with ParameterSharing({f"timestep_{t}": ""}), core.NameScope(f"timestep_{t}"):
            clock = model.param_init_net.ConstantFill(
                [], "timestep", value=t, shape=[1], dtype=core.DataType.INT32
            )
            states = cell._apply(model, entry, lengths, states, clock)
        history.append(states)
    outputs = []
    for values in zip(*history):
        name = str(values[0])[len("timestep_0/") :] + "_concat"
        outputs += [model.net.Concat(list(values), [name, name + "_info"], axis=0)[0], values[-1]]
    return tuple(outputs)


def recurrent_layers(
    cell_class: Any,
    model: ModelHelper,
    input_blob: Blob,
    seq_lengths: Blob,
    initial_states: Sequence[Blob] | None,
    dim_in: int,
    dim_out: int | Sequence[int],
    scope: str | None = None,
    outputs_with_grads: Sequence[int] = (0,),
    return_params: bool = False,
    memory_optimization: bool = False,
    forget_bias: float = 0.0,
    forward_only: bool = False,
    drop_states: bool = False,
    return_last_layer_only: bool = True,
    static_rnn_unroll_size: int | None = None,
    **cell_kwargs: Any,
) -> tuple[Any, ...]:
    """One layer per size in `dim_out`. Returns, for each state, all its steps and its last one.

    Gradients flow through every output, whatever `outputs_with_grads` and `forward_only` say.
    """
    sizes = list(dim_out) if isinstance(dim_out, Sequence) else [dim_out]
    require(len(sizes) == 1 or not return_params, "return_params is for a single layer.")
    cells = [
        cell_class(
            input_size=size_in,
            hidden_size=size,
            forget_bias=forget_bias,
            memory_optimization=memory_optimization,
            drop_states=drop_states,
            name=scope if len(sizes) == 1 else None,
            forward_only=forward_only,
            **cell_kwargs,
        )
        for size_in, size in zip([dim_in, *sizes], sizes)
    ]
    cell = cells[0] if len(cells) == 1 else MultiRNNCell(cells, name=scope)
    given = model, input_blob, seq_lengths, initial_states
    if static_rnn_unroll_size is None:
        _, results = cell.apply_over_sequence(*given)
    else:
        results = _unrolled(cell, static_rnn_unroll_size, *given)
    if return_last_layer_only:
        results = results[-2 * len(cells[-1].get_state_names()) :]
    if return_params:
        (only,) = cells
        params = {"input": only.get_input_params(), "recurrent": only.get_recurrent_params()}
        return (*results, params)
    return tuple(results)


_LSTM = recurrent_layers  # The name under which programs give it their own cells.
LSTM = functools.partial(recurrent_layers, LSTMCell)


globals().update(
    stand_ins(
        "recurrent cells other than LSTM and GRU",
        "AttentionCell BasicRNN BasicRNNCell DropoutCell LSTMWithAttention LayerNormLSTM "
        "LayerNormLSTMCell MILSTM MILSTMCell UnrolledCell cudnn_LSTM",
    )
)
