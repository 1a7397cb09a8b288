"""What a net holds while it is built: operators, the types of its blobs, and its parameters."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from paramreg.errors import ParamregError, ShapeError, UnknownNameError, did_you_mean
from paramreg.graph import UNKNOWN, Graph, Op, TensorType, Versions, fresh_name
from paramreg.graph.oplist import OpList
from paramreg.graph.versions import read_from_outside
from paramreg.model import manifest
from paramreg.naming import current_scope
from paramreg.ops.fills.given import with_exact_values
from paramreg.params import Parameter, Registry
from paramreg.passes import partial
from paramreg.passes.shapes import infer_blobs, infer_op
from paramreg.proto.convert import graph_to_proto

_NO_BLOBS: dict[str, Parameter] = {}


class Draft:
    """The inside of a `Net`, for the library's own use. All names here are full names."""

    def __init__(self, name: str, registry: Registry | None, outputs: tuple[str, ...] = ()) -> None:
        self.registry = registry
        #: Everything of the graph but its operators and inputs.
        self.header = Graph(name, (), (), outputs)
        self.added = OpList()
        self.input_types: dict[str, TensorType] = {}
        #: The registered blobs that it uses, under the names that they were requested by.
        self.requested: dict[str, None] = {}
        #: Names of the parameters that get no gradient and that no operator writes.
        self.frozen: frozenset[str] = frozenset()
        #: The draft of the model's own net, which this one is or was derived from.
        self.root = self
        self._types: dict[str, TensorType] = {}
        self._typed = 0  # How many operators `_types` covers, while `types` is to be found anew.
        self._changes_seen = 0 if registry is None else len(registry.changes)
        self._snapshot: tuple[object, Graph] | None = None
        self._versions: Versions | None = None

    @property
    def ops(self) -> list[Op]:
        """The operators as they were added. `graph()` has them as they run."""
        return self.added.read()

    @functools.cached_property
    def types(self) -> dict[str, TensorType]:
        """The current type of every input and activation. `extend` leaves it to be found anew."""
        if self._typed < self.added.count:
            persistent = self.persistent()
            found = infer_blobs(self.ops[self._typed :], persistent | self._types, strict=False)
            self._types = {name: kind for name, kind in found.items() if name not in persistent}
        return self._types

    def type_of(self, blob: str) -> TensorType:
        """The shape and dtype of a blob."""
        known = self.types.get(blob)
        if known is None and self.registry is not None:
            return self.registry.blobs[self.outside(blob)].type
        return known or UNKNOWN

    def canonical(self, name: str) -> str:
        """The canonical name for an alias; any other name as it is."""
        return name if self.registry is None else self.registry.canonical(name)

    def outside(self, name: str) -> str:
        """The canonical name of an input that no operator here has made."""
        if self.registry is None:
            return name
        if found := self.registry.names.get(name):
            return found
        hint = did_you_mean(name, [*self.types, *self.requested])
        if name.removeprefix(current_scope()) in self.types:
            hint += " A plain string is taken inside the current scope; pass the reference."
        hint = hint or " Declare it with model.input()."
        raise UnknownNameError(f"{self.title} has no blob {str(name)!r}.{hint}")

    @property
    def title(self) -> str:
        """What messages call it."""
        return f"The net {self.header.name!r}" if self.header.name else "The net"

    def holds_parameter(self, blob: str) -> bool:
        """Whether this name means a registered blob here."""
        return self.registry is not None and blob in self.registry and blob not in self.types

    def registered(self) -> Iterable[str]:
        """The canonical names of the registered blobs that it uses."""
        return () if self.registry is None else self.registry.distinct(self.requested)

    def persistent(self) -> dict[str, TensorType]:
        """The types of those blobs."""
        blobs = _NO_BLOBS if self.registry is None else self.registry.blobs
        return {name: blobs[name].type for name in self.registered()}

    def frozen_parameters(self) -> set[str]:
        """The canonical names of the frozen parameters."""
        return set(map(self.canonical, self.frozen))

    def unused_name(self, base: str) -> str:
        """`base`, numbered if the net or its registry already has such a blob."""
        if base not in self.types and (self.registry is None or base not in self.registry.names):
            return base
        return fresh_name(base, self.types, self.registry or ())

    def fresh(self, kind: str, position: int) -> str:
        """An unused name for an output of the next operator, in the current scope."""
        name = f"{current_scope()}{kind}_{self.added.count}"
        if position:
            name += f"_{position}"
        is_taken = name in self.types or (self.registry is not None and name in self.registry.names)
        return self.unused_name(name) if is_taken else name

    def declare_input(self, name: str, kind: TensorType) -> None:
        """Add a blob that is fed."""
        self._types[name] = self.input_types[name] = kind

    def append(self, op: Op) -> None:
        """Add an operator on canonical names, if it passes its shape rule."""
        types = self.types
        blobs = _NO_BLOBS if self.registry is None else self.registry.blobs
        given: list[TensorType] = []
        outside = []
        for name in op.inputs:
            kind = types.get(name)
            if kind is None:
                outside.append(len(given))
                kind = blobs[name].type if name in blobs else UNKNOWN
            given.append(kind)
        outputs, results = op.outputs, infer_op(op, tuple(given))
        is_plain = len(outputs) == 1 and outputs[0] not in blobs
        if not is_plain:
            self._check_writes(op, results, blobs)
        for place in outside:
            if op.inputs[place] in blobs:
                self.requested[(op.via or op.inputs)[place]] = None
            else:
                self.declare_input(op.inputs[place], UNKNOWN)
        if is_plain:
            types[outputs[0]] = results[0]
        else:
            for name, result in zip(outputs, results):
                if name not in blobs or name in types:
                    types[name] = result
                elif name not in op.inputs:
                    self.requested[name] = None
        self.added.add(*op)

    def _check_writes(
        self, op: Op, results: Sequence[TensorType], blobs: dict[str, Parameter]
    ) -> None:
        if len(set(op.outputs)) < len(op.outputs):
            raise ParamregError(f"{op}: two outputs have the same name.")
        for name, result in zip(op.outputs, results):
            if name in blobs and name not in self._types and not blobs[name].type.admits(result):
                raise ShapeError(
                    f"{op} would write {result} to the parameter {name!r}, which is "
                    f"{blobs[name].type}."
                )

    def extend(self, ops: Iterable[Op]) -> None:
        """Add operators that the library made or read. Their types are inferred on demand."""
        if vars(self).pop("types", None) is not None:
            self._typed = self.added.count
        self.added.extend(ops)

    def truncate(self, length: int) -> None:
        """Drop the operators after the first `length`."""
        self.added.truncate(length)
        self._types, self._typed, self._snapshot = dict(self.input_types), 0, None
        vars(self).pop("types", None)

    def derive(self, name: str, ops: Iterable[Op], outputs: Sequence[str] = ()) -> "Draft":
        """A draft on the same registry and inputs, with other operators."""
        draft = Draft(name, self.registry)
        draft.header = replace(self.header, name=name, outputs=tuple(outputs))
        draft.root = self.root
        draft.input_types, draft._types = dict(self.input_types), dict(self.input_types)
        draft.extend(ops)
        if self.registry is not None:
            used = [*outputs]
            for op in draft.ops:
                used += op.via or op.inputs
                used += op.outputs
            draft.requested = dict.fromkeys(filter(self.registry.names.__contains__, used))
            for name in draft.requested.keys() & self.types.keys():
                del draft.requested[name]
        return draft

    def graph(self) -> Graph:
        """The net as it runs now. The same object comes back until something changes."""
        self._follow_ties()
        state = (self.added.count, len(self.input_types), self.frozen, self.header)
        if self._snapshot is None or self._snapshot[0] != state:
            ops: Sequence[Op] = self.ops
            if self.frozen:
                ops = partial.hold_still(ops, self.frozen_parameters(), self.types)
            self._snapshot = state, self.header.holding(tuple(ops))
        return self._snapshot[1]

    def _follow_ties(self) -> None:
        """Point each operator at what its inputs mean after `tie` and `untie`."""
        if self.registry is None or self._changes_seen == len(self.registry.changes):
            return
        self._changes_seen, self._snapshot = len(self.registry.changes), None

        def meaning(name: str) -> str:
            return self.canonical(name) if name in self.requested else name

        for index, op in enumerate(self.ops):
            asked = op.via or op.inputs
            inputs = tuple(map(meaning, asked))
            moved = dict(zip(op.inputs, inputs))
            outputs = tuple(moved.get(name) or meaning(name) for name in op.outputs)
            via = () if inputs == asked else asked
            self.ops[index] = op._replace(inputs=inputs, outputs=outputs, via=via)

    def versions(self) -> Versions:
        """Which write each read of `graph()` sees."""
        ops = self.graph().ops
        if self._versions is None or self._versions.ops is not ops:
            self._versions = Versions(ops)
        return self._versions

    def exported(self) -> tuple[Graph, bytes | None]:
        """The graph as files hold it, data inputs first, and its encoded `Manifest` or None."""
        graph = self.graph()
        read = read_from_outside(graph.ops, graph.outputs)
        data = {name: kind for name, kind in self.input_types.items() if name in read}
        inputs = (*data, *[name for name in read if name not in data])
        if self.registry is None and set(inputs) <= set(graph.inputs):
            inputs = graph.inputs  # As the file that it came from listed them.
        ops = tuple([with_exact_values(op) if "values" in op.args else op for op in graph.ops])
        graph = graph.holding(ops, inputs)
        if self.registry is None:
            return graph, None
        blobs = map(self.registry.blobs.__getitem__, self.registered())
        return graph, manifest.describe(self.registry, blobs, data, ops, self.frozen)

    def to_proto(self) -> Any:
        """The `NetDef` of `exported()`."""
        return graph_to_proto(manifest.attached(*self.exported()))


class Transaction:
    """If its block fails, drops what the block added to a draft, its registry and `others`."""

    __slots__ = ("_draft", "_length", "_mark", "_sizes", "_tables")

    def __init__(self, draft: Draft, *others: dict[str, Any]) -> None:
        self._draft = draft
        self._tables: tuple[dict[str, Any], ...] = (draft.requested, draft.input_types, *others)

    def __enter__(self) -> Any:
        registry = self._draft.registry
        self._mark = 0 if registry is None else registry.begin()
        self._length = self._draft.added.count
        self._sizes = [*map(len, self._tables)]

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        draft = self._draft
        if draft.registry is not None:
            draft.registry.end(self._mark, keep=failure is None)
        if failure is not None:
            for table, size in zip(self._tables, self._sizes):
                while len(table) > size:
                    table.popitem()
            draft.truncate(self._length)
