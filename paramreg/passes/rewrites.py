"""The rewrites of a compiled net. They change results only by rounding.

Each may rely on ranks and dtypes. Sizes are those of the first run, and only tell what pays.
"""

from collections.abc import Callable

from paramreg.graph.types import FLOAT32, FLOAT64
from paramreg.passes.flow import Flow, Node
from paramreg.passes.stacking import batch_shared_layers, merge_weight_gradients


def fuse_batch_norm(flow: Flow) -> None:
    """One pass over memory for test-mode batch norm, a shortcut's sum and Relu."""
    readers, producers, roots = flow.readers(), flow.producers(), flow.roots()
    nodes: list[Node | None] = list(flow.nodes)

    def sole_reader(value: int, *kinds: str) -> int | None:
        places = [] if value in roots else readers.get(value, [])
        reader = nodes[places[0]] if len(places) == 1 else None
        return places[0] if reader and reader.op.type in kinds else None

    for place, node in enumerate(flow.nodes):
        op = node.op
        if op.type != "SpatialBN" or not op.args.get("is_test") or len(node.writes) > 1:
            continue
        if flow.types[node.reads[0]].dtype not in {FLOAT32, FLOAT64}:
            continue
        source = flow.nodes[producers[node.reads[0]]] if node.reads[0] in producers else None
        is_fresh = source is not None and source.op.type in ("Conv", "FC")
        overwrites = is_fresh and sole_reader(node.reads[0], "SpatialBN") is not None
        args = {**op.args, "paramreg_overwrites": overwrites}
        reads, names = node.reads, op.inputs

        after = sole_reader(node.writes[0], "Add", "Sum")
        if (
            after is not None
            and len(flow.nodes[after].reads) == 2
            and not flow.nodes[after].op.args.get("broadcast")
        ):
            nodes[place], place = None, after
            other = 1 - flow.nodes[after].reads.index(node.writes[0])
            node = flow.nodes[after]
            reads, names = (*reads, node.reads[other]), (*names, node.op.inputs[other])
        after = sole_reader(node.writes[0], "Relu")
        if after is not None:
            nodes[place], place, node, args["relu"] = None, after, flow.nodes[after], True
        fused = op._replace(type="FusedBatchNorm", inputs=names, outputs=node.op.outputs, args=args)
        nodes[place] = Node(fused, reads, node.writes, node.origin)
    flow.nodes = [node for node in nodes if node is not None]


REWRITES: tuple[Callable[[Flow], None], ...] = (
    merge_weight_gradients,
    batch_shared_layers,
    fuse_batch_norm,
)
