import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import paramreg as pr

TABLE = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


def found(result):
    """The kind and the names of each finding or difference."""
    items = next(iter(result.json.values()))
    assert result.code == (1 if items else 0)
    return [(item["kind"], *item["names"]) for item in items]


def test_sound_files_have_no_findings(cli):
    cli("convert recurrent.yaml -o r.safetensors")
    for path in ("siamese.yaml", "recurrent.yaml", "r.safetensors"):
        assert cli("check", path) == (0, "No findings.\n", "")


def test_faults_of_a_model(cli):
    Path("m.yaml").write_text(
        """
        inputs: {x: [1, 2]}
        params:
          bad: {shape: [2], init: {Given: [1, .nan]}}
          later: {shape: [2], init: External}
          spare: [2]
          w: [2]
        steps:
          - param: {name: w, shape: [2]}
          - Sum: {in: [bad, later, w]}
          - fc: {name: twice, in: [x], dim_out: 2}
          - fc: {name: twice, dim_out: 2, reuse: true}
        """
    )
    expected = [("non-finite", "bad"), ("unused", "spare"), ("suspect-tie", "w")]
    assert found(cli("check m.yaml --json")) == expected


def test_a_declared_reuse_is_no_suspect_tie(cli):
    lines = ["params: {w: [2]}", "steps:", "- Relu: {in: w}"]
    lines.append("- param: {name: w, shape: [2], reuse: true}")
    Path("m.yaml").write_text("\n".join(lines))
    assert cli("check m.yaml") == (0, "No findings.\n", "")
    Path("m.yaml").write_text("\n".join([*lines, "- param: {name: w, shape: [2]}"]))
    assert "declared at 'm.yaml:1', 'm.yaml:5'," in cli("check m.yaml").out


def write_pair(filled, predict):
    fill = 'op {{ type: "XavierFill" output: "{}" arg {{ name: "shape" {} }} }}'
    shapes = {"w": "ints: 2 ints: 2", "b": "ints: 2"}
    Path("init.pbtxt").write_text("\n".join(fill.format(name, shapes[name]) for name in filled))
    fc = 'op {{ type: "FC" input: "{}" input: "w" input: "b" output: "{}" }}'
    Path("predict.pbtxt").write_text("\n".join(fc.format(*ends) for ends in predict))


def test_faults_of_a_foreign_pair(cli):
    write_pair("b", ["xy"])
    assert found(cli("check init.pbtxt predict.pbtxt --json")) == [("lost", "w")]
    write_pair("wb", ["xy", "yy"])
    assert found(cli("check init.pbtxt predict.pbtxt --json")) == [("suspect-tie", "w")]


def test_a_convolution_and_a_batch_norm_of_one_name(cli):
    shapes = {"c_w": [2, 2, 1, 1], **{name: [2] for name in ("c_b", "c_s", "c_rm", "c_riv")}}
    fill = 'op {{ type: "XavierFill" output: "{}" arg {{ name: "shape" ints: {} }} }}'
    Path("init.pbtxt").write_text("\n".join(fill.format(*item) for item in shapes.items()))
    Path("predict.pbtxt").write_text(
        """op { type: "Conv" input: ["x", "c_w", "c_b"] output: "c" arg { name: "kernel" i: 1 } }
        op { type: "SpatialBN" input: ["c", "c_s", "c_b", "c_rm", "c_riv"] output: "y"
             arg { name: "is_test" i: 1 } }"""
    )
    assert found(cli("check init.pbtxt predict.pbtxt --json")) == [("suspect-tie", "c_b")]


def test_a_predict_net_alone_is_inspected_and_drawn(cli):
    write_pair("", ["xy", "yz"])
    facts = cli("inspect predict.pbtxt --json").json
    assert [(p["name"], p["shape"], *p["tags"]) for p in facts["parameters"]] == [
        ("w", None, "WEIGHT"),
        ("b", None, "BIAS"),
    ]
    assert [blob["name"] for blob in facts["inputs"]] == ["x"]
    assert cli("draw predict.pbtxt -o a.dot").code == 0
    assert "2 uses" in Path("a.dot").read_text()
    cli("build siamese.yaml -o nets")
    whole = cli("inspect nets --json").json
    Path("nets/init_net.pb").unlink()
    assert cli("inspect nets --json").json == whole
    assert "init net" in cli("run nets").err


def test_duplicates_and_their_bytes(cli):
    zeros = np.zeros(4, np.float32)
    tensors = {"a": TABLE, "b": TABLE, "c": TABLE, "d": TABLE + 1, "b1": zeros, "b2": zeros}
    save_file(tensors, "m.safetensors")
    result = cli("check m.safetensors --json")
    assert found(result) == [("duplicate", "a", "b", "c")]
    assert result.json["wasted_bytes"] == 2 * 8 * 4 * 4


def test_declared_ties_that_differ(cli):
    tensors = {"model.embed_tokens.weight": TABLE, "lm_head.weight": TABLE + 1}
    broken = [("broken-tie", "model.embed_tokens.weight", "lm_head.weight")]
    save_file(tensors, "noted.safetensors", {"lm_head.weight": "model.embed_tokens.weight"})
    assert found(cli("check noted.safetensors --json")) == broken
    save_file(tensors, "model.safetensors")
    for tied in (True, False):
        Path("config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
        assert found(cli("check . --json")) == broken * tied


def save_tied_module(path):
    import torch
    from safetensors.torch import save_model

    module = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8, bias=False))
    module[1].weight = module[0].weight
    module[0].weight.data[0, 0] = float("inf")
    save_model(module.bfloat16(), path)


def test_a_file_from_pytorch(cli, torch):
    torch(save_tied_module, str(Path("m.safetensors").absolute()))
    assert cli("inspect m.safetensors --json").json["parameters"][0]["aliases"] == ["1.weight"]
    assert found(cli("check m.safetensors --json")) == [("non-finite", "0.weight")]


@pytest.mark.parametrize("model", ["siamese.yaml", "recurrent.yaml"])
def test_a_model_equals_its_files(cli, model):
    cli(f"build {model} -o nets")
    for name in ("m.minidb", "m.npz"):
        cli(f"convert {model} -o {name}")
    cli("convert m.npz -o m.safetensors")
    for other in ("nets", "m.minidb", "m.npz", "m.safetensors"):
        assert cli(f"diff {model} {other}") == (0, "No differences.\n", "")
    assert cli("diff" + " nets/init_net.pb nets/predict_net.pb" * 2).code == 0


def test_values_and_ties_that_changed(cli):
    model = pr.load_yaml("siamese.yaml")
    ws = pr.Workspace(model)
    pr.save_checkpoint("a.safetensors", ws)
    model.untie("right/fc2_b")
    ws["right/fc2_b"] = np.full(16, 0.5)
    pr.save_checkpoint("b.safetensors", ws)
    result = cli("diff a.safetensors b.safetensors --json")
    assert found(result) == [("untied", "left/fc2_b", "right/fc2_b"), ("values", "right/fc2_b")]
    assert result.json["differences"][1]["max_difference"] == 0.5
    assert found(cli("diff b.safetensors a.safetensors --json"))[0][0] == "tied"


def test_names_and_types_that_changed(cli):
    np.savez("a.npz", gone=TABLE, wider=TABLE, cast=np.ones(2), same=[np.nan])
    np.savez("b.npz", new=TABLE, wider=TABLE.T, cast=np.ones(2, np.float16), same=[np.nan])
    expected = [("removed", "gone"), ("added", "new"), ("shape", "wider"), ("dtype", "cast")]
    assert found(cli("diff a.npz b.npz --json")) == expected


def test_operators_that_changed(cli):
    for name, scale in (("a", 2), ("b", 0.1)):
        Path(f"{name}.yaml").write_text(f"inputs: {{x: [1]}}\nsteps: [Scale: {{scale: {scale}}}]")
    assert cli("diff a.yaml b.yaml").out.splitlines() == [
        "operator: Removed Scale('x', scale=2) -> 'Scale_0'.",
        "operator: Added Scale('x', scale=0.1) -> 'Scale_0'.",
        "2 differences.",
    ]
