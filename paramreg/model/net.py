"""Nets under construction."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.errors import ParamregError, ShapeError, UnknownNameError, call_site, did_you_mean
from paramreg.graph import UNKNOWN, DType, Graph, Op, TensorType, Versions, fresh_name
from paramreg.graph.types import FLOAT32, as_dtype, as_shape, convert
from paramreg.model import manifest
from paramreg.model.blob import BlobReference
from paramreg.model.calls import checked_call
from paramreg.model.transaction import Transaction
from paramreg.naming import current_scope
from paramreg.ops import lookup
from paramreg.ops.given import given_ops, with_exact_values
from paramreg.params import Registry
from paramreg.passes import partial
from paramreg.passes.shapes import infer_blobs, infer_op
from paramreg.proto import schema
from paramreg.proto.convert import graph_from_proto, graph_to_proto

Blobs = str | Iterable[str]


def full_name(blob: object) -> str:
    """While building: a reference's own name, or a plain string inside the current scope."""
    if isinstance(blob, BlobReference):
        return blob.alias or str.__str__(blob)
    if not isinstance(blob, str) or not blob:
        hint = " Use net.constant() for values." if isinstance(blob, np.ndarray | float) else ""
        raise ParamregError(f"A blob is a reference or a name, not {repr(blob)[:60]}.{hint}")
    return current_scope() + blob


def as_names(blobs: Any) -> list[str]:
    """Outside building: one blob or several, each a full name or anything with a `name`."""
    listed = [blobs] if isinstance(blobs, str) or not isinstance(blobs, Iterable) else list(blobs)
    names = [getattr(blob, "name", blob) for blob in listed]
    for name in names:
        if not isinstance(name, str):
            raise ParamregError(f"Expected a blob or its name, not {repr(name)[:60]}.")
    return names


class Net:
    """A list of operators. CamelCase attributes add one: `net.FC([x, w, b], "y")`.

    Shapes and dtypes are checked as operators are added. A model's net knows all its blobs; a
    net on its own takes any blob that it has not seen as an input.
    """

    def __init__(self, name: str = "net", *, registry: Registry | None = None) -> None:
        if not isinstance(name, str):
            raise ParamregError(f"A name is a string, not {name!r}.")
        self.registry = registry
        #: Everything of the graph but its operators and inputs.
        self.header = Graph(name)
        self.input_types: dict[str, TensorType] = {}
        #: The registered blobs that it uses, under the names that they were requested by.
        self.requested: dict[str, None] = {}
        #: Parameters that get no gradient and that no operator writes.
        self.frozen: frozenset[str] = frozenset()
        self._ops: list[Op] = []
        self._types: dict[str, TensorType] = {}
        self._typed = 0  # How many operators `_types` covers.
        self._ties_seen = len(registry.tie_changes) if registry is not None else 0
        self._snapshot: tuple[object, Graph] | None = None
        self._versions: Versions | None = None

    @property
    def name(self) -> str:
        """The net's name."""
        return self.header.name

    @property
    def ops(self) -> tuple[Op, ...]:
        """The operators, in order."""
        return self.graph().ops

    def __repr__(self) -> str:
        return f"<Net {self.name!r} of {len(self.ops)} operators>"

    def __str__(self) -> str:
        return "\n".join([repr(self), *(f"  {op}" for op in self.ops)])

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if not kind[0].isupper():
            raise AttributeError(f"A net has no attribute {kind!r}; operators are in CamelCase.")
        lookup(kind)
        return functools.partial(self.add, kind)

    def add(
        self, kind: str, inputs: Blobs = (), outputs: Blobs | int | None = None, /, **args: Any
    ) -> Any:
        """Add the operator `kind`. Returns one reference, or a tuple for several outputs.

        `outputs` holds names, or their number. Outputs that are only bookkeeping, such as the
        second one of Concat, are returned only if they are asked for.
        """
        inputs, outputs = args.pop("inputs", inputs), args.pop("outputs", outputs)
        single = isinstance(inputs, str) or not isinstance(inputs, list | tuple)
        asked = (full_name(inputs),) if single else tuple([full_name(blob) for blob in inputs])
        if outputs is None or isinstance(outputs, int):
            named, count = [], outputs or 0
        else:
            named = [
                full_name(blob)
                for blob in (outputs if isinstance(outputs, list | tuple) else [outputs])
            ]
            count = len(named)
        operator = checked_call(kind, args, len(asked), count)

        types = self.types
        sources = tuple([name if name in types else self._outside(name) for name in asked])
        targets = [name if name in types else self._canonical(name) for name in named]
        if not named:
            targets = [self._fresh(kind, i) for i in range(operator.n_outputs)]
        completed = operator.complete_outputs(sources, targets)
        written = tuple([name or self._fresh(kind, i) for i, name in enumerate(completed)])
        via = () if sources == asked else asked
        op = Op(kind, sources, written, operator.args, call_site(), False, None, b"", via)
        self._append(op)
        if len(targets) == 1:
            return BlobReference(written[0], self)
        return tuple([BlobReference(name, self) for name in written[: len(targets)]])

    def _append(self, op: Op) -> None:
        types, blobs = self.types, self.registry.blobs if self.registry is not None else {}
        results = infer_op(
            op, tuple([types.get(name) or self._declared(name) for name in op.inputs])
        )
        if len(op.outputs) > 1 and len(set(op.outputs)) < len(op.outputs):
            raise ParamregError(f"{op}: two outputs have the same name.")
        for name, result in zip(op.outputs, results):
            if name not in types and name in blobs and not blobs[name].type.admits(result):
                raise ShapeError(
                    f"{op} would write {result} to the parameter {name!r}, which is "
                    f"{blobs[name].type}."
                )
        for name, asked in zip(op.inputs, op.via or op.inputs):
            if name not in types:
                if name in blobs:
                    self.requested[asked] = None
                else:
                    types[name] = self.input_types[name] = UNKNOWN
        for name, result in zip(op.outputs, results):
            if name not in types and name in blobs:
                if name not in op.inputs:
                    self.requested[name] = None
            else:
                types[name] = result
        self._ops.append(op)
        self._typed += 1

    def _canonical(self, name: str) -> str:
        return name if self.registry is None else self.registry.canonical(name)

    def _declared(self, name: str) -> TensorType:
        return UNKNOWN if self.registry is None else self.registry.blobs[name].type

    def _outside(self, name: str) -> str:
        """The canonical name of an input that no operator here has made."""
        if self.registry is None or name in self.registry:
            return self._canonical(name)
        hint = did_you_mean(name, [*self.types, *self.requested])
        if name.removeprefix(current_scope()) in self.types:
            hint += " A plain string is taken inside the current scope; pass the reference."
        hint = hint or " Declare it with model.input()."
        raise UnknownNameError(f"{self.name!r} has no blob {name!r}.{hint}")

    def _fresh(self, kind: str, position: int) -> str:
        base = f"{current_scope()}{kind}_{len(self._ops)}"
        return self.unused_name(f"{base}_{position}" if position else base)

    def unused_name(self, base: str) -> str:
        """`base`, numbered if the net or its registry already has such a blob."""
        return fresh_name(base, self.types, () if self.registry is None else self.registry)

    def input(self, name: str, shape: Any, dtype: Any = "float32") -> BlobReference:
        """Declare a blob that is fed. `None` is a free dimension, or in place of `shape` any."""
        name = full_name(name)
        dims = None if shape is None else as_shape(shape, free=True)
        declared = TensorType(dims, None if dtype is None else as_dtype(dtype))
        if self.input_types.get(name) != declared:
            if self.unused_name(name) != name:
                what = (
                    "an input, " + str(self.input_types[name])
                    if name in self.input_types
                    else "a blob"
                )
                raise ShapeError(f"Cannot declare the input {name!r}: it already is {what}.")
            self.types[name] = self.input_types[name] = declared
        return BlobReference(name, self)

    def constant(self, value: Any, dtype: DType | str | None = None) -> BlobReference:
        """A blob that holds `value`. Python numbers become float32 unless `dtype` is given."""
        if dtype is None and not hasattr(value, "dtype"):
            dtype = FLOAT32
        array = convert(
            value, TensorType(None, None if dtype is None else as_dtype(dtype)), "constant"
        )
        name, site = self._fresh("Constant", 0), call_site()
        for op in given_ops(name, array.copy(), self._fresh("Constant", 1)):
            self._append(op._replace(site=site))
        return BlobReference(name, self)

    @property
    def types(self) -> dict[str, TensorType]:
        """The current type of every input and activation."""
        if self._typed < len(self._ops):
            persistent = self.persistent()
            found = infer_blobs(self._ops[self._typed :], persistent | self._types, strict=False)
            self._types = {name: kind for name, kind in found.items() if name not in persistent}
            self._typed = len(self._ops)
        return self._types

    def type_of(self, blob: str) -> TensorType:
        """The shape and dtype of a blob, by its full name."""
        return self.types.get(blob) or self._declared(self._outside(blob))

    def holds_parameter(self, blob: str) -> bool:
        """Whether this name means a registered blob here."""
        return blob not in self.types and self.registry is not None and blob in self.registry

    def persistent(self) -> dict[str, TensorType]:
        """The registered blobs that it uses, by canonical name."""
        if self.registry is None:
            return {}
        return {p.name: p.type for p in map(self.registry.__getitem__, self.requested)}

    def transaction(self) -> Transaction:
        """A `with` block that leaves the net and its registry as they were if it fails."""
        return Transaction(self)

    def extend(self, ops: Iterable[Op]) -> None:
        """Append operators that the library made or read. Their types are inferred on demand."""
        self._ops.extend(ops)
        for name in self.input_types.keys() - self._types.keys():
            self._types[name] = self.input_types[name]

    def truncate(self, length: int) -> None:
        """Drop the operators after the first `length`."""
        del self._ops[length:]
        self._types, self._typed, self._snapshot = dict(self.input_types), 0, None

    def __len__(self) -> int:
        return len(self._ops)

    def __bool__(self) -> bool:
        return True

    def derive(self, name: str, ops: Iterable[Op], outputs: Sequence[str] = ()) -> "Net":
        """A new net on the same registry and inputs, with other operators."""
        net = Net(name, registry=self.registry)
        net.header = replace(self.header, name=name, outputs=tuple(outputs))
        net.input_types = dict(self.input_types)
        net.extend(ops)
        if self.registry is not None:
            used = [*outputs]
            for op in net._ops:
                used += (*(op.via or op.inputs), *(n for n in op.outputs if n not in op.inputs))
            net.requested = dict.fromkeys(filter(self.holds_parameter, used))
        return net

    def graph(self) -> Graph:
        """The net as it is now. The same object comes back until something changes."""
        self._follow_ties()
        state = (len(self._ops), len(self.input_types), self.frozen, self.header)
        if self._snapshot is None or self._snapshot[0] != state:
            ops: Sequence[Op] = self._ops
            if self.frozen:
                ops = partial.hold_still(ops, set(map(self._canonical, self.frozen)), self.types)
            graph = replace(self.header, ops=tuple(ops))
            self._snapshot = state, graph
        return self._snapshot[1]

    def _follow_ties(self) -> None:
        """Point each operator at what its inputs mean after `tie` and `untie`."""
        if self.registry is None or self._ties_seen == len(self.registry.tie_changes):
            return
        self._ties_seen, self._snapshot = len(self.registry.tie_changes), None
        for index, op in enumerate(self._ops):
            asked = op.via or op.inputs
            now = tuple(self._canonical(n) if n in self.requested else n for n in asked)
            moved = dict(zip(op.inputs, now))
            outputs = [
                moved.get(n) or (self._canonical(n) if n in self.requested else n)
                for n in op.outputs
            ]
            via = () if now == asked else asked
            self._ops[index] = op._replace(inputs=now, outputs=tuple(outputs), via=via)

    def versions(self) -> Versions:
        """Which write each read of `graph()` sees."""
        ops = self.graph().ops
        if self._versions is None or self._versions.ops is not ops:
            self._versions = Versions(ops)
        return self._versions

    def clone_partial(
        self, name: str, inputs: Blobs | Mapping[str, str], outputs: Blobs
    ) -> tuple["Net", list[BlobReference]]:
        """A net of just the operators between `inputs` and `outputs`, and its outputs.

        `inputs` lists blobs, or maps them to the names that replace them. The clone's own blobs
        are prefixed with `name`, so running it changes nothing of this net.
        """
        sources = as_names(inputs)
        targets = as_names(inputs.values()) if isinstance(inputs, Mapping) else sources
        versions = self.versions()
        sources, wanted = (
            [n if n in versions.final else self._canonical(n) for n in names]
            for names in (sources, as_names(outputs))
        )
        ops, results = partial.clone_partial(versions, name, dict(zip(sources, targets)), wanted)
        clone = Net(name, registry=self.registry)
        clone.header = Graph(name, outputs=tuple(results), seed=self.header.seed)
        stands_for = dict(zip(targets, sources))
        for blob in Versions(ops).external | dict.fromkeys(set(results) & set(targets)):
            if self.holds_parameter(blob):
                clone.requested[blob] = None
            else:
                source = stands_for.get(blob, blob)
                clone.input_types[blob] = self.input_types.get(source) or self.type_of(source)
        if not clone.requested:
            clone.registry = None
        clone.extend(ops)
        return clone, [BlobReference(result, clone) for result in results]

    def exported(self) -> tuple[Graph, Any]:
        """The graph as files hold it, with its inputs listed, and its `Manifest` if it has one."""
        graph, persistent = self.graph(), self.persistent()
        read = dict.fromkeys(
            [
                *self.versions().external,
                *(n for n in graph.outputs if n not in self.versions().final),
            ]
        )
        data = [name for name in self.input_types if name in read]
        inputs = (*data, *(name for name in read if name not in self.input_types))
        if self.registry is None and set(inputs) <= set(graph.inputs):
            inputs = graph.inputs  # As the file that it came from listed them.
        graph = replace(graph, ops=tuple(map(with_exact_values, graph.ops)), inputs=inputs)
        if self.registry is None:
            return graph, None
        types = {name: self.input_types[name] for name in data}
        return graph, manifest.describe(self.registry, persistent, types, graph.ops, self.frozen)

    def to_proto(self) -> Any:
        """The net as a Caffe2 `NetDef`. Its parameters' tags and ties travel in an argument."""
        graph, described = self.exported()
        if described is not None:
            graph = replace(
                graph, args={**graph.args, manifest.ARGUMENT: described.SerializeToString()}
            )
        return graph_to_proto(graph)

    @staticmethod
    def from_proto(proto: Any) -> "Net":
        """The net of a `NetDef`, ours or real Caffe2's, or of its bytes.

        It belongs to no registry: a workspace runs it on the parameters that it names.
        """
        graph = graph_from_proto(schema.as_net_def(proto))
        described = manifest.read(graph)
        net = Net(graph.name)
        net.header = replace(graph, ops=())
        names = [*graph.inputs, *Versions(graph.ops).external]
        net.input_types = dict.fromkeys(names, UNKNOWN)
        if described is not None:
            known = manifest.types(described)
            net.input_types.update((name, known[name]) for name in names if name in known)
        net.extend(graph.ops)
        return net
