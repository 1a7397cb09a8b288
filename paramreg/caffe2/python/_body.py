"""The content of a net: immutable operators at first, and a `NetDef` once that is handed out."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from paramreg.caffe2.python._operators import Settings
from paramreg.errors import call_site
from paramreg.graph import Graph, Op, Versions
from paramreg.graph.oplist import OpList
from paramreg.graph.versions import written_by
from paramreg.proto import convert


class Body:
    """Keeps one source of truth for a net, and what can be derived from it."""

    def __init__(self, graph: Graph) -> None:
        #: The message that is the net, or None while `_ops` is.
        self.proto: Any = None
        #: With a message, the operators as last seen; they remember their source lines.
        self._ops = OpList(graph.ops)
        self._inputs, self._outputs = list(graph.inputs), list(graph.outputs)
        self._graph = graph
        self._serialized: bytes | None = None
        self._versions: Versions | None = None
        self._defined: dict[str, None] | None = None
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

    def hand_out(self) -> Any:
        """The `NetDef`, which the caller may edit now or later."""
        if self.proto is None:
            inputs, outputs = tuple(self._inputs), tuple(self._outputs)
            header = replace(self._graph, ops=(), inputs=inputs, outputs=outputs)
            proto = convert.graph_to_proto(header)
            convert.append_ops(proto, self._ops)
            self.proto = proto
        self._defined = None
        return self.proto

    def graph(self) -> Graph:
        """The net as it is now."""
        graph = self._graph
        if self.proto is not None:
            serialized = self.proto.SerializeToString()
            if serialized != self._serialized:
                graph = convert.graph_from_proto(self.proto)
                ops = _with_sites(graph.ops, self._ops.read())
                self._ops = OpList(ops)
                self._graph, self._serialized = replace(graph, ops=tuple(ops)), serialized
        elif (len(graph.ops), len(graph.inputs), len(graph.outputs)) != (
            self._ops.count,
            len(self._inputs),
            len(self._outputs),
        ):  # These lists only grow.
            blobs = tuple(self.inputs), tuple(self.outputs)
            self._graph = Graph(
                graph.name, tuple(self._ops.read()), *blobs, graph.args, graph.seed, graph.rest
            )
        return self._graph

    def versions(self) -> Versions:
        """The blob versions of `graph()`."""
        ops = self.graph().ops
        if self._versions is None or self._versions.ops is not ops:
            self._versions = Versions(ops)
        return self._versions

    def defined(self) -> dict[str, None]:
        """The external inputs and every written blob: a dict, which the collector passes over."""
        proto = self.proto
        if self._defined is None or (proto is not None and len(proto.op) != self._op_count):
            written: Iterable[str]
            if proto is None:
                written = written_by(self._ops.read())
            else:
                written = [name for op in proto.op for name in op.output]
                self._op_count = len(proto.op)
            self._defined = dict.fromkeys([*self.inputs, *written])
        return self._defined

    def add(self, kind: str, inputs: Sequence[str], outputs: Sequence[str], how: Settings) -> None:
        """Append an operator. What it reads and nothing defines becomes an external input."""
        defined = self._defined
        if defined is None or self.proto is not None:
            defined = self.defined()
        self._ops.add(kind, inputs, outputs, how.args, call_site(), False, how.seed, how.rest)
        if self.proto is not None:
            convert.append_ops(self.proto, self._ops.read()[-1:])
            self._op_count += 1
        for name in inputs:
            if name not in defined:
                defined[name] = None
                self.inputs.append(name)
        for name in outputs:
            defined[name] = None

    def extend(self, ops: Sequence[Op]) -> None:
        """Append operators, declaring no inputs."""
        if self.proto is not None:
            convert.append_ops(self.proto, ops)
        self._ops.extend(ops)
        self._defined = None

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Take back what the block appended, if it fails."""
        ops, inputs, graph = len(self.graph().ops), len(self.inputs), self._graph
        try:
            yield
        except Exception:
            self._ops.truncate(ops)
            del self.inputs[inputs:]
            if self.proto is not None:
                del self.proto.op[ops:]
            self._graph, self._serialized, self._defined = graph, None, None
            raise

    def insert(self, ops: Iterable[tuple[int, Op]]) -> None:
        """Insert operators so that they end up at the given, ascending places."""
        listed = self._ops.read()
        for place, op in ops:
            listed.insert(place, op)
            if self.proto is not None:
                self.proto.op.insert(place, convert.graph_to_proto(Graph("", (op,))).op[0])
        self._ops, self._defined = OpList(listed), None


def _with_sites(ops: Sequence[Op], earlier: Iterable[Op]) -> list[Op]:
    sites = {op[:3]: op.site for op in earlier}
    return [Op(*op[:4], sites.get(op[:3]), *op[5:]) for op in ops] if sites else list(ops)
