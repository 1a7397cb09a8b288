"""Building nets through Caffe2's API."""

import copy

import numpy as np
import pytest

from paramreg.caffe2.errors import OutOfScopeError
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core, utils, workspace
from paramreg.errors import ParamregError


@pytest.fixture(autouse=True)
def fresh_workspace():
    workspace.ResetWorkspace()


def names_and_arguments(package):
    import importlib

    core = importlib.import_module(package + ".python.core")
    net = core.Net("naming")
    given = [net.Relu("x"), net.Relu("x"), net.Relu("x"), *net.Concat(["x"], 2), net.NextName()]
    option = core.DeviceOption(0, random_seed=7)
    with core.NameScope("s"), core.DeviceScope(option):
        given += [net.Relu("x", 1), net.Relu("x", "y"), net.NextScopedBlob("y"), net.NextBlob("y")]
        given += [net.Const([1, 2]), net.Const(0.5, "half"), given[0].Add("y", "sum") + "_w"]
    net.Scale("x", "z", scale=1, engine="E", name="n", skipped=None, flag=True, text="a", f=[0.5])
    net.Scale("x", "z", scale=1.0, dims=np.array([1, 2]), words=["a", "b"], random_seed=3)
    part, outputs = net.ClonePartial("part", {"s/y": "other"}, ["s/sum"])
    clone = net.Clone("copy", {"x": "input"}, op_id_mask=[0, 4]).AppendNet(part)

    def listed(proto):
        ops = [
            (
                op.type,
                list(op.input),
                list(op.output),
                op.name,
                op.engine,
                op.device_option.random_seed,
                *(
                    (a.name, a.i, a.f, a.s, list(a.ints), list(a.floats), list(a.strings))
                    for a in sorted(op.arg, key=lambda a: a.name)
                ),
            )
            for op in proto.op
        ]
        return ops, sorted(proto.external_input), list(proto.external_output)

    nets = [listed(each.Proto()) for each in (net, part, clone)]
    return [str(blob) for blob in given + outputs], nets, core.Net("naming").Name()


def test_names_and_arguments_are_those_of_caffe2(caffe2):
    assert names_and_arguments("paramreg.caffe2") == caffe2(names_and_arguments, "caffe2")


def gradients(package):
    import importlib

    core = importlib.import_module(package + ".python.core")
    workspace = importlib.import_module(package + ".python.workspace")
    workspace.ResetWorkspace()
    random = np.random.RandomState(0)
    for name, shape in {"table": (5, 3), "w": (3, 3), "b": (3,), "head": (4, 3)}.items():
        workspace.FeedBlob(name, random.randn(*shape).astype("f"))
    workspace.FeedBlob("ids", np.array([0, 2, 2, 4], "i"))
    net = core.Net("gradients")
    net.AddExternalInput("head")
    hidden = net.FC([net.Gather(["table", "ids"], "x"), "w", "b"], "h")
    y = net.FC([hidden.Relu([], "h"), "w", "b"], "y")
    found = net.AddGradientOperators({y: "head"})
    rows = net.DeduplicateGradientSlices(found["table"], "mean")
    dense = net.SparseToDense([rows.indices, rows.values, "table"], "dense")
    workspace.RunNetOnce(net)
    names = [str(found[blob]) for blob in ("w", "b", "x", "h", "y")] + [str(dense)]
    return dict(zip(names, workspace.FetchBlobs(names)))


def test_gradients_have_the_names_and_values_of_caffe2(caffe2):
    ours, theirs = gradients("paramreg.caffe2"), caffe2(gradients, "caffe2")
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        np.testing.assert_allclose(ours[name], value, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("handed_out", [False, True])
def test_a_gradient_sees_the_value_before_it_was_overwritten(handed_out):
    net = core.Net("overwrites")
    net.Copy("x", "y")
    net.Mul(["y", "y"], "y")
    if handed_out:
        net.Proto()
    net.AddGradientOperators(["y"])
    workspace.FeedBlob("x", np.float32([3, 4]))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("x_grad").tolist() == [6, 8]


def test_skipped_operators_get_no_gradient():
    net = core.Net("skip")
    net.Tanh(net.Relu("x", "h"), "y")
    assert set(net.AddGradientOperators(["y"], skip=1)) == {"h", "y"}


def test_edits_through_a_kept_reference_count():
    net = core.Net("edited")
    net.Scale("x", "y", scale=2.0)
    first = net.Proto().op[0]
    net.Scale("y", "z", scale=10.0)
    workspace.FeedBlob("x", np.float32(1))
    for scale in (3.0, 4.0):
        first.arg[0].f = scale
        part, (z,) = net.ClonePartial("part", [], ["z"])
        workspace.RunNetOnce(part)
        assert workspace.FetchBlob(z) == 10 * scale


def test_operators_added_to_the_proto_define_blobs():
    net = core.Net("grown")
    proto = net.Proto()
    assert not net.BlobIsDefined("y")
    proto.op.extend([core.CreateOperator("Relu", "x", "y")])
    net.Tanh("y", "z")
    assert "y" not in proto.external_input


def test_a_deep_copy_goes_its_own_way():
    net = core.Net("original")
    net.Relu("x", "y")
    net.Proto()
    twin = copy.deepcopy(net)
    twin.Relu("other", "z")
    assert (len(net.Proto().op), list(twin.Proto().external_input)) == (1, ["x", "other"])


def test_arguments_are_taken_at_the_call():
    net, shape, values = core.Net("taken"), [2], np.float32([1, 2])
    net.GivenTensorFill([], "a", shape=shape, values=values)
    net.ConstantFill([], "b", shape=shape, value=1)
    net.ConstantFill([], "c", shape=shape, value=1.0)
    shape[0], values[0] = 5, 9
    workspace.RunNetOnce(net)
    a, b, c = workspace.FetchBlobs("abc")
    assert (a.tolist(), b.dtype, c.dtype, c.shape) == ([1, 2], np.int64, np.float32, (2,))


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda net: net.Rleu("x"), AttributeError, "Relu"),
        (lambda net: net.Relu([None]), TypeError, "None"),
        (lambda net: net.Relu("q", bad={}), ValueError, "'bad'"),
        (lambda net: net.Relu("q", bad=[1, "a"]), ValueError, "'bad'"),
        (lambda net: net.AddExternalInput("q", "x"), AssertionError, "'x'"),
        (lambda net: net.AddExternalOutput("y", "q"), AssertionError, "'q'"),
        (lambda net: net.GetBlobRef("q"), KeyError, "'q'"),
        (lambda net: net.ClonePartial("p", [], ["q"]), AssertionError, "'q'"),
        (lambda net: net.AddGradientOperators(["q"]), RuntimeError, "'q'"),
        (lambda net: net.ONNXWhile(["x"]), OutOfScopeError, "ONNX backend"),
        (lambda net: core.execution_step("s", net, only_once=True), OutOfScopeError, "plans"),
    ],
)
def test_mistakes_are_named_and_change_nothing(mistake, kind, text):
    net = core.Net("mistakes")
    net.Relu("x", "y")
    before = net.graph()
    with pytest.raises(kind, match=text) as caught:
        mistake(net)
    assert isinstance(caught.value, ParamregError)
    assert net.graph() is before


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i4", "i8", "?"])
def test_tensors_survive_their_message(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    data = utils.NumpyArrayToCaffe2Tensor(array, "a").SerializeToString()
    back = utils.Caffe2TensorToNumpyArray(caffe2_pb2.TensorProto.FromString(data))
    assert back.dtype == array.dtype
    np.testing.assert_array_equal(back, array)
