"""Caches that start empty, such as the keys and values of attention."""

from collections.abc import Container

from paramreg.graph import Graph, Op


def with_empty_caches(graph: Graph, absent: Container[str]) -> tuple[Graph, list[str]]:
    """The net with the caches that are `absent` made empty, and their names.

    Each is cut from what is appended to it, since only that tells the size of the batch.
    """
    ops, unfed = [], []
    for op in graph.ops:
        if op.type == "Concat" and op.args.get("paramreg_cache") and op.inputs[0] in absent:
            axis = op.args["axis"]
            window = {"starts": (0,) * (axis + 1), "ends": (*(-1,) * axis, 0)}
            ops.append(Op("Slice", op.inputs[1:], op.inputs[:1], window, op.site))
            unfed.append(op.inputs[0])
        ops.append(op)
    return graph.holding(tuple(ops)) if unfed else graph, unfed
