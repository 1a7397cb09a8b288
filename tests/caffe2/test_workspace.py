"""Running nets through Caffe2's API."""

import numpy as np
import pytest

from paramreg.caffe2.python import core, workspace


@pytest.fixture(autouse=True)
def fresh_workspace():
    workspace.ResetWorkspace()


def test_feeding_and_fetching_copy():
    value = np.float32([1, 2])
    workspace.FeedBlob("x", value)
    value[0] = workspace.FetchBlob("x")[1] = 9
    assert workspace.blobs["x"].tolist() == [1, 2]


def test_text_comes_back_as_bytes():
    workspace.FeedBlob("one", "é")
    workspace.FeedBlob("many", np.array([["a", "bc"]]))
    assert workspace.FetchBlob("one") == "é".encode()
    assert workspace.FetchBlob("many").tolist() == [[b"a", b"bc"]]


def test_a_created_net_updates_its_blobs_and_leaves_copies_alone():
    net = core.Net("count")
    net.Copy("x", "before")
    net.WeightedSum(["x", "one", "one", "one"], "x")
    workspace.blobs.update(x=np.float32([0]), one=np.float32([1]))
    workspace.CreateNet(net)
    assert workspace.HasBlob("before")
    workspace.RunNet(net.Name(), 3)
    assert workspace.FetchBlobs(["before", "x"]) == [2, 3]
    with pytest.raises(RuntimeError, match="overwrite"):
        workspace.CreateNet(net)


def test_a_plan_runs_its_steps_in_turn():
    init, double = core.Net("init"), core.Net("double")
    double.Scale(init.Const(1.0, "x"), "x", scale=2.0)
    plan = core.Plan("plan")
    plan.AddStep(core.ExecutionStep("init", init))
    plan.AddStep(core.execution_step("outer", [core.ExecutionStep("inner", double, 2)], num_iter=3))
    workspace.RunPlan(plan)
    assert workspace.FetchBlob("x") == 2**6


def test_a_refused_run_changes_nothing():
    net = core.Net("refused")
    net.Scale("x", "x", scale=2.0)
    net.Gather(["x", "ids"], "y")
    workspace.FeedBlob("x", np.float32([1]))
    with pytest.raises(RuntimeError, match="'ids'"):
        workspace.CreateNet(net)
    workspace.CreateNet(net, input_blobs=["ids"])
    with pytest.raises(RuntimeError, match="'ids'"):
        workspace.RunNet(net)
    workspace.FeedBlob("ids", np.int32([5]))
    with pytest.warns(UserWarning, match="Gather.*test_workspace.py"):
        assert not workspace.RunNet(net, allow_fail=True)
    assert workspace.FetchBlob("x") == 1


def test_named_workspaces_are_apart():
    workspace.FeedBlob("x", np.int32(1))
    with workspace.WorkspaceGuard("apart"):
        assert workspace.Blobs() == []
    own = workspace.C.Workspace()
    own.create_blob("x").feed(np.float32(-2))
    own.run(core.CreateOperator("Abs", "x", "y"))
    assert (own.blobs["y"].fetch(), workspace.Blobs()) == (2, ["x"])


def seeded_fills(package):
    import importlib

    core = importlib.import_module(package + ".python.core")
    workspace = importlib.import_module(package + ".python.workspace")
    net = core.Net("seeded")
    net.Proto().device_option.random_seed = 5
    net.XavierFill([], "a", shape=[4, 8])
    with core.DeviceScope(core.DeviceOption(0, random_seed=6)):
        net.GaussianFill([], "b", shape=[4, 8])
    workspace.RunNetOnce(net)
    return workspace.FetchBlobs(["a", "b"])


def test_seeded_fills_give_the_values_of_caffe2(caffe2):
    expected = caffe2(seeded_fills, "caffe2")
    np.testing.assert_allclose(seeded_fills("paramreg.caffe2"), expected, atol=1e-5)


def test_unseeded_fills_differ_from_run_to_run():
    fill, seen = core.CreateOperator("UniformFill", [], "x", shape=[8]), set()
    for _ in range(3):
        workspace.RunOperatorOnce(fill)
        seen.add(workspace.FetchBlob("x").tobytes())
    assert len(seen) == 3


def test_shapes_are_inferred_without_running():
    init, net = core.Net("init"), core.Net("shapes")
    net.FC(
        ["x", init.XavierFill([], "w", shape=[3, 2]), init.ConstantFill([], "b", shape=[3])], "y"
    )
    shapes, types = workspace.InferShapesAndTypes([init, net], {"x": [5, 2]})
    assert (shapes["y"], types["y"], workspace.Blobs()) == ([5, 3], core.DataType.FLOAT, [])


@pytest.mark.parametrize("inputs", [["x", "w", "b"], ["w", "b", "x"]])
def test_a_predictor_neither_reuses_inputs_nor_overwrites_weights(inputs):
    init, net = core.Net("init"), core.Net("predict")
    for name, value in {"x": [[0.0]], "w": [[1.0, 2.0]], "b": [0.0]}.items():
        init.Const(value, name)
    net.AddExternalInput(*inputs)
    net.AddExternalOutput(net.FC(["x", "w", "b"], "y"))
    predictor = workspace.Predictor(init.Proto().SerializeToString(), net.Proto())
    x = np.float32([[3, 4]])
    assert predictor.run([x]) == predictor.run({"x": x}) == [11]
    for feeds, text in (([], "'x' is missing"), ([x, x], "2 inputs"), ({"x": x, "w": x}, "'w'")):
        with pytest.raises(RuntimeError, match=text):
            predictor.run(feeds)
    assert workspace.Blobs() == []
