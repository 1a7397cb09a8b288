"""Initializers: data that expands to the operators which make a parameter's first value."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT16, FLOAT32
from paramreg.errors import ParamregError, ShapeError, expect
from paramreg.graph import DType, Op, Shape, TensorType
from paramreg.graph.streams import STREAM_ARGUMENT, STREAM_VERSION, caffe2_seed, stream_key
from paramreg.ops import OPERATORS, bind, lookup
from paramreg.ops.base import check_argument_names
from paramreg.ops.fills.given import conversion
from paramreg.passes.shapes import infer_blobs
from paramreg.registry import FirstValue, Parameter

#: The blob that a recipe makes. Its other blobs have numbers for names.
RESULT = "value"


@dataclass(frozen=True)
class Recipe:
    """An initializer's operators for one shape, and the dtype that they give."""

    ops: tuple[Op, ...]
    dtype: DType

    def expand(self, name: str, seed: int, stream: str) -> list[Op]:
        """The operators for the blob `name`, with random ones tied to their streams."""
        names = {blob: f"{name}:init{blob}" for op in self.ops for blob in op.outputs}
        names[RESULT] = name
        return [with_stream(op.renamed(names), seed, stream, i) for i, op in enumerate(self.ops)]


def with_stream(op: Op, seed: int, name: str, index: int) -> Op:
    """A random operator that has no seed yet, keyed to `name`. Caffe2 gets a seed of its own."""
    definition = OPERATORS.get(op.type)
    if not (definition and definition.is_random) or op.seed is not None:
        return op
    key = stream_key(seed, name, index)
    args = {**op.args, STREAM_ARGUMENT: (STREAM_VERSION, key)}
    return op._replace(args=args, seed=caffe2_seed(key))


class Initializer(FirstValue):
    """A fill operator with its arguments; the parameter supplies the shape.

    `then` adds further operators:

    >>> Initializer("GaussianFill", std=0.1).then("Clip", min=-0.2, max=0.2)
    Initializer('GaussianFill', std=0.1).then('Clip', min=-0.2, max=0.2)
    """

    master: "Initializer | None" = None

    def __init__(self, operator: str, /, **args: Any) -> None:
        expect(operator, str, "An initializer names a fill operator, such as 'XavierFill'")
        check_argument_names(lookup(operator), args)
        if "shape" in args:
            raise ParamregError("An initializer takes its shape from the parameter; leave it out.")
        self._operator, self._args = operator, copy.deepcopy(args)

    def then(self, operator: str, /, *others: "Initializer", **args: Any) -> "Initializer":
        """This value, and those of `others`, passed through one more operator."""
        return _Applied(operator, (self, *others), args)

    def build(self, ops: list[Op], shape: Shape, dtype: DType | None) -> None:
        """Internal: append operators to `ops`; the last one's first output is the value."""
        ops.append(_node(self._operator, (), len(ops), {"shape": shape, **self._args}))

    def dtype_for(self, shape: Shape, dtype: DType | None) -> DType:
        return self.recipe(shape, dtype).dtype

    def ops(self, blob: str, shape: Shape, dtype: DType, seed: int, stream: str) -> list[Op]:
        """Internal: the operators that make `blob`; none if the value comes from outside."""
        return self.recipe(shape, dtype).expand(blob, seed, stream)

    def recipe(self, shape: Shape, dtype: DType | None) -> Recipe:
        """Internal: the checked operators for a parameter, with any conversion to `dtype`."""
        recipe = self._recipes.get((shape, dtype))
        if recipe is None:
            recipe = self._checked(shape, self.dtype if dtype is None else dtype)
            self._recipes[shape, dtype] = recipe
        return recipe

    @functools.cached_property
    def _recipes(self) -> dict[object, Recipe]:
        return {}

    def _checked(self, shape: Shape, dtype: DType | None) -> Recipe:
        ops: list[Op] = []
        try:
            self.build(ops, shape, dtype)
            made = infer_blobs(ops, {})[ops[-1].outputs[0]]
        except ParamregError as error:
            reason = str(error).split(": ", 1)[-1]
            raise type(error)(f"{self!r} cannot make the shape {shape}: {reason}") from None
        if not made.admits(TensorType(shape, None)):
            raise ShapeError(f"{self!r} gives the shape {made.shape}, not {shape}.")
        have = FLOAT32 if made.dtype is None else made.dtype
        if dtype is not None and made.dtype is not None:
            for step in (FLOAT32, dtype) if FLOAT16 in (dtype, have) else (dtype,):
                if have not in (dtype, step):
                    ops.append(conversion(ops[-1].outputs[0], str(len(ops)), step))
                    have = step
        last = ops.pop()
        ops.append(last._replace(outputs=(RESULT, *last.outputs[1:])))
        return Recipe(tuple(ops), have if dtype is None else dtype)

    def same_as(self, other: FirstValue, shape: Shape, dtype: DType) -> bool:
        if self is other:
            return True
        if not isinstance(other, Initializer) or (self.master is None) != (other.master is None):
            return False
        ours, theirs = self.recipe(shape, dtype).ops, other.recipe(shape, dtype).ops
        return len(ours) == len(theirs) and all(map(_same_node, ours, theirs))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Initializer) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> object:
        state = {name: value for name, value in vars(self).items() if name != "_recipes"}
        return type(self), _exact(state)

    def __repr__(self) -> str:
        return call_text("Initializer", [self._operator], self._args)


class _Applied(Initializer):
    def __init__(self, operator: str, inputs: Sequence[Initializer], args: dict[str, Any]) -> None:
        check_argument_names(lookup(operator), args)
        for source in inputs:
            if not isinstance(source, Initializer):
                raise ParamregError(f"The inputs of then() are initializers, not {source!r}.")
        self._operator, self._inputs, self._args = operator, inputs, copy.deepcopy(args)

    def build(self, ops: list[Op], shape: Shape, dtype: DType | None) -> None:
        inputs = []
        for source in self._inputs:
            source.build(ops, shape, None)
            inputs.append(ops[-1].outputs[0])
        ops.append(_node(self._operator, inputs, len(ops), self._args))

    def __repr__(self) -> str:
        first, *others = self._inputs
        return call_text(f"{first!r}.then", [self._operator, *others], self._args)


class Recorded(Initializer):
    """The operators that made a blob in some net, such as the init net of a file."""

    def __init__(self, ops: Sequence[Op], blob: str) -> None:
        self.recorded, self._blob = ops, blob

    def build(self, ops: list[Op], shape: Shape, dtype: DType | None) -> None:
        names: dict[str, str] = {}
        for op in self.recorded:
            inputs = tuple([names[name] for name in op.inputs])
            outputs = _output_names(len(ops), len(op.outputs))
            names.update(zip(op.outputs, outputs))
            ops.append(op._replace(inputs=inputs, outputs=outputs, site=None, via=()))
        if names[self._blob] != ops[-1].outputs[0]:
            ops.append(Op("Copy", (names[self._blob],), (str(len(ops)),)))

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return " then ".join(op.type for op in self.recorded)


def init_ops(parameter: Parameter, seed: int, initializer: FirstValue | None = None) -> list[Op]:
    """The operators that make a blob's first value, by its own initializer or by another."""
    initializer = initializer or parameter.initializer
    if not isinstance(initializer, Initializer):
        return []
    name, shape = parameter.name, tuple([dim or 0 for dim in parameter.shape])
    return initializer.ops(name, shape, parameter.dtype, seed, parameter.stream_name or name)


def _exact(value: Any) -> object:
    """A hashable form of all of `value`, in which 1 is not 1.0, nor 0.0 -0.0."""
    if isinstance(value, dict):
        return tuple((name, _exact(value[name])) for name in sorted(value))
    if isinstance(value, list | tuple):
        return tuple(map(_exact, value))
    if isinstance(value, np.ndarray):
        data = _exact(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return value.dtype, value.shape, data
    return value if isinstance(value, Initializer) else repr(value)


def _output_names(index: int, count: int) -> tuple[str, ...]:
    return tuple(f"{index}.{i}" if i else str(index) for i in range(count))


def _node(kind: str, inputs: Sequence[str], index: int, args: Mapping[str, Any]) -> Op:
    """The node number `index` of a recipe, with its arguments in their declared types."""
    op = Op(kind, tuple(inputs), (str(index),), args)
    operator = bind(op)
    outputs = _output_names(index, len(operator.complete_outputs(inputs, op.outputs)))
    return op._replace(outputs=outputs, args=operator.args)


def _same_node(a: Op, b: Op) -> bool:
    if (a.type, a.inputs, a.seed) != (b.type, b.inputs, b.seed):
        return False
    defaults = OPERATORS.get(a.type)
    for name in {*a.args, *b.args}:
        x, y = (op.args.get(name, getattr(defaults, name, None)) for op in (a, b))
        floats = isinstance(x, np.ndarray) and x.dtype.kind == "f"
        if not np.array_equal(x, y, equal_nan=floats):
            return False
        if (floats or isinstance(x, float)) and not np.array_equal(np.signbit(x), np.signbit(y)):
            return False
    return True


def call_text(function: str, positional: Sequence[object], keywords: Mapping[str, Any]) -> str:
    """A call as one would type it."""
    words = [*map(repr, positional), *(f"{key}={value!r}" for key, value in keywords.items())]
    return f"{function}({', '.join(words)})"
