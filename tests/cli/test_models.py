"""build, inspect, run, convert and draw."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import paramreg as pr
from paramreg.checkpoints import storage
from paramreg.formats.yaml.schema import describe


@pytest.fixture
def distance(cli):
    """Writes trained weights and two inputs, and returns the distance by arithmetic."""
    rng = np.random.default_rng(0)
    ws = pr.Workspace(pr.load_yaml("siamese.yaml"))
    for name in ws:
        ws[name] = rng.normal(size=ws[name].shape)
    pr.save_checkpoint("trained.safetensors", ws)
    a, b = rng.normal(size=(2, 3, 64)).astype(np.float32)
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("both.npz", **{"left/image": a, "right/image": b, "spare": b})
    codes = [
        np.maximum(x @ ws["left/fc1_w"].T + ws["left/fc1_b"], 0) @ ws["left/fc2_w"].T
        for x in (a, b)
    ]
    return ((codes[0] - codes[1]) ** 2).sum(1) / 2


@pytest.mark.parametrize(
    ("writing", "model"),
    [
        ("-o nets", "nets"),
        ("-o nets", "nets/init_net.pb nets/predict_net.pb"),
        ("-o nets --to text", "nets/init_net.pbtxt nets/predict_net.pbtxt"),
        ("-o m.minidb", "m.minidb"),
        ("-o m.db --to minidb", "m.db"),
        ("-o m.npz", "siamese.yaml --weights m.npz"),
        ("-o m.safetensors", "siamese.yaml --weights m.safetensors"),
    ],
)
def test_every_form_of_a_model_runs(cli, distance, writing, model):
    assert cli(f"convert siamese.yaml --weights trained.safetensors {writing}").code == 0
    got = cli(f"run {model} -i left/image=a.npy -i right/image=b.npy --json").json
    np.testing.assert_allclose(got["distance"]["values"], distance, rtol=1e-4)


def test_onnx_runs(cli, distance):
    runtime = pytest.importorskip("onnxruntime")
    assert cli("convert siamese.yaml --weights trained.safetensors -o m.onnx").code == 0
    feeds = {"left/image": np.load("a.npy"), "right/image": np.load("b.npy")}
    np.testing.assert_allclose(
        runtime.InferenceSession("m.onnx").run(None, feeds)[0], distance, 1e-4
    )


def test_outputs_are_saved(cli, distance):
    command = "run siamese.yaml --weights trained.safetensors -i both.npz"
    assert cli(f"{command} -o d.npy").out == "distance: float32 (3,)\n"
    np.testing.assert_allclose(np.load("d.npy"), distance, rtol=1e-4)
    cli(f"{command} --fetch left/fc2 --fetch distance -o d.npz")
    with np.load("d.npz") as saved:
        assert {k: v.shape for k, v in saved.items()} == {"left/fc2": (3, 16), "distance": (3,)}


def test_build_keeps_initializers_and_ties(cli):
    assert cli("build siamese.yaml -o nets").code == 0
    assert Path("nets/init_net.pb").stat().st_size < 4096
    facts = cli("inspect nets --json").json
    assert facts == cli("inspect siamese.yaml --json").json
    assert facts["parameters"][0]["aliases"] == ["right/fc1_w"]
    assert facts["inputs"][1] == {"name": "right/image", "shape": [None, 64], "dtype": "float32"}
    assert facts["operators"] == {"FC": 4, "Relu": 2, "SquaredL2Distance": 1}
    assert facts["bytes"] == facts["bytes_saved_by_sharing"] == 4 * (65 * 128 + 129 * 16)


def test_explain(cli, distance):
    assert (
        "right -> left at siamese.yaml:8" in cli("inspect siamese.yaml --explain right/fc1_w").out
    )
    assert "left/fc1_w" in cli("inspect trained.safetensors --explain right/fc1_w").out


def test_a_checkpoint_is_inspected_without_its_tensors(cli, distance, monkeypatch):
    monkeypatch.setattr(storage, "view", lambda *_: pytest.fail("a tensor was read"))
    assert "4 parameters, 10,384 values" in cli("inspect trained.safetensors").out


def test_a_model_of_terabytes_is_inspected_but_not_made(cli):
    Path("big.yaml").write_text("inputs: {x: [1, 1e6]}\nsteps: [{fc: {name: a, dim_out: 1e7}}]")
    assert "36.4 TiB" in cli("inspect big.yaml").out
    for command in ("check big.yaml", "convert big.yaml -o big.npz", "diff big.yaml big.yaml"):
        assert "--max-memory" in cli(command).err


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("inspect absent.yaml", "Cannot read absent.yaml"),
        ("inspect empty", "no init net"),
        ("inspect siamese.yaml --explain left/fc1_W", "Did you mean 'left/fc1_w'"),
        ("run trained.safetensors", "--weights"),
        ("run siamese.yaml -i left/image=a.npy", "'right/image'"),
        ("run siamese.yaml -i a.npy", "NAME=FILE"),
        ("run siamese.yaml -i left/imag=a.npy", "Did you mean 'left/image'"),
        ("run siamese.yaml -i both.npz -i left/image=a.npy", "twice"),
        ("run siamese.yaml -i left/image=cut.npy", "cut.npy: It is damaged"),
        ("run siamese.yaml -i left/image=objects.npy", "no plain array"),
        ("run siamese.yaml -i both.npz -o out.txt", "Use an .npz"),
        ("run siamese.yaml -i both.npz --max-memory 1KiB", "limit of 1.0 KiB"),
        ("convert siamese.yaml -o m.pb", "give a folder"),
        ("convert siamese.yaml -o m.onnx --input 1,2", "data=1,3,224,224"),
        ("convert trained.safetensors -o m.onnx", "needs a net"),
        ("convert siamese.yaml -o m.onnx --input left/image=1,2", "cannot be (1, 2)"),
        ("inspect siamese.yaml --input left/image=1,64", "declares the shapes"),
        ("run m.pt2", "does not read it"),
        ("convert recurrent.yaml --weights trained.safetensors -o m.npz", "embed_w"),
        ("draw siamese.yaml -o picture.doc", ".svg"),
    ],
)
def test_errors_are_short_and_write_nothing(cli, distance, command, told):
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-1])
    np.save("objects.npy", np.array([{}]))
    os.mkdir("empty")
    before = set(os.listdir())
    code, out, err = cli(command)
    assert (code, out) == (2, "")
    assert err.startswith("error: ")
    assert told in err
    assert "\n\n" not in err
    assert set(os.listdir()) == before


def test_edited_nets_need_no_verify(cli):
    cli("build siamese.yaml -o nets")
    path = Path("nets/predict_net.pb")
    path.write_bytes(path.read_bytes().replace(b"\x04Relu", b"\x04Tanh"))
    assert "--no-verify" in cli("inspect nets").err
    assert cli("inspect nets --no-verify --json").json["operators"]["Tanh"] == 2


def test_names_stay_text(cli):
    Path("odd.yaml").write_text(
        'inputs: {"a=b": [1]}\nsteps: [{Log: {out: "[red]\\e[2J"}}, {Relu: {out: file}}]\n'
        'outputs: ["[red]\\e[2J", file]'
    )
    np.save("x.npy", [np.inf])
    for command in (
        "inspect odd.yaml",
        "run odd.yaml -i a=b=x.npy",
        "run odd.yaml -i x.npy -o y.npz",
    ):
        assert "[red]\\x1b[2J" in cli(command).out
    with np.load("y.npz") as saved:
        assert list(saved) == ["[red]\x1b[2J", "file"]
    assert cli("run odd.yaml -i x.npy --json").json["file"]["values"] == ["Infinity"]


def test_the_module_runs_in_an_ascii_terminal(cli):
    Path("m.yaml").write_text("inputs: {é: [1]}\nsteps: [Relu]\nshare: {a: b}", encoding="utf-8")
    command = [sys.executable, "-m", "paramreg", "inspect", "m.yaml"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert done.returncode == 0
    assert b"\\xe9" in done.stdout
    assert done.stderr.startswith(b"warning: The sharing rule a -> b at m.yaml:3")


def test_draw_and_schema(cli):
    assert cli("draw recurrent.yaml -o r.dot").code == 0
    assert "step_0 … step_31" in Path("r.dot").read_text(encoding="utf-8")
    assert cli("schema").json == describe()


def test_operators_read_files_only_when_allowed(cli):
    np.savez("stored.npz", y=np.float32([1, 2]))
    cli("convert stored.npz -o stored.minidb")
    Path("m.yaml").write_text("steps: [Load: {db: stored.minidb, db_type: minidb, out: y}]")
    assert "--allow-files" in cli("run m.yaml").err
    assert cli("run m.yaml --allow-files --json").json["y"]["values"] == [1, 2]
