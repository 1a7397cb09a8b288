"""The nets that operators hold in their arguments."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from paramreg.errors import FormatError, ParamregError
from paramreg.graph import Graph, Op
from paramreg.ops.base import OPERATORS, Operator, bind
from paramreg.proto import schema
from paramreg.proto.convert import graph_from_proto

if TYPE_CHECKING:
    from paramreg.runtime.steps import StepNet


def as_graph(net: Any) -> Graph:
    """A net that an argument holds: nested or, in old files, as text."""
    return net if isinstance(net, Graph) else _parsed(net)


@functools.lru_cache(16)
def _parsed(text: Any) -> Graph:
    from google.protobuf import text_format

    if not isinstance(text, str | bytes):
        raise ParamregError(f"'step_net' must be a net, not {repr(text)[:60]}")
    try:
        return graph_from_proto(text_format.Parse(text, schema.NetDef(), allow_unknown_field=True))
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"'step_net' is not a net in text form: {error}") from None


def role_of(op: Op, position: int) -> str:
    """The role of a node's input. A recurrent node's inputs have theirs in its step net."""
    uses = [(op, position)]
    if "step_net" in op.args:
        name, inner = op.inputs[position], as_graph(op.args["step_net"]).ops
        uses = [(node, node.inputs.index(name)) for node in inner if name in node.inputs]
    roles = (OPERATORS.get(node.type, Operator).role(place) for node, place in uses)
    return next(filter(None, roles), "")


def in_test_mode(graph: Graph) -> Graph:
    """A nested net as it runs outside training."""
    ops = tuple(bind(op).for_testing(op) if op.type in OPERATORS else op for op in graph.ops)
    return replace(graph, ops=ops)


def compiled(graph: Graph, linked: Collection[str]) -> "StepNet":
    """A nested net, ready to run. This is the one place where operators call the engine."""
    from paramreg.runtime.steps import StepNet

    return StepNet(graph, linked)
