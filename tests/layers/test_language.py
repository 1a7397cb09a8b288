"""The cache of attention, and the cross entropy."""

import itertools

import numpy as np
import pytest

import paramreg as pr
from paramreg import layers, optim
from tests.support.peers import run_in_caffe2

RNG = np.random.default_rng(0)
TEXT = RNG.normal(size=(3, 7, 8)).astype("f")
CACHE = {"a/past_keys": "a/keys", "a/past_values": "a/values"}


def attention(cache, masked=False, batch=None, **options):
    model = pr.ModelHelper("m")
    x = model.input("x", (batch, None, 8))
    mask = model.input("mask", (None, None), "bool") if masked else None
    layers.multi_head_attention(model, x, "a", 2, mask=mask, causal=True, cache=cache, **options)
    return model


def decode(run, cuts, mask=None, past=None):
    outputs, past = [], past or {}
    for start, stop in itertools.pairwise(cuts):
        feeds = {"x": TEXT[:, start:stop]} | ({} if mask is None else {"mask": mask[:, :stop]})
        found = run(feeds | past, ["a/output", *CACHE.values()])
        past = {name: found[blob] for name, blob in CACHE.items()}
        assert found["a/keys"].shape == (3, 2, stop, 4)
        outputs.append(found["a/output"])
    return np.concatenate(outputs, 1)


def whole(**feeds):
    model = attention(False, bool(feeds))
    return pr.Workspace(model).run(model.net, {"x": TEXT, **feeds}, "a/output")["a/output"]


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("cuts", [(0, 7), (0, 3, 4, 7), range(8)])
def test_decoding_in_pieces_equals_one_run(cuts, batch):
    model, mask = attention(True, True, batch), RNG.random((3, 7)) < 0.7
    mask[:, 0], ws = True, pr.Workspace(model)
    got = decode(lambda *call: ws.run(model.net, *call), cuts, mask)
    np.testing.assert_allclose(got, whole(mask=mask), 1e-4, 1e-5)


def test_an_unfed_cache_trains_as_no_cache_does():
    results = []
    for model in (attention(False), attention(True)):
        train = optim.SGD(0.01).minimize(model, model.net.SumSqrElements("a/output"))
        results.append(ws := pr.Workspace(model))
        ws.run(train, {"x": TEXT})
    assert max(pr.visit.diff(*results).values(), default=0) < 1e-6


def test_the_length_of_the_past_can_be_read_before_the_layer():
    model = pr.ModelHelper("m")
    length = model.net.Shape(model.input("a/past_keys", (None, 2, None, 4)), axes=(2,))
    y = layers.multi_head_attention(model, model.input("x", (None, None, 8)), "a", 2, cache=True)
    assert pr.Workspace(model).run(model.net, {"x": TEXT}, [length, y])[length] == 0


def test_a_cache_holds_the_memory():
    model = pr.ModelHelper("m")
    x, memory = (model.input(name, (None, None, 8)) for name in ("x", "memory"))
    y = layers.multi_head_attention(model, x, "a", 2, memory=memory, cache=True)
    ws = pr.Workspace(model)
    first = ws.run(model.net, {x: TEXT[:, :1], memory: TEXT}, [y, *CACHE.values()])
    past = {name: first[blob] for name, blob in CACHE.items()}
    again = ws.run(model.net, {x: TEXT[:, :1], memory: TEXT[:, :0], **past}, y)
    np.testing.assert_allclose(again[y], first[y], 1e-5, 1e-6)


def test_two_uses_cannot_share_a_cache():
    model = attention(True)
    with pytest.raises(pr.SharingError, match="each use of a layer needs its own"):
        layers.multi_head_attention(model, "a/output", "a", 2, cache=True, reuse=True)
    with pr.ParameterSharing({"b": "a"}):
        layers.multi_head_attention(model, "a/output", "b", 2, cache=True)
    assert "b/past_keys" in model.inputs and len(model.params()) == 8


def in_onnx(model, outputs, folder):
    runtime = pytest.importorskip("onnxruntime")
    pr.export_onnx(folder / "m.onnx", model, pr.Workspace(model), outputs=outputs)
    session = runtime.InferenceSession(folder / "m.onnx")
    return lambda feeds, fetch: dict(zip(fetch, session.run(fetch, feeds)))


def in_module(model, outputs, folder):
    pytest.importorskip("torch")
    from paramreg.torch import to_module
    from tests.support import modules

    module = to_module(model, pr.Workspace(model), outputs=outputs).to(modules.DEVICE)
    return lambda feeds, fetch: modules.run(module, model, feeds, outputs)


def in_files(model, outputs, folder):
    pr.save_nets(folder, model, pr.Workspace(model), outputs=outputs)
    loaded, ws = pr.load_nets(folder)
    return lambda feeds, fetch: ws.run(loaded.net, feeds, fetch)


@pytest.mark.parametrize("export", [in_onnx, in_module, in_files])
def test_an_export_decodes(export, tmp_path):
    run = export(attention(True), ["a/output", *CACHE.values()], tmp_path)
    past = None if export is in_files else dict.fromkeys(CACHE, np.zeros((3, 2, 0, 4), "f"))
    np.testing.assert_allclose(decode(run, (0, 3, 4, 7), past=past), whole(), 1e-4, 1e-5)


def loss_in_torch(logits, labels, options):
    import torch

    logits, labels = torch.tensor(logits, requires_grad=True), torch.tensor(labels)
    rows = logits.reshape(-1, logits.shape[-1])
    labels = labels.reshape(rows.shape) if labels.is_floating_point() else labels.flatten().long()
    loss = torch.nn.functional.cross_entropy(rows, labels, **options)
    loss.backward()
    return loss.item(), logits.grad.numpy()


LABELS = RNG.integers(8, size=(3, 7))
SOME = np.where(RNG.random((3, 7)) < 0.4, -100, LABELS)
LOSSES = {
    "plain": (TEXT, LABELS, {}),
    "one example": (TEXT[0, 0], LABELS[0, 0], {"label_smoothing": 0.2}),
    "ignored": (TEXT * 100, SOME, {}),
    "smoothed": (TEXT, SOME, {"label_smoothing": 0.1}),
    "narrow labels": (TEXT, LABELS.astype("uint8"), {"ignore_index": 3, "label_smoothing": 1.0}),
    "masked class": (np.where(np.arange(8), TEXT, -np.float32("inf")), LABELS, {"ignore_index": 0}),
    "none counts": (TEXT, np.full((3, 7), -100), {"label_smoothing": 0.1}),
    "probabilities": (TEXT, RNG.dirichlet([1] * 8, (3, 7)).astype("f"), {"label_smoothing": 0.1}),
    "float64": (TEXT.astype("d"), SOME, {"label_smoothing": 0.1}),
    "float16": (TEXT.astype("e"), SOME, {"label_smoothing": 0.1}),
}


def loss_model(case):
    logits, labels, options = LOSSES[case]
    model, feeds = pr.ModelHelper("m"), {"logits": logits, "labels": np.asarray(labels)}
    for name, value in feeds.items():
        model.input(name, (None,) * value.ndim, value.dtype)
    loss = layers.cross_entropy(model, "logits", "loss", "labels", **options)
    assert (loss, loss.shape, loss.dtype) == ("loss", (), logits.dtype)
    assert model.outputs == ["loss"]
    return model, feeds


@pytest.mark.parametrize("case", LOSSES)
def test_the_loss_and_its_gradient_match_torch(case, torch):
    model, feeds = loss_model(case)
    slope = model.add_gradients("loss", wrt="logits")["logits"]
    got = pr.Workspace(model).run(model.net, feeds, ["loss", slope])
    tolerance = 2e-3 if case == "float16" else 1e-5
    for ours, theirs in zip(got.values(), torch(loss_in_torch, *LOSSES[case]), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 10)


@pytest.mark.parametrize("export", [in_onnx, in_module])
@pytest.mark.parametrize("case", LOSSES)
def test_the_loss_exports(case, export, tmp_path):
    model, feeds = loss_model(case)
    expected = pr.Workspace(model).run(model.net, feeds, "loss")["loss"]
    got = export(model, ["loss"], tmp_path)(feeds, ["loss"])["loss"]
    np.testing.assert_allclose(got, expected, 2e-3 if case == "float16" else 1e-5)


@pytest.mark.parametrize("case", ["smoothed", "probabilities", "cache"])
def test_real_caffe2_agrees(case, caffe2):
    if case == "cache":
        model, name = attention(True), "a/output"
        feeds = {"x": TEXT, **dict.fromkeys(CACHE, TEXT.reshape(3, 2, 7, 4))}
    else:
        (model, feeds), name = loss_model(case), "loss"
    ws, net = pr.Workspace(model), model.net.to_proto().SerializeToString()
    got = caffe2(run_in_caffe2, [net], feeds | dict(ws), [name])
    np.testing.assert_allclose(got[name], ws.run(model.net, feeds, name)[name], 1e-4, 1e-5)


def test_bad_labels_are_named():
    model, feeds = loss_model("plain")
    with pytest.raises(pr.ParamregError, match="the label -1 is out of range"):
        pr.Workspace(model).run(model.net, feeds | {"labels": LABELS * 0 - 1}, "loss")
    with pytest.raises(pr.ParamregError, match="already is a blob"):
        layers.cross_entropy(model, "logits", "loss", "labels")
    logits, labels = model.input("x", (3, 8, 7)), model.input("y", (3, 7), "int64")
    with pytest.raises(pr.ShapeError, match="with the classes last"):
        layers.cross_entropy(model, logits, "other", labels)
