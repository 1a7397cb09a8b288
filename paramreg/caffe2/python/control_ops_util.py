"""Adding an If or a While to a net. Each body is a Do, which keeps its other blobs to itself."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from paramreg.caffe2.errors import require
from paramreg.caffe2.python import core
from paramreg.errors import listing
from paramreg.graph.versions import read_from_outside, written_by


def get_external_blob_names(
    net: core.Net, lexical_scope: Iterable[Any]
) -> tuple[set[str], set[str]]:
    """The blobs of `lexical_scope` that a net reads, and those that it writes."""
    graph, visible = net.graph(), set(map(str, lexical_scope))
    reads = {*read_from_outside(graph.ops)}
    hidden = sorted(reads - visible)
    require(not hidden, f"The net {net} reads {listing(hidden)}, which its outer blobs leave out.")
    return reads, visible.intersection(written_by(graph.ops))


class _Body(NamedTuple):
    """A net of one Do, with that operator's inputs and outputs. The last of each is its scope."""

    proto: Any
    inputs: list[core.BlobReference]
    outputs: list[core.BlobReference]


def _body(
    outer: core.Net, part: str, net: core.Net, reads: set[str], writes: set[str], **args: Any
) -> _Body:
    scope = outer.CreateScope([], outer.NextScopedBlob(f"{outer}/workspace_{part}"))
    names = sorted(reads) + sorted(writes)
    inner = list(dict.fromkeys(names))
    inputs, outputs = ([*map(core.BlobReference, sorted(some)), scope] for some in (reads, writes))
    places = [names.index(name) for name in inner]
    wrapper = core.Net(f"do_{part}_net")
    wrapper.Do(inputs, outputs, net=net.Proto(), inner_blobs=inner, outer_blobs_idx=places, **args)
    wrapper.AddExternalOutput(*outputs)
    return _Body(wrapper.Proto(), inputs, outputs)


def _add(net: core.Net, op_type: str, cond_blob: Any, bodies: dict[str, _Body]) -> None:
    inputs = dict.fromkeys(blob for body in bodies.values() for blob in body.inputs)
    outputs = list(dict.fromkeys(blob for body in bodies.values() for blob in body.outputs))
    nets = {name: body.proto for name, body in bodies.items()}
    getattr(net, op_type)([cond_blob, *inputs], outputs, **nets)
    net.AddExternalOutput(*outputs)


def add_if_op(
    if_net: core.Net,
    cond_blob: Any,
    lexical_scope: Iterable[Any],
    then_net: core.Net,
    else_net: core.Net | None = None,
) -> None:
    """Add an If, whose branches share the blobs of `lexical_scope` with `if_net`."""
    visible, bodies = list(lexical_scope), {}
    with if_net.all_or_nothing():
        for part, net in (("then", then_net), ("else", else_net)):
            if net is not None:
                shared = get_external_blob_names(net, visible)
                bodies[f"{part}_net"] = _body(if_net, f"if_{part}", net, *shared)
        _add(if_net, "If", cond_blob, bodies)


def add_while_op(
    while_net: core.Net,
    cond_blob: Any,
    lexical_scope: Iterable[Any],
    loop_body_net: core.Net,
    condition_body_net: core.Net | None = None,
) -> None:
    """Add a While, whose nets share the blobs of `lexical_scope` with `while_net`."""
    visible, flag = set(map(str, lexical_scope)), str(cond_blob)
    reads, writes = get_external_blob_names(loop_body_net, visible)
    with while_net.all_or_nothing():
        reads |= writes  # A loop that never runs leaves them as they are.
        body = _body(while_net, "loop_body", loop_body_net, reads, writes, copy_external_blobs=True)
        bodies = {"loop_net": body}
        if (net := condition_body_net) is not None:
            is_set = flag in written_by(net.graph().ops)
            require(is_set, f"The net {net} does not write the condition {flag!r}.")
            reads, writes = get_external_blob_names(net, visible)
            bodies["cond_net"] = _body(while_net, "loop_cond", net, reads, writes | {flag})
            if flag not in visible:
                while_net.Const(False, cond_blob)
        _add(while_net, "While", cond_blob, bodies)
