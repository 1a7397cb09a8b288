"""Recurrent layers against Caffe2's: names, values, gradients and files."""

import numpy as np
import pytest
from google.protobuf import text_format

import paramreg as pr
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import brew, core, model_helper, rnn_cell, workspace
from paramreg.caffe2.python.modeling.parameter_sharing import ParameterSharing
from tests.support.peers import run_in_caffe2

LAYERS = [
    ("LSTM", {}),
    ("LSTM", {"forget_bias": 1.0, "drop_states": True, "outputs_with_grads": (0, 1, 3)}),
    ("LSTM", {"initial_states": None, "seq_lengths": None}),
    ("LSTM", {"dim_out": [4, 3], "initial_states": None}),
    ("LSTM", {"static_rnn_unroll_size": 5}),
    ("GRU", {"initial_states": ["h"]}),
    ("GRU", {"initial_states": ["h"], "linear_before_reset": True, "drop_states": True}),
]


def train_step(root, kind, options):
    from importlib import import_module

    core, helpers, workspace, cells = (
        import_module(f"{root}.python.{name}")
        for name in (
            "core",
            "model_helper",
            "workspace",
            "gru_cell" if kind == "GRU" else "rnn_cell",
        )
    )
    rng = np.random.RandomState(0)
    shapes = {"x": (5, 3, 2), "h": (1, 3, 4), "c": (1, 3, 4)}
    feeds = {"s/" + name: rng.randn(*shape).astype("f") for name, shape in shapes.items()}
    feeds["s/lengths"] = np.array([5, 2, 4], "i")
    lengths, h, c = (core.BlobReference("s/" + name) for name in ("lengths", "h", "c"))
    given = {"seq_lengths": lengths, "initial_states": [h, c], "dim_out": 4, **options}
    model = helpers.ModelHelper("rnn")
    with core.NameScope("s"):
        outputs = getattr(cells, kind)(model, "x", dim_in=2, scope="rnn", **given)
        parts = [model.net.SumElements(outputs[i]) for i in given.get("outputs_with_grads", [0])]
        loss = model.net.Sum(parts, "loss")
    forward = model.Proto().SerializeToString()
    grads = model.AddGradientOperators([loss])

    workspace.ResetWorkspace()
    workspace.RunNetOnce(model.param_init_net)
    for param in sorted(map(str, model.params)):
        feeds[param] = rng.randn(*workspace.FetchBlob(param).shape).astype("f") / 2
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(model.net)
    values = {str(blob): workspace.FetchBlob(blob) for blob in outputs}
    gradients = {name: workspace.FetchBlob(grads[name]) for name in feeds if name in grads}
    nets = model.InitProto().SerializeToString(), forward, model.Proto().SerializeToString()
    return list(map(str, model.params)), values, gradients, feeds, nets


def assert_same(got, expected):
    assert list(got) == list(expected)
    for name, value in expected.items():
        assert got[name].shape == value.shape, name
        np.testing.assert_allclose(got[name], value, 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize(("kind", "options"), LAYERS)
def test_layer_matches_caffe2(kind, options, caffe2):
    params, values, gradients, feeds, nets = train_step("paramreg.caffe2", kind, options)
    expected = caffe2(train_step, "caffe2", kind, options)
    assert params == expected[0]
    assert_same(values, expected[1])
    assert_same(gradients, expected[2])
    if "static_rnn_unroll_size" not in options:
        assert_same(caffe2(run_in_caffe2, [nets[1]], feeds, list(values)), values)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(("kind", "options"), LAYERS[:4] + LAYERS[5:])
def test_caffe2_nets_run(kind, options, as_text, caffe2):
    _, values, gradients, feeds, nets = caffe2(train_step, "caffe2", kind, options)
    forward, training = map(caffe2_pb2.NetDef.FromString, nets[1:])
    for arg in (a for net in (forward, training) for op in net.op for a in op.arg):
        if as_text and arg.HasField("n"):
            arg.s = text_format.MessageToBytes(arg.n)
            arg.ClearField("n")
    assert_same(
        pr.Workspace().run(pr.Net.from_proto(forward), used(forward, feeds), values), values
    )

    workspace.ResetWorkspace()
    workspace.blobs.update(feeds)
    workspace.RunNetOnce(training)
    assert_same({name: workspace.FetchBlob(name + "_grad") for name in gradients}, gradients)


def test_a_loaded_lstm_has_its_tags(caffe2, tmp_path):
    *_, (init, forward, _) = caffe2(train_step, "caffe2", "LSTM", {})
    (tmp_path / "init_net.pb").write_bytes(init)
    (tmp_path / "predict_net.pb").write_bytes(forward)
    model, _ = pr.load_nets(tmp_path)
    assert [info.name for info in model.params(tags="BIAS")] == ["s/rnn/i2h_b", "s/rnn/gates_t_b"]
    assert set(model.inputs) == {"s/x", "s/h", "s/c", "s/lengths"}


def used(net, feeds):
    return {name: value for name, value in feeds.items() if name in net.external_input}


def test_shared_layers_sum_their_gradients():
    def gradients(sides):
        workspace.ResetWorkspace()
        model, losses = model_helper.ModelHelper(), []
        x, zeros = core.BlobReference("x"), core.BlobReference("zeros")
        with ParameterSharing(dict.fromkeys(sides, "a")):
            for side in sides:
                with core.NameScope(side):
                    hidden = rnn_cell.LSTM(model, x, None, [zeros, zeros], 2, 3, "lstm")[0]
                    losses.append(model.net.SumElements(hidden, "loss"))
        grads = model.AddGradientOperators(losses)
        model.InitProto().device_option.random_seed = 1
        workspace.blobs.update(x=np.ones((4, 1, 2), "f"), zeros=np.zeros((1, 1, 3), "f"))
        workspace.RunNetOnce(model.param_init_net)
        workspace.RunNetOnce(model.net)
        return {str(name): workspace.FetchBlob(grads[name]) for name in [*model.params, zeros]}

    assert_same(gradients("ab"), {name: 2 * value for name, value in gradients("a").items()})


def test_the_backward_step_sees_the_forward_dropout_mask():
    class Dropping(rnn_cell.RNNCell):
        def get_state_names_override(self):
            return ["state"]

        def apply_override(self, model, input_t, seq_lengths, states, timestep):
            return [brew.dropout(model, input_t, "state", is_test=False)]

    model = model_helper.ModelHelper()
    output, _ = Dropping("cell").apply_over_sequence(model, "x", None, ["zeros"])
    grads = model.AddGradientOperators([model.net.SumElements(output, "loss")])
    workspace.blobs.update(x=np.ones((3, 2, 40), "f"), zeros=np.zeros(40, "f"))
    workspace.RunNetOnce(model.net)
    mask = workspace.FetchBlob(output)
    np.testing.assert_array_equal(workspace.FetchBlob(grads["x"]), mask)
    assert not np.array_equal(mask[0], mask[1])
