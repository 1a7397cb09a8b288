"""The operators behind `Net.Python`, which call a program's own functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import UNKNOWN, Array, TensorType
from paramreg.graph.types import as_dtype
from paramreg.ops import Operator, register_op
from paramreg.ops.emit import Backward, Gradients

_functions: dict[str, Callable[..., None]] = {}


def token_for(forward: Callable[..., None], backward: Callable[..., None] | None) -> str:
    """The name under which operators find these functions in this process."""
    token = f"{getattr(forward, '__name__', 'function')}:{len(_functions)}"
    _functions[token] = forward
    if backward is not None:
        _functions[f"{token}_gradient"] = backward
    return token


class Tensor:
    """An input or output as the program's function sees it."""

    def __init__(self, value: Any = ()) -> None:
        self.feed(value)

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
        """Make `data` float32 zeros of this shape."""
        self.init(shape, "float32")


@register_op
class Python(Operator):
    """Calls the function that `token` names with its inputs, and outputs to fill."""

    inputs = "X*"
    outputs = "Y*"
    has_effects = True
    token: str

    def infer(self, *inputs: Any) -> list[TensorType]:
        return [UNKNOWN] * self.n_outputs

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        if self.token not in _functions:
            raise ParamregError(f"this process has no function {self.token!r}")
        outputs = [Tensor() for _ in range(self.n_outputs)]
        _functions[self.token](list(map(Tensor, inputs)), outputs)
        return tuple([output.data for output in outputs])

    def gradient(self, g: Backward) -> Gradients:
        token = f"{self.token}_gradient"
        if token not in _functions:
            raise ParamregError("has no gradient; give Net.Python a grad_f, or use StopGradient")
        results = [g.fresh() for _ in g.inputs]
        heads = map(g.grad, range(self.n_outputs))
        g.Python([*g.inputs, *g.outputs, *heads], results, token=token)
        return results
