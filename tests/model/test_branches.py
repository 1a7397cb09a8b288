"""`net.cond` does what a model of just the chosen branch does, and ties hold across branches."""

import numpy as np
import onnxruntime
import pytest

import paramreg as pr
from paramreg import derive, layers, optim
from tests.support.peers import run_in_caffe2

X = np.random.default_rng(0).normal(size=(5, 2, 3, 3)).astype("f")
FLAGS = [True, False]


def build(fixed=None):
    """Three towers on one set of parameters. With `fixed`, Python chooses the branch."""
    model = pr.ModelHelper("m")
    x, flag = model.input("x", (None, 2, 3, 3)), model.input("flag", (), "bool")

    def tower(scope, x):
        with pr.NameScope(scope):
            return layers.fc(model, layers.batch_norm(model, x, "bn"), "fc", 4)

    def then():
        y = tower("a", x) * tower("b", -x)
        return model.net.Softmax(y, y), x

    def otherwise():
        w = model.create_param("own_w", (2, 2, 1, 1))
        return model.net.Tanh(tower("c", model.net.Conv([x, w]))), 2 * x

    with pr.ParameterSharing({"[bc]": "a"}):
        if fixed is None:
            y, z = model.net.cond(flag, then, otherwise)
        else:
            y, z = then() if fixed else otherwise()
    model.net.Add(
        [model.net.SumSqrElements(model.net.Copy(y, "y")), model.net.SumElements(z)], "loss"
    )
    return model


def feeds(flag):
    return {"x": X, "flag": flag}


def assert_alike(first, second, names):
    for name in names:
        np.testing.assert_allclose(first[name], second[name], 1e-4, 1e-6, err_msg=name)


def untie(model):
    for name in ("b/fc_w", "b/bn_rm", "c/fc_b", "c/bn_riv"):
        if name in model.registry:
            model.untie(name)


def adapt(model):
    model.reparameterize(["a/fc_w"], derive.LoRA(2))


def freeze(model):
    model.freeze(model.params(match="*/bn_*"))


@pytest.mark.parametrize("change", [id, untie, adapt, freeze])
@pytest.mark.parametrize("flag", FLAGS)
def test_training_is_that_of_the_chosen_branch(flag, change):
    spaces = []
    for model in (build(), build(flag)):
        change(model)
        step, ws = optim.SGD(0.1).minimize(model, "loss"), pr.Workspace(model)
        for _ in range(3):
            ws.run(step, feeds(flag))
        spaces.append(ws)
    assert_alike(*spaces, [name for p in model.params() for name in p.aliases or [p.name]])
    assert ("own_w" in pr.visit.diff(spaces[0], pr.Workspace(spaces[0].registry))) != flag


@pytest.mark.parametrize("change", [id, untie, adapt])
def test_caffe2_and_onnx_run_the_saved_net(tmp_path, caffe2, change):
    change(model := build())
    step, ws = optim.SGD(0.1).minimize(model, "loss"), pr.Workspace(model)
    for flag in FLAGS:
        ws.run(step, feeds(flag))
    paths = pr.save_nets(tmp_path, model, ws, outputs="y")
    pr.export_onnx(tmp_path / "a.onnx", model, ws, outputs="y")
    session, (again, values) = (
        onnxruntime.InferenceSession(tmp_path / "a.onnx"),
        pr.load_nets(*paths),
    )
    assert set(again.registry) == set(model.registry)
    for flag in FLAGS:
        given = feeds(np.array(flag))
        expected = ws.run(model.predict_net("y"), given, "y")
        assert_alike(
            caffe2(run_in_caffe2, [p.read_bytes() for p in paths], given, ["y"]), expected, "y"
        )
        assert_alike({"y": session.run(None, given)[0]}, expected, "y")
        assert_alike(values.run(again.net, given, "y"), expected, "y")


def test_a_loaded_branch_can_be_untied(tmp_path):
    model = build()
    again, ws = pr.load_nets(*pr.save_nets(tmp_path, model, pr.Workspace(model), outputs="y"))
    before = [ws.run(again.net, feeds(flag), "y")["y"] for flag in FLAGS]
    again.untie("c/fc_w")
    ws["c/fc_w"] = np.zeros((4, 18))
    np.testing.assert_array_equal(ws.run(again.net, feeds(True), "y")["y"], before[0])
    assert before[1].any() and not ws.run(again.net, feeds(False), "y")["y"].any()


def test_adapters_and_views_in_a_branch_survive_a_file(tmp_path):
    model = pr.ModelHelper("m")
    x, flag = model.input("x", (None, 2)), model.input("flag", (), "bool")
    w = model.create_param("w", (2, 2))
    for name in ("plain", "viewed"):
        with pr.ParameterSharing({"t": derive.Transposed("w")} if name == "viewed" else {}):
            used = model.create_param("t", (2, 2)) if name == "viewed" else w
        model.net.Copy(model.net.cond(flag, lambda used=used: x @ used, lambda: x), name)
    model.reparameterize(["w"], derive.LoRA(1))
    ws, outputs = pr.Workspace(model), ["plain", "viewed"]
    ws["w_lora_b"] = np.ones((2, 1))
    again, values = pr.load_nets(*pr.save_nets(tmp_path, model, ws, outputs=outputs))
    values["w_lora_b"] = np.full((2, 1), 2)
    found, read = (
        values.run(again.net, {x: np.eye(2), flag: True}, outputs),
        ws["w"] + 2 * ws["w_lora_a"],
    )
    assert_alike(found, {"plain": read, "viewed": read.T}, outputs)


def test_a_training_net_survives_its_proto():
    model = build()
    grad, ws = model.add_gradients("loss")["a/fc_w"], pr.Workspace(model)
    copy = pr.Net.from_proto(model.net.to_proto())
    for flag in FLAGS:
        assert_alike(*(ws.run(net, feeds(flag), grad) for net in (copy, model.net)), [grad])


@pytest.mark.parametrize("flag", FLAGS)
def test_a_module_trains_alike_and_exports(flag):
    torch = pytest.importorskip("torch")
    from paramreg.torch import to_module

    model = build()
    ws, given = pr.Workspace(model), (torch.from_numpy(X), torch.tensor(flag))
    module = to_module(model, ws, outputs="loss")
    module(*given).backward()
    grad = model.add_gradients("loss")["a/fc_w"]
    assert_alike({grad: module.a.fc_w.grad}, ws.run(model.net, feeds(flag), grad), [grad])
    assert_alike({"a/bn_rm": module.a.bn_rm}, ws, ["a/bn_rm"])
    if flag:
        program = torch.export.export(module.eval(), given).module()
        other = given[0], ~given[1]
        torch.testing.assert_close(program(*other), module(*other))


def test_branches_nest_and_may_write_the_blobs_around_them():
    model = pr.ModelHelper("m")
    net, x, w = model.net, model.input("x", ()), model.create_param("w", (), pr.init.Constant(3))
    total, zero, one = net.Copy(x, "total"), net.constant(0), net.constant(1)

    def double():
        net.Scale(total, total, scale=2)

    assert net.cond(net.GT([x, one]), double, lambda: None) is None
    y = net.cond(
        net.LT([x, zero]),
        lambda: w,
        lambda: net.cond(net.LT([x, one]), lambda: total, lambda: w * total),
    )
    assert (model.outputs, y.shape, y.dtype) == ([y], (), "float32")
    grads, ws = model.add_gradients(y, wrt=[x, w]), pr.Workspace(model)
    for value, expected in {-1: [3, 0, 1], 0.5: [0.5, 1, 0], 2: [12, 6, 4]}.items():
        assert list(ws.run(net, {x: value}, [y, grads[x], grads[w]]).values()) == expected


@pytest.mark.parametrize(
    ("otherwise", "message"),
    [
        (lambda net, x, inner: (x, x), "matching blobs"),
        (lambda net, x, inner: None, "otherwise  nothing"),
        (lambda net, x, inner: net.Cast(x, to="int32"), "otherwise  int32"),
        (lambda net, x, inner: net.Concat([x, x], axis=1), r"otherwise  float32 \(None, 4\)"),
        (lambda net, x, inner: net.Relu(inner), "only inside its branch"),
        (lambda net, x, inner: 1.0, "net.constant"),
    ],
)
def test_a_refused_cond_leaves_nothing_behind(otherwise, message):
    model, inner = pr.ModelHelper("m"), []
    x, flag = model.input("x", (None, 2)), model.input("flag", (1,), "bool")

    def then():
        inner.append(layers.fc(model, x, "fc", 2))
        return inner[-1]

    with pytest.raises(pr.ParamregError, match=message):
        model.net.cond(flag, then, lambda: otherwise(model.net, x, inner[0]))
    assert (model.net.ops, model.params(), model.param_init_net.ops) == ((), [], ())
    assert then() == "fc"


def test_the_flag_is_one_bool_and_the_branches_are_functions():
    net = pr.Net()
    x, flags = net.input("x", ()), net.input("flags", (2,), "bool")
    for flag in (x, flags):
        with pytest.raises(pr.ShapeError, match="needs one bool"):
            net.cond(flag, lambda: x, lambda: x)
    with pytest.raises(pr.ParamregError, match="two functions"):
        net.cond(flags, x, x)
