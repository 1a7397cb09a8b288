import json
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import paramreg as pr
from paramreg import init, optim, visit
from paramreg.errors import ParamregWarning
from tests.support.models import assert_same, images, lookup, siamese, values
from tests.support.peers import ROOT

KINDS = ["safetensors", "npz", "minidb"]


def training(seed=0):
    model = siamese(seed, norm=True, dropout=0.3, weight_init=init.Half(init.Xavier()))
    train = optim.AdamW(optim.CosineDecay(0.1, 9)).minimize(model, "loss", accumulate=2)
    return train, pr.Workspace(model)


def resume(path):
    train, ws = training(seed=99)
    pr.load_checkpoint(path, ws)
    for step in range(3, 6):
        ws.run(train, images(step))
    pr.save_checkpoint(path, ws)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_run_resumed_in_a_new_process_is_bit_equal(kind, tmp_path):
    path, unbroken = tmp_path / f"c.{kind}", tmp_path / f"unbroken.{kind}"
    train, ws = training()
    for step in range(6):
        if step == 3:
            pr.save_checkpoint(path, ws)
        ws.run(train, images(step))
    pr.save_checkpoint(unbroken, ws)
    code = "import sys, tests.formats.test_checkpoints as t; t.resume(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, path], cwd=ROOT, check=True)
    assert path.read_bytes() == unbroken.read_bytes()


def test_state_waits_for_an_optimizer_that_is_made_after_loading(tmp_path):
    first, second = lookup(), lookup()
    train, ws = optim.Adam(0.1).minimize(first, "loss", accumulate=2), pr.Workspace(first)
    for _ in range(3):
        ws.run(train, {"ids": [1, 2]})
    pr.save_checkpoint(tmp_path / "c", ws)
    ws.run(train, {"ids": [3]})
    other = pr.Workspace(second)
    assert pr.load_checkpoint(tmp_path / "c", other) == (["e_w"], [], [])
    other.run(optim.Adam(0.1).minimize(second, "loss", accumulate=2), {"ids": [3]})
    assert_same(values(other), values(ws))


def test_state_starts_afresh_without_state_and_warns_for_another_optimizer(tmp_path):
    train, ws = training()
    for step in range(2):
        ws.run(train, images(step))
    pr.save_checkpoint(tmp_path / "full", ws)
    pr.save_checkpoint(tmp_path / "bare", ws, state=False)
    assert sorted(load_file(tmp_path / "bare")) == sorted(ws)
    pr.load_checkpoint(tmp_path / "bare", ws)
    assert not ws["left/fc2_w:adamw/exp_avg"].any() and ws["adamw/iteration"] == 0
    model = siamese(norm=True)
    optim.Adagrad().minimize(model, "loss")
    with pytest.warns(ParamregWarning, match="another optimizer"):
        pr.load_checkpoint(tmp_path / "full", pr.Workspace(model))


def test_other_readers_see_one_tensor_or_every_name(tmp_path):
    ws = pr.Workspace(siamese())
    pr.save_checkpoint(tmp_path / "once", ws)
    pr.save_checkpoint(tmp_path / "all", ws, expand_aliases=True)
    assert_same(dict(sorted(load_file(tmp_path / "once").items())), values(ws))
    assert_same(
        load_file(tmp_path / "all"), {n: ws[n] for p in ws.registry.values() for n in p.names}
    )
    for name in ("once", "all"):
        untied = pr.Workspace(siamese(1, tied=False))
        assert len(pr.load_checkpoint(tmp_path / name, untied).loaded) == 8
        np.testing.assert_array_equal(untied["right/fc2_w"], ws["left/fc2_w"])
    assert ws.nbytes == 53 * 4


def tied_pair(shape=(2,), **options):
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"b": "a"}):
        for name in "ab":
            model.create_param(name, shape, init.External(), **options)
    return pr.Workspace(model)


def written(tmp_path, **tensors):
    (tmp_path / "f").unlink(missing_ok=True)  # Older safetensors would overwrite a mapped file.
    save_file(
        {name: np.asarray(value, getattr(value, "dtype", "f")) for name, value in tensors.items()},
        tmp_path / "f",
    )
    return tmp_path / "f"


def test_an_alias_alone_or_equal_values_load_but_different_ones_do_not(tmp_path):
    ws = tied_pair()
    assert pr.load_checkpoint(written(tmp_path, b=[1, 2]), ws).loaded == ["a"]
    assert ws["a"].tolist() == ws["b"].tolist() == [1, 2] and len(ws.registry) == 1
    pr.load_checkpoint(written(tmp_path, a=[3, np.nan], b=[3, np.nan]), ws)
    with pytest.raises(pr.SharingError, match="different values for 'a' and 'b'"):
        pr.load_checkpoint(written(tmp_path, a=[1, 1], b=[2, 2]), ws, strict=False)
    assert ws["a"][0] == 3
    pr.load_checkpoint(tmp_path / "f", ws, rename={"a": None})
    assert ws["a"][0] == 2


def test_a_checkpoint_from_before_a_tie_says_why_it_does_not_load(tmp_path):
    model = siamese(tied=False)
    ws = pr.Workspace(model)
    pr.save_checkpoint(tmp_path / "c", ws)
    model.tie("right/fc1_b", to="left/fc1_b")
    assert len(pr.load_checkpoint(tmp_path / "c", ws).loaded) == 7
    model.tie("right/fc1_w", to="left/fc1_w")
    with pytest.raises(pr.SharingError, match="'left/fc1_w' and 'right/fc1_w', but the model ties"):
        pr.load_checkpoint(tmp_path / "c", ws)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({"left/fc2_w": t["left/fc2_w"].T.copy()}), "transform= can transpose"),
        (lambda t: t.update({"left/fc2_b": np.zeros(3, "int32")}), r"file has int32 \(3,\)"),
        (
            lambda t: t.update({"left/fc2_bias": t.pop("left/fc2_b")}),
            "missing.*Did you mean 'left/fc2_bias'",
        ),
        (lambda t: t.update(extra=np.zeros(1)), "'extra' is not in the model"),
    ],
)
def test_everything_is_checked_before_anything_changes(change, message, tmp_path):
    tensors, ws = values(pr.Workspace(siamese(1))), pr.Workspace(siamese())
    change(tensors)
    with pytest.raises(pr.FormatError, match=message):
        pr.load_checkpoint(written(tmp_path, **tensors), ws)
    assert visit.diff(ws, pr.Workspace(siamese())) == {}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_rename_transpose_widen_and_subset(dtype, tmp_path):
    kernel = np.arange(15).reshape(5, 3).astype(dtype)
    path, ws = written(tmp_path, kernel=kernel, junk=[1], other=[2]), pr.Workspace(siamese())
    report = pr.load_checkpoint(
        path,
        ws,
        strict=False,
        rename={"kernel": "right/fc2_w", "junk": None},
        transform=lambda name, array: array.T if name.endswith("_w") else array,
    )
    assert (report.loaded, len(report.missing), report.unused) == (["left/fc2_w"], 3, ["other"])
    assert_same({"w": ws["left/fc2_w"]}, {"w": kernel.T.astype("f")})


def test_renaming_on_save_and_load_carries_state(tmp_path):
    train, ws = training()
    for step in range(2):
        ws.run(train, images(step))
    pr.save_checkpoint(tmp_path / "c", ws, rename=lambda name: "m." + name.partition("/")[2])
    assert "m.fc2_w:adamw/exp_avg" in load_file(tmp_path / "c")
    other = training()[1]
    pr.load_checkpoint(tmp_path / "c", other, rename=lambda name: name.replace("m.", "right/"))
    assert_same(values(other), values(ws))
    with pytest.raises(pr.FormatError, match="gives both"):
        pr.save_checkpoint(tmp_path / "c", ws, rename=lambda name: "same")


def test_hugging_face_shards_and_pytorchs_aliases(tmp_path):
    tensors = values(pr.Workspace(siamese(1)))
    shards = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        part = {name: tensors[name] for name in tensors if shards[name] == shard}
        save_file(part, tmp_path / shard, {name.replace("left", "right"): name for name in part})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}, indent=2))
    ws = pr.Workspace(siamese(tied=False))
    pr.load_checkpoint(tmp_path, ws)
    np.testing.assert_array_equal(ws["right/fc1_w"], tensors["left/fc1_w"])
    index.write_text(json.dumps({"weight_map": {"w": "../secret"}}))
    with pytest.raises(pr.FormatError, match="not a file beside it"):
        pr.load_checkpoint(index, ws)


def peak_of(action):
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_weights_stay_mapped_until_written_and_the_file_never_changes(tmp_path):
    model, path = lookup(50_000, 20), tmp_path / "c"
    source, ws = pr.Workspace(model), pr.Workspace(model)
    source["e_w"] = source["e_w"] + 1
    assert peak_of(lambda: pr.save_checkpoint(path, source)) < 500_000
    data = path.read_bytes()
    assert peak_of(lambda: pr.load_checkpoint(path, ws)) < 500_000
    np.testing.assert_array_equal(ws.rows("e_w", [7, 3]), source["e_w"][[7, 3]])
    assert ws.nbytes == 0
    assert peak_of(lambda: ws.run(model.net, {"ids": [1]}, "loss")) < 500_000

    mapped = ws["e_w"]
    ws.run(optim.SGD(0.1).minimize(model, "loss"), {"ids": [1]})
    assert path.read_bytes() == data and (ws["e_w"][1] != mapped[1]).all()
    pr.save_checkpoint(path, ws)
    np.testing.assert_array_equal(mapped, source["e_w"])
    assert visit.diff(path, ws) == {}


@pytest.mark.parametrize("kind", KINDS)
def test_every_truncation_is_refused(kind, tmp_path):
    ws, path = pr.Workspace(siamese()), tmp_path / f"c.{kind}"
    pr.save_checkpoint(path, ws)
    assert len(pr.load_checkpoint(path, pr.Workspace(siamese(1))).loaded) == 4
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(pr.FormatError, match=path.name):
            pr.load_checkpoint(path, ws, strict=False)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('{"version":3}', "format version 3"),
        ('{"version":1,"aliases":[]}', "damaged"),
        ('{"version":1,"aliases":{"b":"z"}}', "'b' points to 'z'"),
    ],
)
def test_a_bad_table_is_refused(table, message, tmp_path):
    save_file({"a": np.zeros(2, "f")}, tmp_path / "c", {"paramreg": table})
    with pytest.raises(pr.FormatError, match=message):
        pr.load_checkpoint(tmp_path / "c", tied_pair())


def test_an_npz_of_objects_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "c.npz", a=np.array([{}, {}]))
    with pytest.raises(pr.FormatError, match="'a' holds pickled objects"):
        pr.load_checkpoint(tmp_path / "c.npz", tied_pair())


@pytest.mark.parametrize("kind", KINDS[:2])
def test_version_1_still_opens(kind):
    path, (train, ws) = ROOT / f"tests/data/checkpoint-v1.{kind}", training(seed=5)
    assert pr.load_checkpoint(path, ws) == (list(ws), [], [])
    assert ws.snapshot().random == (0, 3)
    assert_same(values(ws), load_file(path.with_suffix(".safetensors")))
    ws.run(train, images())
    assert ws["left/fc2_w:adamw/step"] == 2


@pytest.mark.parametrize("loads_first", [False, True])
def test_state_finds_its_optimizer_in_whatever_order_they_were_made(loads_first, tmp_path):
    def optimizers(model, order):
        jobs = [("loss", None), ("left/fc2", None), ("loss", ["left/fc1_w"])][::order]
        return [optim.Adam(0.1).minimize(model, job[0], params=job[1]) for job in jobs][::order]

    models = siamese(), siamese()
    nets, (ws, other) = optimizers(models[0], 1), map(pr.Workspace, models)
    for net in nets:
        ws.run(net, images())
    pr.save_checkpoint(tmp_path / "c", ws)
    other_nets = [] if loads_first else optimizers(models[1], -1)
    pr.load_checkpoint(tmp_path / "c", other)
    for net, other_net in zip(nets, other_nets or optimizers(models[1], -1), strict=True):
        ws.run(net, images(1))
        other.run(other_net, images(1))
    assert_same(dict(ws), dict(other))


def test_state_that_no_optimizer_has_claimed_is_saved_again_and_can_be_reset(tmp_path):
    train, ws = training()
    for step in range(2):
        ws.run(train, images(step))
    pr.save_checkpoint(tmp_path / "a", ws)
    plain = pr.Workspace(siamese(norm=True, weight_init=init.Half(init.Xavier())))
    pr.load_checkpoint(tmp_path / "a", plain)
    plain.reinitialize("left/fc2_w")
    pr.save_checkpoint(tmp_path / "b", plain)
    before, after = (set(load_file(tmp_path / name)) for name in "ab")
    assert after == {name for name in before if not name.startswith("left/fc2_w:")} != before


def test_a_partial_or_transformed_load_starts_counters_and_state_afresh(tmp_path):
    train, ws = training()
    for step in range(2):
        ws.run(train, images(step))
    pr.save_checkpoint(tmp_path / "c", ws)
    other = training()[1]
    pr.load_checkpoint(
        tmp_path / "c",
        other,
        strict=False,
        rename={"left/fc2_b": None},
        transform=lambda name, array: -array if name == "left/fc2_w" else array,
    )
    steps = [other[n] for n in ("adamw/iteration", "left/fc2_w:adamw/step", "left/bn_s:adamw/step")]
    assert steps == [0, 0, 1]


def test_untying_before_or_after_loading_inherits_the_same_state(tmp_path):
    model = siamese()
    ws = pr.Workspace(model)
    ws.run(optim.Adam(0.1).minimize(model, "loss"), images())
    pr.save_checkpoint(tmp_path / "c", ws)
    results = []
    for order in (1, -1):
        model = siamese()
        ws = pr.Workspace(model)
        for action, *args in [
            (model.untie, "right/fc1_w"),
            (pr.load_checkpoint, tmp_path / "c", ws),
        ][::order]:
            action(*args)
        ws.run(optim.Adam(0.1).minimize(model, "loss"), images(1))
        results.append(values(ws))
    assert_same(*results)
    assert results[0]["right/fc1_w:adam/step"] == 2


@pytest.mark.parametrize("overwritten", [False, True])
def test_a_master_from_a_file_counts_only_while_it_fits_its_parameter(overwritten, tmp_path):
    def build():
        model = pr.ModelHelper("m")
        model.net.Copy(model.create_param("w", (), init.Constant(1), dtype="float16"), "loss")
        return model, pr.Workspace(model)

    model, ws = build()
    ws.run(optim.SGD(0.3).minimize(model, "loss"))
    pr.save_checkpoint(tmp_path / "c", ws)
    model, ws = build()
    pr.load_checkpoint(tmp_path / "c", ws)
    if overwritten:
        ws.run(model.param_init_net)
    ws.run(optim.SGD(0).minimize(model, "loss"))
    assert ws["w_fp32"] == np.float32(1 if overwritten else 0.7)
