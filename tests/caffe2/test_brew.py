"""Helpers build the nets that Caffe2's build, and give its numbers."""

import numpy as np
import pytest

from paramreg.caffe2.python import brew, core, model_helper, workspace
from paramreg.caffe2.python.cnn import CNNModelHelper
from paramreg.caffe2.python.modeling.parameter_sharing import ParameterSharing
from paramreg.errors import ParamregError

IMAGE, MATRIX = (2, 4, 6, 6), (3, 4)
CALLS = [
    ("fc", MATRIX, (4, 5), {}),
    ("fc", MATRIX, (4, 5), {"freeze_bias": True, "weight_init": ("GaussianFill", {"std": 0.1})}),
    ("conv", IMAGE, (4, 6, 3), {"pad": 1, "stride": 2}),
    ("conv", IMAGE, (4, 6, [3, 2]), {"no_bias": True, "group": 2}),
    ("conv", IMAGE, (6, 2, 3), {"order": "NHWC", "use_cudnn": False}),
    ("conv_nd", (2, 4, 3, 4, 4), (4, 2, [2, 3, 3]), {}),
    ("conv_nd", (2, 4, 7), (4, 2, 3), {}),
    ("conv_transpose", IMAGE, (4, 3, 2), {"stride": 2}),
    ("group_conv", IMAGE, (4, 6, 3), {"group": 2}),
    ("elementwise_linear", MATRIX, (4,), {}),
    ("prelu", IMAGE, (4,), {}),
    ("relu", MATRIX, (), {}),
    ("tanh", MATRIX, (), {}),
    ("softmax", MATRIX, (), {}),
    ("dropout", MATRIX, (), {"is_test": True, "ratio": 0.3}),
    ("lrn", IMAGE, (), {"size": 3, "alpha": 0.1, "beta": 0.75}),
    ("max_pool", IMAGE, (), {"kernel": 2, "stride": 2}),
    ("average_pool", IMAGE, (), {"global_pooling": True}),
    ("spatial_bn", IMAGE, (4,), {"is_test": False, "momentum": 0.5}),
    ("spatial_bn", IMAGE, (4,), {"is_test": True}),
    ("spatial_gn", IMAGE, (4,), {"group": 2}),
    ("instance_norm", IMAGE, (4,), {}),
    ("layer_norm", MATRIX, (4,), {}),
    ("moments_with_running_stats", IMAGE, (4,), {}),
    ("transpose", IMAGE, (), {"axes": [0, 2, 3, 1]}),
    ("reduce_sum", IMAGE, (), {"axes": [1]}),
    ("arg_min", MATRIX, (), {"axis": 1}),
    ("concat", IMAGE, (), {}),
    ("concat", IMAGE, (), {"axis": 2}),
    ("sum", MATRIX, (), {}),
]


def build_and_run(root, helper, shape, args, kwargs):
    from importlib import import_module

    brew, core, helpers, workspace = (
        import_module(f"{root}.python.{name}")
        for name in ("brew", "core", "model_helper", "workspace")
    )

    def bytes_of(arg):
        return arg.SerializeToString()

    workspace.ResetWorkspace()
    model = helpers.ModelHelper("layer")
    with core.NameScope("outer"):
        result = getattr(brew, helper)(model, "x", "y", *args, **kwargs)
    model.param_init_net.Proto().device_option.random_seed = 5
    workspace.FeedBlob("outer/x", np.random.RandomState(0).randn(*shape).astype("f"))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    results = list(result) if isinstance(result, tuple) else [result]
    lists = model.params, model.weights, model.biases, model.GetComputedParams(), results
    ops = [
        (op.type, list(op.input), list(op.output), op.engine, sorted(map(bytes_of, op.arg)))
        for op in [*model.InitProto().op, *model.Proto().op]
    ]
    values = {str(blob): workspace.FetchBlob(blob) for blob in model.GetAllParams() + results}
    return [list(map(str, blobs)) for blobs in lists], ops, values


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_helper_matches_caffe2(call, caffe2):
    blobs, ops, values = build_and_run("paramreg.caffe2", *call)
    their_blobs, their_ops, expected = caffe2(build_and_run, "caffe2", *call)
    assert blobs == their_blobs
    assert ops == their_ops or call[0] == "moments_with_running_stats"  # It takes several here.
    for name, value in expected.items():
        np.testing.assert_allclose(values[name], value, 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize(
    "call", [c for c in CALLS if c[2] and c[0] != "moments_with_running_stats"], ids=lambda c: c[0]
)
def test_every_layer_shares(call):
    helper, _, args, kwargs = call
    model = model_helper.ModelHelper()
    with ParameterSharing({"b": "a"}):
        for side in "ab":
            with core.NameScope(side):
                getattr(brew, helper)(model, "x", "y", *args, **kwargs)
    first, second = model.Proto().op
    assert first.input[1:] == second.input[1:] == list(map(str, model.GetAllParams()))


def test_groups_as_layers_equal_one_grouped_convolution():
    workspace.ResetWorkspace()
    model = CNNModelHelper()
    model.GroupConv_Deprecated("x", "split", 4, 6, 3, group=2)
    model.GroupConv("x", "whole", 4, 6, 3, group=2)
    workspace.RunNetOnce(model.param_init_net)
    parts = workspace.FetchBlobs(["split_gconv_0_w", "split_gconv_1_w"])
    workspace.FeedBlob("whole_w", np.concatenate(parts))
    workspace.FeedBlob("x", np.random.default_rng(0).normal(size=IMAGE).astype("f"))
    workspace.RunNetOnce(model.net)
    np.testing.assert_allclose(*workspace.FetchBlobs(["split", "whole"]), atol=1e-5)


def test_accuracy_keeps_top_k():
    model = model_helper.ModelHelper()
    brew.accuracy(model, ["scores", "label"], "top2", top_k=2)
    workspace.FeedBlob("scores", np.array([[3, 2, 1], [3, 2, 1]], "f"))
    workspace.FeedBlob("label", np.array([1, 2], "i"))
    workspace.RunNetOnce(model.net)
    assert workspace.FetchBlob("top2") == 0.5


def test_arg_scope_ends_with_its_block_and_yields_to_positional_arguments():
    model = model_helper.ModelHelper()
    with pytest.raises(KeyError), brew.arg_scope([brew.conv], kernel=5, pad=2):
        brew.conv(model, "x", "inside", 1, 1, 3)
        raise KeyError
    brew.conv(model, "x", "outside", 1, 1, 3)
    inside, outside = (op.args for op in model.net.graph().ops)
    assert (inside["kernel"], inside["pad"], outside.get("pad")) == (3, 2, None)


def test_mistakes_are_named():
    model = model_helper.ModelHelper()
    with pytest.raises(AttributeError, match="Did you mean 'max_pool'"):
        brew.maxpool(model, "x", "y")
    with pytest.raises(ParamregError, match="video decoding"):
        brew.image_input(model, "x")
    with pytest.raises(RuntimeError, match="takes a ModelHelper"):
        brew.relu("x", "y")
    with pytest.raises(ValueError, match="group=3 must divide"):
        brew.conv(model, "x", "y", 4, 6, 3, group=3)
    assert model.params == []
