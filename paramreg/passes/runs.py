"""Joining runs of small operators, each of which would cost more in Python than in arithmetic."""

from collections.abc import Iterator, Sequence

from paramreg.graph.types import FLOAT32
from paramreg.ops import Operator, bind, jit
from paramreg.passes.flow import Flow, Node

#: With fewer elements than this in all its results, a net is not worth importing numba for.
_LEAST_TOTAL = 1 << 19
#: A node with more elements than this is a run by itself, which threads share.
_LARGE = 1 << 16
#: A run's inputs and outputs all exist at once, so it ends after this many elements.
_MOST_PER_RUN = 1 << 21
_LEAST_NODES = 3


def record_runs(flow: Flow) -> None:
    """Make each run of operators that have a `record` method one node, for a tape to replay."""
    readers, roots = flow.readers(), flow.roots()
    needed = {value: flow.size(value) for value in (*readers, *roots)}
    sizes = [sum([needed.get(value, 0) for value in node.writes]) for node in flow.nodes]
    if sum(sizes) < _LEAST_TOTAL or not jit.available() or flow.suits_blas:
        return
    recordable = [_is_recordable(flow, node) for node in flow.nodes]
    nodes = []
    for places in _runs(flow.nodes, sizes, recordable):
        run = [flow.nodes[place] for place in places]
        largest = max([sizes[places[0]], *[needed[value] for value in run[0].reads]])
        if recordable[places[0]] and (len(run) >= _LEAST_NODES or largest > _LARGE):
            written = [value for node in run for value in node.writes]
            writes = [v for v in written if v in roots or readers.get(v, [-1])[-1] > places[-1]]
            reads = dict.fromkeys(value for node in run for value in node.reads)
            inside = set(written)
            # It passes for the part that matters most to the order of updates.
            op = max(run, key=lambda node: node.definition.checks_values).op
            outside = tuple([value for value in reads if value not in inside])
            run = [Node(op, outside, tuple(writes), run[0].origin, tuple(run))]
        nodes += run
    flow.nodes = nodes


def _runs(
    nodes: Sequence[Node], sizes: Sequence[int], recordable: Sequence[bool]
) -> Iterator[range]:
    start = total = 0
    for place, node in enumerate(nodes):
        is_joined = all(recordable[at] and sizes[at] <= _LARGE for at in (start, place))
        is_joined &= node.is_gradient == nodes[start].is_gradient and total < _MOST_PER_RUN
        if place and not is_joined:
            yield range(start, place)
            start, total = place, 0
        total += sizes[place]
    yield range(start, len(nodes))


def _is_recordable(flow: Flow, node: Node) -> bool:
    """Images are left out: their memory is seldom in rows."""
    if node.definition.record is Operator.record or not flow.stores.keys().isdisjoint(node.writes):
        return False
    if not node.definition.__module__.startswith("paramreg."):
        return False  # A user's subclass inherits `record`, whatever its own kernel does.
    inputs = [flow.types[value] for value in node.reads]
    are_plain = all(kind.shape is not None and len(kind.shape) < 4 for kind in inputs)
    is_float = flow.types[node.writes[0]].dtype == FLOAT32
    return are_plain and is_float and bind(node.op).records(*inputs)
