"""Gated recurrent units."""

import functools
from collections.abc import Sequence
from typing import Any

from paramreg.caffe2.python import brew
from paramreg.caffe2.python.helpers.common import Blob
from paramreg.caffe2.python.model_helper import ModelHelper
from paramreg.caffe2.python.rnn_cell import GatedCell, recurrent_layers


class GRUCell(GatedCell):
    """One GRU step. With `linear_before_reset`, the reset gate acts after the candidate's layer."""

    gates = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        linear_before_reset: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            input_size, hidden_size, forget_bias, memory_optimization, drop_states, **kwargs
        )
        self.linear_before_reset = linear_before_reset

    def _apply(
        self,
        model: ModelHelper,
        input_t: Blob,
        seq_lengths: Blob,
        states: Any,
        timestep: Blob,
        extra_inputs: Any = None,
    ) -> Any:
        net, name, (hidden,) = model.net, self.scope, states

        def layer(x: Blob, gate: str) -> Blob:
            size = self.hidden_size
            return brew.fc(model, x, name(f"{gate}_gate_t"), size, size, axis=2)

        names = [name(f"input_t_{gate}") for gate in ("reset", "update", "output")]
        x_reset, x_update, x_new = net.Split([input_t], names, axis=2)
        reset, update = layer(hidden, "reset"), layer(hidden, "update")
        net.Sum([reset, x_reset], reset)
        net.Sum([update, x_update], update)
        kept = net.Sigmoid(reset, name("reset_gate_t_sigmoid"))
        if self.linear_before_reset:
            new = net.Mul([kept, layer(hidden, "output")], name("output_gate_t_mul"))
        else:
            new = layer(net.Mul([kept, hidden], name("modified_hidden_t_prev")), "output")
        new = net.Sum([new, x_new], name("output_gate_t_summed"))
        names = [name("gates_t"), name("_gates_t_concat_dims")]
        gates, _ = net.Concat([reset, update, new], names, axis=2)
        return (
            self._unit(net.GRUUnit, [hidden, gates], seq_lengths, timestep, [name("hidden_t")]),
        )

    def get_state_names_override(self) -> Sequence[str]:
        """The hidden state."""
        return ("hidden_t",)


GRU = functools.partial(recurrent_layers, GRUCell)
