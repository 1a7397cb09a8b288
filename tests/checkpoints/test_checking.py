"""Findings, false alarms and repairs, on folders that are written by hand."""

import json
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import paramreg as pr
from paramreg.checkpoints import safetensors_file, values
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored
from paramreg.cli import main
from paramreg.derive import Rows, Transposed
from paramreg.errors import ParamregWarning

A, B = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("f")
EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(tensors, cls="LlamaForCausalLM", tied=True, **config):
    config |= {"architectures": [cls]} | ({} if tied is None else {"tie_word_embeddings": tied})
    safetensors_file.write(
        "m/model.safetensors", {n: Stored.of(x) for n, x in tensors.items()}, None
    )
    Path("m/config.json").write_text(json.dumps(config))
    return Path("m")


def sharded(first, second, listed, tied=True):
    (folder({}, tied=tied) / "model.safetensors").unlink()
    for shard, tensors in zip(SHARDS, (first, second)):
        save_file(tensors, f"m/{shard}", {"format": "pt", "author": "us"})
    index = {"metadata": {"total_size": 1}, "weight_map": {n: SHARDS[i] for n, i in listed.items()}}
    Path("m/model.safetensors.index.json").write_text(json.dumps(index))
    return Path("m")


def found(path):
    return [(finding.kind, *finding.names) for finding in pr.check_checkpoint(path)]


def ties(path):
    return pr.open_checkpoint(path).ties


def contents(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def command(line):
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line)[1:])
    return stop.value.code


def test_a_finding_gives_the_command_that_mends_it():
    bias = {"predictions.bias": A[0], "predictions.decoder.bias": np.zeros(4, "f")}
    path = folder(
        {"albert.embeddings.word_embeddings.weight": A, **bias}, "AlbertForMaskedLM", None
    )
    path = path.rename("my model's")
    (path / "tokenizer").mkdir()
    (path / "tokenizer/vocab.txt").symlink_to(path.absolute() / "config.json")
    before = contents(path)
    (finding,) = pr.check_checkpoint(path)
    assert (finding.kind, finding.names) == ("broken-tie", list(bias))
    assert "'predictions.decoder.bias' is all zeros" in finding.message
    assert command(finding.message[finding.message.index("paramreg repair") :]) == 0
    copy = Path("my model's-repaired")
    assert found(copy) == [] and contents(path) == before
    assert ties(copy)["predictions.decoder.bias"] == "predictions.bias"
    assert load_file(copy / "model.safetensors")["predictions.bias"].tolist() == A[0].tolist()
    assert not (copy / "tokenizer/vocab.txt").is_symlink()
    assert (copy / "tokenizer/vocab.txt").read_text() == (path / "config.json").read_text()


@pytest.mark.parametrize(
    ("cls", "name", "alias"),
    [
        ("WhisperForConditionalGeneration", "model.decoder.embed_tokens.weight", "proj_out.weight"),
        ("T5ForConditionalGeneration", "shared.weight", "decoder.embed_tokens.weight"),
        ("RobertaForMaskedLM", "lm_head.bias", "lm_head.decoder.bias"),
        ("GPT2LMHeadModel", "wte.weight", HEAD),
        ("SomethingNew", EMBED, HEAD),
    ],
)
def test_ties_under_any_name(cls, name, alias):
    path = folder({name: A, alias: B}, cls)
    assert found(path) == [("broken-tie", name, alias)]
    assert alias not in ties(path) and pr.open_checkpoint(path)[alias].tolist() == B.tolist()
    assert found(folder({name: A, alias: A}, cls)) == [("duplicate", name, alias)]
    assert ties(path)[alias] == name
    pr.repair_checkpoint(path, "new")
    assert list(load_file("new/model.safetensors")) == [name]


def test_what_is_no_broken_tie():
    assert found(folder({EMBED: A, HEAD: A.astype(ml_dtypes.bfloat16)})) == []
    assert found(folder({EMBED: A.astype("f2"), HEAD: A})) == [] and ties("m") == {EMBED: HEAD}
    zeros = [np.array([[sign * 0.0, 1]], ml_dtypes.bfloat16) for sign in (1, -1)]
    assert found(folder(dict(zip((EMBED, HEAD), zeros)))) == []
    assert found(folder({EMBED: zeros[0], HEAD: -zeros[0]}))[0][0] == "broken-tie"
    assert found(folder({EMBED: A, HEAD: B.astype("f2")}))[0][0] == "broken-tie"
    assert found(folder({EMBED: A, HEAD: B}, tied=False)) == []
    assert found(folder({EMBED: A, HEAD: B}, tied=None)) == []
    assert found(folder({EMBED: A, HEAD: B}, "MllamaForCausalLM")) == []
    t5, cls = {"shared.weight": A, HEAD: B}, "T5ForConditionalGeneration"
    assert found(folder(t5, cls, tied=False)) == []
    assert found(folder(t5, cls, scale_decoder_outputs=False)) == [] and HEAD not in ties("m")
    assert found(folder(t5, cls)) == [("broken-tie", *t5)]


def test_an_unknown_architecture_gets_a_notice():
    with pytest.warns(ParamregWarning, match="ties of SomethingNew were not checked"):
        assert found(folder({EMBED: A, HEAD: B}, "SomethingNew", None)) == []


def test_a_lost_head_is_never_filled():
    path = folder({EMBED: A}, tied=False)
    assert found(path) == [("lost", HEAD)] and ties(path) == {}
    with pytest.raises(pr.FormatError, match=HEAD):
        pr.repair_checkpoint(path, "new")
    assert not Path("new").exists()
    assert found(folder({EMBED: A, "lm_head.qweight": B}, tied=False)) == []


def test_a_head_that_only_the_metadata_ties_is_copied():
    save_file({EMBED: A}, folder({}, tied=False) / "model.safetensors", {HEAD: EMBED})
    assert [finding.kind for finding in pr.repair_checkpoint("m", "new")] == ["lost"]
    assert load_file("new/model.safetensors")[HEAD].tolist() == A.tolist()


def test_a_load_does_not_see_the_configs_names():
    model, seen = pr.ModelHelper("m"), []
    for name in (EMBED, HEAD):
        model.create_param(name, A.shape)
    path, ws = folder({EMBED: A}), pr.Workspace(model)
    report = pr.load_checkpoint(path, ws, strict=False, rename=lambda n: seen.append(n) or n)
    assert (seen, report.missing, report.unused) == ([EMBED], [HEAD], [])


def test_commands_know_the_configs_ties(capsys):
    folder({EMBED: A})
    assert command("paramreg convert m -o a.npz") == 0
    assert Checkpoint("a.npz").table.aliases == {HEAD: EMBED}
    assert command("paramreg diff m a.npz") == 0
    np.savez("b.npz", **{EMBED: A})
    assert command("paramreg diff m b.npz") == 1
    assert "untied: " in capsys.readouterr().out
    command("paramreg inspect m --json")
    assert json.loads(capsys.readouterr().out)["parameters"][0]["aliases"] == [HEAD]


def test_a_broken_tie_needs_a_choice():
    path = folder({EMBED: A, HEAD: B})
    before = contents(".")
    for target, options, told in (
        ("new", {}, f"(?s)--keep {EMBED}.*--keep {HEAD}.*--untie"),
        ("new", {"keep": ["lm_head"]}, f"Did you mean '{HEAD}'"),
        ("new", {"keep": [EMBED, HEAD]}, "Only one of"),
        ("new.safetensors", {"untie": True}, "must be folders"),
        ("m", {"untie": True}, "never changes"),
        ("m/inner", {"untie": True}, "never changes"),
        ("m/model.safetensors", {"keep": [HEAD]}, "never changes"),
        (".", {"untie": True}, "exists"),
    ):
        with pytest.raises(pr.ParamregError, match=told):
            pr.repair_checkpoint(path, target, **options)
        assert contents(".") == before
    pr.repair_checkpoint(path, "one.safetensors", keep=[HEAD])
    assert ties("one.safetensors") == {HEAD: EMBED}
    assert Checkpoint("one.safetensors")[EMBED].tolist() == B.tolist()


def test_a_tie_that_no_config_can_undo():
    path = folder({"shared.weight": A, "encoder.embed_tokens.weight": B}, "T5Model")
    assert "--untie" not in pr.check_checkpoint(path)[0].message
    with pytest.raises(pr.SharingError, match="No config.json"):
        pr.repair_checkpoint(path, "new", untie=True)


def test_a_failed_repair_leaves_nothing(monkeypatch):
    path = folder({EMBED: A, HEAD: B})
    monkeypatch.setattr(safetensors_file, "write", lambda *_: open("absent"))  # noqa: SIM115
    with pytest.raises(pr.FormatError, match="Cannot write new"):
        pr.repair_checkpoint(path, "new", keep=[HEAD])
    assert list(Path().iterdir()) == [path]


@pytest.mark.parametrize(
    ("second", "listed", "name", "shard"),
    [
        ({"w": B}, {EMBED: 0, "w": 1, HEAD: 1}, HEAD, 1),
        ({"w": B}, {EMBED: 0}, "w", 1),
        ({"w": B}, {EMBED: 0, "w": 0}, "w", 1),
        ({"w": B, EMBED: B + 1}, {EMBED: 0, "w": 1}, EMBED, 1),
    ],
    ids=["dropped as tied", "forgotten shard", "wrong shard", "in two shards"],
)
def test_a_stale_index(second, listed, name, shard):
    (finding,) = pr.check_checkpoint(sharded({EMBED: A}, second, listed))
    assert (finding.kind, finding.names) == ("stale-index", [name])
    assert SHARDS[shard] in finding.message
    assert pr.repair_checkpoint("m", "new") == [finding] and found("new") == []
    assert json.loads(Path("new/model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 2 * A.nbytes},
        "weight_map": {EMBED: SHARDS[0], "w": SHARDS[1]},
    }
    assert Checkpoint("new")[EMBED].tolist() == A.tolist()


def test_a_missing_shard_is_not_papered_over():
    (sharded({EMBED: A}, {"w": B}, {EMBED: 0, "w": 1}, tied=False) / SHARDS[1]).unlink()
    assert ("stale-index", "w") in found("m")
    with pytest.warns(ParamregWarning, match="is one shard"):
        assert found(f"m/{SHARDS[0]}") == []
    with pytest.raises(pr.FormatError, match=f"{SHARDS[1]} is missing"):
        pr.repair_checkpoint("m", "new")


def test_a_shard_that_empties_goes():
    pr.repair_checkpoint(sharded({EMBED: A}, {HEAD: B}, {EMBED: 0, HEAD: 1}), "new", keep=[HEAD])
    assert [path.name for path in Path("new").glob("*.safetensors")] == SHARDS[:1]
    assert load_file(f"new/{SHARDS[0]}")[EMBED].tolist() == B.tolist()
    assert safetensors_file.notes(f"new/{SHARDS[0]}") == {"format": "pt", "author": "us"}


def test_what_is_equal_by_design_is_no_duplicate():
    causal = np.tril(np.ones((1, 4, 4), "f"))
    kinds = {
        "attn.bias": causal,
        "attn.additive": np.where(causal, 0, -np.inf),
        "lora_B.weight": np.zeros((4, 2), "f"),
        "scale": np.full((2, 2), 0.5),
        "position_ids": np.arange(8)[None],
        "rotary_emb.inv_freq": A[1],
        "bn.bias": A[0],
    }
    save_file({f"{i}.{name}": x for i in "01" for name, x in kinds.items()}, "a.safetensors")
    assert found("a.safetensors") == []


def test_a_files_duplicates_are_stored_once():
    square = A[:4]
    save_file({"a": square, "b": square, "nan": A * np.nan}, "a.safetensors")
    with pytest.warns(ParamregWarning, match="Not mended.*'nan'"):
        (mended,) = pr.repair_checkpoint("a.safetensors", "b.safetensors")
    assert (mended.names, mended.wasted_bytes) == (["a", "b"], square.nbytes)
    assert ties("b.safetensors") == {"b": "a"}
    assert command("paramreg repair a.safetensors -o c.pt") == 1


def test_a_transpose_is_stored_as_a_view():
    pr.save_checkpoint("a.safetensors", {"encoder": A, "decoder": A.T})
    (mended,) = pr.repair_checkpoint("a.safetensors", "b.safetensors")
    assert mended.wasted_bytes == A.nbytes
    assert ties("b.safetensors") == {"decoder": Transposed("encoder")}


VIEWS = {"turned": Transposed("w"), "part": Transposed(Rows("w", 2, 5))}


@pytest.mark.parametrize("suffix", ["npz", "minidb", "pt"])
def test_commands_keep_and_show_views(suffix, capsys):
    pr.save_checkpoint("a.safetensors", {"w": A}, ties=VIEWS)
    command("paramreg inspect a.safetensors")
    assert "turned = Transposed('w')" in capsys.readouterr().out
    assert command(f"paramreg convert a.safetensors -o b.{suffix}") == 0
    copy = pr.open_checkpoint(f"b.{suffix}")
    assert (copy["turned"].tolist(), copy["part"].tolist()) == (A.T.tolist(), A[2:5].T.tolist())
    command(f"paramreg diff a.safetensors b.{suffix} --json")
    changes = json.loads(capsys.readouterr().out.partition("\n")[2])["differences"]
    assert [change["kind"] for change in changes] == ([] if suffix == "npz" else ["untied"])


def test_a_view_that_is_stored_too():
    pr.save_checkpoint("a.safetensors", {"w": A}, ties=VIEWS, expand_aliases=True)
    assert [f.kind for f in pr.repair_checkpoint("a.safetensors", "b.safetensors")] == ["duplicate"]
    file = Checkpoint("a.safetensors")
    safetensors_file.write("c", file.tensors | {"part": Stored.of(B[:3].T)}, file.table)
    assert ("broken-tie", "w", "part") in found("c") and list(ties("c")) == ["turned"]
    for options, rows, part, tied in (
        ({"keep": ["w"]}, A[2:5], A[2:5], VIEWS),
        ({"keep": ["part"]}, B[:3], B[:3], VIEWS),
        ({"untie": True}, A[2:5], B[:3], ["turned"]),
    ):
        pr.repair_checkpoint("c", "d.npz", **options)
        copy = pr.open_checkpoint("d.npz")
        assert (copy["w"][2:5].tolist(), copy["part"].T.tolist()) == (rows.tolist(), part.tolist())
        assert found("d.npz") == [] and list(copy.ties) == list(tied)


@pytest.mark.parametrize("kind", ["f2", "bfloat16", "float8_e4m3fn", "float8_e5m2", "f4", "f8"])
def test_non_finite_values_are_told_as_numpy_does(kind):
    dtype = np.dtype(kind)
    top = ml_dtypes.finfo(dtype).max
    for value in (top, -top, np.inf, -np.inf, np.nan, -np.nan, -0.0):
        array = np.ones(2**19 + 1, dtype)
        array[-1] = value
        assert values.may_be_non_finite(array, dtype.name) == (not np.isfinite(value))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_wrappers_prefix_on_every_name_is_taken_off(is_sharded):
    embed, head, norm = (f"_orig_mod.{name}" for name in (EMBED, HEAD, "model.norm.weight"))
    first, second = {embed: A, head: B}, {norm: B[0]}
    listed = {embed: 0, head: 0, norm: 1}
    path = sharded(first, second, listed) if is_sharded else folder(first | second)
    broken, lost = pr.check_checkpoint(path)
    assert broken.kind == "broken-tie" and "starts with '_orig_mod.'" in lost.message
    assert pr.repair_checkpoint(path, "new", keep=[HEAD]) == [broken, lost]
    stored = {
        n: x for file in Path("new").glob("*.safetensors") for n, x in load_file(file).items()
    }
    assert stored.keys() == {EMBED, "model.norm.weight"} and np.array_equal(stored[EMBED], B)
    assert found("new") == [] and embed in pr.open_checkpoint(path)
    Path("m/config.json").unlink()
    assert found(path) == []


def test_an_empty_head_is_lost_and_never_the_side_to_keep():
    assert found(folder({EMBED: A, HEAD: B[:0, 0]}, tied=False)) == [("lost", HEAD)]
    (finding,) = pr.check_checkpoint(folder({EMBED: A[:0, 0], HEAD: B}))
    assert finding.message.endswith(f"--keep {HEAD}")


def test_shards_without_their_index_are_named_as_such():
    (sharded({EMBED: A}, {HEAD: B}, {}) / "model.safetensors.index.json").unlink()
    with pytest.raises(pr.FormatError, match="index is missing"):
        pr.check_checkpoint("m")


def test_the_sound_side_of_a_tie_mends_its_nan():
    path = folder({EMBED: A * np.nan, HEAD: B})
    assert pr.check_checkpoint(path)[1].message.endswith(f"--keep {HEAD}")
    mended = pr.repair_checkpoint(path, "new", keep=[HEAD])
    assert {finding.kind for finding in mended} == {"broken-tie", "non-finite"}
    assert found("new") == []
    with pytest.warns(ParamregWarning, match="Not mended"):
        pr.repair_checkpoint(path, "worse", keep=[EMBED])


def test_a_scalar_bound_may_be_infinite():
    values = {"observer.min_val": np.inf, "best_loss": np.inf, "gamma": np.inf, "max": np.nan}
    path = folder({name: np.array(value, "f") for name, value in values.items()})
    assert found(path) == [("non-finite", "gamma"), ("non-finite", "max")]


def test_the_copies_that_untying_needs_are_not_left_as_findings():
    tables = ("model.shared", "model.encoder.embed_tokens", "model.decoder.embed_tokens")
    folder({f"{name}.weight": A for name in tables} | {HEAD: B}, "BartForConditionalGeneration")
    assert command("paramreg repair m -o new --untie") == command("paramreg check new") == 0


def test_the_files_beside_a_bin_do_not_hide_it():
    folder({EMBED: A, HEAD: B})
    assert command("paramreg convert m -o m/pytorch_model.bin") == 0
    Path("m/model.safetensors").rename("m/value_head.safetensors")
    with pytest.warns(ParamregWarning, match="transformers loads m.pytorch_model.bin"):
        pr.check_checkpoint("m")
    Path("m/value_head.safetensors").rename("m/trinity.png")
    assert command("paramreg check m") == 1
    Path("m/pytorch_model.bin").rename("init.pth.tar")
    assert command("paramreg check init.pth.tar") == 0


def test_json_that_was_edited_by_hand_is_named_as_the_cause():
    folder({EMBED: A})
    Path("m/config.json").write_text('{\n"vocab_size": 8,\n}')
    with pytest.warns(ParamregWarning, match=r"line \d column"):
        pr.check_checkpoint("m")
    Path("index.json").write_text('// shards\n{"weight_map": {}}')
    with pytest.raises(pr.FormatError, match="not valid JSON"):
        pr.check_checkpoint("index.json")


def test_a_wrappers_prefix_is_found_beside_a_view():
    path, view = folder({}), {"module.turned": Transposed(f"module.{EMBED}")}
    pr.save_checkpoint(path / "model.safetensors", {f"module.{EMBED}": A}, ties=view)
    assert found(path) == [("lost", f"module.{EMBED}")]
    pr.repair_checkpoint(path, "new")
    assert ties("new") == {HEAD: EMBED, "turned": Transposed(EMBED)}


def test_a_peft_adapter_keeps_every_name():
    Path("m").mkdir()
    save_file({"q.lora_A.weight": A, "v.lora_A.weight": A}, "m/adapter_model.safetensors")
    Path("m/adapter_config.json").write_text("{}")
    (finding,) = pr.check_checkpoint("m")
    assert finding.kind == "duplicate" and "paramreg repair" not in finding.message
    command("paramreg repair m -o copy")
    assert len(load_file("copy/adapter_model.safetensors")) == 2


@pytest.mark.parametrize("prefix", ["model.", "net.inner.", "student._orig_mod."])
def test_any_prefix_that_hides_the_class_is_taken_off(prefix):
    names = ["transformer.wte.weight", "transformer.ln_f.weight", HEAD]
    path = folder(dict(zip([prefix + name for name in names], (A, B[0], A))), "GPT2LMHeadModel")
    assert "lost" in [kind for kind, *_ in found(path)]
    pr.repair_checkpoint(path, "copy")
    assert load_file("copy/model.safetensors").keys() == set(names[:2])


def test_each_advised_command_mends_all_broken_ties():
    tensors = {"albert.embeddings.word_embeddings.weight": A, "predictions.decoder.weight": B}
    tensors |= {"predictions.bias": np.zeros(4, "f"), "predictions.decoder.bias": B[0]}
    findings = pr.check_checkpoint(folder(tensors, "AlbertForMaskedLM"))
    assert [("--untie" in f.message, "zeros" in f.message) for f in findings].count((0, 1)) == 1
    for number, finding in enumerate(findings):
        line = finding.message[finding.message.index("paramreg repair") :]
        assert command(line.replace("m-repaired", f"copy{number}")) == 0
        assert pr.open_checkpoint(f"copy{number}")["predictions.bias"].tolist() == B[0].tolist()


def test_a_side_of_another_vocabulary_is_neither_advised_nor_untied():
    path = folder({EMBED: A[:6], HEAD: B}, vocab_size=8)
    (finding,) = pr.check_checkpoint(path)
    assert finding.message.endswith(f"--keep {HEAD}") and "--untie" not in finding.message
    with pytest.raises(pr.SharingError, match="Choose a side"):
        pr.repair_checkpoint(path, "copy", untie=True)


def test_a_config_that_is_a_dangling_link_gets_a_warning():
    path = folder({EMBED: A, HEAD: B})
    (path / "config.json").unlink()
    (path / "config.json").symlink_to("absent")
    with pytest.warns(ParamregWarning, match="Cannot read .*config.json"):
        assert found(path) == []


def test_a_training_checkpoint_tells_of_its_other_weights_and_is_not_overwritten():
    torch = pytest.importorskip("torch")
    torch.save({"model": {"w": torch.tensor(A)}, "ema": {"w": torch.tensor(B)}}, "run.pt")
    before = contents(".")
    with pytest.warns(ParamregWarning, match="under 'ema'"):
        assert found("run.pt") == []
    assert command("paramreg convert run.pt -o run.pt") == 2 and contents(".") == before


@pytest.mark.parametrize(
    ("paths", "advice"),
    [
        ("Qwen/Qwen2.5-0.5B", "hf download Qwen/Qwen2.5-0.5B"),
        ("cache", "snapshots/abc"),
        ("cache/snapshots/abc other", "one checkpoint at a time"),
    ],
)
def test_a_path_that_is_nearly_right_gets_advice(capsys, paths, advice):
    Path("cache/snapshots").mkdir(parents=True)
    folder({EMBED: A}).rename("cache/snapshots/abc")
    assert command(f"paramreg check {paths}") == 2
    assert advice in " ".join(capsys.readouterr().err.split())
