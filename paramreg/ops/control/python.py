"""The operator behind Caffe2's `Net.Python`, which calls a program's own functions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from paramreg.arrays import as_dtype
from paramreg.errors import ParamregError
from paramreg.graph import UNKNOWN, Array, TensorType
from paramreg.ops.arguments import Ints
from paramreg.ops.base import Operator, register_op
from paramreg.ops.context import Context
from paramreg.ops.emit import Backward, Gradients

#: By token: a function, or a tuple of a factory of one, its arguments and its keywords; and
#: whether the function also takes the workspace.
_functions: dict[str, tuple[Any, bool]] = {}
_numbers = itertools.count()


def register_functions(forward: Any, backward: Any, pass_workspace: bool) -> str:
    """The token by which Python operators find these functions in this process."""
    token = f"{getattr(forward, '__name__', 'function')}:{next(_numbers)}"
    for name, given in ((token, forward), (f"{token}_gradient", backward)):
        if given is not None or name == token:
            if not callable(given[0] if isinstance(given, tuple) else given):
                raise ParamregError(f"A Python operator needs a function, not {given!r}.")
            _functions[name] = given, pass_workspace
    return token


class Tensor:
    """An input or output as the program's function sees it."""

    def __init__(self, value: Any) -> None:
        self._original = np.asarray(value)
        self.feed(value)

    def is_changed(self) -> bool:
        """Whether the function has written to it."""
        old, new = self._original, self.data
        return (old.shape, old.dtype) != (new.shape, new.dtype) or old.tobytes() != new.tobytes()

    def fetch(self) -> Array:
        """A copy of `data`."""
        return self.data.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `data`."""
        return tuple(self.data.shape)

    def feed(self, value: Any) -> None:
        """Take a copy of `value`."""
        self.data: Array = np.array(value)

    def init(self, shape: Sequence[int], dtype: Any) -> None:
        """Make `data` zeros of this shape and `DataType`."""
        self.data = np.zeros(shape, as_dtype(dtype))

    def reshape(self, shape: Sequence[int]) -> None:
        """Give `data` this shape. It keeps its values if their number stays, and its dtype."""
        if math.prod(shape) == self.data.size:
            self.data = self.data.reshape(shape)
        else:
            self.init(shape, self.data.dtype)


@register_op
class Python(Operator):
    """Calls the function that `token` names with its inputs, and outputs to fill."""

    inputs = "X*"
    outputs = "Y*"
    has_effects = takes_context = True
    token: str
    grad_output_indices: Ints = ()
    grad_input_indices: Ints = ()

    def setup(self) -> None:
        counts = {"grad_input_indices": self.n_inputs, "grad_output_indices": self.n_outputs}
        for name, count in counts.items():
            if not all(0 <= at < count for at in getattr(self, name)):
                raise ParamregError(f"{name!r} must lie between 0 and {count - 1}")

    def infer(self, *inputs: Any) -> list[TensorType]:
        return [UNKNOWN] * self.n_outputs

    def run(self, context: Context, *inputs: Array) -> tuple[Array, ...]:
        if self.token not in _functions:
            raise ParamregError(f"this process has no function {self.token!r}")
        function, takes_workspace = _functions[self.token]
        if isinstance(function, tuple):  # Each created net has its own, with its own state.
            factory, args, kwargs = function
            function = context.remember("function", lambda: factory(*args, **kwargs))
        # As in Caffe2, the function works on the blobs themselves: an output starts with the
        # value that it had, and a change to an input lasts.
        op, blobs, empty = context.op, context.environment.blobs, np.zeros(0, np.float32)
        blobs = {} if blobs is None else blobs
        values = {name: blobs.get(name, empty) for name in op.outputs}
        values.update(zip(op.inputs, inputs))
        tensors = {name: Tensor(value) for name, value in values.items()}
        workspace = [context.environment.workspace] if takes_workspace else []
        function(*([tensors[n] for n in names] for names in (op.inputs, op.outputs)), *workspace)
        blobs.update({name: tensor.data for name, tensor in tensors.items() if tensor.is_changed()})
        return tuple([blobs.get(name, tensors[name].data) for name in op.outputs])

    def gradient(self, g: Backward) -> Gradients:
        token = f"{self.token}_gradient"
        if token not in _functions:
            raise ParamregError("has no gradient; give Net.Python a grad_f, or use StopGradient")
        results = {at: g.fresh() for at in self.grad_input_indices or range(self.n_inputs)}
        heads = map(g.grad, self.grad_output_indices or range(self.n_outputs))
        g.Python([*g.inputs, *g.outputs, *heads], list(results.values()), token=token)
        return list(map(results.get, range(self.n_inputs)))
