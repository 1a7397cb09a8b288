"""Pooling: tied maxima, memory orders and dtypes."""

import numpy as np
import pytest

from paramreg.graph import Graph, Op
from paramreg.proto.convert import graph_to_proto
from tests.support.operators import evaluate
from tests.support.peers import run_in_caffe2

WINDOWS = [(2, 2, 0), (3, 2, 1), (3, 1, 1)]
#: The axes, from the outermost in memory to the innermost.
LAYOUTS = [(0, 1, 2, 3), (1, 2, 3, 0), (0, 2, 3, 1)]


def both_ways(kind, **args):
    return [Op(kind, ("x",), ("y",), args), Op(f"{kind}Gradient", ("x", "y", "dy"), ("dx",), args)]


def full_of_ties(kernel, stride, pad, layout=LAYOUTS[0], dtype="float32"):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 0, (8, 10, 23, 20)).astype(dtype)
    sizes = [(size + 2 * pad - kernel) // stride + 1 for size in x.shape[2:]]
    x = x.transpose(layout).copy().transpose(np.argsort(layout))
    return {"x": x, "dy": rng.integers(-9, 9, (8, 10, *sizes)).astype(dtype)}


def in_torch(function, x, dy, *window):
    import torch

    x = torch.tensor(x).double().requires_grad_()
    y = getattr(torch.nn.functional, function)(x, *window)
    y.backward(torch.tensor(dy).double())
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tied_maximum_gets_the_gradient_as_in_caffe2(window, layout, caffe2):
    ops = both_ways("MaxPool", **dict(zip(("kernel", "stride", "pad"), window)))
    feeds = full_of_ties(*window, layout)
    net = graph_to_proto(Graph("test", tuple(ops))).SerializeToString()
    plain = {name: value.copy() for name, value in feeds.items()}
    expected = caffe2(run_in_caffe2, [net], plain, ["dx"])
    np.testing.assert_array_equal(evaluate(ops, feeds)["dx"], expected["dx"])


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("kind", "flag", "function"),
    [("MaxPool", "first_only", "max_pool2d"), ("AveragePool", "count_include_pad", "avg_pool2d")],
)
def test_flags_give_what_torch_does(kind, flag, function, window, layout, dtype, torch):
    feeds = full_of_ties(*window, layout, dtype)
    args = dict(zip(("kernel", "stride", "pad"), window))
    got = evaluate(both_ways(kind, **args, **{flag: True}), feeds)
    expected = torch(in_torch, function, feeds["x"].copy(), feeds["dy"], *window)
    for name, value in zip(("y", "dx"), expected):
        np.testing.assert_allclose(got[name], value, 1e-3 if dtype == "float16" else 1e-5, 1e-5)
        assert np.argsort(got[name].strides).tolist() == list(layout[::-1])


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("args", [{"kernel": 3, "stride": 3, "pad": 1}, {"global_pooling": 1}])
def test_an_empty_batch_passes(kind, args):
    feeds = {"x": np.ones((0, 2, 3, 3), "f"), "dy": np.ones((0, 2, 1, 1), "f")}
    assert evaluate(both_ways(kind, **args), feeds)["dx"].shape == (0, 2, 3, 3)


def test_a_half_precision_mean_does_not_overflow():
    op = Op("AveragePool", ("x",), ("y",), {"global_pooling": 1})
    assert evaluate([op], {"x": np.full((1, 1, 300, 300), 1000, "float16")})["y"] == 1000
