"""The gradient operators that Caffe2 itself writes for lookups and shapes run here too."""

import numpy as np
import pytest

from paramreg.graph import Graph
from paramreg.proto.convert import graph_from_proto, graph_to_proto
from tests.support.operators import evaluate, nodes
from tests.support.peers import run_in_caffe2

BAGS = [
    f"{sparse}Lengths{kind}" for sparse in ("", "Sparse") for kind in ("Sum", "Mean", "WeightedSum")
]
OTHERS = [
    "BatchGather",
    "Concat",
    "Copy",
    "Expand",
    "Reshape",
    "Slice",
    "Split",
    "Tile",
    "UnsortedSegmentSum",
]


def with_caffe2_gradients(serialized):
    from caffe2.proto import caffe2_pb2
    from caffe2.python import core

    net = caffe2_pb2.NetDef.FromString(serialized)
    op = net.op[0]
    # Each output serves as its own head gradient.
    heads = [y if y.startswith("out_") else None for y in op.output]
    net.op.extend(core.GradientRegistry.GetGradientForOp(op, heads)[0])
    return net.SerializeToString()


@pytest.mark.parametrize("name", BAGS + OTHERS)
def test_gradient_operators_match_caffe2(name, caffe2):
    compared = 0
    for index, (case, op, feeds) in enumerate(nodes(name)):
        if case.caffe2 == "all" and feeds["x0"].ndim:  # Caffe2 cannot reshape back to a scalar.
            op = op.renamed({y: f"out_{y}" for y in op.outputs if y.startswith("y")})
            if "Weighted" in name:
                op = op._replace(args={"grad_on_weights": index % 2})
            proto = graph_to_proto(Graph("test", (op,)))
            proto.ParseFromString(caffe2(with_caffe2_gradients, proto.SerializeToString()))
            ops = graph_from_proto(proto).ops
            fetch = ops[-1].outputs
            expected = caffe2(run_in_caffe2, [proto.SerializeToString()], feeds, fetch)
            got = evaluate(ops, feeds)
            for blob in fetch:
                assert got[blob].shape == expected[blob].shape
                np.testing.assert_allclose(got[blob], expected[blob], 1e-4, 1e-5)
                compared += 1
    assert compared
