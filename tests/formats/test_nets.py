import subprocess
import sys
import warnings

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers, optim, visit
from paramreg.arrays import as_dtype
from paramreg.errors import ParamregWarning
from paramreg.formats.nets.saving import save_predictor
from paramreg.proto import schema
from tests.support.models import assert_same, images, siamese, values
from tests.support.peers import ROOT, run_in_caffe2


def trained():
    model = siamese(norm=True, dropout=0.2, weight_init=init.Half(init.Gaussian(std=0.3)))
    ws = pr.Workspace(model)
    ws.run(optim.Adam(0.1).minimize(model, "loss"), images())
    return model, ws


def described(model):
    return [
        (p.name, p.shape, p.dtype, p.tags, p.aliases, dict(p.blob_copy)) for p in model.params()
    ]


def predict_in_caffe2(init_net, predict_net, inputs):
    from caffe2.python import workspace

    return workspace.Predictor(init_net, predict_net).run(inputs)


@pytest.mark.parametrize("text", [False, True])
def test_a_pair_keeps_values_tags_ties_and_bytes(text, tmp_path):
    model, ws = trained()
    paths = pr.save_nets(tmp_path / "a", model, ws, outputs=["distance"], text=text)
    loaded, again = pr.load_nets(*paths)
    assert described(loaded) == described(model) and visit.diff(ws, again) == {}
    assert (loaded.inputs, loaded.outputs) == (model.inputs, ["distance"])
    expected = ws.run(model.predict_net("distance"), images(1), "distance")
    assert_same(again.run(loaded.net, images(1), "distance"), expected)
    for pair in ((loaded, again), trained()):
        others = pr.save_nets(tmp_path / "b", *pair, outputs=["distance"], text=text)
        assert [p.read_bytes() for p in others] == [p.read_bytes() for p in paths]


def test_caffe2_and_a_new_process_agree_after_training(caffe2, tmp_path):
    model, ws = trained()
    paths = pr.save_nets(tmp_path, model, ws, outputs=["distance"])
    expected = ws.run(model.predict_net("distance"), images(1), "distance")["distance"]
    (got,) = caffe2(predict_in_caffe2, *[p.read_bytes() for p in paths], list(images(1).values()))
    np.testing.assert_allclose(got, expected, 1e-5)
    code = (
        "import paramreg, sys, tests.support.models as t; m, ws = paramreg.load_nets(sys.argv[1]);"
        "print(ws.run(m.net, t.images(1), 'distance')['distance'].tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True)
    assert printed.strip() == str(expected.tolist())


def test_without_a_workspace_the_init_net_holds_initializers(caffe2, tmp_path):
    model = pr.ModelHelper("m", seed=3)
    x = layers.fc(
        model, model.input("x", (None, 300)), "big", 300, weight_init=init.Uniform(-1 / 3, 1 / 7)
    )
    y = layers.fc(model, x, "small", 2, weight_init=init.Orthogonal())
    init_path, _ = pr.save_nets(tmp_path, model, outputs=y)
    assert init_path.stat().st_size < 5000
    assert visit.diff(pr.load_nets(tmp_path)[1], pr.Workspace(model)) == {}
    made = caffe2(run_in_caffe2, [init_path.read_bytes()], {}, ["small_w"])
    np.testing.assert_array_equal(made["small_w"], pr.Workspace(model)["small_w"])


def test_a_loaded_model_can_be_redrawn_and_untied(tmp_path):
    model, ws = trained()
    pr.save_nets(tmp_path, model, ws, outputs="distance")
    loaded, again = pr.load_nets(tmp_path)
    again.reinitialize(loaded.params())
    assert visit.diff(again, pr.Workspace(model)) == {}
    loaded.untie("right/fc2_b")
    again["right/fc2_b"] = [2, 0, 0]
    same = dict.fromkeys(loaded.inputs, images()["left/image"])
    np.testing.assert_allclose(again.run(loaded.net, same, "distance")["distance"], 2, 1e-6)


def test_a_minidb_predictor_keeps_ties(tmp_path):
    model, ws = trained()
    save_predictor(tmp_path / "p.db", model, ws, outputs="distance")
    loaded, again = pr.load_nets(tmp_path / "p.db")
    assert described(loaded) == described(model) and visit.diff(ws, again) == {}


IN_CAFFE2 = ["float16", "float32", "int8", "int16", "int32", "int64", "uint8", "uint16", "bool"]


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize(
    "dtype", [*IN_CAFFE2, "float64", "uint32", "uint64", "bfloat16", "complex64"]
)
def test_every_numeric_dtype_is_exact_or_warns(dtype, text, caffe2, tmp_path):
    kind = as_dtype(dtype)
    value = np.frombuffer(np.random.default_rng(0).bytes(96 * kind.itemsize), kind).reshape(4, 24)
    with np.errstate(invalid="ignore"):
        value = (
            value.view("u1") > 99
            if dtype == "bool"
            else np.where(value == value, value, value[0, 0])
        )
    model = pr.ModelHelper("m")
    y = model.net.Copy(model.create_param("w", value.shape, init.Given(value)))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        init_path, _ = pr.save_nets(tmp_path, model, outputs=y, text=text)
    assert bool(seen) == (dtype not in IN_CAFFE2)
    assert_same(values(pr.load_nets(tmp_path)[1]), {"w": value})
    if dtype in IN_CAFFE2 and not text:
        assert_same(caffe2(run_in_caffe2, [init_path.read_bytes()], {}, ["w"]), {"w": value})


def test_what_caffe2_cannot_run_gets_a_warning(tmp_path):
    model = pr.ModelHelper("m")
    y = layers.fc(model, model.input("x", (None, 2), "float64"), "fc", 2)
    with pytest.warns(ParamregWarning, match="its FC does not take float64"):
        pr.save_nets(tmp_path, model, outputs=y)


def test_a_weight_used_ten_times_is_stored_once(tmp_path):
    model = pr.ModelHelper("m")
    x = model.input("x", (None, 512))
    with pr.ParameterSharing({"use*": "shared"}):
        for i in range(10):
            x = model.net.MatMul([x, model.create_param(f"use{i}/w", (512, 512))], trans_b=i % 2)
    ws = pr.Workspace(model)
    pr.save_nets(tmp_path, model, ws, outputs=x)
    pr.export_onnx(tmp_path / "m.onnx", model, ws, outputs=[x])
    save_predictor(tmp_path / "predictor", model, ws, outputs=x)
    for suffix in ("safetensors", "npz", "minidb"):
        pr.save_checkpoint(tmp_path / f"m.{suffix}", ws)
    sizes = sorted(path.stat().st_size / 2**20 for path in tmp_path.iterdir())
    assert sizes == pytest.approx([0, 1, 1, 1, 1, 1, 1], abs=0.01)


def test_a_net_over_2_gib_points_to_checkpoints(tmp_path):
    model = pr.ModelHelper("m")
    y = model.net.Relu(model.create_param("w", (2**15, 2**14)))
    ws = pr.Workspace(model)
    with pytest.raises(pr.FormatError, match="2 GiB.*save_checkpoint"):
        pr.save_nets(tmp_path, model, ws, outputs=y)
    assert ws.nbytes == 0 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("text", [False, True])
def test_every_truncation_is_refused_or_whole(text, which, tmp_path):
    model = pr.ModelHelper("m")
    y = layers.fc(model, model.input("x", (None, 2)), "y", 1)
    model.net.Relu(y, y)
    paths = pr.save_nets(tmp_path, model, pr.Workspace(model), outputs=y, text=text)
    data = paths[which].read_bytes()
    for length in range(len(data) - text):
        paths[which].write_bytes(data[:length])
        with pytest.raises(pr.FormatError, match=paths[which].name):
            pr.load_nets(*paths)


def test_one_predict_net_serves_many_init_nets_but_no_other_structure(tmp_path):
    a, b, other = (
        pr.save_nets(tmp_path / str(seed), siamese(seed), outputs=output)
        for seed, output in enumerate(["loss", "loss", "distance"])
    )
    assert a[1].read_bytes() == b[1].read_bytes()
    assert visit.diff(pr.load_nets(b[0], a[1])[1], pr.Workspace(siamese(1))) == {}
    with pytest.raises(pr.FormatError, match="is not the predict net that.*verify=False"):
        pr.load_nets(a[0], other[1])
    with pytest.raises(pr.FormatError, match="swapped"):
        pr.load_nets(a[1], a[0])


def test_edited_nets_load_as_text_or_on_request(tmp_path):
    _, predict = pr.save_nets(tmp_path / "binary", siamese(), outputs="loss")
    message = schema.NetDef.FromString(predict.read_bytes())
    message.op[1].type = "Relu"
    predict.write_bytes(message.SerializeToString())
    with pytest.raises(pr.FormatError, match="was changed"):
        pr.load_nets(predict.parent)
    assert pr.load_nets(predict.parent, verify=False)[0].net.ops[1].type == "Relu"

    for path in pr.save_nets(tmp_path / "ünï [x] 'q'", siamese(), outputs="loss", text=True):
        edited = "\ufeff# 注释 комментарий\n" + path.read_text().replace("Tanh", "Relu")
        path.write_bytes(edited.replace("\n", "\r\n").encode() + "# 中文".encode("gbk"))
    model, _ = pr.load_nets(path.parent)
    assert model.net.ops[1].type == "Relu" and described(model) == described(siamese())


def test_a_newer_format_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("paramreg.model.manifest.VERSION", 3)
        model = siamese()
        model.reparameterize("left/fc1_w", pr.derive.WeightNorm())
        pr.save_nets(tmp_path, model, outputs="loss")
    with pytest.raises(pr.FormatError, match="init_net.pb: It has format version 3"):
        pr.load_nets(tmp_path)


@pytest.mark.parametrize("suffix", ["pb", "pbtxt"])
def test_version_1_still_opens(suffix):
    folder = ROOT / "tests/data/nets-v1"
    model, ws = pr.load_nets(folder / f"init_net.{suffix}", folder / f"predict_net.{suffix}")
    expected, original = trained()
    assert described(model) == described(expected)
    assert max(visit.diff(ws, original).values(), default=0) < 0.21  # One Adam step, either way.
    with np.load(folder / "expected.npz") as stored:
        got = ws.run(model.net, images(1), "distance")["distance"]
        np.testing.assert_allclose(got, stored["distance"], 1e-5)


def test_caffe2_runs_a_net_that_overwrites_blobs_where_it_would_not(caffe2, tmp_path):
    model = pr.ModelHelper("m")
    y = layers.fc(model, model.input("x", (None, 2)), "y", 3)
    for kind in ("Gelu", "Relu", "Softmax", "Transpose"):
        model.net.add(kind, y, y)
    ws, x = pr.Workspace(model), np.eye(2, dtype="f")
    paths = pr.save_nets(tmp_path, model, ws, outputs=y)
    (got,) = caffe2(predict_in_caffe2, *[path.read_bytes() for path in paths], [x])
    np.testing.assert_allclose(got, ws.run(model.net, {"x": x}, y)[y], 1e-5)
