"""The types of a net's inputs. Exports need a rank and a dtype, which Caffe2's files lack.

Each unknown input starts from what its first uses suggest. While some shape rule objects, the
inputs that lead to it are tried with other ranks and dtypes.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from paramreg.arrays import BOOL, FLOAT32, INT32, INT64, as_dtype, as_shape, count
from paramreg.errors import ParamregError, ShapeError, UnknownNameError, did_you_mean, listing
from paramreg.graph import UNKNOWN, Dim, DType, Op, TensorType
from paramreg.model import Net
from paramreg.ops import bind, lookup
from paramreg.ops.control.recurrent import RecurrentNetwork
from paramreg.ops.control.subnets import uses_of
from paramreg.ops.math.broadcasting import Binary
from paramreg.ops.math.elementwise import Unary
from paramreg.ops.math.linear import FC
from paramreg.ops.nn.standardize import PerChannel
from paramreg.ops.vision.conv import Conv, ConvTranspose
from paramreg.ops.vision.geometry import Spatial
from paramreg.passes.shapes import infer_op

_RANKS = (2, 3, 4, 5, 1, 0)
_DTYPES = tuple(map(as_dtype, ("float32", "int64", "int32", "float16", "float64", "bool")))
#: Besides the elementwise families, these give their first input's shape to their first output.
_KEEP_SHAPE = {"Alias", "Cast", "Copy", "Dropout", "PRelu", "StopGradient", "Sum"}


def input_types(net: Net, shapes: Mapping[str, Any]) -> dict[str, TensorType]:
    """A rank and a dtype for each input that the net reads: given, declared or worked out."""
    declared = _with_shapes(net.input_types, shapes)
    versions = net.versions()
    read = {*versions.external, *(set(net.graph().outputs) - set(versions.final))}
    declared = {name: kind for name, kind in declared.items() if name in read}
    if all(shape is not None and dtype is not None for shape, dtype in declared.values()):
        return declared
    return _Search(net, declared).solve()


def _with_shapes(
    declared: Mapping[str, TensorType], shapes: Mapping[str, Any]
) -> dict[str, TensorType]:
    if not isinstance(shapes, Mapping):
        raise ParamregError(f"input_shapes maps the names of inputs to shapes, unlike {shapes!r}.")
    types = dict(declared)
    for name, shape in shapes.items():
        if name not in types:
            hint = did_you_mean(str(name), types) or f" The inputs are {listing(types) or 'none'}."
            raise UnknownNameError(f"input_shapes names {str(name)!r}, which is no input.{hint}")
        dims, (known, dtype) = as_shape(shape, free=True), types[name]
        if not types[name].admits(TensorType(dims, None)):
            raise ShapeError(f"{str(name)!r} is declared as {known}, so it cannot be {dims}.")
        merged = [own if dim is None else dim for dim, own in zip(dims, known or dims)]
        types[name] = TensorType(tuple(merged), dtype)
    return types


def _index_label(op: Op, position: int) -> str:
    """What an operator, or a net that it holds, calls an input of integers; else nothing."""
    labels = [
        lookup(user.type).signature()[0][at].label
        for user, at in uses_of(op, position)
        if lookup(user.type).role(at) == "index"
    ]
    return max(labels, default="")


class _Search:
    """Looks for input types that every shape rule of a net accepts."""

    def __init__(self, net: Net, declared: Mapping[str, TensorType]) -> None:
        self.versions, self.parameters = net.versions(), net.stored_types()
        self.declared = declared
        self.readers: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for index, reads in enumerate(self.versions.reads):
            for position, value in enumerate(reads):
                self.readers[value].append((index, position))

    def solve(self) -> dict[str, TensorType]:
        types = {name: self.first_guess(name) for name in self.declared}
        reached, error = self.attempt(types)
        while error is not None:
            for trial in self.alternatives(types, reached):
                further, next_error = self.attempt(trial)
                if further > reached:
                    types, reached, error = trial, further, next_error
                    break
            else:
                open_ranks = [n for n in self.suspects(reached) if self.declared[n].shape is None]
                if not open_ranks:
                    raise error
                raise ShapeError(
                    f"Found no shape for {listing(open_ranks)} that fits the net. Give one in "
                    f"input_shapes. The nearest attempt failed at {error}"
                )
        return types

    def attempt(self, inputs: Mapping[str, TensorType]) -> tuple[int, ParamregError | None]:
        """How many operators accept these inputs, and the objection of the next one."""
        types = {**self.parameters, **inputs}
        for index, op in enumerate(self.versions.ops):
            try:
                results = infer_op(op, tuple([types.get(name, UNKNOWN) for name in op.inputs]))
            except ParamregError as error:
                return index, error
            types.update(zip(op.outputs, results))
        return len(self.versions.ops), None

    def suspects(self, index: int) -> list[str]:
        """The inputs that an operator depends on."""
        versions = self.versions
        before = [*versions.ancestors(versions.reads[index]), index]
        read = {value for earlier in before for value in versions.reads[earlier]}
        return [name for name in self.declared if versions.external.get(name) in read]

    def alternatives(
        self, types: dict[str, TensorType], index: int
    ) -> Iterator[dict[str, TensorType]]:
        """`types` with other choices for an operator's suspects: for all at once, then for each."""
        suspects = self.suspects(index)
        groups = [suspects, *([name] for name in suspects if len(suspects) > 1)]
        for dtype, rank, group in itertools.product((None, *_DTYPES), (None, *_RANKS), groups):
            changed = {}
            for name in group:
                shape = types[name].shape if rank is None else (None,) * rank
                changed[name] = self.completed(name, shape, dtype or types[name].dtype)
            if any(kind != types[name] for name, kind in changed.items()):
                yield types | changed

    def completed(self, name: str, shape: Any, dtype: DType | None) -> TensorType:
        """An input's declared type, with what it leaves open taken from `shape` and `dtype`."""
        known_shape, known_dtype = self.declared[name]
        return TensorType(
            shape if known_shape is None else known_shape,
            dtype if known_dtype is None else known_dtype,
        )

    def first_guess(self, name: str) -> TensorType:
        shapes: list[tuple[Dim, ...]] = []
        dtype = FLOAT32
        for index, position, recast in self.uses(name):
            op = self.versions.ops[index]
            operator = bind(op)
            if label := _index_label(op, position):
                dtype = dtype if recast else INT32 if label in ("lengths", "labels") else INT64
                shapes.append((None,))
            elif isinstance(operator, RecurrentNetwork):
                if position in (0, *operator.initial_recurrent_state_ids):
                    shapes.append((None,) * 3)
            elif op.type == "If" and position == 0:
                shapes, dtype = [()], dtype if recast else BOOL
            else:
                users = [user for user, at in uses_of(op, position) if at == 0]
                shapes += [shape for user in users for shape in self.suggested(user)]
        fullest = max(shapes, key=lambda s: (len(s), -s.count(None)), default=(None, None))
        return self.completed(name, fullest, dtype)

    def uses(self, name: str) -> Iterator[tuple[int, int, bool]]:
        """The operators and positions that get an input's shape, and whether after a Cast."""
        pending = [(self.versions.external.get(name, -1), False)]
        seen = set()
        while pending:
            value, recast = pending.pop()
            for index, position in self.readers[value]:
                yield index, position, recast
                op = self.versions.ops[index]
                operator = bind(op)
                keeps = op.type in _KEEP_SHAPE or isinstance(operator, Unary | PerChannel)
                keeps |= isinstance(operator, Binary) and operator.broadcast
                if keeps and position == 0 and index not in seen:
                    seen.add(index)
                    pending.append((self.versions.writes[index][0], recast or op.type == "Cast"))

    def suggested(self, op: Op) -> list[tuple[Dim, ...]]:
        """The usual shape of an operator's first input, if it has one."""
        operator, names = bind(op), op.inputs
        weight = self.parameters.get(names[1], UNKNOWN).shape if len(names) > 1 else None
        if weight and isinstance(operator, FC) and operator.axis > 0:
            return [(*[None] * operator.axis, count(weight[operator.axis_w :]))]
        if weight and len(weight) > 2 and isinstance(operator, Conv | ConvTranspose):
            rows, columns, kernel = operator.split(weight)
            channels = count([columns, operator.group]) if isinstance(operator, Conv) else rows
            return [operator.join(None, channels, [None] * len(kernel))]
        return [(None,) * 4] if isinstance(operator, Spatial) else []
