"""A Caffe2-style model keeps its meaning as a native one."""

import numpy as np
import pytest

import paramreg as pr
from paramreg.caffe2 import to_native
from paramreg.caffe2.python import brew, core, model_helper, optimizer, rnn_cell, workspace
from paramreg.caffe2.python.modeling.initializers import PseudoFP16Initializer
from paramreg.caffe2.python.modeling.parameter_sharing import ParameterSharing

RNG = np.random.default_rng(0)
FEEDS = {f"{side}/x": RNG.normal(size=(4, 2, 3, 3)).astype("f") for side in ("left", "right")}


@pytest.fixture(autouse=True)
def _empty_workspace():
    workspace.ResetWorkspace()


def siamese():
    model, towers = model_helper.ModelHelper("siamese"), []
    with ParameterSharing({"right": "left"}):
        for side in ("left", "right"):
            with core.NameScope(side):
                hidden = brew.spatial_bn(model, "x", "bn", 2, is_test=False)
                towers.append(brew.fc(model, brew.relu(model, hidden, hidden), "fc", 18, 3))
    half = model.param_init_net.ConstantFill([], "half", shape=[1], value=0.5)
    distance = model.net.Mul([model.net.SquaredL2Distance(towers), half], "distance", broadcast=1)
    model.AddGradientOperators([model.net.AveragedLoss(distance, "loss")])
    optimizer.build_adam(model, 0.01)
    return model


def trained():
    model = siamese()
    workspace.blobs.update(FEEDS)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    return model


def test_declarations_and_values_carry_over():
    model = trained()
    native, values = to_native(model)
    assert {info.name for info in native.params()} == {*map(str, model.GetAllParams()), "half"}
    info = native.param_info("right/fc_w")
    assert (info.name, info.aliases, info.tags) == ("left/fc_w", ("right/fc_w",), {"WEIGHT"})
    assert native.param_info("half").tags == native.param_info("left/bn_rm").tags == {"COMPUTED"}
    assert "the rule right -> left at test_native.py" in native.registry.explain("left/fc_w")
    assert (native.inputs, native.outputs) == (list(FEEDS), ["loss"])
    workspace.RunNetOnce(model.net)
    loss = values.run(native.net, FEEDS, ["loss"])["loss"]
    np.testing.assert_allclose(loss, workspace.FetchBlob("loss"), 1e-5)


def test_it_trains_from_its_initializers():
    native, values = to_native(siamese(), dict.fromkeys(FEEDS, (None, 2, 3, 3)))
    assert 0.1 < values["left/fc_w"].std() < 0.4
    step = pr.optim.SGD(0.01).minimize(native, "loss")
    losses = [values.run(step, FEEDS, ["loss"])["loss"] for _ in range(5)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]


def test_it_saves_and_exports(tmp_path):
    native, values = to_native(trained(), outputs="distance")
    pr.save_checkpoint(tmp_path / "model.safetensors", values)
    fresh = pr.Workspace(native)
    pr.load_checkpoint(tmp_path / "model.safetensors", fresh)
    np.testing.assert_array_equal(fresh["right/fc_w"], workspace.FetchBlob("left/fc_w"))
    runtime = pytest.importorskip("onnxruntime")
    pr.export_onnx(tmp_path / "model.onnx", native, values, outputs=["distance"])
    expected = values.run(native.predict_net("distance"), FEEDS, ["distance"])["distance"]
    (got,) = runtime.InferenceSession(str(tmp_path / "model.onnx")).run(None, FEEDS)
    np.testing.assert_allclose(got, expected, 1e-4)


def test_an_lstm_can_be_untied():
    model, x = model_helper.ModelHelper(), core.BlobReference("x")
    with ParameterSharing({"b": "a"}):
        for side in "ab":
            with core.NameScope(side):
                rnn_cell.LSTM(model, x, None, None, 2, 3, "lstm")
    native, values = to_native(model, {x: (None, None, 2)})
    outputs = [f"{side}/lstm/hidden_state_all" for side in "ab"]

    def run():
        return list(values.run(native.net, {"x": np.ones((4, 1, 2), "f")}, outputs).values())

    a, b = run()
    native.untie("b/lstm/gates_t_w")
    values["b/lstm/gates_t_w"] = np.zeros((12, 3))
    new_a, new_b = run()
    assert np.array_equal(a, b) and np.array_equal(a, new_a) and not np.allclose(b, new_b)


def test_half_precision_keeps_its_master():
    model = model_helper.ModelHelper()
    kinds = {"WeightInitializer": PseudoFP16Initializer, "BiasInitializer": PseudoFP16Initializer}
    brew.fc(model, "x", "fc", 2, 3, **kinds)
    workspace.RunNetOnce(model.param_init_net)
    _, values = to_native(model)
    for name in ("fc_w", "fc_w_fp32"):
        assert values[name].dtype == workspace.FetchBlob(name).dtype
        np.testing.assert_array_equal(values[name], workspace.FetchBlob(name))


def test_a_computed_blob_can_become_an_input():
    model = model_helper.ModelHelper(init_params=False)
    raw, _ = brew.db_input(model, ["raw", "label"], 8, "digits", "minidb")
    model.Scale(model.Cast(raw, "data", to=core.DataType.FLOAT), "data", scale=0.5)
    brew.fc(model, "data", "fc", 2, 3)
    native, _ = to_native(model, {"data": (None, 2)})
    assert (native.inputs, [op.type for op in native.net.ops]) == (["data"], ["FC"])
    with pytest.raises(pr.ParamregError, match="Did you mean 'data'"):
        to_native(model, {"dta": (None, 2)})


def test_a_branch_and_its_own_weights_carry_over():
    model = model_helper.ModelHelper()
    then, otherwise = (model_helper.ModelHelper(name, param_model=model) for name in "ab")
    then.net.Copy(brew.fc(then, "x", "fc", 2, 2, weight_init=("ConstantFill", {"value": 1.0})), "y")
    otherwise.net.Negative("x", "y")
    brew.cond(model, "flag", ["x", "y", *model.params], then, otherwise)
    native, values = to_native(model, {"x": (None, 2), "flag": ((), "bool")})
    assert native.outputs == ["y"]
    for flag, expected in ((True, [[3, 3]]), (False, [[-1, -2]])):
        assert values.run(native.net, {"x": [[1, 2]], "flag": flag}, "y")["y"].tolist() == expected
