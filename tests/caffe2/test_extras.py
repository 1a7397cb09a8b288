"""The less common parts of the API that public programs use."""

import importlib
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from paramreg.caffe2.errors import OutOfScopeError
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import (
    brew,
    core,
    model_helper,
    optimizer,
    regularizer,
    utils,
    visualize,
    workspace,
)
from paramreg.errors import ParamregError


@pytest.fixture(autouse=True)
def fresh_workspace():
    workspace.ResetWorkspace()


def test_a_net_that_opens_its_own_database_moves_through_it(tmp_path):
    path = str(tmp_path / "numbers.db")
    transaction = core.C.create_db("minidb", path, core.C.Mode.write).new_transaction()
    for number in np.arange(6):
        example = caffe2_pb2.TensorProtos(protos=[utils.NumpyArrayToCaffe2Tensor(number)])
        transaction.put(str(number), example.SerializeToString())
    net = core.Net("reading")
    net.TensorProtosDBInput([net.CreateDB([], "db", db=path, db_type="minidb")], "x", batch_size=2)
    workspace.CreateNet(net)
    for expected in ([0, 1], [2, 3], [4, 5], [0, 1]):
        workspace.RunNet(net)
        assert workspace.FetchBlob("x").tolist() == expected


def exchange_blob(content):
    from caffe2.python import workspace

    workspace.DeserializeBlob("x", content)
    return workspace.FetchBlob("x"), workspace.SerializeBlob("x")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "uint8", "bool"])
def test_serialized_blobs_go_to_caffe2_and_back(dtype, caffe2):
    value = np.arange(6).reshape(2, 3).astype(dtype)
    workspace.FeedBlob("x", value)
    seen, content = caffe2(exchange_blob, workspace.SerializeBlob("x"))
    workspace.DeserializeBlob("y", content)
    for got in (seen, workspace.FetchBlob("y")):
        assert (got.dtype, got.tolist()) == (value.dtype, value.tolist())


def test_a_string_is_serialized_and_damage_is_refused():
    workspace.FeedBlob("x", "text")
    workspace.DeserializeBlob("y", workspace.SerializeBlob("x"))
    for content in (b"", b"\xff\xff", "text"):
        with pytest.raises(ParamregError, match="no saved blob"):
            workspace.DeserializeBlob("y", content)
    assert workspace.FetchBlob("y") == b"text"


@pytest.mark.parametrize(
    ("penalty", "name", "value", "gradient"),
    [
        (regularizer.L1Norm(0.1), "w_l1_regularization", 0.3, [0.1, -0.1]),
        (regularizer.L2Norm(0.1), "w_l2_regularization", 0.5, [0.2, -0.4]),
        (regularizer.ElasticNet(0.1, 0.2), "w_elastic_net_regularization", 1.3, [0.5, -0.9]),
    ],
)
def test_regularizers(penalty, name, value, gradient):
    net, w = core.Net("penalty"), core.BlobReference("w")
    assert penalty(net, net, w, by="after_optimizer") is None
    net.AddGradientOperators([penalty(net, net, w, by="on_loss")])
    workspace.FeedBlob(w, np.float32([1, -2]))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(name) == pytest.approx([value])
    assert workspace.FetchBlob("w_grad") == pytest.approx(gradient)


def test_a_python_operator_differentiates_chosen_blobs():
    def make(factor):
        def forward(inputs, outputs, ws):
            outputs[0].feed(inputs[0].data)
            outputs[1].feed(factor * inputs[1].data * ws.fetch_blob("k"))

        return forward

    def backward(inputs, outputs, ws):
        *_, head = inputs
        outputs[0].feed(len(inputs) * head.data)

    net = core.Net("python")
    add = net.Python((make, [2], {}), backward, None, True, [1], [1])
    gradients = net.AddGradientOperators([add(["a", "b"], ["c", "d"])[1]])
    workspace.blobs.update(a=np.float32([1]), b=np.float32([2]), k=np.float32([3]))
    workspace.RunNetOnce(net)
    assert "a" not in gradients
    assert workspace.FetchBlobs(["d", gradients["b"]]) == [12, 5]


def test_a_python_operator_outside_a_net():
    workspace.FeedBlob("x", np.float32([2]))
    op = core.CreatePythonOperator(lambda x, y: y[0].feed(-x[0].data), ["x"], ["y"])
    workspace.RunOperatorOnce(op)
    assert workspace.FetchBlob("y") == -2


def test_a_masked_clone_gives_what_nothing_reads():
    net = core.Net("whole")
    net.Relu(net.Relu(net.Split("x", ["a", "b"])[0], "c"), "d")
    part = net.Clone("part", op_id_mask=[0, 1], update_external_list=True)
    assert part.external_outputs == ["b", "c"]


@pytest.fixture
def model():
    model = model_helper.ModelHelper("m")
    model.AddGradientOperators([brew.fc(model, "x", "fc", 2, 1)])
    return model


@pytest.mark.parametrize("settings", [{"policy": "stpe"}, {"policy": "step", "gamma": 0.5}])
def test_a_bad_schedule_is_refused_at_once(model, settings):
    before = model.net.graph().ops
    with pytest.raises(ParamregError, match="learning rate of SgdOptimizer"):
        optimizer.build_sgd(model, 0.1, **settings)
    assert model.net.graph().ops == before


def test_a_misspelled_setting_warns(model):
    with pytest.warns(Warning, match="ignores 'momentun'.*momentum"):
        optimizer.build_sgd(model, 0.1, momentun=0.9)


def test_debug_passes_results_and_errors_on():
    invert = utils.debug(lambda x: 1 / x)
    assert invert(2) == 0.5
    with pytest.raises(ZeroDivisionError):
        invert(0)


def test_patches_are_drawn_in_a_grid(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", pyplot := Mock())
    visualize.NCHW.ShowMultiple(np.arange(1.0, 7).reshape(3, 1, 1, 2), bg_func=np.min)
    grid = [[1, 2, 1, 3, 4], [1, 1, 1, 1, 1], [5, 6, 1, 1, 1]]
    assert pyplot.imshow.call_args.args[0].tolist() == grid
    assert visualize.NHWC.ShowSingle(np.zeros(12)).shape == (2, 2, 3)


@pytest.mark.parametrize(
    "path",
    [
        "optimizer.build_ftrl",
        "rnn_cell.MILSTM",
        "regularizer.MaxNorm",
        "workspace.StartImmediate",
        "models.resnet.create_resnet50",
    ],
)
def test_what_is_left_out_says_so(path):
    module, _, name = path.rpartition(".")
    with pytest.raises(OutOfScopeError, match=name):
        getattr(importlib.import_module(f"paramreg.caffe2.python.{module}"), name)()


def test_gradient_operators_run_one_by_one():
    forward = [core.CreateOperator("Mul", ["x", "x"], "y")]
    backward, gradients = core.GradientRegistry.GetBackwardPass(forward, ["y"])
    workspace.FeedBlob("x", np.float32([3]))
    workspace.RunOperatorsOnce(forward + backward)
    assert workspace.FetchBlob(gradients["x"]) == 6
