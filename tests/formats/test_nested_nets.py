"""Files whose nets hold branches and loops: they load, run, train, save and export."""

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format

import paramreg as pr
from paramreg.caffe2.python import brew, core, model_helper
from paramreg.proto import schema
from tests.formats.test_foreign_nets import WEIGHTS, fill, load
from tests.support.peers import run_in_caffe2

X = np.float32([[1, -2], [3, 4]])
BARE = """
    name: "bare"
    op { type: "Relu" input: "x" output: "h" }
    op { type: "IsEmpty" input: "h" output: "empty" }
    op { type: "If" input: "empty"
         arg { name: "then_net" n { name: "then" op { type: "Copy" input: "h" output: "y" } } }
         arg { name: "else_net" n { name: "else"
             op { type: "FC" input: ["h", "w", "b"] output: "inner" }
             op { type: "Add" input: ["inner", "shift"] output: "y" } } } }
"""
SHIFT = fill("shift", [2], [5, 6])
INPUTS = {
    "bare": [{"x": X}, {"x": X[:0]}],
    "built": [{"x": X, "flag": np.array(f)} for f in (True, False)],
}


def bare(folder):
    return load(folder, WEIGHTS + SHIFT, BARE)


def built(folder):
    """As `brew.cond` makes it, with an If inside an If."""
    outer, first, second, inner = (model_helper.ModelHelper(name) for name in "abcd")
    inner.net.Sin(inner.net.FC(["y", "w", "b"], "again"), "y")
    first.net.Tanh(first.net.FC(["x", "w", "b"], "hidden"), "y")
    brew.cond(first, "flag", ["y", "w", "b"], inner)
    second.net.Negative("x", "y")
    brew.cond(outer, "flag", ["x", "y", "w", "b", "flag"], first, second)
    del outer.net.Proto().external_output[:]
    return load(folder, WEIGHTS, str(outer.net.Proto()))


@pytest.fixture(params=[bare, built])
def loaded(request, tmp_path, caffe2):
    """A model, its workspace, and pairs of inputs with what Caffe2 makes of the original files."""
    model, ws = request.param(tmp_path)
    texts = [(tmp_path / name).read_text() for name in ("init", "predict")]
    nets = [text_format.Parse(text, schema.NetDef()).SerializeToString() for text in texts]
    inputs = INPUTS[request.param.__name__]
    return model, ws, [(feeds, caffe2(run_in_caffe2, nets, feeds, ["y"])["y"]) for feeds in inputs]


def test_a_branch_loads_runs_and_saves_as_it_was(loaded, tmp_path, caffe2):
    model, ws, cases = loaded
    assert (model.outputs, set(model.inputs)) == (["y"], set(cases[0][0]))
    assert [model.param_info(name).tags for name in "wb"] == [{"WEIGHT"}, {"BIAS"}]
    paths = pr.save_nets(tmp_path / "again", model, ws, outputs=model.outputs)
    original = text_format.Parse((tmp_path / "predict").read_text(), schema.NetDef())
    original.op[-1].output[:] = original.op[-1].output or ["y"]  # Caffe2 wants its source.
    assert schema.NetDef.FromString(paths[1].read_bytes()).op == original.op
    again, values = pr.load_nets(*paths)
    for feeds, expected in cases:
        np.testing.assert_allclose(values.run(again.net, feeds, "y")["y"], expected, 1e-5)
        theirs = caffe2(run_in_caffe2, [path.read_bytes() for path in paths], feeds, ["y"])
        np.testing.assert_array_equal(theirs["y"], expected)


def test_a_branch_exports_to_onnx(loaded, tmp_path):
    model, ws, cases = loaded
    pr.export_onnx(tmp_path / "a.onnx", model, ws, outputs="y")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for feeds, expected in cases:
        np.testing.assert_allclose(session.run(None, feeds)[0], expected, 1e-5)


def test_a_branch_runs_and_has_the_same_gradients_as_a_module(loaded):
    torch = pytest.importorskip("torch")
    from paramreg.torch import to_module

    model, ws, cases = loaded
    module = to_module(model, ws, outputs="y")
    grad = model.add_gradients(model.net.SumSqrElements("y"))["w"]
    for feeds, expected in cases:
        y = module(*(torch.from_numpy(feeds[name]) for name in model.inputs))
        np.testing.assert_allclose(y.detach(), expected, 1e-5)
        [theirs] = torch.autograd.grad(y.square().sum() + 0 * module.w.sum(), module.w)
        np.testing.assert_allclose(ws.run(model.net, feeds, grad)[grad], theirs, 1e-4)


def test_a_branch_compiles_and_runs_on_meta(loaded):
    torch = pytest.importorskip("torch")
    from paramreg.torch import to_module

    model, ws, cases = loaded
    module = to_module(model, ws, outputs="y")
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    for feeds, expected in cases:
        given = [torch.from_numpy(feeds[name]) for name in model.inputs]
        np.testing.assert_allclose(compiled(*given).detach(), expected, 1e-5)
    assert module.to("meta")(*[x.to("meta") for x in given]).is_meta


def test_a_weight_that_only_a_branch_adds_is_a_bias(tmp_path):
    assert bare(tmp_path)[0].param_info("shift").tags == {"BIAS"}


def test_a_result_of_the_branch_not_taken_is_empty(tmp_path):
    model, ws = bare(tmp_path)
    assert ws.run(model.net, {"x": X[:0]}, "inner")["inner"].shape == (0,)


def test_a_loop_loads_with_the_weights_of_its_body(tmp_path):
    body, test, net = core.Net("body"), core.Net("test"), core.Net("loop")
    body.FC(["x", "w", "b"], "x")
    test.LT([test.SumElements("x", "sum"), test.Const(100.0, "limit")], "go")
    net.While(net.Const(True, "go"), [], loop_net=body.Proto(), cond_net=test.Proto())
    net.Proto().external_output.append("x")
    model, ws = load(tmp_path, WEIGHTS, str(net.Proto()))
    again, values = pr.load_nets(*pr.save_nets(tmp_path / "again", model, ws, outputs="x"))
    # (1, 1) -> (3, 8) -> (19, 42) -> (103, 226)
    assert values.run(again.net, {"x": np.ones((1, 2), "f")}, "x")["x"].tolist() == [[103, 226]]


def test_an_unknown_operator_keeps_what_its_net_reads(tmp_path):
    predict = """
        op { type: "Relu" input: "x" output: "h" }
        op { type: "Map" input: "x" output: "y" arg { name: "body" n {
            op { type: "Novel" input: ["row", "h", "zero"] output: "result" } } } }
    """
    model, ws = load(tmp_path, fill("zero", [1]), predict)
    assert (model.inputs, model.outputs) == (["x"], ["y"])
    init, saved = (
        schema.NetDef.FromString(path.read_bytes())
        for path in pr.save_nets(tmp_path / "again", model, ws, outputs="y")
    )
    assert [(op.type, op.input, op.output) for op in saved.op] == [
        ("Relu", ["x"], ["h"]),
        ("Map", ["x"], ["y"]),
    ]
    assert [op.output for op in init.op] == [["zero"]]
    with pytest.raises(pr.ParamregError, match="Map, Novel"):
        ws.run(model.net, {"x": X})
