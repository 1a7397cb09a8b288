"""Writing operators from inside the library: gradient rules and update rules."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

from paramreg.arrays import FLOAT32, is_float
from paramreg.errors import Site
from paramreg.graph import UNKNOWN, GradientSlice, Op, TensorType
from paramreg.graph.nodes import NO_ARGS
from paramreg.ops.arguments import dtype_code
from paramreg.ops.base import count_slots, lookup

Gradient: TypeAlias = str | GradientSlice
Gradients: TypeAlias = Sequence[Gradient | None]

TEMPORARY = "_autosplit_"


def is_temporary(name: str) -> bool:
    """Whether an `Emitter` made this name up."""
    return TEMPORARY in name


class Emitter:
    """Collects operators, unchecked: `emit.Mul([a, b])` adds one and returns its output's name.

    The second parameter is the number of outputs (a tuple comes back for several) or their
    names. Bookkeeping outputs are added, but not returned.
    """

    def __init__(self, taken: Container[str] = (), *, is_gradient: bool = False) -> None:
        self.ops: list[Op] = []
        #: Fresh names start with this, and operators are attributed to this site.
        self.stem = "blob"
        self.site: Site | None = None
        self._taken = taken
        self._is_gradient = is_gradient
        self._count = 0

    def fresh(self) -> str:
        """A name that nothing uses."""
        while True:
            self._count += 1
            name = f"{self.stem}{TEMPORARY}{self._count}"
            if name not in self._taken:
                return name

    def is_taken(self, name: str) -> bool:
        """Whether the operators before these write a blob."""
        return name in self._taken

    def add(
        self, kind: str, inputs: Sequence[str], outputs: int | Sequence[str] = 1, /, **args: Any
    ) -> Any:
        """Add an operator of type `kind`."""
        count, names = (outputs, ()) if isinstance(outputs, int) else (len(outputs), tuple(outputs))
        least = count_slots(lookup(kind).outputs, "", "~")
        while len(names) < count or len(names) < least:
            names += (self.fresh(),)
        self.ops.append(
            Op(kind, tuple(inputs), names, args or NO_ARGS, self.site, self._is_gradient)
        )
        return names[0] if count == 1 else names[:count]

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if not kind[0].isupper():
            raise AttributeError(kind)
        method = vars(self)[kind] = functools.partial(self.add, kind)
        return method


class Backward(Emitter):
    """What a gradient rule sees of its node, and emits operators on.

    Shapes are often unknown here (Caffe2 programs declare none), so a rule must not need them.
    A rule returns gradients and never sums those of different uses: the gradient pass does.
    """

    def __init__(self, taken: Container[str], types: Mapping[str, TensorType]) -> None:
        super().__init__(taken, is_gradient=True)
        self._types = types
        #: The node's blobs, as they were when it ran, and its arguments.
        self.inputs: Sequence[str] = ()
        self.outputs: Sequence[str] = ()
        self.args: Mapping[str, Any] = NO_ARGS
        #: Each output's dense gradient, or None if the loss does not depend on it.
        self.grads: Sequence[str | None] = ()
        #: Whether each input's gradient is needed. Operators that serve no need are dropped.
        self.needs: Sequence[bool] = ()
        #: Whether the weights of a weighted sum get a gradient only if its operator asks.
        self.weights_on_request = False
        #: Emitted blobs that are known to be one axis of int64 ids.
        self.flat: set[str] = set()
        #: Sparse gradients that are known to have one axis of ids, and a row for each.
        self.listed: set[GradientSlice] = set()
        #: Per table of unknown shape, the emitted blob of the shape of its rows.
        self.rows_shapes: dict[str, str] = {}

    def grad(self, position: int = 0) -> str:
        """An output's gradient, as zeros if it has none."""
        return self.grads[position] or self.filled(self.outputs[position], 0.0)

    def type_of(self, blob: str) -> TensorType:
        """What is known of one of the node's inputs or outputs."""
        return self._types.get(blob, UNKNOWN)

    def filled(self, like: str, value: float) -> str:
        """A constant with the shape and dtype of one of the node's inputs or outputs."""
        dtype = self.type_of(like).dtype
        args = {"dtype": dtype_code(dtype)} if is_float(dtype) and dtype != FLOAT32 else {}
        return str(self.ConstantFill([like], value=float(value), **args))
