"""Fusing operators that would each pass over the same memory."""

from paramreg.graph.types import FLOAT32, FLOAT64
from paramreg.passes.flow import Flow, Node


def fuse_batch_norm(flow: Flow) -> None:
    """One pass over memory for test-mode batch norm, the sum with a shortcut, and Relu."""
    readers, producers, roots = flow.readers(), flow.producers(), flow.roots()
    # A fused node takes the place of the last node of its chain; the others become None.
    replaced: dict[int, Node | None] = {}

    def sole_reader(value: int) -> int | None:
        places = [] if value in roots else readers.get(value, [])
        return places[0] if len(places) == 1 and places[0] not in replaced else None

    for first, norm in enumerate(flow.nodes):
        if not _is_fusable(flow, norm):
            continue
        x, chain = norm.reads[0], [first]
        is_fresh = x in producers and flow.nodes[producers[x]].op.type in ("Conv", "FC")
        args = {**norm.op.args, "paramreg_overwrites": is_fresh and sole_reader(x) == first}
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
        replaced.update(dict.fromkeys(chain))
        replaced[chain[-1]] = Node(op, reads, last.writes, last.origin)
    nodes = (replaced.get(place, node) for place, node in enumerate(flow.nodes))
    flow.nodes = [node for node in nodes if node is not None]


def _is_fusable(flow: Flow, node: Node) -> bool:
    is_test = node.op.type == "SpatialBN" and node.op.args.get("is_test") and len(node.writes) == 1
    return bool(is_test) and flow.types[node.reads[0]].dtype in {FLOAT32, FLOAT64}


def _adds_two(node: Node) -> bool:
    is_sum = node.op.type in ("Add", "Sum") and not node.op.args.get("broadcast")
    return is_sum and len(node.reads) == 2
