"""The memory plan: an order that lets values die young, and the moment when each one dies.

None of this changes a result, not even in its last bit.
"""

import heapq
from collections.abc import Collection, Iterator, Sequence

from paramreg.passes.flow import Flow, Node, in_place


def accumulate_early(flow: Flow) -> None:
    """Split each sum of many gradients into a chain, so that they need not all exist at once."""
    nodes = []
    for node in flow.nodes:
        if node.op.type == "Sum" and node.is_gradient and len(node.reads) > 2 and not node.parts:
            pair = node.op._replace(inputs=node.op.inputs[:2])
            running = node.reads[0]
            for value in node.reads[1:-1]:
                nodes.append(flow.emit(pair, (running, value), node.origin))
                (running,) = nodes[-1].writes
            node = node._replace(op=pair, reads=(running, node.reads[-1]))
        nodes.append(node)
    flow.nodes = nodes


def update_early(flow: Flow) -> None:
    """Move each parameter's update up to just after the last use of it and of its gradient.

    No update passes a node that can refuse its input, so bad ids change nothing. Gradient
    nodes do not count: the forward pass has checked their ids.
    """
    last = max((place for place, n in enumerate(flow.nodes) if n.is_gradient), default=None)
    if last is None:
        return
    eager = {
        place
        for place, node in enumerate(flow.nodes)
        if place > last or (node.is_gradient and node.op.type in ("Sum", "Copy") and not node.parts)
    }
    flow.nodes = [flow.nodes[place] for place in _topological(_prerequisites(flow, eager), eager)]


def _prerequisites(flow: Flow, eager: set[int]) -> list[set[int]]:
    """Per node, the places of the nodes that must run before it."""
    producers, readers = flow.producers(), flow.readers()
    current = dict(flow.inputs)  # The latest value of each persistent blob.
    checks: list[int] = []
    fence = -1
    before = []
    for place, node in enumerate(flow.nodes):
        needs = {fence, *(producers.get(value, -1) for value in node.reads)}
        for value in node.writes:
            name = flow.stores.get(value)
            if name in current:
                needs.update(readers.get(current[name], ()), [producers.get(current[name], -1)])
            if name is not None:
                current[name] = value
        if in_place(node, flow.stores):
            needs.update(checks)
        if node.definition.checks_values and place not in eager and not node.is_gradient:
            checks = [place]  # The nodes that are not eager keep their order.
        if node.definition.has_effects:
            needs.update(range(fence + 1, place))
            fence = place
        before.append({other for other in needs if 0 <= other < place})
    return before


def deaths(nodes: Sequence[Node], keep: set[int]) -> list[tuple[int, ...]]:
    """Per node, the values that it is the last to read."""
    seen, dying = set(keep), []
    for node in reversed(nodes):
        dying.append(tuple(set(node.reads) - seen))
        seen.update(node.reads)
    return dying[::-1]


def _topological(before: Sequence[Collection[int]], eager: Collection[int]) -> Iterator[int]:
    """Places, each after those `before` it. Of the ready ones, an eager one, else the earliest."""
    after: list[list[int]] = [[] for _ in before]
    for place, needs in enumerate(before):
        for other in needs:
            after[other].append(place)
    waiting = list(map(len, before))
    ready = sorted((place not in eager, place) for place, count in enumerate(waiting) if not count)
    while ready:
        _, place = heapq.heappop(ready)
        yield place
        for other in after[place]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, (other not in eager, other))
