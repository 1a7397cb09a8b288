"""Normalizations and dropout, beyond what their examples show."""

import numpy as np
import pytest

from paramreg.errors import ParamregError
from paramreg.graph import Graph, Op, TensorType
from paramreg.ops import bind
from paramreg.ops.cases import Draw
from paramreg.passes.gradients import Request, differentiate
from paramreg.proto.convert import graph_to_proto
from tests.support.operators import evaluate
from tests.support.peers import run_in_caffe2

BATCH_NORM = ("x", "scale", "bias", "mean", "var")
TRAINING = ("y", "mean", "var", "saved_mean", "saved_inv_std")


def batch_norm_feeds(*shape):
    draw = Draw(0)
    vectors = *draw.floats(3, shape[1]), draw.positive(shape[1])
    return dict(zip(BATCH_NORM, (draw.floats(*shape), *vectors)), dy=draw.floats(*shape))


def with_gradients(op, feeds):
    types = {name: TensorType.of(value) for name, value in feeds.items()}
    result = differentiate([op], Request([("y", "dy")], op.inputs, types))
    return [*result.forward, *result.backward]


def batch_norm_in_torch(feeds, training):
    import torch

    t = {name: torch.tensor(value) for name, value in feeds.items()}
    x, scale, bias = (t[name].requires_grad_() for name in ("x", "scale", "bias"))
    y = torch.nn.functional.batch_norm(x, t["mean"], t["var"], scale, bias, training)
    y.backward(t["dy"])
    results = {"y": y, "mean": t["mean"], "var": t["var"]}
    results.update(x_grad=x.grad, scale_grad=scale.grad, bias_grad=bias.grad)
    return {name: value.detach().numpy() for name, value in results.items()}


@pytest.mark.parametrize("shape", [(6, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_matches_torch_here_and_in_caffe2(shape, training, torch, caffe2):
    feeds = batch_norm_feeds(*shape)
    op = Op("SpatialBN", BATCH_NORM, TRAINING, {"is_test": False})
    ops = with_gradients(op if training else bind(op).for_testing(op), feeds)
    expected = torch(batch_norm_in_torch, feeds, training)
    net = graph_to_proto(Graph("test", tuple(ops))).SerializeToString()
    for got in (evaluate(ops, feeds), caffe2(run_in_caffe2, [net], feeds, list(expected))):
        for name, value in expected.items():
            np.testing.assert_allclose(got[name], value, 1e-4, 1e-4, err_msg=name)


def test_caffe2s_test_mode_gradient_node_gives_the_right_gradient(torch):
    feeds, outputs = batch_norm_feeds(2, 3, 4), ("x_grad", "scale_grad", "bias_grad")
    op = Op("SpatialBNGradient", ("x", "scale", "dy", "mean", "var"), outputs, {"is_test": 1})
    got, expected = evaluate([op], feeds), torch(batch_norm_in_torch, feeds, False)
    for name in outputs:
        np.testing.assert_allclose(got[name], expected[name], 1e-4, 1e-5)


@pytest.mark.parametrize(("examples", "kept"), [(0, 1.0), (1, 0.9)])
def test_tiny_batches_do_not_spoil_the_running_variance(examples, kept):
    feeds = batch_norm_feeds(examples, 3)
    got = evaluate([Op("SpatialBN", BATCH_NORM, TRAINING)], feeds)
    np.testing.assert_allclose(got["var"], kept * feeds["var"], 1e-6)


def test_half_precision_images_take_float32_statistics():
    feeds = batch_norm_feeds(64, 2, 40, 40)
    feeds["x"] = (feeds["x"] * 200).astype("float16")
    got = evaluate([Op("SpatialBN", BATCH_NORM, TRAINING)], feeds)
    assert (got["y"].dtype, got["var"].dtype) == ("float16", "float32")
    np.testing.assert_allclose(got["y"].std((0, 2, 3), "float64"), abs(feeds["scale"]), 1e-2)


def test_layer_norm_survives_a_large_mean():
    x = Draw(0).floats(3, 64) + np.float32(1e4)
    y = evaluate([Op("LayerNorm", ("x",), ("y",))], {"x": x})["y"]
    np.testing.assert_allclose(y.std(1), 1, 1e-3)


@pytest.mark.parametrize(
    ("kind", "inputs", "extra", "args"),
    [
        ("LRN", 1, ("a",), {"size": 3, "alpha": 0.5, "beta": 0.75}),
        ("LayerNorm", 1, ("a", "b"), {}),
        ("InstanceNorm", 3, ("a", "b"), {"epsilon": 0.5}),
        ("GroupNorm", 3, ("a", "b"), {"group": 2}),
    ],
)
def test_gradients_do_not_need_bookkeeping_outputs(kind, inputs, extra, args):
    feeds = batch_norm_feeds(2, 4, 3, 3)
    bare, full = (
        evaluate(with_gradients(Op(kind, BATCH_NORM[:inputs], ("y", *kept), args), feeds), feeds)
        for kept in ((), extra)
    )
    np.testing.assert_allclose(bare["x_grad"], full["x_grad"], 1e-5, 1e-6)


def test_affine_channel_is_frozen_unless_learnable():
    feeds = batch_norm_feeds(2, 3)
    got = evaluate(with_gradients(Op("AffineChannel", BATCH_NORM[:3], ("y",)), feeds), feeds)
    np.testing.assert_allclose(got["x_grad"], feeds["dy"] * feeds["scale"])
    assert not {"scale_grad", "bias_grad"} & set(got)


@pytest.mark.parametrize("kind", ["Normalize", "NormalizeL1"])
def test_zero_vectors_normalize_to_zero(kind):
    feeds = {"x": np.zeros((2, 3), "float32"), "dy": np.ones((2, 3), "float32")}
    got = evaluate(with_gradients(Op(kind, ("x",), ("y",)), feeds), feeds)
    assert not got["y"].any() and np.isfinite(got["x_grad"]).all()


def test_dropout_drops_its_ratio_and_only_in_training():
    op, x = Op("Dropout", ("x",), ("y", "mask"), {"ratio": 0.2}), Draw(0).positive(200, 200)
    got = evaluate([op], {"x": x})
    assert got["mask"].mean() == pytest.approx(0.8, abs=0.01)
    np.testing.assert_allclose(got["y"], x * got["mask"] / 0.8, 1e-6)
    np.testing.assert_array_equal(evaluate([bind(op).for_testing(op)], {"x": x})["y"], x)


@pytest.mark.parametrize(
    ("kind", "inputs", "args", "message"),
    [
        ("SpatialBN", 5, {}, "5 outputs unless is_test=1"),
        ("SpatialBN", 5, {"is_test": 1, "order": "NHWC"}, "must be equal, but are 5 and 4"),
        ("SpatialBN", 5, {"num_batches": 2}, "only num_batches=1"),
        ("LayerNorm", 3, {}, "elementwise_affine=1"),
        ("LayerNorm", 3, {"elementwise_affine": 1}, "are 20 and 4"),
        ("GroupNorm", 3, {"group": 3}, "group=3 must divide the 4 channels"),
        ("GroupNorm", 3, {"group": 0}, "1 or more"),
        ("LRN", 1, {"size": 2}, "odd"),
        ("Dropout", 1, {"ratio": 1}, "below 1"),
    ],
)
def test_mistakes_are_named(kind, inputs, args, message):
    with pytest.raises(ParamregError, match=message):
        evaluate([Op(kind, BATCH_NORM[:inputs], ("y",), args)], batch_norm_feeds(2, 4, 5))


def test_a_loss_on_bookkeeping_is_refused():
    with pytest.raises(ParamregError, match="first output only"):
        differentiate([Op("LayerNorm", ("x",), ("y", "m", "s"))], Request([("m", None)], ["x"]))


@pytest.mark.parametrize("is_test", [False, True])
def test_batch_norm_keeps_channels_adjacent_in_memory(is_test):
    feeds = batch_norm_feeds(2, 8, 30, 40)
    ops = with_gradients(Op("SpatialBN", BATCH_NORM, TRAINING, {"is_test": is_test}), feeds)
    moved = {name: np.moveaxis(np.moveaxis(feeds[name], 1, 3).copy(), 3, 1) for name in ("x", "dy")}
    got, expected = evaluate(ops, {**feeds, **moved}), evaluate(ops, feeds)
    for name in ("y", "x_grad"):
        assert got[name].strides == moved["x"].strides
        np.testing.assert_allclose(got[name], expected[name], 1e-4, 1e-5)
