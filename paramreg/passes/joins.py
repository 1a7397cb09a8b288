"""Rewrites that spare copying rows from one tensor to the next."""

from collections.abc import Hashable, Sequence

from paramreg.graph import Op
from paramreg.ops.updates.stepping import Update
from paramreg.passes.flow import Flow, Node
from paramreg.passes.shapes import args_key

#: The operators that repeat each bag's gradient for every id in the bag.
_SPREADS = (
    "SparseLengthsIndicesInGradientSumGradient",
    "SparseLengthsIndicesInGradientMeanGradient",
)
_SUMS = ("UnsortedSegmentSum", "SparseUnsortedSegmentSum")


def join_once(flow: Flow) -> None:
    """One Concat for all that join the same values, as the other rewrites often do."""
    first: dict[Hashable, Node] = {}
    same: dict[int, int] = {}
    roots = flow.roots()
    for place, node in enumerate(flow.nodes):
        if not same.keys().isdisjoint(node.reads):
            reads = tuple([same.get(value, value) for value in node.reads])
            flow.nodes[place] = node = node._replace(reads=reads)
        if node.op.type == "Concat" and roots.isdisjoint(node.writes):
            key = (node.reads, len(node.writes), args_key(node.op.args))
            same.update(zip(node.writes, first.setdefault(key, node).writes))


def spread_late(flow: Flow) -> None:
    """Keep a shared table's gradient as one row per bag, until its uses are joined.

    It grows to a row per id only once, or never if those rows are only summed by their ids.
    """
    producers, readers, roots = flow.producers(), flow.readers(), flow.roots()
    spreads = {
        value: flow.nodes[place]
        for value, place in producers.items()
        if flow.nodes[place].op.type in _SPREADS and len(flow.nodes[place].reads) == 3
    }
    nodes: list[Node] = []

    def emit(
        like: Op, kind: str, reads: Sequence[int], origin: int, outputs: int = 1, **args: int
    ) -> int:
        op = Op(kind, ("rows",) * len(reads), ("rows",) * outputs, args, like.site, True)
        nodes.append(flow.emit(op, reads, origin))
        return nodes[-1].writes[0]

    for node in flow.nodes:
        op, private = node.op, [v for v in node.reads if len(readers[v]) == 1 and v not in roots]
        sources = [spreads[value] for value in private if value in spreads]
        is_told = any(value in readers or value in roots for value in node.writes[1:])
        if sources and op.type == "Concat" and not is_told and _joins_alike(flow, node, sources):
            columns = zip(*[source.reads for source in sources])
            reads = [emit(op, "Concat", column, node.origin, 2, axis=0) for column in columns]
            node = Node(sources[0].op, tuple(reads), node.writes[:1], node.origin)
            spreads[node.writes[0]] = node
        elif sources and _sums_rows(flow, node) and sources[0].op.type == _SPREADS[0]:
            bags, lengths, _ = sources[0].reads
            numbers = emit(op, "LengthsToSegmentIds", [lengths], node.origin)
            op = op._replace(type="SparseUnsortedSegmentSum", inputs=(op.inputs[0], *op.inputs))
            node = Node(op, (bags, numbers, node.reads[1]), node.writes, node.origin)
        nodes.append(node)
    flow.nodes = nodes


def sum_only_repeats(flow: Flow) -> None:
    """Where a sparse update alone reads summed rows, let it take single ones from their source."""
    readers, roots = flow.readers(), flow.roots()
    for place, node in enumerate(flow.nodes):
        if node.op.type in _SUMS and roots.isdisjoint(node.writes):
            uses = [flow.nodes[reader] for reader in readers.get(node.writes[0], ())]
            if len(uses) == 1 and _steps_rows_by(uses[0], node.writes[0]):
                op = node.op._replace(args={**node.op.args, "paramreg_writes": False})
                flow.nodes[place] = node._replace(op=op)


def _steps_rows_by(node: Node, value: int) -> bool:
    if not issubclass(node.definition, Update):
        return False
    given = dict(zip([slot.label for slot in node.definition.signature()[0]], node.reads))
    return "indices" in given and given["grad"] == value and node.reads.count(value) == 1


def _sums_rows(flow: Flow, node: Node) -> bool:
    """Whether it is an UnsortedSegmentSum with one id for each row."""
    return node.op.type == "UnsortedSegmentSum" and len(flow.types[node.reads[1]].shape or ()) == 1


def _joins_alike(flow: Flow, join: Node, sources: Sequence[Node]) -> bool:
    """Whether a Concat stacks the rows of `sources` alone, which differ only in their sizes."""
    kinds = {(node.op.type, *[flow.types[value].dtype for value in node.reads]) for node in sources}
    is_plain = join.op.args.get("axis") == 0 and not join.op.args.get("add_axis")
    return is_plain and len(sources) == len(join.reads) and len(kinds) == 1
