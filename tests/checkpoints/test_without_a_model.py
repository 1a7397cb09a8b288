"""Mappings of arrays, `open_checkpoint`, `params=` and `names=`."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import paramreg as pr
from paramreg import layers, optim, visit
from paramreg.derive import Transposed
from paramreg.errors import ParamregWarning
from tests.support.models import images, siamese

TABLE = np.arange(6, dtype="float32").reshape(3, 2)


def test_a_tied_file_needs_neither_engine_nor_protobuf(tmp_path):
    program = """if True:
        import sys, numpy as np, paramreg as pr
        pr.save_checkpoint("a.safetensors", {"embed": np.ones(2)}, ties={"head": "embed"})
        found = pr.open_checkpoint("a.safetensors")
        assert found["head"].tolist() == [1, 1] and pr.visit.diff(found, "a.safetensors") == {}
        heavy = ("paramreg.ops", "paramreg.graph", "paramreg.proto", "google.protobuf", "scipy")
        assert not [name for name in sys.modules if name.startswith(heavy)]
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_a_mapping_and_its_ties_come_back(suffix, tmp_path):
    ties = {"c": "b", "b": "a", "t": Transposed("c"), "tt": Transposed("t")}
    pr.save_checkpoint(
        tmp_path / f"1.{suffix}", {"a": TABLE, "b": TABLE.copy(), "d": TABLE}, ties=ties
    )
    pr.save_checkpoint(tmp_path / f"2.{suffix}", pr.open_checkpoint(tmp_path / f"1.{suffix}"))
    found = pr.open_checkpoint(tmp_path / f"2.{suffix}")
    assert list(found) == ["a", "d"]
    assert found.ties == {"b": "a", "c": "a", "tt": "a", "t": Transposed("a")}
    np.testing.assert_array_equal(found["t"], TABLE.T)
    assert not found["c"].flags.writeable


@pytest.mark.parametrize(
    ("arrays", "ties", "message"),
    [
        ({"a": TABLE, "b": TABLE + 1}, {"b": "a"}, "their arrays differ"),
        ({"table": TABLE}, {"b": "tabel"}, "Did you mean 'table'"),
        ({"a": TABLE}, {"a": "b", "b": "a"}, "cycle"),
        ({"layer": {"w": TABLE}}, None, "Flatten"),
    ],
)
def test_a_bad_mapping_writes_nothing(arrays, ties, message, tmp_path):
    with pytest.raises(pr.ParamregError, match=message):
        pr.save_checkpoint(tmp_path / "a.safetensors", arrays, ties=ties)
    assert not list(tmp_path.iterdir())


def test_state_is_not_in_an_open_checkpoint(tmp_path):
    ws = pr.Workspace(model := siamese())
    ws.run(optim.Adam().minimize(model, "loss"), images())
    pr.save_checkpoint(tmp_path / "a.safetensors", ws)
    found = pr.open_checkpoint(tmp_path / "a.safetensors")
    assert list(found) == ws.keys() and "left/fc1_w:adam/step" not in found
    with pytest.raises(KeyError):
        found["left/fc1_w:adam/step"]


def test_a_loaded_mapping_is_copied():
    model, given = pr.ModelHelper("m"), TABLE.copy()
    model.create_param("w", (3, 2))
    pr.load_checkpoint({"w": given}, ws := pr.Workspace(model))
    given += 1
    np.testing.assert_array_equal(ws["w"], TABLE)


def test_params_selects_what_is_saved_and_loaded(tmp_path):
    model, source, path = siamese(), pr.Workspace(siamese(1)), tmp_path / "a.safetensors"
    pr.save_checkpoint(path, source, params=["right/fc1_w", "left/fc2_w"])
    assert list(pr.open_checkpoint(path)) == ["left/fc1_w", "left/fc2_w"]
    report = pr.load_checkpoint(path, ws := pr.Workspace(model), params="right/fc2_w")
    assert report == (["left/fc2_w"], [], ["left/fc1_w"])
    assert list(visit.diff(ws, source)) == ["left/fc1_w"]
    with pytest.raises(pr.FormatError, match="'left/fc1_b' is missing"):
        pr.load_checkpoint(path, ws, params=model.params(tags="BIAS"))


def state_dict():
    from torch import nn

    block = nn.ModuleDict({"fc": nn.Linear(2, 3), "bn": nn.BatchNorm1d(3), "act": nn.PReLU(3)})
    return {n: x.numpy() for n, x in nn.ModuleDict({"a": block}).state_dict().items()}


def test_names_are_spelled_as_pytorch_does(torch, tmp_path):
    model, theirs = pr.ModelHelper("m"), torch(state_dict)
    with pr.NameScope("a"):
        x = layers.fc(model, model.input("x", (None, 2)), "fc", 3)
        layers.prelu(model, layers.batch_norm(model, x, "bn"), "act")
    ws = pr.Workspace(model)
    with pytest.raises(pr.FormatError, match="pass names='torch'"):
        pr.load_checkpoint(theirs, ws)
    wrapped = {f"module._orig_mod.{name}": x for name, x in theirs.items()}
    with pytest.raises(pr.FormatError, match=r"name.removeprefix\('module._orig_mod.'\)"):
        pr.load_checkpoint(wrapped, ws, names="torch")
    pr.load_checkpoint(wrapped, ws, names="torch", rename=lambda name: name[17:])
    np.testing.assert_array_equal(ws["a/fc_w"], theirs["a.fc.weight"])
    pr.save_checkpoint(tmp_path / "a.npz", ws, names="torch", rename={"a.fc.bias": "bias"})
    expected = {*theirs, "bias"} - {"a.bn.num_batches_tracked", "a.fc.bias"}
    assert set(np.load(tmp_path / "a.npz")) == expected


def test_quantized_weights_without_their_scales_warn():
    model = pr.ModelHelper("m")
    model.create_param("w", (3, 2))
    arrays = {"w": TABLE.astype(ml_dtypes.float8_e4m3fn), "w_scale_inv": np.float32(0.5)}
    with pytest.warns(ParamregWarning, match="w_scale_inv"):
        pr.load_checkpoint(arrays, ws := pr.Workspace(model), strict=False)
    pr.load_checkpoint(arrays, ws, strict=False, transform=lambda _, x: x.astype("float32") / 2)
    np.testing.assert_array_equal(ws["w"], TABLE / 2)
