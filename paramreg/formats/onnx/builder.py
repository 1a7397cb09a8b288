"""ONNX nodes as plain data, and the expressions that translators write them in."""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from paramreg.arrays import BOOL, FLOAT32, INT64, is_float
from paramreg.errors import ShapeError
from paramreg.graph import DType, Op, Shape, TensorType

#: Translators write nodes of this opset. The IR version is the oldest that has it.
OPSET, IR_VERSION = 18, 8

_PREDICATES = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN")
_RESULT_DTYPES = {
    **dict.fromkeys(_PREDICATES, BOOL),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin"), INT64),
}


class Node(NamedTuple):
    """An ONNX node. It refers to values by number, and to an omitted input by None."""

    kind: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    attributes: dict[str, Any]

    def bodies(self) -> "dict[str, Body]":
        """The graphs inside it, by attribute."""
        return {name: body for name, body in self.attributes.items() if isinstance(body, Body)}

    def with_nested(self) -> "list[Node]":
        """The node, then those of its bodies."""
        inside = [node for body in self.bodies().values() for node in body.nodes]
        return [self, *(inner for node in inside for inner in node.with_nested())]


class Body(NamedTuple):
    """The graph inside a node. It may read the values around it."""

    nodes: list[Node]
    inputs: "Sequence[Value]"
    outputs: "Sequence[Value]"


def needed(nodes: Sequence[Node], outputs: Iterable[int]) -> list[Node]:
    """The nodes that `outputs` depend on. Translators make every output, read or not."""
    read: set[int | None] = {*outputs}
    kept = []
    for node in reversed(nodes):
        if read.intersection(node.outputs):
            node = _narrowed(node, read) if node.kind == "If" else node
            read.update(number for inner in node.with_nested() for number in inner.inputs)
            kept.append(node)
    return kept[::-1]


def _narrowed(node: Node, read: Container[int | None]) -> Node:
    """An If of only the outputs that are read."""
    places = [place for place, number in enumerate(node.outputs) if number in read]
    branches = {}
    for name, body in node.bodies().items():
        outputs = [body.outputs[place] for place in places]
        branches[name] = Body(needed(body.nodes, [y.number for y in outputs]), (), outputs)
    return node._replace(
        outputs=tuple(node.outputs[place] for place in places), attributes=branches
    )


def _binary(kind: str, *, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(own: "Value", other: Any) -> "Value":
        return own.g.node(kind, *((other, own) if swapped else (own, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the ONNX graph. CamelCase methods and arithmetic add nodes: `(1 + x).Log()`.

    The values that a translator is given know their shapes; those that it makes do not.
    """

    g: "Builder"
    number: int
    dtype: DType
    known_shape: Shape | None = None

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)

    def __getattr__(self, kind: str) -> Callable[..., "Value"]:
        if not kind[0].isupper():
            raise AttributeError(kind)
        return functools.partial(self.g.node, kind, self)

    @property
    def shape(self) -> Shape:
        """The shape, in which `None` is free."""
        if self.known_shape is None:
            raise ShapeError("an input's rank is known only at run time, and ONNX needs it sooner")
        return self.known_shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def shaped(self, shape: Shape | None) -> "Value":
        """The same value, known to have `shape`."""
        return replace(self, known_shape=shape)

    def cast(self, dtype: DType) -> "Value":
        """The value in another dtype."""
        if dtype == self.dtype:
            return self
        return self.g.nodes("Cast", [self], [dtype], to=dtype)[0].shaped(self.known_shape)

    def widened(self) -> "Value":
        """The value in float32, if it is in a narrower float."""
        return self.cast(FLOAT32) if is_float(self.dtype) and self.dtype.itemsize < 4 else self

    def dims(self, start: int = 0, end: int | None = None) -> "Value":
        """`shape[start:end]` as a vector: a constant unless one of them is free."""
        if self.known_shape is None or None in self.known_shape[start:end]:
            return self.Shape(start=start or None, end=end)
        return self.g.constant(self.known_shape[start:end], INT64)

    def dim(self, axis: int) -> "Value":
        """The size of one axis, as a vector of one element."""
        return self.dims(axis, axis + 1 or None)

    def reshape(self, *parts: "Value | int") -> "Value":
        """The value in the shape that these vectors and sizes make in a row. 0 means 0."""
        shape = self.g.vector(*parts)
        return self.Reshape(shape, allowzero=int(-1 not in parts))

    def scalar(self) -> "Value":
        """The only element."""
        return self if self.known_shape == () else self.reshape()

    def flat(self) -> "Value":
        """The elements as a vector."""
        is_vector = self.known_shape is not None and self.rank == 1
        return self if is_vector else self.reshape(-1)

    def matrix(self, axis: int) -> "Value":
        """The value flattened before and from `axis`."""
        is_matrix = self.known_shape is not None and self.rank == 2 and axis in (1, -1)
        return self if is_matrix else self.Flatten(axis=axis)

    def unsqueeze(self, axes: Sequence[int]) -> "Value":
        """The value with new axes of size 1."""
        return self.Unsqueeze(list(axes)) if axes else self

    def reduce(self, statistic: str, axes: Sequence[int], *, keep: bool = False) -> "Value":
        """ReduceSum, ReduceMax or the like over `axes`, counted from 0."""
        if not axes:
            return self.Unsqueeze([0]).reduce(statistic, [0])
        return self.g.node(f"Reduce{statistic}", self, list(axes), keepdims=int(keep))

    def where(self, chosen: Any, otherwise: Any) -> "Value":
        """`chosen` where this condition holds, else `otherwise`. One of them may be a number."""
        dtype = (chosen if isinstance(chosen, Value) else otherwise).dtype
        return self.g.nodes("Where", [self, chosen, otherwise], [dtype], numbers=dtype)[0]


class Builder:
    """The nodes of a graph under construction."""

    def __init__(self) -> None:
        self.made: list[Node] = []
        #: Per value: what to name it after, and its dtype.
        self.labels: list[str] = []
        self.dtypes: list[DType] = []
        #: The operator that is being translated, and the types of its outputs.
        self.source = Op("", (), ("",))
        self.result_types: Sequence[TensorType] = ()
        self._constants: dict[object, Value] = {}

    def value(self, dtype: DType, label: str) -> Value:
        """A new value."""
        self.labels.append(label)
        self.dtypes.append(dtype)
        return Value(self, len(self.labels) - 1, dtype)

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node of one output. Attributes that are None are left out.

        An input is a value, None, a list of integers, or a number, which takes the dtype of the
        first value.
        """
        dtype = next(given.dtype for given in inputs if isinstance(given, Value))
        result = _RESULT_DTYPES.get(kind, dtype)
        return self.nodes(kind, inputs, [result], numbers=dtype, **attributes)[0]

    def nodes(
        self,
        kind: str,
        inputs: Sequence[Any],
        dtypes: Sequence[DType],
        numbers: DType = INT64,
        **attributes: Any,
    ) -> list[Value]:
        """Add a node with an output for each of `dtypes`. `numbers` is the dtype of numbers."""
        reads = tuple([self._operand(given, numbers) for given in inputs])
        results = [self.value(dtype, f"{self.source.outputs[0]}/{kind}") for dtype in dtypes]
        stated = {name: value for name, value in attributes.items() if value is not None}
        self.made.append(Node(kind, reads, tuple([y.number for y in results]), stated))
        return results

    def _operand(self, given: Any, numbers: DType) -> int | None:
        if given is None:
            return None
        if isinstance(given, Value):
            return given.number
        return self.constant(given, INT64 if isinstance(given, list | tuple) else numbers).number

    def constant(self, content: Any, dtype: DType) -> Value:
        """A Constant node. Equal constants share one."""
        with np.errstate(over="ignore"):
            array = np.asarray(content, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            (made,) = self.nodes("Constant", [], [dtype], value=array)
            self._constants[key] = made.shaped(array.shape)
        return self._constants[key]

    @contextmanager
    def nested(self, earlier: Sequence[Node] = ()) -> Iterator[list[Node]]:
        """Collect the nodes that the block adds in a list of their own, after `earlier`."""
        around = self.made, self._constants, self.source
        self.made, self._constants = list(earlier), {}
        yield self.made
        self.made, self._constants, self.source = around

    def body(
        self,
        inputs: Sequence[Value],
        compute: Callable[[], Sequence[Value]],
        earlier: Sequence[Node] = (),
    ) -> Body:
        """`earlier` and the nodes that `compute` adds, as a graph from `inputs` to its results."""
        with self.nested(earlier) as made:
            outputs = [y.Identity().shaped(y.known_shape) for y in compute()]
        return Body(needed(made, [y.number for y in outputs]), inputs, outputs)

    def vector(self, *parts: Value | int) -> Value:
        """Vectors and integers in a row."""
        if not any(isinstance(part, Value) for part in parts):
            return self.constant(parts, INT64)
        pieces = [part if isinstance(part, Value) else self.vector(part) for part in parts]
        return pieces[0] if len(pieces) == 1 else self.node("Concat", *pieces, axis=0)

    def full(self, shape: Value, number: Any, dtype: DType) -> Value:
        """A tensor of `shape` that holds `number` everywhere."""
        return self.constant(number, dtype).Expand(shape)

    def arange(self, size: Value) -> Value:
        """The integers from 0 up to `size`, which has one element."""
        return self.node("Range", 0, size.scalar().cast(INT64), 1)
