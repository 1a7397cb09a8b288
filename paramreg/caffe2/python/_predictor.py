"""Running a saved pair of nets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paramreg.caffe2.errors import Caffe2RuntimeError
from paramreg.caffe2.python import core
from paramreg.caffe2.python._blobs import blob_name
from paramreg.caffe2.python._workspace import Stage, Workspace, fetched, stored
from paramreg.errors import listing
from paramreg.ops.control.captures import with_captures
from paramreg.ops.control.subnets import blobs_in_roles

_PARAMETER_ROLES = ("weight", "bias", "computed", "table")


class Predictor:
    """A predict net on weights of its own. No run sees an earlier one's inputs."""

    def __init__(self, init_net: Any, predict_net: Any, parent: Workspace) -> None:
        """Parameters that the init net does not make come from `parent`."""
        init, graph = core.as_graph(init_net), core.as_graph(predict_net)
        workspace = Workspace()
        workspace.run(init)
        self._outputs = graph.outputs or tuple(op.outputs[0] for op in graph.ops[-1:] if op.outputs)
        ops = with_captures(graph.ops)
        mentioned = {name for op in ops for name in op.inputs + op.outputs}
        unmade = [name for name in self._outputs if name not in mentioned]
        if unmade:
            raise Caffe2RuntimeError(f"No operator makes the declared output {listing(unmade)}.")
        self._net = Stage(workspace, graph, self._outputs)

        parameters, cells = blobs_in_roles(ops, _PARAMETER_ROLES), workspace.store.cells
        with parent.lock:
            inherited = [name for name in parameters - cells.keys() if name in parent.values]
            workspace.values.update({name: parent.values[name] for name in inherited})
        for op in init.ops:
            for name in set(op.outputs) - parameters:
                if _is_dummy(op.type, workspace.values.get(name)):
                    del cells[name]
        weights = parameters & cells.keys()
        self._required = set(self._net.plan.inputs) - cells.keys()
        #: What may be fed by name, and by position: what the init net leaves out or at zero.
        self._named = [
            n for n in dict.fromkeys(graph.inputs + self._net.plan.inputs) if n not in weights
        ]
        self._unfilled = [name for name in self._named if name not in cells]
        blank = [n for n in self._named if n not in cells or not np.any(cells[n].read())]
        self._inputs = blank or self._named[:1]

    def run(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> list[Any]:
        """The net's outputs, for inputs given in their declared order or by name."""
        if not isinstance(inputs, Mapping):
            if len(inputs) > len(self._inputs):
                raise Caffe2RuntimeError(
                    f"Got {len(inputs)} inputs; the net takes {listing(self._inputs) or 'none'}."
                )
            inputs = dict(
                zip(self._unfilled if len(inputs) == len(self._unfilled) else self._inputs, inputs)
            )
        feeds = {blob_name(name): stored(name, value) for name, value in inputs.items()}
        extra = [name for name in feeds if name not in self._named]
        if extra:
            raise Caffe2RuntimeError(
                f"{listing(extra)} is no input; the net takes {listing(self._inputs) or 'none'}."
            )
        missing = [n for n in self._inputs if n in self._required and n not in feeds]
        if missing:
            raise Caffe2RuntimeError(f"The input {listing(missing)} is missing.")
        results = self._net.compute(feeds)
        return [fetched(results[name]) for name in self._outputs]


def _is_dummy(op_type: str, value: Any) -> bool:
    """Whether a fill is the placeholder that exporters write for a data input."""
    shapes = [(1, 1), (1,)] if op_type == "ConstantFill" else [(1, 1)]
    return isinstance(value, np.ndarray) and value.shape in shapes and not value.any()
