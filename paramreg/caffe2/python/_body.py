"""The operators and external blobs of a net, as a `Graph` and as a `NetDef`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from paramreg.graph import Graph, Op, Versions
from paramreg.ops.control.captures import with_captures
from paramreg.proto import convert


class Body:
    """A list of `Op` until the program asks for the `NetDef`, and from then on that message.

    Programs edit the message in place, at any time, so `graph` reads it again if it has changed.
    """

    def __init__(self, graph: Graph, proto: Any = None) -> None:
        self.proto = proto
        self._inputs, self._outputs = list(graph.inputs), list(graph.outputs)
        #: Beside a message, these serve only to remember the operators' source lines.
        self._ops = list(graph.ops)
        self._graph = graph
        self._serialized: bytes | None = None
        self._versions: tuple[Graph, Versions] | None = None
        self._defined: set[str] | None = None
        self._op_count = 0

    @property
    def name(self) -> str:
        """The net's name."""
        return self._graph.name if self.proto is None else str(self.proto.name)

    @property
    def inputs(self) -> Any:
        """The external inputs, to read or extend."""
        return self._inputs if self.proto is None else self.proto.external_input

    @property
    def outputs(self) -> Any:
        """The external outputs, to read or extend."""
        return self._outputs if self.proto is None else self.proto.external_output

    def to_proto(self) -> Any:
        """The `NetDef`, which the caller may edit now or later."""
        if self.proto is None:
            self.proto = convert.graph_to_proto(self.graph())
        self._defined = None
        return self.proto

    def graph(self) -> Graph:
        """The net as it is now."""
        graph = self._graph
        if self.proto is None:
            ops, inputs, outputs = self._ops, self._inputs, self._outputs  # They only grow.
            if len(ops) + len(inputs) + len(outputs) != _length(graph):
                graph = replace(graph, ops=tuple(ops), inputs=tuple(inputs), outputs=tuple(outputs))
        elif (serialized := self.proto.SerializeToString()) != self._serialized:
            graph = convert.graph_from_proto(self.proto)
            sites = {op[:3]: op.site for op in self._ops}
            self._ops = [op._replace(site=sites.get(op[:3])) for op in graph.ops]
            graph, self._serialized = replace(graph, ops=tuple(self._ops)), serialized
        self._graph = graph
        return graph

    def versions(self) -> Versions:
        """The blob versions of `graph()`, those that its nested nets share included."""
        graph = self.graph()
        if self._versions is None or self._versions[0] is not graph:
            self._versions = graph, Versions(with_captures(graph.ops))
        return self._versions[1]

    def defined(self) -> set[str]:
        """The external inputs and every written blob."""
        proto = self.proto
        if self._defined is None or (proto is not None and len(proto.op) != self._op_count):
            if proto is None:
                written = [name for op in self._ops for name in op.outputs]
            else:
                written = [name for op in proto.op for name in op.output]
                self._op_count = len(proto.op)
            self._defined = {*self.inputs, *written}
        return self._defined

    def made_by(self, blob: str) -> list[Op]:
        """The operators that make a blob from nothing, if any do. Quick for a recent one."""
        needed, found = {blob}, []
        for op in reversed(self._ops) if blob in self.defined() else ():
            if not needed.isdisjoint(op.outputs):
                found.append(op)
                needed = needed.difference(op.outputs).union(op.inputs)
                if not needed:
                    return found[::-1]
        return []

    def add(self, op: Op) -> None:
        """Append an operator. What it reads and nothing defines becomes an external input."""
        defined = self.defined()
        if self.proto is not None:
            convert.append_ops(self.proto, [op])
            self._op_count += 1
        self._ops.append(op)
        for name in op.inputs:
            if name not in defined:
                defined.add(name)
                self.inputs.append(name)
        defined.update(op.outputs)

    def extend(self, ops: Sequence[Op]) -> None:
        """Append operators, declaring no inputs."""
        if self.proto is not None:
            convert.append_ops(self.proto, ops)
        self._ops.extend(ops)
        self._defined = None

    def replace_ops(self, ops: Sequence[Op]) -> None:
        """Put other operators in the place of all, declaring no inputs."""
        if self.proto is not None:
            del self.proto.op[:]
        self._ops, self._graph, self._serialized = [], replace(self._graph, ops=()), None
        self.extend(ops)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Take back what the block appended, if it fails."""
        ops, inputs, graph = len(self.graph().ops), len(self.inputs), self._graph
        try:
            yield
        except Exception:
            del self._ops[ops:], self.inputs[inputs:]
            if self.proto is not None:
                del self.proto.op[ops:]
            self._graph, self._serialized, self._defined = graph, None, None
            raise

    def insert(self, place: int, op: Op) -> None:
        """Insert an operator, declaring no inputs."""
        if self.proto is not None:
            self.proto.op.insert(place, convert.op_to_proto(op))
        self._ops.insert(place, op)
        self._defined = None


def _length(graph: Graph) -> int:
    return len(graph.ops) + len(graph.inputs) + len(graph.outputs)
