"""Convolution against PyTorch on every fast path. In float64, numpy replaces compiled loops."""

import numpy as np
import pytest

from paramreg.graph import Op
from paramreg.proto.convert import graph_from_proto
from paramreg.proto.schema import NetDef
from tests.support.operators import evaluate

CASES = {
    "large batch": ("Conv", (16, 6, 20, 20), (8, 6, 5, 5), 1, 2, 1, 1),
    "large image": ("Conv", (2, 8, 150, 130), (4, 8, 3, 3), 2, 1, 1, 1),
    "many channels": ("Conv", (2, 32, 101, 90), (33, 32, 3, 3), 1, 1, 1, 1),
    "unpadded": ("Conv", (1, 32, 26, 24), (32, 32, 3, 3), 1, 0, 1, 1),
    "pointwise": ("Conv", (9, 6, 5, 5), (4, 3, 1, 1), 1, 0, 1, 2),
    "depthwise": ("Conv", (1, 24, 50, 45), (24, 1, 3, 3), 1, 1, 1, 24),
    "depthwise, strided": ("Conv", (2, 12, 50, 45), (24, 1, 3, 3), 2, 1, 1, 12),
    "depthwise, batched": ("Conv", (8, 12, 21, 20), (12, 1, 3, 2), 2, 1, 2, 12),
    "sequence": ("Conv", (3, 16, 9000), (5, 16, 4), 1, 3, 2, 1),
    "volume": ("Conv", (8, 4, 9, 10, 11), (6, 2, 3, 2, 3), 2, 1, 2, 2),
    "transposed": ("ConvTranspose", (8, 6, 30, 30), (6, 4, 4, 4), 2, 1, 1, 2),
    "transposed depthwise": ("ConvTranspose", (1, 20, 45, 40), (20, 1, 4, 4), 2, 1, 1, 20),
    "transposed volume": ("ConvTranspose", (1, 2, 4, 5, 6), (2, 3, 3, 2, 3), 2, 1, 1, 1),
}


def in_torch(kind, x, w, stride, pad, dilation, group):
    import torch

    name = f"{'conv' if kind == 'Conv' else 'conv_transpose'}{x.ndim - 2}d"
    torch.manual_seed(0)
    b = torch.randn(len(w) if kind == "Conv" else w.shape[1] * group)
    x, w, b = (torch.as_tensor(v).double().requires_grad_() for v in (x, w, b))
    y = getattr(torch.nn.functional, name)(x, w, b, stride, pad, groups=group, dilation=dilation)
    dy = torch.randn_like(y)
    y.backward(dy)
    values = {"b": b, "y": y, "dy": dy, "dx": x.grad, "dw": w.grad, "db": b.grad}
    return {key: value.detach().numpy() for key, value in values.items()}


def forward_and_backward(kind, feeds, **args):
    ops = [
        Op(kind, ("x", "w", "b"), ("y",), args),
        Op(f"{kind}Gradient", ("x", "w", "dy"), ("dw", "db", "dx"), args),
    ]
    return evaluate(ops, feeds)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("order", "dtype"), [("NCHW", "f4"), ("NHWC", "f4"), ("NCHW", "f2"), ("NCHW", "f8")]
)
def test_values_and_gradients_match_torch(name, order, dtype, torch):
    kind, x_shape, w_shape, stride, pad, dilation, group = CASES[name]
    rng, rank = np.random.default_rng(0), len(x_shape) - 2
    x, w = rng.normal(size=x_shape), rng.normal(size=w_shape)
    expected = {"x": x, "w": w, **torch(in_torch, kind, x, w, stride, pad, dilation, group)}
    if order == "NHWC":
        expected = {k: np.moveaxis(v, 1, -1) if v.ndim > 1 else v for k, v in expected.items()}
    got = forward_and_backward(
        kind,
        {key: expected[key].astype(dtype, order="C") for key in ("x", "w", "b", "dy")},
        strides=[stride] * rank,
        pads=[pad] * 2 * rank,
        dilations=[dilation] * rank,
        group=group,
        order=order,
    )
    for key in ("y", "dx", "dw", "db"):
        tolerance = {"f2": 3e-3, "f4": 2e-5, "f8": 1e-12}[dtype] * abs(expected[key]).max()
        assert got[key].dtype == dtype
        np.testing.assert_allclose(got[key], expected[key], 0, tolerance, err_msg=key)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("kernel", [1, 3])
def test_an_empty_batch_has_zero_gradients(kind, kernel):
    empty = np.ones((0, 2, 5, 5), "f")
    feeds = {"x": empty, "dy": empty, "w": np.ones((2, 2, kernel, kernel), "f")}
    got = forward_and_backward(kind, {**feeds, "b": np.ones(2, "f")}, pad=kernel // 2)
    assert got["y"].shape == got["dx"].shape == empty.shape
    assert not got["dw"].any() and not got["db"].any()


def trained_in_caffe2(kind, feeds, args):
    from caffe2.python import core, workspace

    net = core.Net("test")
    net.AddExternalInput(*feeds)
    getattr(net, kind)([name for name in "xwb" if name in feeds], "y", **args)
    gradients = [str(blob) for blob in net.AddGradientOperators({"y": "y_grad"}).values()]
    workspace.ResetWorkspace()
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(net)
    return net.Proto().SerializeToString(), {name: workspace.FetchBlob(name) for name in gradients}


@pytest.mark.parametrize("kind", ["Conv", "Conv2D", "ConvTranspose"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("frozen_input", [0, 1])
def test_the_gradient_operators_that_caffe2_emits_run(kind, bias, frozen_input, caffe2):
    shapes = {"x": (2, 3, 5, 4), "y_grad": (2, 3, 5, 4), "w": (3, 3, 3, 3)}
    shapes |= {"b": (3,)} if bias else {}
    rng = np.random.default_rng(0)
    feeds = {name: rng.random(shape, "f") for name, shape in shapes.items()}
    args = {"kernel": 3, "pad": 1, "no_gradient_to_input": frozen_input}
    net, expected = caffe2(trained_in_caffe2, kind, feeds, args)
    got = evaluate(graph_from_proto(NetDef.FromString(net)).ops, feeds)
    assert "w_grad" in expected
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, 1e-5)
