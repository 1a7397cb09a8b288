"""Reparameterizations, `resize`, and training nets that follow."""

import pickle
import tracemalloc

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers, optim, visit
from paramreg.derive import LoRA, Rows, Transposed, WeightNorm
from tests.support.models import assert_close, assert_same, values

BATCH = {"ids": np.array([[1, 3, 0], [2, 1, 1]]), "labels": np.array([3, 0], "int32")}


def language_model(rows=5, width=4, **table):
    model = pr.ModelHelper("lm")
    ids, labels = model.input("ids", (None, 3), "int64"), model.input("labels", (None,), "int32")
    with pr.ParameterSharing({"head_w": "embed_w"}):
        x = layers.embedding(model, ids, "embed", rows, width, **table)
        x = model.net.Tanh(layers.fc(model, x, "mix", width))
        logits = layers.fc(model, x, "head", rows)
    model.net.SoftmaxWithLoss([logits, labels], ["probs", "loss"])
    return model


def started(steps=2, params=None, **options):
    model = language_model(**options)
    ws, net = pr.Workspace(model), optim.Adam(0.05).minimize(model, "loss", params=params)
    for _ in range(steps):
        ws.run(net, BATCH)
    return model, ws, net


def logits(model, ws):
    return ws.run(model.net, BATCH, "head")["head"]


def stepped(ws, net):
    before = dict(ws.items())
    ws.run(net, BATCH)
    return {name for name, value in ws.items() if not np.array_equal(value, before[name])}


@pytest.mark.parametrize("how", [LoRA(2, 5), WeightNorm()], ids=str)
@pytest.mark.parametrize("half", [False, True])
def test_outputs_do_not_jump(how, half):
    model, ws, net = started(**{"weight_init": init.Half(init.Gaussian())} if half else {})
    other, tolerance = pr.Workspace(model), 5e-3 if half else 1e-5
    before = logits(model, ws)
    model.reparameterize(["head_w", "mix_w"], how)
    assert_close(logits(model, ws), before, tolerance, tolerance)
    for _ in range(3):
        ws.run(net, BATCH)
    visit.copy(other, ws)
    trained = logits(model, ws)
    assert np.abs(trained - before).max() > 0.05
    model.merge(model.params())
    assert ws.keys() == ["embed_w", "mix_w", "mix_b", "head_b"]
    for values_ in (ws, other):
        assert_close(logits(model, values_), trained, tolerance, tolerance)
    assert stepped(ws, net) == set(ws)


def convolved(x, w, a, b, g):
    import torch

    x, w, a, b, g = (torch.tensor(v, requires_grad=True) for v in (x, w, a, b, g))
    results = []
    for weight, added in (
        (w + 2 * (b @ a).reshape(w.shape), (a, b)),
        (torch._weight_norm(w, g.reshape(-1, 1, 1, 1), 0), (w, g)),
    ):
        loss = torch.nn.functional.conv2d(x, weight).square().sum()
        results.append([t.numpy() for t in torch.autograd.grad(loss, added)])
    return results


def test_filters_of_a_loaded_net_agree_with_pytorch(torch, tmp_path):
    rng, model = np.random.default_rng(0), pr.ModelHelper("m")
    layers.conv(model, model.input("x", (None, 2, 4, 4)), "c", 3, 2, bias=False)
    pr.save_nets(tmp_path, model, pr.Workspace(model), outputs="c")
    x, w, a, b, g = (
        rng.normal(size=shape).astype("float32")
        for shape in ((2, 2, 4, 4), (3, 2, 2, 2), (2, 8), (3, 2), (3,))
    )
    cases = (LoRA(2, 4), {"c_w_lora_a": a, "c_w_lora_b": b}), (WeightNorm(), {"c_w": w, "c_w_g": g})
    for (how, trained), expected in zip(cases, torch(convolved, x, w, a, b, g)):
        loaded, ws = pr.load_nets(tmp_path)
        loaded.reparameterize("c_w", how)
        pr.load_checkpoint({"c_w": w, **trained}, ws)
        grads = loaded.add_gradients(loaded.net.SumSqrElements("c"))
        assert list(grads) == list(trained)
        for found, wanted in zip(ws.run(loaded.net, {"x": x}, grads).values(), expected):
            assert_close(found, wanted, 1e-4, 1e-4)


USES = {
    "FC": lambda net, w, x, ids: net.FC([x, w, net.ConstantFill(shape=w.shape[:1])]),
    "x @ w": lambda net, w, x, ids: x @ w,
    "x @ Transpose": lambda net, w, x, ids: x @ net.Transpose(w),
    "w @ x": lambda net, w, x, ids: net.MatMul([w, x], trans_a=1, trans_b=1),
    "Gather": lambda net, w, x, ids: net.Gather([w, ids]),
    "bag": lambda net, w, x, ids: net.SparseLengthsMean([w, ids, net.constant([2], "int32")]),
    "cast": lambda net, w, x, ids: net.Cast(x, to="float64") @ net.Cast(w, to="float64"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("view", ["w", Transposed("w"), Rows("w", 0, 1000)], ids=str)
def test_lora_never_forms_the_product(use, view):
    model = pr.ModelHelper("m")
    model.create_param("w", (1000, 1000))
    with pr.ParameterSharing({"v": view}):
        v = model.create_param("v", (1000, 1000))
    y = USES[use](model.net, v, model.input("x", (2, 1000)), model.input("ids", (2,), "int64"))
    model.reparameterize("w", LoRA(2))
    ws, net = pr.Workspace(model), optim.SGD(1e-4).minimize(model, model.net.SumSqrElements(y))
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 1000)), "ids": [5, 7]}
    for _ in range(2):
        ws.run(net, feeds)
    tracemalloc.start()
    ws.run(net, feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ws["w"].nbytes * (2.25 if use == "cast" else 0.25)
    adapted = ws.run(model.net, feeds, y)[y]
    model.merge("w")
    assert_close(ws.run(model.net, feeds, y)[y], adapted, 1e-3, 1e-4)


def test_adapters_are_saved_alone_and_loaded_onto_a_base(tmp_path):
    model, ws, net = started()
    pr.save_checkpoint(tmp_path / "base.safetensors", ws)
    base = logits(model, ws)
    model.reparameterize("embed_w", LoRA(2))
    model.reparameterize("mix_w", WeightNorm())
    ws.run(net, BATCH)
    adapters = model.params(tags="LORA")
    pr.save_checkpoint(tmp_path / "lora.safetensors", ws, params=adapters)
    assert list(pr.open_checkpoint(tmp_path / "lora.safetensors")) == [p.name for p in adapters]

    trained = ws["embed_w_lora_b"]
    assert pr.load_checkpoint(tmp_path / "base.safetensors", ws).missing == []
    assert_close(logits(model, ws), base, 1e-5, 1e-6)
    assert not ws["embed_w_lora_b:adam/step"]
    pr.load_checkpoint(tmp_path / "lora.safetensors", ws, params=adapters)
    np.testing.assert_array_equal(ws["embed_w_lora_b"], trained)

    other = language_model()
    other.reparameterize("embed_w", LoRA(2, alpha=16))
    with pytest.raises(pr.FormatError, match="alpha=2.0.*alpha=16.0"):
        pr.load_checkpoint(tmp_path / "lora.safetensors", pr.Workspace(other), strict=False)


def test_nets_step_what_they_selected():
    model, ws, whole = started()
    only_mix = optim.SGD(0.1).minimize(model, "loss", params="mix_w")
    model.reparameterize("head_w", LoRA(2))
    only_lora = optim.SGD(0.1).minimize(model, "loss", params=model.params(tags="LORA"))
    assert stepped(ws, whole) == {"embed_w_lora_b", "mix_w", "mix_b", "head_b"}
    assert stepped(ws, only_lora) == {"embed_w_lora_a", "embed_w_lora_b"}
    model.merge(model.params(tags="LORA"))
    assert stepped(ws, only_mix) == {"mix_w"} and "embed_w" in stepped(ws, whole)
    with pytest.raises(pr.ParamregError, match="nothing left to step"):
        ws.run(only_lora, BATCH)


def test_an_untied_parameter_stays_in_its_group_also_after_pickling():
    model, ws, net = started(params=[{"params": "embed_w", "lr": 0}, {}])
    model, ws, net = pickle.loads(pickle.dumps((model, ws, net)))
    model.untie("head_w")
    assert ws["head_w:adam/step"] == 2
    assert stepped(ws, net) == {"mix_w", "mix_b", "head_b"}
    assert ws["head_w:adam/step"] == 3 and model.param_info("head_w").grad is not None


@pytest.mark.parametrize("rows", [4, 8])
def test_resize_reaches_masters_state_averages_and_adapters(rows):
    model, ws, net = started(weight_init=init.Half(init.Gaussian()))
    model.reparameterize("embed_w", LoRA(2))
    ws.run(net, BATCH)
    shadow, untouched = pr.Workspace(model), pr.Workspace(model)
    visit.ema(shadow, ws, 0.5)
    before = [values(one) for one in (ws, shadow)]
    model.resize(["head_w", "head_b"], rows, init.Constant(7))
    for one, old in zip((ws, shadow), before):
        for name, value in values(one).items():
            if old[name].shape[:1] == (5,):
                new = 7 if name in ("embed_w", "embed_w_fp32", "head_b") else 0
                np.testing.assert_array_equal(value[:5], old[name][:rows], name)
                assert len(value) == rows and (value[5:] == new).all(), name
    assert (untouched["embed_w"][5:] == 7).all() and logits(model, untouched).shape == (2, rows)
    assert "embed_w_lora_b" in stepped(ws, net)


def test_new_rows_are_the_same_in_every_workspace(tmp_path):
    model, ws, _ = started()
    pr.save_nets(tmp_path, model, ws, outputs="head")
    loaded, again = pr.load_nets(tmp_path)
    for one in (model, loaded):
        one.resize(["embed_w", "head_b"], 9)
    expected = pr.Workspace(language_model(rows=9))["embed_w"][5:]
    for one in (ws, pr.Workspace(model), again):
        np.testing.assert_array_equal(one["embed_w"][5:], expected)


def test_state_that_waits_for_its_optimizer_follows(tmp_path):
    model, ws, net = started()
    pr.save_checkpoint(tmp_path / "a.safetensors", ws)
    twin = language_model()
    pr.load_checkpoint(tmp_path / "a.safetensors", other := pr.Workspace(twin))
    for one in (model, twin):
        one.resize(["embed_w", "head_b"], 6)
        one.untie("head_w")
    ws.run(net, BATCH)
    other.run(optim.Adam(0.05).minimize(twin, "loss"), BATCH)
    assert_same(values(other), values(ws))


def test_a_refused_change_changes_nothing():
    model, ws, net = started()
    twin_ws, twin_net = started()[1:]
    with pr.ParameterSharing({"few": Rows("embed_w", 2, 5)}):
        model.create_param("few", (3, 4))
    table = str(model)
    for change, message in (
        (lambda: model.resize("embed_w", 6), r"With 6 rows, FC\(.*'head_b'\) -> 'head' at"),
        (lambda: model.resize(["head_b", "embed_w"], 4), r"'few' would not fit"),
        (lambda: model.resize("few", 4), "Resize 'embed_w'"),
        (lambda: model.resize("mix_b", 0), "positive"),
        (lambda: model.reparameterize(["mix_w", "mix_b"], LoRA(1)), "matrices and filters"),
        (lambda: model.reparameterize("mix_w", LoRA), r"Did you mean LoRA\(\)"),
        (lambda: model.merge("mix_w"), "nothing to merge"),
        (lambda: model.tie("mix_b", to="head_b"), "shapes differ"),
    ):
        with pytest.raises(pr.ParamregError, match=message):
            change()
        assert str(model) == table
    ws.run(net, BATCH), twin_ws.run(twin_net, BATCH)
    assert_same(values(ws), values(twin_ws))


def test_what_cannot_follow_is_refused_with_advice():
    model = language_model()
    model.reparameterize("embed_w", LoRA(1))
    for change in (lambda: model.untie("head_w"), lambda: model.reparameterize("head_w", LoRA(1))):
        with pytest.raises(pr.SharingError, match="Merge it first"):
            change()
    model.add_gradients("loss")
    other = pr.ModelHelper("other", registry=model.registry)
    for change in (lambda: model.resize("mix_b", 3), lambda: other.merge("embed_w")):
        with pytest.raises(pr.SharingError, match="before add_gradients"):
            change()


def test_operators_added_to_a_training_net_outlive_a_change():
    model, ws, net = started()
    scaled = net.Mul([net.SumElements("head_w"), net.input("factor", ())])
    model.untie("head_w")
    ws["head_w"] = np.ones((5, 4))
    found = ws.run(net, {**BATCH, "factor": 2}, scaled)[scaled]
    assert found == pytest.approx(2 * ws["head_w"].sum())


def two_layers(rules):
    model = pr.ModelHelper("m")
    with pr.ParameterSharing(rules):
        x = layers.fc(model, model.input("x", (None, 2)), "a", 2)
        model.net.SumSqrElements(layers.fc(model, x, "b", 2), "loss")
    return model, pr.Workspace(model), {"x": np.ones((1, 2))}


def test_a_refused_change_leaves_a_reparameterized_training_net_as_it_was():
    model, ws, feeds = two_layers({"b": "a"})
    model.reparameterize("a_w", WeightNorm())
    ws["a_w_g"], net = [3, 3], optim.SGD(0.0).minimize(model, "loss")
    before = ws.run(net, feeds, "loss")
    with pytest.raises(pr.ShapeError):
        model.resize("a_w", 5)
    assert ws.run(net, feeds, "loss") == before


def test_the_gradient_of_an_input_refuses_a_change_too():
    model, _, _ = two_layers({"b": "a"})
    model.add_gradients("loss", wrt="x")
    for one in (model, pr.ModelHelper("other", registry=model.registry)):
        with pytest.raises(pr.SharingError, match="add_gradients"):
            one.untie("b_w")


def test_gradients_that_wait_for_a_step_outlive_a_change_of_their_kind():
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"v": "e"}):
        e, v = (model.create_param(name, (3, 1), init.Constant(0)) for name in "ev")
    found = model.net.Gather([e, model.input("i", (None,), "int64")])
    loss = model.net.SumElements(found) + 0 * model.net.SumElements(v)
    ws, net = pr.Workspace(model), optim.SGD(3.0).minimize(model, loss, accumulate=3)
    ws.run(net, {"i": [0]})
    model.untie("v")
    ws.run(net, {"i": [1, 1]})
    model.tie("v", to="e")
    ws.run(net, {"i": [2, 2, 2]})
    assert_close(ws["e"], np.float32([[-1], [-2], [-3]]), 1e-6)


def test_a_tie_that_a_net_cannot_follow_is_refused():
    model, _, _ = two_layers({})
    net = optim.SGD(0.1).minimize(model, "loss", params=[{"params": "b_b", "lr": 0}, {}])
    with pytest.raises(pr.SharingError, match="groups of different settings"):
        model.tie("b_b", to="a_b")
    model.net.Scale("b_w", "b_w", scale=0.5)
    with pytest.raises(pr.ParamregError, match="only read views"):
        model.tie("b_w", to=Transposed("a_w"))
    assert list(model.registry) == ["a_w", "a_b", "b_w", "b_b"] and net.ops


def test_adapters_go_with_every_name_of_their_weight(tmp_path):
    tied, ws, _ = two_layers({"b": "a"})
    tied.reparameterize("a_w", LoRA(1))
    assert [p.name for p in tied.params(match="b_w_lora_?")] == ["a_w_lora_a", "a_w_lora_b"]
    pr.save_checkpoint(tmp_path / "a.npz", ws)
    pr.save_checkpoint(tmp_path / "b.npz", pr.open_checkpoint(tmp_path / "a.npz"))
    apart, other, _ = two_layers({})
    apart.reparameterize(["a_w", "b_w"], LoRA(1))
    with pytest.raises(pr.SharingError, match="keeps 'b_w' apart"):
        pr.load_checkpoint(tmp_path / "b.npz", other)
    scaled, other, _ = two_layers({"b": "a"})
    scaled.reparameterize("a_w", LoRA(1, 8))
    with pytest.raises(pr.SharingError, match="alpha=8"):
        visit.copy(other, ws)


def test_a_weight_norm_is_loaded_and_frozen_with_its_weight():
    model, ws, _ = two_layers({})
    model.reparameterize("a_w", WeightNorm())
    pr.load_checkpoint({"a_w": np.float32([[3, 4], [0, 2]])}, ws, params="a_w")
    assert ws["a_w_g"].tolist() == [5, 2]
    model.freeze("a_w")
    assert list(model.add_gradients("loss")) == ["a_b", "b_w", "b_b"]


def test_new_rows_may_be_given():
    model = pr.ModelHelper("m")
    model.create_param("w", (2, 2), init.Constant(1))
    model.resize("w", 3, init.Given([[5, 6]]))
    assert pr.Workspace(model)["w"].tolist() == [[1, 1], [1, 1], [5, 6]]


def test_a_narrow_average_keeps_its_precision_through_a_resize():
    model = pr.ModelHelper("m")
    model.create_param("w", (3, 2), pr.init.Constant(1), dtype="bfloat16")
    shadow, live = pr.Workspace(model), pr.Workspace(model)
    live["w"] = np.full((3, 2), 2)
    for step in range(60):
        visit.ema(shadow, live, 0.999)  # Each step alone is too small for bfloat16.
        model.resize("w", 4 + step % 2)
    expected = [2 - 0.999**60] * 3 + [1] * 2
    np.testing.assert_allclose(shadow["w"][:, 0].astype("f"), expected, atol=0.005)


def test_a_weight_that_was_frozen_before_its_weight_norm_stays_still():
    model = language_model()
    model.freeze("mix_w")
    model.reparameterize(["mix_w", "embed_w"], WeightNorm())
    moved = stepped(pr.Workspace(model), optim.Adam(0.05).minimize(model, "loss"))
    assert moved == {"embed_w", "embed_w_g", "mix_b", "head_b"}


def test_adapters_that_do_not_match_get_advice(tmp_path):
    ours, theirs, plain = (language_model() for _ in range(3))
    ours.reparameterize("mix_w", LoRA(2, 4))
    theirs.reparameterize("mix_w", LoRA(2, 8))
    ws, path = pr.Workspace(ours), tmp_path / "a.safetensors"
    pr.save_checkpoint(path, ws, params=ours.params(tags="LORA"))
    with pytest.raises(pr.FormatError, match="reparameterize the model with LoRA"):
        pr.load_checkpoint(path, pr.Workspace(plain))
    with pytest.raises(pr.FormatError, match="only adapters: pass params="):
        pr.load_checkpoint(path, ws)
    pr.export_onnx(path := tmp_path / "a.onnx", ours, ws, outputs="head")
    with pytest.raises(pr.ShapeError, match="but the model has LoRA"):
        pr.load_checkpoint(path, pr.Workspace(theirs))


def test_given_rows_that_do_not_fit_name_their_parameter():
    with pytest.raises(pr.ShapeError, match="does not fit 'head_b'"):
        language_model().resize(["embed_w", "head_b"], 7, init.Given(np.ones((2, 4), "f")))
