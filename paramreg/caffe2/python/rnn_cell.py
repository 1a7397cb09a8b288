"""Recurrent layers over sequences of the shape (time, batch, size)."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from paramreg.caffe2.errors import Caffe2ValueError, require
from paramreg.caffe2.python import brew, core
from paramreg.caffe2.python._absent import stand_ins
from paramreg.caffe2.python.helpers.common import Blob, constant, parameter
from paramreg.caffe2.python.model_helper import ModelHelper
from paramreg.caffe2.python.modeling.parameter_sharing import ParameterSharing
from paramreg.caffe2.python.recurrent import recurrent_net


def pinned(blob: Blob) -> Blob:
    """A reference for a name, so that the scopes that are entered later leave it alone."""
    return core.ScopedBlobReference(blob) if isinstance(blob, str | bytes) else blob


class RNNCell:
    """One step of a recurrent layer.

    A subclass defines `apply_override` and `get_state_names_override`. It can move the work
    that needs no state, and so can be done for all steps at once, to `prepare_input`.
    """

    def __init__(
        self, name: str | None = None, forward_only: bool = False, initializer: Any = None
    ) -> None:
        self.name, self.forward_only, self.initializer = name, forward_only, initializer
        self.recompute_blobs: list[Blob] = []

    def scope(self, name: str) -> str:
        """`name` under the cell's name."""
        return name if self.name is None else f"{self.name}/{name}"

    def create_states(self, model: ModelHelper) -> list[Blob]:
        """Parameters for the initial states."""
        if self.initializer is None:
            raise Caffe2ValueError(f"{type(self).__name__} needs initial states or an initializer.")
        with core.NameScope(self.name):
            return list(self.initializer.create_states(model))

    def apply_over_sequence(
        self,
        model: ModelHelper,
        inputs: Blob,
        seq_lengths: Blob = None,
        initial_states: Sequence[Blob] | None = None,
        outputs_with_grads: Sequence[int] | None = None,
    ) -> tuple[Blob, tuple[Blob, ...]]:
        """The output at every step and, for each state, all its steps and its last one."""
        names = self.get_state_names()
        if initial_states is None:
            initial_states = self.create_states(model)
        if len(initial_states) != len(names):
            raise Caffe2ValueError(
                f"{type(self).__name__} needs {len(names)} initial states, "
                f"not {len(initial_states)}."
            )
        sequence = self.prepare_input(model, inputs)
        step = ModelHelper(self.name, init_params=model.init_params, param_model=model)
        input_t, timestep, *before = step.net.AddScopedExternalInputs(
            "input_t", "timestep", *(f"{name}_prev" for name in names)
        )
        after = self._apply(step, input_t, seq_lengths, before, timestep)
        step.net.AddExternalOutput(*(s for s in after if s not in step.net.external_outputs))
        states = recurrent_net(
            model.net,
            step.net,
            [(input_t, sequence)],
            list(zip(before, initial_states)),
            dict(zip(before, after)),
            timestep,
            self.name,
        )
        return self._prepare_output_sequence(model, states), states

    def apply(
        self, model: ModelHelper, input_t: Blob, seq_lengths: Blob, states: Any, timestep: Blob
    ) -> tuple[Blob, Any]:
        """Add one step to `model`. Returns its output and the new states."""
        new = self._apply(model, self.prepare_input(model, input_t), seq_lengths, states, timestep)
        return self._prepare_output(model, new), new

    def _apply(
        self,
        model: ModelHelper,
        input_t: Blob,
        seq_lengths: Blob,
        states: Any,
        timestep: Blob,
        extra_inputs: Any = None,
    ) -> Any:
        given = pinned(input_t), pinned(seq_lengths), list(map(pinned, states)), pinned(timestep)
        extra = [[(pinned(blob), size) for blob, size in extra_inputs]] if extra_inputs else []
        with core.NameScope(self.name):
            return self.apply_override(model, *given, *extra)

    def apply_override(self, model: ModelHelper, *step: Any, **_: Any) -> Any:
        """The new states, from the input, the lengths, the old states and the time step."""
        raise NotImplementedError

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        """What the steps take in place of the input."""
        return input_blob

    def get_output_state_index(self) -> int:
        """Which state is the output."""
        return 0

    def get_state_names(self) -> Sequence[str]:
        """The states' names, under the cell's."""
        return [self.scope(name) for name in self.get_state_names_override()]

    def get_state_names_override(self) -> Sequence[str]:
        """The states' own names."""
        raise NotImplementedError

    def get_output_dim(self) -> int:
        """The size of the output."""
        raise NotImplementedError

    def _prepare_output(self, model: ModelHelper, states: Sequence[Blob]) -> Blob:
        return states[self.get_output_state_index()]

    def _prepare_output_sequence(self, model: ModelHelper, states: Sequence[Blob]) -> Blob:
        return states[2 * self.get_output_state_index()]


class MultiRNNCell(RNNCell):
    """A stack of cells. Each layer in `residual_output_layers` adds its input to its output."""

    def __init__(
        self,
        cells: Sequence[RNNCell],
        residual_output_layers: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.cells, self.residual_output_layers = cells, residual_output_layers or []
        self.state_names = self.get_state_names()
        first = len(cells) - 1
        while first and first in self.residual_output_layers:
            first -= 1
        #: The layers whose outputs add up to that of the stack, and the states that hold those.
        self.output_connected_layers = list(range(first, len(cells)))
        self.output_indices = list(map(self._output_index, self.output_connected_layers))

    def _output_index(self, layer: int) -> int:
        below = sum(len(cell.get_state_names()) for cell in self.cells[:layer])
        return below + self.cells[layer].get_output_state_index()

    def create_states(self, model: ModelHelper) -> list[Blob]:
        """Each layer's initial states."""
        states = []
        for index, cell in enumerate(self.cells):
            with core.NameScope(self.name), core.NameScope(f"layer_{index}"):
                states += cell.create_states(model)
        return states

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        """The first layer's input."""
        input_blob = pinned(input_blob)
        with core.NameScope(self.name):
            return self.cells[0].prepare_input(model, input_blob)

    def get_state_names(self) -> Sequence[str]:
        """The states of all layers."""
        layers = enumerate(cell.get_state_names() for cell in self.cells)
        return [f"{self.name}/layer_{index}/{name}" for index, names in layers for name in names]

    def get_output_state_index(self) -> int:
        """The last layer's output."""
        return self._output_index(len(self.cells) - 1)

    def get_output_dim(self) -> int:
        """The size of the last layer's output."""
        return self.cells[-1].get_output_dim()

    def _by_layer(self, states: Sequence[Blob], each: int = 1) -> list[list[Blob]]:
        remaining = iter(states)
        counts = (each * len(cell.get_state_names()) for cell in self.cells)
        return [[next(remaining) for _ in range(count)] for count in counts]

    def apply_override(self, model: ModelHelper, *step: Any, **_: Any) -> Any:
        """One step of each layer in turn."""
        x, lengths, states, timestep, *extra = step
        new_states = []
        for index, (cell, own) in enumerate(zip(self.cells, self._by_layer(states))):
            with core.NameScope(f"layer_{index}"):
                if index:
                    new = cell._apply(model, cell.prepare_input(model, x), lengths, own, timestep)
                else:
                    new = cell._apply(model, x, lengths, own, timestep, *extra)
                new_states += new
                if index + 1 < len(self.cells):
                    y = cell._prepare_output(model, new)
                    if index and index in self.residual_output_layers:
                        y = brew.sum(model, [y, x], self.scope(f"residual_output_{index}"))
                    x = y
        return new_states

    def _summed(self, model: ModelHelper, layers: list[list[Blob]], method: str, name: str) -> Blob:
        """The top layer's output, plus those that residual connections carry up to it."""
        outputs = [
            getattr(self.cells[i], method)(model, layers[i]) for i in self.output_connected_layers
        ]
        return brew.sum(model, outputs, self.scope(name)) if len(outputs) > 1 else outputs[0]

    def _prepare_output(self, model: ModelHelper, states: Sequence[Blob]) -> Blob:
        return self._summed(model, self._by_layer(states), "_prepare_output", "residual_output")

    def _prepare_output_sequence(self, model: ModelHelper, states: Sequence[Blob]) -> Blob:
        layers = self._by_layer(states, 2)
        return self._summed(model, layers, "_prepare_output_sequence", "residual_output_sequence")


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
