"""Nets as pydot graphs. pydot is needed only here, and Graphviz only to render them."""

import importlib
import json
from collections.abc import Callable
from typing import Any, TypeAlias

from paramreg.caffe2.errors import out_of_scope
from paramreg.caffe2.python import core
from paramreg.checkpoints import files
from paramreg.errors import ParamregError
from paramreg.proto.convert import graph_to_proto

OP_STYLE = {"shape": "box", "color": "#0F9D58", "style": "filled", "fontcolor": "#FFFFFF"}
BLOB_STYLE = {"shape": "octagon"}

_Producer: TypeAlias = Callable[..., Any]


def _pydot() -> Any:
    try:
        return importlib.import_module("pydot")
    except ImportError:
        raise ParamregError("net_drawer needs pydot. Run 'pip install pydot'.") from None


def _quoted(text: str) -> str:
    """A DOT string in which every character stands for itself."""
    return json.dumps(text, ensure_ascii=False)


def _operators(operators_or_net: Any, name: str | None) -> tuple[list[Any], str]:
    if isinstance(operators_or_net, core.Net):
        operators_or_net = graph_to_proto(operators_or_net.graph())
    if hasattr(operators_or_net, "op"):
        return list(operators_or_net.op), name or operators_or_net.name or "unnamed"
    return list(operators_or_net), name or "unnamed"


def GetOpNodeProducer(append_output: bool, **kwargs: Any) -> _Producer:
    """A function from an operator and its place to a node with the attributes `kwargs`."""

    def produce(op: Any, op_id: int) -> Any:
        title = f"{op.name}/{op.type}" if op.name else op.type
        lines = [f"{title} (op#{op_id})", *(op.output if append_output else ())]
        return _pydot().Node(_quoted("\n".join(lines)), **kwargs)

    return produce


def GetBlobNodeProducer(**kwargs: Any) -> _Producer:
    """A function from a quoted name and label to a node with the attributes `kwargs`."""
    return lambda node_name, label: _pydot().Node(node_name, label=label, **kwargs)


def GetPydotGraph(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    op_node_producer: _Producer | None = None,
    blob_node_producer: _Producer | None = None,
) -> Any:
    """A graph with a node for each operator and for each version of a blob."""
    pydot = _pydot()
    ops, name = _operators(operators_or_net, name)
    op_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    blob_node = blob_node_producer or GetBlobNodeProducer(**BLOB_STYLE)
    graph = pydot.Dot(_quoted(name), rankdir=rankdir)
    versions: dict[str, list[Any]] = {}

    def new_version(blob: str) -> Any:
        nodes = versions.setdefault(blob, [])
        nodes.append(blob_node(_quoted(f"{blob}#{len(nodes)}"), label=_quoted(blob)))
        graph.add_node(nodes[-1])
        return nodes[-1]

    for place, op in enumerate(ops):
        node = op_node(op, place)
        graph.add_node(node)
        for blob in op.input:
            source = versions[blob][-1] if blob in versions else new_version(blob)
            graph.add_edge(pydot.Edge(source, node))
        for blob in op.output:
            graph.add_edge(pydot.Edge(node, new_version(blob)))
    return graph


def GetPydotGraphMinimal(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    minimal_dependency: bool = False,
    op_node_producer: _Producer | None = None,
) -> Any:
    """A graph of the operators alone. `minimal_dependency` drops edges that others imply."""
    pydot = _pydot()
    ops, name = _operators(operators_or_net, name)
    op_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    graph = pydot.Dot(_quoted(name), rankdir=rankdir)
    nodes = [op_node(op, place) for place, op in enumerate(ops)]
    writers: dict[str, int] = {}
    ancestors: list[set[int]] = []
    for place, op in enumerate(ops):
        graph.add_node(nodes[place])
        parents = [writers[blob] for blob in op.input if blob in writers]
        if minimal_dependency:
            implied = {older for parent in parents for older in ancestors[parent]}
            ancestors.append(implied.union(parents))
            parents = [parent for parent in dict.fromkeys(parents) if parent not in implied]
        for parent in parents:
            graph.add_edge(pydot.Edge(nodes[parent], nodes[place]))
        writers.update(dict.fromkeys(op.output, place))
    return graph


def GetGraphInJson(operators_or_net: Any, output_filepath: files.PathLike) -> None:
    """Write the nodes and edges of `GetPydotGraph` as JSON."""
    nodes: list[dict[str, Any]] = []
    edges, latest = [], {}

    def add(label: str, kind: str, **more: int) -> int:
        nodes.append({"id": len(nodes), "label": label, **more, "type": kind})
        return len(nodes) - 1

    for place, op in enumerate(_operators(operators_or_net, None)[0]):
        node = add(f"{op.name}/{op.type}" if op.name else op.type, "op", op_id=place)
        for blob in op.input:
            if blob not in latest:
                latest[blob] = add(blob, "blob")
            edges.append({"source": latest[blob], "target": node})
        for blob in op.output:
            latest[blob] = add(blob, "blob")
            edges.append({"source": node, "target": latest[blob]})
    with files.replacing(output_filepath) as file:
        file.write(json.dumps({"nodes": nodes, "edges": edges}).encode())


def GetGraphPngSafe(func: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    """The PNG of the graph that `func` returns."""
    graph = func(*args, **kwargs)
    try:
        return bytes(graph.create_png())
    except OSError as error:
        raise ParamregError(f"Drawing a net needs Graphviz: {error}") from None


def GetPlanGraph(plan_def: Any, name: str | None = None, rankdir: str = "TB") -> Any:
    """Refuses: plans are out of scope."""
    raise out_of_scope("net_drawer.GetPlanGraph", "plans and tasks")
