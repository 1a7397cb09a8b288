"""What a net holds while it is built: operators, the types of its blobs, and its parameters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from paramreg.errors import ParamregError, ShapeError, UnknownNameError, did_you_mean
from paramreg.graph import UNKNOWN, Graph, Op, TensorType, Versions, fresh_name
from paramreg.graph.versions import read_from_outside
from paramreg.model import manifest
from paramreg.model.usage import Usage
from paramreg.ops.control.captures import READS, WRITES, without_captures
from paramreg.ops.control.subnets import rewritten
from paramreg.ops.fills.given import with_exact_values
from paramreg.passes import derived, partial
from paramreg.passes.shapes import infer_blobs, infer_op
from paramreg.registry import Registry, current_scope
from paramreg.registry.registry import attached


class GraphSnapshot(NamedTuple):
    """A builder's net, as long as the builder is in this `state`."""

    state: object
    #: As it was written, and with views and reparameterizations turned into operators.
    written: Graph
    lowered: Graph


class NetBuilder:
    """The inside of a `Net`. All names here are full names."""

    def __init__(self, name: str, registry: Registry | None, outputs: tuple[str, ...] = ()) -> None:
        self.registry = registry
        self.usage = Usage() if registry is None else attached(registry, Usage)
        #: Everything of the graph but its operators and inputs.
        self.header = Graph(name, (), (), outputs)
        self.input_types: dict[str, TensorType] = {}
        #: The registered blobs that it uses, under the names that they were requested by.
        self.requested: dict[str, None] = {}
        #: Names of the parameters that get no gradient and that no operator writes.
        self.frozen: frozenset[str] = frozenset()
        #: The builder of the model's own net, which this one is or was derived from.
        self.root = self
        #: What else a failed `transaction` takes its additions back from.
        self.companions: tuple[dict[str, Any], ...] = ()
        self._in_branches: dict[str, None] = {}  # The blobs of branches that have ended.
        self._ops: list[Op] = []
        self._is_behind = False  # Whether ties have changed since `_ops` was written.
        self._types: dict[str, TensorType] = {}
        self._typed = 0  # How many operators `_types` covers.
        self._snapshot: GraphSnapshot | None = None
        self._versions: Versions | None = None
        with self._locked():
            self.usage.builders[self] = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.usage.builders[self] = None

    def _locked(self) -> Any:
        return nullcontext() if self.registry is None else self.registry.lock

    @property
    def ops(self) -> list[Op]:
        """The operators as they were added, each reading what its names mean now."""
        if self._is_behind:
            self._ops, self._is_behind = self._followed(), False
        return self._ops

    @property
    def types(self) -> dict[str, TensorType]:
        """The current type of every input and activation."""
        if self._typed < len(self._ops):
            ops, known = self.ops[self._typed :], self._parameter_types()
            found = infer_blobs(ops, known | self._types, strict=False)
            self._types = {name: kind for name, kind in found.items() if name not in known}
            self._typed += len(ops)
        return self._types

    def type_of(self, blob: str) -> TensorType:
        """The shape and dtype of a blob."""
        known, registry = self.types.get(blob), self.registry
        if known is not None or registry is None:
            return known or UNKNOWN
        return registry.blobs[registry.names.get(blob) or self.outside(blob)].type_as(blob)

    def canonical(self, name: str) -> str:
        """The canonical name for an alias; any other name as it is."""
        return name if self.registry is None else self.registry.canonical(name)

    def meaning(self, name: str) -> str:
        """The name by which operators read a blob: as `canonical`, but a view keeps its own."""
        meant = name if self.registry is None else self.registry.meaning(name)
        return meant if isinstance(meant, str) else name

    def outside(self, name: str) -> str:
        """The `meaning` of an input that no operator here has made."""
        if name in self._in_branches and not self.holds_parameter(name):
            raise UnknownNameError(
                f"The blob {str(name)!r} exists only inside its branch of a cond. Return it from "
                "both branches, or compute it before them."
            )
        if self.registry is None or name in self.registry.names:
            return self.meaning(name)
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
        return self.registry is not None and blob in self.registry.names and blob not in self.types

    def registered(self) -> Iterable[str]:
        """The canonical names of the registered blobs that it uses, each before its adapters."""
        if self.registry is None:
            return ()
        blobs = self.registry.blobs
        used = dict.fromkeys(filter(None, map(self.registry.names.get, list(self.requested))))
        if not any(blobs[name].reparameterization for name in used):
            return used
        return dict.fromkeys(own for name in used for own in (name, *blobs[name].adapters))

    def stored_types(self) -> dict[str, TensorType]:
        """The types of those blobs."""
        if self.registry is None:
            return {}
        return {name: self.registry.blobs[name].type for name in self.registered()}

    def _parameter_types(self) -> dict[str, TensorType]:
        types = self.stored_types()
        for parameter in [self.registry.blobs[name] for name in types] if self.registry else ():
            types.update((alias, parameter.type_as(alias)) for alias in parameter.views)
        return types

    def is_derived(self) -> bool:
        """Whether one of its parameters has a view or a reparameterization."""
        used = map(self.registry.blobs.__getitem__, self.registered()) if self.registry else ()
        return any(parameter.views or parameter.reparameterization for parameter in used)

    def frozen_parameters(self) -> set[str]:
        """The canonical names of the frozen parameters."""
        return set(map(self.canonical, self.frozen))

    def unused_name(self, base: str) -> str:
        """`base`, numbered if the net or its registry already has such a blob."""
        registered = () if self.registry is None else self.registry.names
        return fresh_name(base, self.types, registered, self._in_branches)

    def fresh(self, kind: str, position: int) -> str:
        """An unused name for an output of the next operator, in the current scope."""
        ending = f"_{position}" if position else ""
        return self.unused_name(f"{current_scope()}{kind}_{len(self._ops)}{ending}")

    def declare_input(self, name: str, kind: TensorType) -> None:
        """Add a blob that is fed."""
        self._types[name] = self.input_types[name] = kind

    def append(self, op: Op) -> None:
        """Add an operator, if it passes its shape rule."""
        types, ops, inputs, outputs = self.types, self.ops, op.inputs, op.outputs
        results = infer_op(op, tuple([types.get(name) or self.type_of(name) for name in inputs]))
        if len(outputs) > 1 and len(set(outputs)) < len(outputs) and READS not in op.args:
            raise ParamregError(f"{op}: two outputs have the same name.")
        stored = list(filter(self.holds_parameter, outputs))
        for name in stored:
            self._check_write(op, name, results[outputs.index(name)])
        for name, asked in zip(inputs, op.via or inputs):
            if name not in types and self.registry is None:
                self.declare_input(name, UNKNOWN)
            elif name not in types:
                self.requested[asked] = None
        for name, result in zip(outputs, results):
            if name not in stored:
                types[name] = result
            elif name not in inputs:
                self.requested[name] = None
        ops.append(op)
        self._typed += 1

    def _check_write(self, op: Op, name: str, result: TensorType) -> None:
        assert self.registry is not None
        parameter = self.registry[name]
        if name in parameter.views:
            raise ParamregError(
                f"{op} would write to {name!r}, which is {parameter.views[name]}. Operators only "
                f"read views: write to {parameter.name!r}."
            )
        if not parameter.type.admits(result):
            raise ShapeError(
                f"{op} would write {result} to the parameter {name!r}, which is {parameter.type}."
            )

    def extend(self, ops: Iterable[Op]) -> None:
        """Add operators that the library made or read. Their types are inferred on demand."""
        self.ops.extend(ops)

    def truncate(self, length: int) -> None:
        """Drop the operators after the first `length`."""
        self._ops = self._ops[:length]
        self._types, self._typed, self._snapshot = dict(self.input_types), 0, None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If the block fails, drop what it added here, to the registry and to `companions`."""
        tables: tuple[dict[str, Any], ...] = (
            self.requested,
            self.input_types,
            self._in_branches,
            *self.companions,
        )
        length, sizes = len(self._ops), [len(table) for table in tables]
        try:
            with nullcontext() if self.registry is None else self.registry.transaction():
                yield
        except BaseException:
            for table, size in zip(tables, sizes):
                while len(table) > size:
                    table.popitem()
            self.truncate(length)
            raise

    @contextmanager
    def branch(self) -> Iterator[list[Op]]:
        """Move the operators that the block adds to a list. Their blobs end with the block."""
        start, outer, ops = len(self._ops), dict(self.types), list[Op]()
        yield ops
        ops += self.ops[start:]
        self._in_branches |= dict.fromkeys(
            self.types.keys() - outer.keys() - self.input_types.keys()
        )
        self._ops, self._types = self._ops[:start], self.input_types | outer
        self._typed, self._snapshot = start, None

    def derive(self, name: str, ops: Iterable[Op], outputs: Sequence[str] = ()) -> "NetBuilder":
        """A builder on the same registry and inputs, with other operators."""
        builder = NetBuilder(name, self.registry)
        builder.header, builder.root = (
            replace(self.header, name=name, outputs=tuple(outputs)),
            self.root,
        )
        builder.refill(self, ops)
        return builder

    def copy(self) -> "NetBuilder":
        """A builder with the same net, which later additions to this one do not reach."""
        twin = NetBuilder(self.header.name, self.registry)
        twin.header, twin.root, twin.frozen = self.header, self.root, self.frozen
        twin.input_types, twin.requested = dict(self.input_types), dict(self.requested)
        twin._types, twin._ops, twin._typed = dict(self.types), list(self.ops), self._typed
        return twin

    def refill(self, model: "NetBuilder", ops: Iterable[Op]) -> None:
        """Hold `ops` and no others, on the inputs of `model`."""
        self.input_types = dict(model.input_types)
        self.truncate(0)
        self._ops, self._is_behind = list(ops), False
        if self.registry is not None:
            used = [*self.header.outputs]
            for op in self._ops:
                used += op.via or op.inputs
                used += op.outputs
            registered = filter(self.registry.names.__contains__, dict.fromkeys(used))
            self.requested = dict.fromkeys(name for name in registered if name not in model.types)

    def graph(self, *, lowered: bool = True) -> Graph:
        """The net as it runs now. The same object comes back until something changes.

        Unless `lowered`, operators still read views and reparameterized weights by their names.
        """
        snapshot, state = (
            self._snapshot,
            (len(self._ops), self.frozen, self.header, len(self.input_types)),
        )
        if snapshot is None or snapshot.state != state:
            with self._locked():
                ops: Sequence[Op] = self.ops[: state[0]]
                if self.frozen:
                    ops = partial.hold_still(ops, self.frozen_parameters(), self.types)
                written = final = self.header.holding(tuple(ops))
                if self.is_derived():
                    final = self.header.holding(tuple(self.lowered(ops)))
                snapshot = self._snapshot = GraphSnapshot(state, written, final)
        return snapshot.lowered if lowered else snapshot.written

    def lowered(self, ops: Sequence[Op], *, factored: bool = True) -> Sequence[Op]:
        """Some of its operators, with views and reparameterizations turned into operators."""
        if self.registry is None or not self.is_derived():
            return ops
        used = [self.registry.blobs[name] for name in self.registered()]
        return derived.lowered(ops, used, factored=factored)

    def versions(self, *, lowered: bool = True) -> Versions:
        """Which write each read of `graph()` sees."""
        ops, versions = self.graph(lowered=lowered).ops, self._versions
        if versions is None or versions.ops is not ops:
            versions = self._versions = Versions(ops)
        return versions

    def exported(self) -> tuple[Graph, bytes | None]:
        """The graph as files hold it, data inputs first, and its encoded `Manifest` or None."""
        graph = self.graph(lowered=False)
        is_forward = not any(op.is_gradient for op in graph.ops)
        is_plain = graph is self.graph()
        ops = graph.ops if is_plain else self.lowered(graph.ops, factored=not is_forward)
        read = read_from_outside(ops, graph.outputs)
        data = {name: kind for name, kind in self.input_types.items() if name in read}
        inputs = (*data, *[name for name in read if name not in data])
        if self.registry is None and set(inputs) <= set(graph.inputs):
            inputs = graph.inputs  # As the file that it came from listed them.
        ops = tuple(without_captures(_with_exact_values(ops), graph.outputs))
        graph = graph.holding(ops, inputs)
        if self.registry is None:
            return graph, None
        blobs = map(self.registry.blobs.__getitem__, self.registered())
        return graph, manifest.describe(self.registry, blobs, data, ops, self.frozen)

    def fall_behind(self) -> Callable[[], None]:
        """Note that the parameters are changing. Gives what to call if that is taken back."""
        ops = self._ops

        def restart() -> None:
            self._ops, self._is_behind = ops, True
            self._types, self._typed, self._snapshot = dict(self.input_types), 0, None

        restart()
        return restart

    def follow(self) -> Callable[[], None] | None:
        """Prepare what more the net needs after a change. Gives what to call once all nets can."""
        return None

    def require_runnable(self) -> None:
        """Refuse to run, if a change has left the net without its purpose."""

    def require_fit(self) -> None:
        """Name an operator that does not fit the parameters as they are now."""
        infer_blobs(self.ops, self._parameter_types() | self.input_types)

    def require_no_written_view(self) -> None:
        """Name an operator whose output has become a view."""
        for op in self.ops:
            for name in filter(self.holds_parameter, op.outputs):
                self._check_write(op, name, UNKNOWN)

    def _followed(self) -> list[Op]:
        def meaning(name: str) -> str:
            return self.meaning(name) if name in self.requested else name

        ops = []
        for op in self._ops:
            if op.reads_stored or any(derived.MARK in name for name in op.inputs):
                ops.append(op)  # It is lowered, and what it reads cannot change.
                continue
            asked = op.via or op.inputs
            inputs = tuple(map(meaning, asked))
            moved = dict(zip(op.inputs, inputs))
            outputs = tuple([moved.get(name) or meaning(name) for name in op.outputs])
            if READS in op.args:  # It may read and write one parameter under several names.
                moved = dict(zip(op.args[READS], inputs))
                outputs = (
                    *map(moved.get, op.args[WRITES], outputs),
                    *outputs[len(op.args[WRITES]) :],
                )
            ops.append(
                op._replace(inputs=inputs, outputs=outputs, via=() if inputs == asked else asked)
            )
        return derived.with_fitting_zero_biases(ops, self._parameter_types())


def _with_exact_values(ops: Iterable[Op]) -> list[Op]:
    return [rewritten(with_exact_values(op), _with_exact_values) if op.args else op for op in ops]
