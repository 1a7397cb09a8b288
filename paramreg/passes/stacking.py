"""Rewrites that use what is shared: the uses of one weight become one matrix product."""

from collections.abc import Hashable, Iterable, Sequence

from paramreg.graph import Op
from paramreg.passes.flow import Flow, Node, in_place
from paramreg.passes.order import topological
from paramreg.passes.shapes import args_key

#: Batching looks at the whole net once per weight, so only this many weights are tried.
_MOST_BATCHED = 48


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


def _product_key(flow: Flow, node: Node, value: int) -> Hashable:
    """Equal for nodes whose `value` is a sum over their rows, and that differ only in those."""
    op = node.op
    flags = [bool(op.args.get(flag)) for flag in ("trans_a", "trans_b")]
    is_over_rows = op.type == "FCGradient" and value in node.writes[:2]
    is_over_rows |= op.type == "MatMul" and len(op.inputs) == 2 and flags == [True, False]
    return _stacking_key(flow, node) if is_over_rows else None


def batch_shared_layers(flow: Flow) -> None:
    """One product for the uses of a weight that do not depend on each other, such as two towers."""
    groups: dict[Hashable, list[Node]] = {}
    needed = flow.roots() | flow.readers().keys()
    for node in flow.nodes:
        if node.definition.has_effects or in_place(node, flow.stores):
            break
        is_forward = node.op.type == "FC"
        is_backward = node.op.type == "FCGradient" and needed.isdisjoint(node.writes[:2])
        key = _stacking_key(flow, node) if is_forward or is_backward else None
        if key:
            groups.setdefault(key, []).append(node)
    for uses in sorted(groups.values(), key=len, reverse=True)[:_MOST_BATCHED]:
        if len(uses) > 1:
            _batch(flow, uses)


def _batch(flow: Flow, uses: Sequence[Node]) -> None:
    members = {use.writes for use in uses}
    # A value's depth is the most uses on any path to it. Uses of equal depth are independent.
    depths = [0] * flow.value_count
    levels: dict[int, list[Node]] = {}
    for node in flow.nodes:
        depth = max([depths[value] for value in node.reads], default=0)
        if node.writes in members:
            levels.setdefault(depth, []).append(node)
            depth += 1
        for value in node.writes:
            depths[value] = depth

    replaced: dict[tuple[int, ...], list[Node]] = {}
    for level in levels.values():
        if len(level) > 1:
            stacker = _Stacker(flow)
            whole = stacker.apply(level)
            sizes = stacker.stack(level, 0).writes[1]
            parts = tuple(use.writes[-1] for use in level)
            names = tuple(use.op.outputs[-1] for use in level)
            split = Op("Split", whole.op.outputs[-1:] * 2, names, {"axis": 0}, whole.op.site)
            stacker.nodes.append(Node(split, (whole.writes[-1], sizes), parts, whole.origin))
            replaced.update((use.writes, []) for use in level)
            replaced[level[0].writes] = stacker.nodes
    if replaced:
        nodes = [new for node in flow.nodes for new in replaced.get(node.writes, [node])]
        flow.nodes = _in_order(nodes)


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    """The nodes in their order, except that each waits for its inputs."""
    producers = {value: place for place, node in enumerate(nodes) for value in node.writes}
    before = [{producers[value] for value in node.reads if value in producers} for node in nodes]
    return [nodes[place] for place in topological(before)]


#: Per operator, the inputs that have a row for each example.
_ROW_INPUTS = {"FC": (0,), "FCGradient": (0, 2), "MatMul": (0, 1)}


def _stacking_key(flow: Flow, node: Node) -> Hashable:
    """Equal for nodes that could run as one on their stacked rows; None where that does not pay."""
    positions = _ROW_INPUTS[node.op.type]
    shapes = [flow.types[node.reads[position]].shape for position in positions]
    sizes = [shape for shape in shapes if shape and len(shape) == 2 and None not in shape]
    axes = {node.op.args.get(name, 1) for name in ("axis", "axis_a", "axis_b")}
    if len(sizes) < len(shapes) or axes != {1}:
        return None
    # Many rows make a product efficient by themselves, and stacking them would cost memory.
    rows, columns = sizes[0]
    if (rows or 0) > min(256, columns or 0):
        return None
    shared = tuple(value for at, value in enumerate(node.reads) if at not in positions)
    return node.op.type, shared, args_key(node.op.args)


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
