"""Rewrites that make a net's data flow quicker to run. They change results only by rounding.

Each may rely on ranks and dtypes. `Flow.size` tells only what pays.
"""

from collections.abc import Hashable, Iterable, Sequence

from paramreg.arrays import FLOAT32, FLOAT64
from paramreg.graph import Op
from paramreg.passes.flow import Flow, Node
from paramreg.passes.shapes import args_key
from paramreg.passes.tapes import record_runs

#: Inputs of this many elements make a product efficient by themselves, and a copy costs memory.
_MOST_STACKED = 1 << 18


def merge_weight_gradients(flow: Flow) -> None:
    """One product for a shared weight's gradient, in place of one per use and their sum.

    The sum of Aᵢᵀ·Bᵢ is Aᵀ·B, where A and B stack the rows of all uses.
    """
    producers, readers, roots = flow.producers(), flow.readers(), flow.roots()
    stacker = _Stacker(flow)
    for node in flow.nodes:
        if node.op.type == "Sum":
            groups: dict[tuple[Hashable, int], list[Node]] = {}
            for value in node.reads:
                source = flow.nodes[producers[value]] if value in producers else None
                is_private = len(readers[value]) == 1 and value not in roots
                key = _product_key(flow, source, value) if source and is_private else None
                if source and key:
                    groups.setdefault((key, source.writes.index(value)), []).append(source)
            reads = list(node.reads)
            for (_, output), uses in groups.items():
                if len(uses) > 1:
                    gone = {use.writes[output] for use in uses}
                    reads = [value for value in reads if value not in gone]
                    reads.append(stacker.apply(uses).writes[output])
            node = node._replace(reads=tuple(reads))
        stacker.nodes.append(node)
    flow.nodes = stacker.nodes


#: Per operator, the inputs that have a row for each example.
_ROW_INPUTS = {"FCGradient": (0, 2), "MatMul": (0, 1)}


def _product_key(flow: Flow, node: Node, value: int) -> Hashable:
    """Equal for nodes whose `value` is a sum over their rows, and that differ only in those.

    It is None for other nodes, and where stacking the rows does not pay.
    """
    op = node.op
    flags = [bool(op.args.get(flag)) for flag in ("trans_a", "trans_b")]
    is_over_rows = op.type == "FCGradient" and value in node.writes[:2]
    is_over_rows |= op.type == "MatMul" and len(op.inputs) == 2 and flags == [True, False]
    if not is_over_rows or {op.args.get(name, 1) for name in ("axis", "axis_a", "axis_b")} != {1}:
        return None
    positions, most = _ROW_INPUTS[op.type], min(flow.size(node.writes[0]), _MOST_STACKED)
    for rows in [node.reads[position] for position in positions]:
        if len(flow.types[rows].shape or ()) != 2 or not 0 < flow.size(rows) <= most:
            return None
    shared = tuple(value for at, value in enumerate(node.reads) if at not in positions)
    return op.type, shared, args_key(op.args)


class _Stacker:
    """Emits nodes that work on the stacked rows of several uses, each only once."""

    def __init__(self, flow: Flow) -> None:
        self.nodes: list[Node] = []
        self._flow = flow
        self._emitted: dict[Hashable, Node] = {}

    def stack(self, uses: Sequence[Node], position: int) -> Node:
        """The Concat of one input of all `uses`."""
        first = uses[0].op
        names = tuple(use.op.inputs[position] for use in uses)
        op = Op("Concat", names, ("rows", "sizes"), {"axis": 0}, first.site, first.is_gradient)
        return self._emit(op, (use.reads[position] for use in uses), uses[0].origin)

    def apply(self, uses: Sequence[Node]) -> Node:
        """The operator of `uses` on all their rows."""
        first, positions = uses[0], _ROW_INPUTS[uses[0].op.type]
        reads = [
            self.stack(uses, position).writes[0] if position in positions else value
            for position, value in enumerate(first.reads)
        ]
        return self._emit(first.op, reads, first.origin)

    def _emit(self, op: Op, reads: Iterable[int], origin: int) -> Node:
        key = (op.type, tuple(reads), args_key(op.args))
        if key not in self._emitted:
            self._emitted[key] = self._flow.emit(op, key[1], origin)
            self.nodes.append(self._emitted[key])
        return self._emitted[key]


#: The operators that repeat each bag's gradient for every id in the bag.
_SPREADS = (
    "SparseLengthsIndicesInGradientSumGradient",
    "SparseLengthsIndicesInGradientMeanGradient",
)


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


def _sums_rows(flow: Flow, node: Node) -> bool:
    """Whether it is an UnsortedSegmentSum with one id for each row."""
    return node.op.type == "UnsortedSegmentSum" and len(flow.types[node.reads[1]].shape or ()) == 1


def _joins_alike(flow: Flow, join: Node, sources: Sequence[Node]) -> bool:
    """Whether a Concat stacks the rows of `sources` alone, which differ only in their sizes."""
    kinds = {(node.op.type, *[flow.types[value].dtype for value in node.reads]) for node in sources}
    is_plain = join.op.args.get("axis") == 0 and not join.op.args.get("add_axis")
    return is_plain and len(sources) == len(join.reads) and len(kinds) == 1


def fuse_batch_norm(flow: Flow) -> None:
    """One pass over memory for a Conv, test-mode batch norm, the sum with a shortcut, and Relu."""
    readers, producers, roots = flow.readers(), flow.producers(), flow.roots()
    # A fused node takes the place of the last node of its chain.
    replaced: dict[int, list[Node]] = {}

    def sole_reader(value: int) -> int | None:
        places = [] if value in roots else readers.get(value, [])
        return places[0] if len(places) == 1 and places[0] not in replaced else None

    for first, norm in enumerate(flow.nodes):
        if not _is_fusable(flow, norm):
            continue
        x, chain = norm.reads[0], [first]
        source = flow.nodes[producers[x]] if x in producers and sole_reader(x) == first else norm
        args = {**norm.op.args, "paramreg_overwrites": source.op.type in ("Conv", "FC")}
        reads, names, last = norm.reads, norm.op.inputs, norm

        place = sole_reader(last.writes[0])
        if place is not None and _adds_two(flow.nodes[place]):
            chain.append(place)
            other, last = 1 - flow.nodes[place].reads.index(last.writes[0]), flow.nodes[place]
            reads, names = (*reads, last.reads[other]), (*names, last.op.inputs[other])
        place = sole_reader(last.writes[0])
        if place is not None and flow.nodes[place].op.type == "Relu":
            chain.append(place)
            args["relu"], last = True, flow.nodes[place]

        op = norm.op._replace(
            type="FusedBatchNorm", inputs=names, outputs=last.op.outputs, args=args
        )
        nodes = [Node(op, reads, last.writes, last.origin)]
        orders = {node.op.args.get("order", "NCHW") for node in (source, norm)}
        if source.op.type == "Conv" and orders == {"NCHW"}:
            chain.insert(0, producers[x])
            nodes = _with_convolution(flow, source, nodes[0])
        replaced.update({place: [] for place in chain[:-1]} | {chain[-1]: nodes})
    flow.nodes = [new for at, node in enumerate(flow.nodes) for new in replaced.get(at, [node])]


def _with_convolution(flow: Flow, conv: Node, norm: Node) -> list[Node]:
    """A Conv and its FusedBatchNorm as one node. A bias is first taken from the mean."""
    reads, nodes = [*conv.reads[:2], *norm.reads[1:]], []
    for bias in conv.reads[2:]:
        op = Op("Sub", (norm.op.inputs[3], conv.op.inputs[2]), ("mean",), {}, conv.op.site)
        nodes.append(flow.emit(op, (reads[4], bias), conv.origin))
        reads[4] = nodes[0].writes[0]
    args = {name: value for name, value in norm.op.args.items() if name in ("epsilon", "relu")}
    inputs = (*conv.op.inputs[:2], *norm.op.inputs[1:])
    op = Op("FusedConv", inputs, norm.op.outputs, {**conv.op.args, **args}, conv.op.site)
    return [*nodes, norm._replace(op=op, reads=tuple(reads))]


def _is_fusable(flow: Flow, node: Node) -> bool:
    is_test = node.op.type == "SpatialBN" and node.op.args.get("is_test") and len(node.writes) == 1
    return bool(is_test) and flow.types[node.reads[0]].dtype in {FLOAT32, FLOAT64}


def _adds_two(node: Node) -> bool:
    is_sum = node.op.type in ("Add", "Sum") and not node.op.args.get("broadcast")
    return is_sum and len(node.reads) == 2


REWRITES = (merge_weight_gradients, spread_late, fuse_batch_norm, record_runs)
