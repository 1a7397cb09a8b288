"""A view holds wherever an alias does."""

import json
import pickle

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers, optim, visit
from paramreg.derive import LoRA, Rows, Transposed, WeightNorm
from paramreg.formats.drawing import to_dot
from tests.support.models import assert_close, assert_same, values
from tests.support.peers import ROOT, run_in_caffe2

X = {"x": np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4), "ids": np.array([2, 0, 1])}


def autoencoder(seed=0, width=2):
    model = pr.ModelHelper("m", seed=seed)
    x, ids = model.input("x", (None, 4)), model.input("ids", (None,), "int64")
    table = model.create_param("table", (6, 4))
    with pr.ParameterSharing({"decoder_w": Transposed("encoder_w"), "few": Rows("table", 2, 5)}):
        x = x + model.net.Gather([model.create_param("few", (3, 4)), ids])
        y = layers.fc(model, model.net.Tanh(layers.fc(model, x, "encoder", width)), "decoder", 4)
    model.net.SumSqrElements(y - x, "loss")
    return model, table


def by_hand(ws):
    x = X["x"] + ws["table"][2:5][X["ids"]]
    return np.tanh(x @ ws["encoder_w"].T + ws["encoder_b"]) @ ws["encoder_w"] + ws["decoder_b"]


@pytest.mark.parametrize("width", [2, 4])
def test_a_view_is_read_and_written_but_never_listed(width):
    model, _ = autoencoder(width=width)
    ws = pr.Workspace(model)
    assert ws.keys() == ["table", "encoder_w", "encoder_b", "decoder_b"]
    assert_close(ws.run(model.net, X, "decoder")["decoder"], by_hand(ws))
    assert np.shares_memory(ws["decoder_w"], ws["encoder_w"])
    before, new = ws["table"], np.arange(4.0 * width).reshape(4, width)
    ws["decoder_w"], ws["few"] = new, np.zeros((3, 4))
    np.testing.assert_array_equal(ws["encoder_w"], new.T)
    np.testing.assert_array_equal(ws["table"], before * np.array([[1, 1, 0, 0, 0, 1]]).T)
    np.testing.assert_array_equal(ws.rows("decoder_w", [3, 0]), new[[3, 0]])
    np.testing.assert_array_equal(ws.run(model.net, fetch="decoder_w")["decoder_w"], new)
    with pytest.raises(pr.ShapeError, match="few"):
        ws["few"] = np.zeros((6, 4))
    assert_same(values(pickle.loads(pickle.dumps(ws))), values(ws))


def test_people_see_views():
    model, _ = autoencoder()
    assert "decoder_w = Transposed('encoder_w')" in model.registry.explain("decoder_w")
    assert "few = Rows('table', 2, 5)" in str(model) and "sharing saves 20 values" in str(model)
    assert "2 uses" in (dot := to_dot(model.net, ["loss"])) and "Transpose" in dot


def test_a_view_may_come_before_its_source():
    model = pr.ModelHelper("m")
    given = np.arange(6, dtype="float32").reshape(2, 3)
    with pr.ParameterSharing({"b": Transposed("a"), "c": Transposed("b"), "d": Rows("e", 0, 1)}):
        assert model.create_param("b", (2, 3), init.Given(given)).shape == (2, 3)
        assert model.create_param("a", (3, 2)) == model.create_param("c", (3, 2)) == "a"
        with pytest.raises(pr.SharingError, match="no parameter 'e' yet"):
            model.create_param("d", (1, 2))
    np.testing.assert_array_equal(pr.Workspace(model)["a"], given.T)


def test_what_cannot_be_a_view_is_refused():
    model, table = autoencoder()
    for rules in ({"a": Transposed("a")}, {"a": Transposed("b"), "b": Rows("a", 0, 1)}):
        with pytest.raises(pr.SharingError, match="cycle"), pr.ParameterSharing(rules):
            pass
    with pytest.raises(pr.SharingError, match="cycle"):
        model.tie("encoder_w", to=Transposed(Transposed("decoder_w")))
    for view, shape, message in (
        (Transposed("table"), (6, 4), r"shapes differ:\n.*\(4, 6\).*\n.*\(6, 4\)"),
        (Transposed("encoder_b"), (2,), "needs a matrix"),
        (Rows("table", 4, 7), (3, 4), "reaches beyond"),
    ):
        with pytest.raises(pr.ParamregError, match=message), pr.ParameterSharing({"v": view}):
            model.create_param("v", shape)
    with pytest.raises(pr.ParamregError, match="only read views"):
        model.net.Relu(model.net.Copy(pr.BlobReference("few")), "few")
    with pytest.raises(pr.SharingError, match="derive.Transposed"):
        model.tie(model.create_param("other", (4, 6)), to=table)
    assert "v" not in model.registry


def test_a_lookup_through_rows_is_sparse_and_checks_its_ids():
    model, _ = autoencoder()
    ws, net = pr.Workspace(model), optim.Adam(0.1).minimize(model, "loss")
    assert model.param_info("few").grad_type() is pr.ParameterType.SPARSE
    before = values(ws)
    with pytest.raises(pr.ParamregError, match=r"id 3 is out of range.*3\)"):
        ws.run(net, {**X, "ids": [0, 3, 1]})
    assert_same(values(ws), before)
    ws.run(net, {**X, "ids": [0, 0, 2]})
    assert (ws["table"] != before["table"]).any(1).tolist() == [0, 0, 1, 0, 1, 0]


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
@pytest.mark.parametrize("expand", [False, True])
def test_checkpoints_keep_views(suffix, expand, tmp_path):
    ws, path = pr.Workspace(autoencoder(1)[0]), tmp_path / f"a.{suffix}"
    pr.save_checkpoint(path, ws, expand_aliases=expand, names="torch")
    found = pr.open_checkpoint(path)
    assert list(found) == ["table", "encoder.weight", "encoder.bias", "decoder.bias"]
    assert found.ties == {
        "few": Rows("table", 2, 5),
        "decoder.weight": Transposed("encoder.weight"),
    }
    np.testing.assert_array_equal(found["decoder.weight"], ws["encoder_w"].T)
    assert ("few" in found.file.tensors) == expand
    assert {finding.kind for finding in pr.check_checkpoint(path)} == (
        {"duplicate"} if expand else set()
    )

    tied, apart = autoencoder()[0], autoencoder()[0]
    apart.untie("few"), apart.untie("decoder_w")
    for model in (tied, apart):
        pr.load_checkpoint(path, other := pr.Workspace(model), names="torch")
        assert_close(other.run(model.net, X, "decoder")["decoder"], by_hand(ws))


def test_a_file_may_give_a_parameter_through_its_views():
    model = pr.ModelHelper("m")
    model.create_param("w", (2, 2))
    with pr.ParameterSharing({"t": Transposed("w"), "a": Rows("w", 0, 1), "b": Rows("w", 1, 2)}):
        model.create_param("t", (2, 2)), model.create_param("a", (1, 2))
        model.create_param("b", (1, 2))
    w = np.arange(4, dtype="float32").reshape(2, 2)
    for arrays in ({"t": w.T}, {"t": w.T, "w": w, "b": w[1:]}, {"a": w[:1], "b": w[1:]}):
        pr.load_checkpoint(arrays, ws := pr.Workspace(model))
        np.testing.assert_array_equal(ws["w"], w)
    for arrays in ({"t": w, "w": w}, {"t": w.T, "a": w[1:]}):
        with pytest.raises(pr.SharingError, match="different values"):
            pr.load_checkpoint(arrays, ws)
    with pytest.raises(pr.FormatError, match="'w' is missing"):
        pr.load_checkpoint({"a": w[:1]}, ws)


def test_visit_sees_a_parameter_once_and_a_scope_through_its_view():
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"back/w": Transposed("forth/w")}):
        for name in ("forth/w", "back/w", "own/w"):
            model.create_param(name, (2, 2), init.Constant(0))
    live, shadow, w = pr.Workspace(model), pr.Workspace(model), np.float32([[1, 2], [3, 4]])
    live["forth/w"] = w
    visit.ema(shadow, live, 0.9)
    assert_close(shadow["forth/w"], 0.1 * w)
    visit.copy(live.scope("own"), live.scope("back"))
    visit.copy(shadow.scope("back"), live.scope("forth"))
    np.testing.assert_array_equal([live["own/w"], shadow["forth/w"]], [w.T, w.T])

    plain = pr.ModelHelper("m")
    with pr.ParameterSharing({"back": "forth"}):
        for name in ("forth/w", "back/w", "own/w"):
            plain.create_param(name, (2, 2))
    with pytest.raises(pr.SharingError, match="'back/w' is not the same view"):
        visit.diff(live, pr.Workspace(plain))


def derived_model():
    model, _ = autoencoder(5)
    model.reparameterize("decoder_w", LoRA(1, 3))
    model.reparameterize("table", WeightNorm())
    ws = pr.Workspace(model)
    ws.run(optim.SGD(0.05, momentum=0.5).minimize(model, "loss"), X)
    return model, ws


@pytest.mark.parametrize("text", [False, True])
def test_saved_nets_keep_derived_ties(text, tmp_path):
    model, ws = derived_model()
    paths = pr.save_nets(tmp_path / "a", model, ws, outputs="decoder", text=text)
    loaded, again = pr.load_nets(*paths)
    assert sorted(str(loaded).splitlines()[1:]) == sorted(str(model).splitlines()[1:])
    assert visit.diff(ws, again) == {}
    others = pr.save_nets(tmp_path / "b", loaded, again, outputs="decoder", text=text)
    assert others[1].read_bytes() == paths[1].read_bytes()
    loaded.resize("table", 8)
    assert_close(again["table_g"][6:], np.linalg.norm(again["table"][6:], axis=1), 1e-6)
    loaded.merge(loaded.params())
    loaded.untie("decoder_w")
    expected = ws.run(model.net, X, "decoder")["decoder"]
    for one in (again, pr.Workspace(loaded)):
        assert_close(one.run(loaded.net, X, "decoder")["decoder"], expected, 1e-5, 1e-6)


def test_a_base_checkpoint_restarts_the_adapters_of_a_loaded_net(tmp_path):
    pr.save_nets(tmp_path, *derived_model(), outputs="decoder")
    (loaded, ws), base = pr.load_nets(tmp_path), pr.Workspace(autoencoder(9)[0])
    pr.load_checkpoint(dict(base), ws)
    assert_close(ws.run(loaded.net, X, "decoder")["decoder"], by_hand(base), 1e-5, 1e-6)


@pytest.mark.parametrize("with_values", [False, True])
def test_real_caffe2_runs_derived_ties(with_values, caffe2, tmp_path):
    model, ws = derived_model()
    paths = pr.save_nets(tmp_path, model, ws if with_values else None, outputs="decoder")
    nets = [path.read_bytes() for path in paths]
    found = caffe2(run_in_caffe2, nets, X, ["decoder", *ws])
    pr.load_checkpoint({name: found[name] for name in ws}, ws)
    assert_close(found["decoder"], ws.run(model.net, X, "decoder")["decoder"], 1e-5, 1e-6)


def test_onnx_has_one_initializer_per_parameter(tmp_path):
    import onnx
    import onnxruntime

    model, ws = derived_model()
    pr.export_onnx(path := tmp_path / "a.onnx", model, ws, outputs="decoder")
    assert sorted(tensor.name for tensor in onnx.load(path).graph.initializer) == sorted(ws)
    (found,) = onnxruntime.InferenceSession(path).run(None, X)
    assert_close(found, ws.run(model.net, X, "decoder")["decoder"], 1e-5, 1e-6)
    assert pr.open_checkpoint(path).ties["decoder_w"] == Transposed("encoder_w")


def test_yaml_declares_views(tmp_path):
    (tmp_path / "a.yaml").write_text("""
inputs: {x: [null, 4]}
share:
  decoder_w: {transposed: encoder_w}
  small_w: {rows: {transposed: encoder_w}, start: 1, stop: 4}
steps:
  - fc: {name: encoder, dim_out: 2}
  - fc: {name: small, dim_out: 3}
  - fc: {name: decoder, dim_out: 4, in: encoder}
""")
    assert pr.load_yaml(tmp_path / "a.yaml").registry["encoder_w"].views == {
        "small_w": Rows(Transposed("encoder_w"), 1, 4),
        "decoder_w": Transposed("encoder_w"),
    }


def test_only_files_with_derived_ties_are_version_2(tmp_path):
    from safetensors import safe_open

    from paramreg.model import manifest

    plain = pr.ModelHelper("m")
    layers.fc(plain, plain.input("x", (None, 2)), "fc", 2)
    for model, version in ((plain, 1), (autoencoder()[0], 2)):
        pr.save_checkpoint(tmp_path / "a.safetensors", pr.Workspace(model))
        table = safe_open(tmp_path / "a.safetensors", "np").metadata()["paramreg"]
        assert json.loads(table)["version"] == version
        assert manifest.read(pr.Net.from_proto(model.net.to_proto()).graph()).version == version


@pytest.mark.parametrize("name", ["checkpoint-v2.safetensors", "checkpoint-v2.npz", "nets-v2"])
def test_files_of_version_2_open(name):
    folder = ROOT / "tests" / "data"
    model, ws = derived_model()
    if name == "nets-v2":
        model, ws = pr.load_nets(folder / name)
    else:
        pr.load_checkpoint(folder / name, ws := pr.Workspace(model))
        assert ws["table_g:sgd/momentum_buffer"].any()
    assert model.registry["encoder_w"].reparameterization == LoRA(1, 3)
    expected = np.load(folder / "nets-v2" / "expected.npz")["decoder"]  # From real Caffe2.
    assert_close(ws.run(model.net, X, "decoder")["decoder"], expected, 1e-5, 1e-6)


def test_yaml_refuses_a_view_that_is_spelled_as_in_python(tmp_path):
    (tmp_path / "a.yaml").write_text("""
inputs: {x: [null, 4]}
share: {b_w: Transposed(a_w)}
steps:
  - fc: {name: a, dim_out: 2}
  - fc: {name: b, dim_out: 4}
""")
    with pytest.raises(pr.FormatError, match="transposed: NAME"):
        pr.load_yaml(tmp_path / "a.yaml")
