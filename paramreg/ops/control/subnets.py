"""The nets that operators hold in their arguments."""

import functools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from paramreg.errors import FormatError, ParamregError
from paramreg.graph import Graph, Op
from paramreg.graph.versions import written_by
from paramreg.ops.base import OPERATORS, Operator, bind
from paramreg.ops.control.captures import LISTED, READS, WRITES, subnets
from paramreg.proto import schema
from paramreg.proto.convert import graph_from_proto

if TYPE_CHECKING:
    from paramreg.runtime.steps import StepNet, Subnet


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


def with_nested(ops: Iterable[Op]) -> Iterator[Op]:
    """Each operator, followed by those of the nets that it runs."""
    for op in ops:
        yield op
        for name, net in op.args.items():
            if isinstance(net, Graph) and name != "backward_step_net":
                yield from with_nested(net.ops)


def has_effects(op: Op) -> bool:
    """Whether an operator, or one that it runs, acts beyond its outputs."""
    ops = with_nested([op]) if READS in op.args else [op]
    return any(OPERATORS.get(one.type, Operator).has_effects for one in ops)


def uses_of(op: Op, position: int) -> list[tuple[Op, int]]:
    """The operators that work on a node's input, with its place among theirs.

    Those are in the node's nets if they read it, else the node itself.
    """
    name, nets = op.inputs[position], []
    if READS in op.args:
        name, nets = op.args[READS][position], list(subnets(op).values())
    elif "step_net" in op.args:
        nets = [as_graph(op.args["step_net"])]
    readers = [node for net in nets for node in net.ops if name in node.inputs]
    uses = [use for node in readers for use in uses_of(node, node.inputs.index(name))]
    return uses or [(op, position)]


def role_of(op: Op, position: int) -> str:
    """The role of a node's input, which may be the one that it has in a nested net."""
    roles = (OPERATORS.get(node.type, Operator).role(at) for node, at in uses_of(op, position))
    return next(filter(None, roles), "")


def blobs_in_roles(ops: Iterable[Op], roles: Container[str]) -> set[str]:
    """The blobs that some operator, or a net that it holds, takes in one of these roles."""
    return {name for op in ops for at, name in enumerate(op.inputs) if role_of(op, at) in roles}


def rewritten(op: Op, rewrite: Callable[[Sequence[Op]], Iterable[Op]]) -> Op:
    """An If or the like after `rewrite` of each of its nets, less the outputs that none writes."""
    if READS not in op.args:
        return op
    old = subnets(op)
    new = {name: net.holding(tuple(rewrite(net.ops))) for name, net in old.items()}
    before, after = (
        {n for net in nets.values() for n in written_by(net.ops)} for nets in (old, new)
    )
    op = op._replace(args={**op.args, **new})
    return op if op.type == "Do" else without_outputs(op, before - after)


def without_outputs(op: Op, dropped: Container[str]) -> Op:
    """An If or the like that keeps some blobs of its nets to itself."""
    writes, (n_inputs, n_outputs) = op.args[WRITES], op.args[LISTED]
    kept = [place for place, name in enumerate(writes) if name not in dropped]
    listed = n_inputs, sum(place < n_outputs for place in kept)
    args = {**op.args, WRITES: tuple(writes[place] for place in kept), LISTED: listed}
    outputs = (*(op.outputs[place] for place in kept), *op.outputs[len(writes) :])
    return op._replace(outputs=outputs, args=args)


def in_test_mode(ops: Sequence[Op]) -> tuple[Op, ...]:
    """The operators of a nested net as they run outside training."""
    return tuple(bind(op).for_testing(op) if op.type in OPERATORS else op for op in ops)


def compiled(graph: Graph, linked: Collection[str]) -> "StepNet":
    """A step net, ready to run. Only this file lets operators call the engine."""
    from paramreg.runtime.steps import StepNet

    return StepNet(graph, linked)


def compiled_subnet(graph: Graph) -> "Subnet":
    """A net of an If, While or Do, ready to run."""
    from paramreg.runtime.steps import Subnet

    return Subnet(graph)
