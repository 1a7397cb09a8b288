"""Upsampling, tiling and other small operators, on what their examples leave out."""

import numpy as np
import pytest

from paramreg.errors import ParamregError
from paramreg.graph import Graph, Op
from paramreg.proto.convert import graph_from_proto, graph_to_proto
from tests.ops.math.test_elementwise import caffe2_gradient_net, with_gradients
from tests.ops.vision.test_image import run
from tests.support.operators import evaluate, nodes
from tests.support.peers import run_in_caffe2

WITH_GRADIENT_IN_CAFFE2 = ["BatchPermutation", "FCTransposed", "LpPool", "UpsampleBilinear"]
NAMES = [*WITH_GRADIENT_IN_CAFFE2, "NumpyTile", "UpsampleNearest"]
IMAGE = np.ones((2, 1, 3, 3), "f")


@pytest.mark.parametrize("name", WITH_GRADIENT_IN_CAFFE2)
def test_we_run_the_gradient_operators_of_caffe2(name, caffe2):
    rng = np.random.default_rng(0)
    for case, op, feeds in nodes(name, [0]):
        if case.caffe2 == "all":
            forward = graph_to_proto(Graph("test", (op,)))
            net, fetch = caffe2(caffe2_gradient_net, forward.SerializeToString(), "y0_grad")
            feeds["y0_grad"] = rng.normal(size=evaluate([op], feeds)["y0"].shape).astype("f")
            expected = caffe2(run_in_caffe2, [net], feeds, fetch)
            got = evaluate(graph_from_proto(type(forward).FromString(net)).ops, feeds)
            for blob in fetch:
                np.testing.assert_allclose(got[blob], expected[blob], 1e-3, 1e-4)


def test_upsample_nearest_makes_a_block_of_each_pixel():
    for _, op, feeds in nodes("UpsampleNearest"):
        block = np.ones((op.args.get("scale", 2),) * 2)
        np.testing.assert_array_equal(evaluate([op], feeds)["y0"], np.kron(feeds["x0"], block))


@pytest.mark.parametrize("name", NAMES)
def test_half_precision_stays_half_and_close(name):
    _, op, feeds = next(nodes(name))
    halves = {blob: x.astype("float16") if x.dtype == "f" else x for blob, x in feeds.items()}
    ops, gradients = with_gradients(op, halves)
    got, expected = evaluate(ops, halves), evaluate(with_gradients(op, feeds)[0], feeds)
    for blob in ["y0", *gradients.values()]:
        assert got[blob].dtype == "float16"
        np.testing.assert_allclose(got[blob], expected[blob], 2e-2, 2e-2)


@pytest.mark.parametrize("name", NAMES)
def test_an_empty_batch_has_an_empty_gradient(name):
    _, op, feeds = next(nodes(name))
    batched = feeds if name == "BatchPermutation" else ["x0"]
    feeds |= {blob: feeds[blob][:0] for blob in batched}
    ops, gradients = with_gradients(op, feeds)
    assert evaluate(ops, feeds)[gradients["x0"]].shape == feeds["x0"].shape


@pytest.mark.parametrize("p", [0.5, 1.0, 2.0, 3.0])
def test_lp_pool_has_no_gradient_at_zeros(p):
    feeds = {"x": np.array([[[[0, 0, 0, -1e30]]]], "f")}
    op = Op("LpPool", ("x",), ("y",), {"kernels": (1, 2), "strides": (1, 2), "p": p})
    ops, gradients = with_gradients(op, feeds)
    blobs = evaluate(ops, feeds)
    np.testing.assert_allclose(blobs["y"].ravel(), [0, 1e30], 1e-6)
    np.testing.assert_allclose(blobs[gradients["x"]].ravel(), [0, 0, 0, -1], 1e-6)


@pytest.mark.parametrize(
    ("kind", "others", "args", "message"),
    [
        ("BatchPermutation", [[0, 2]], {}, "id 2 is out of range"),
        ("BatchPermutation", [[0]], {}, "rows and of indices"),
        ("FCTransposed", [np.ones((4, 9), "f"), np.ones(4, "f")], {}, "input sizes"),
        ("Glu", [], {}, "even size, not 3"),
        ("LpPool", [], {"kernel": 2, "p": 0.0}, "p must be positive"),
        ("NumpyTile", [[2]], {}, "all 4 axes"),
        ("NumpyTile", [[1, 1, -1, 1]], {}, "must not be negative"),
        ("NumpyTile", [[2**20] * 4], {}, "memory limit"),
        ("UpsampleBilinear", [], {"order": "NHWC"}, "'order' must be 'NCHW'"),
        ("UpsampleNearest", [], {"scale": 0}, "at least 1"),
        ("UpsampleNearest", [], {"scale": 2**30}, "memory limit"),
    ],
)
def test_mistakes_are_named(kind, others, args, message):
    with pytest.raises(ParamregError, match=message):
        run(kind, IMAGE, *others, **args)
