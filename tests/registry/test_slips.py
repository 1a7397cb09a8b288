"""Slips of the pen get a warning, and the correct programs beside them get none."""

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers, optim, visit
from paramreg.arrays import cgroup_limits
from paramreg.errors import ParamregWarning


def request(rules, *names, before=()):
    model = pr.ModelHelper("m")
    for name in before:
        model.create_param(name, (2,))
    with pr.ParameterSharing(rules):
        return [model.create_param(name, (2,)) for name in names]


@pytest.mark.parametrize(
    ("rules", "names", "before", "message"),
    [
        ({"n2": "n1"}, ["n1_s", "n1_moving_mean", "n2_s", "n2_moving_mean"], [], "n2_moving_mean"),
        ({"n?": "m"}, ["n1_s", "n1_moving_mean", "m_moving_mean"], [], "n1_moving_mean"),
        ({"q": "k"}, ["k_proj.weight", "q_proj.weight"], [], "ties 'q_proj.weight'"),
        ({"right": "lfet"}, ["right/w"], ["left/w"], "Did you mean the target 'left'"),
        ({"b/fc": "a/desne"}, ["a/dense_w", "b/fc_w"], [], "the target 'a/dense'"),
    ],
)
def test_a_rule_that_does_less_or_more_than_it_says_warns(rules, names, before, message):
    with pytest.warns(pr.UnusedSharingWarning, match=message):
        request(rules, *names, before=before)


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        ({"n2": "n1", "n2_moving": "n1_moving"}, ["n1_moving_mean", "n2_s", "n2_moving_mean"]),
        ({"right": "left"}, ["right/w", "left/w", "lefty/w"]),
        ({"b": "cell2"}, ["cell1/w", "b/w"]),
        ({"a*": "enc_cell", "b*": "dec_cell"}, ["a1/w", "b1/w"]),
        ({"step_*": "cell"}, ["head/w", "step_1/w"]),
        ({"q_proj.weight": "k_proj.weight"}, ["k_proj.weight", "q_proj.weight"]),
    ],
)
def test_rules_that_are_meant_pass(rules, names):
    assert request(rules, *names) != names


def test_a_layer_whose_name_continues_anothers_is_a_layer_of_its_own():
    model = pr.ModelHelper("m")
    x = model.input("x", (None, 2))
    with pr.ParameterSharing({"b": "a"}):
        for name in ("a", "a_out", "b", "b_out"):
            layers.fc(model, x, name, 2, bias=False)
    assert list(model.registry) == ["a_w", "a_out_w", "b_out_w"]


def test_a_forgotten_list_and_a_sliced_name_warn():
    model = pr.ModelHelper("m")
    net, x, w = model.net, model.input("x", (2,)), model.create_param("table", (2,))
    for kind in ("Sum", "Max", "Mean"):
        with pytest.warns(ParamregWarning, match=rf"{kind}\(\[x, table\]\)"):
            net.add(kind, x, w)
    with pytest.warns(ParamregWarning, match="slice of its name"):
        net.Relu(w[:40])
    net.Copy(x, w), net.Sum([x], [w]), net.Sum(x, x), net.Sum(x, "y"), net.Relu(w[:])
    assert w[:3] == "tab" and w[-1] == "e"


def test_a_late_setting_warns():
    model, optimizer = pr.ModelHelper("m"), optim.AdamW(0.1, weight_decay=0.5)
    optimizer.minimize(model, model.net.SumElements(model.create_param("w", (2,))))
    optimizer.lr, optimizer.note = 0.1, "same"
    for name in ("lr", "weight_decay"):
        with pytest.warns(ParamregWarning, match=f"Setting {name} has no effect"):
            setattr(optimizer, name, 0)


def test_initializers_are_equal_only_if_their_values_are():
    long = np.zeros(5000, "float32")
    first = init.Initializer("GivenTensorFill", values=long)
    long[2500] = 1
    assert first != init.Initializer("GivenTensorFill", values=long)
    assert first == init.Initializer("GivenTensorFill", values=np.zeros(5000, "float32"))
    assert init.Given(np.ones(2, "float32")) != init.Given(np.ones(2, "float64"))
    assert len({init.Constant(0.0), init.Constant(-0.0), init.Constant(0.0)}) == 2
    model = pr.ModelHelper("m")
    model.create_param("w", (2,), init.Constant(0.0))
    with pytest.raises(pr.SharingError, match="initializers differ"):
        model.create_param("w", (2,), init.Constant(-0.0))
    assert model.param_info("w") in model.registry and [] not in model.registry


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_average_of_narrow_floats_moves_and_resumes(dtype, tmp_path):
    model = pr.ModelHelper("m")
    model.create_param("w", (1,), init.Given([1.0]), dtype=dtype)
    live, shadow = pr.Workspace(model), pr.Workspace(model)
    live["w"] = [1.25]
    for step in range(500):
        visit.ema(shadow, live, 0.999)
        if step == 250:
            pr.save_checkpoint(tmp_path / "a.safetensors", shadow)
            pr.load_checkpoint(tmp_path / "a.safetensors", shadow := pr.Workspace(model))
    ((_, master),) = visit.zip_params(shadow, masters=True)
    assert master[0] == pytest.approx(1.25 - 0.25 * 0.999**500, abs=1e-4)
    assert shadow["w"] == master.astype(shadow["w"].dtype)
    shadow["w"] = [3]
    visit.ema(shadow, live, 0.5)
    assert shadow["w"][0] == 2.125


def test_a_failed_minimize_leaves_nothing():
    class Interrupted(optim.SGD):
        def apply(self, step):
            if step.parameter.name == "b":
                raise KeyboardInterrupt
            super().apply(step)

    model = pr.ModelHelper("m")
    a, b = (model.create_param(name, (2,), init.Constant(1), dtype="float16") for name in "ab")
    loss, ws = model.net.SumElements(model.net.HalfToFloat(a + b)), pr.Workspace(model)
    ws["a"] = [5, 6]
    before = dict(model.registry.blobs)
    with pytest.raises(KeyboardInterrupt):
        Interrupted(0.5, momentum=0.5).minimize(model, loss)
    assert model.registry.blobs == before and list(model.registry.names) == ["a", "b"]
    ws.run(optim.SGD(0.5).minimize(model, loss))
    assert ws["a"].tolist() == ws["a_fp32"].tolist() == [4.5, 5.5]


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096", "memory.max": "9999"}),
        ("5:cpu:/\n4:memory:/docker/x", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_a_containers_memory_is_its_cgroups(listing, files, tmp_path):
    files = {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{n}": x for n, x in files.items()}}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(cgroup_limits(tmp_path)) == 4096


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        (lambda x: x * (x != 0), "net.NE"),
        (lambda x: (x == 0) + x, "net.EQ"),
        (lambda x: x.net.Relu(x[0]), "slice of its name"),
    ],
)
def test_what_python_does_to_a_name_in_place_of_a_tensor_gets_a_warning(slip, advice):
    model = pr.ModelHelper("m")
    with pytest.warns(ParamregWarning, match=advice):
        slip(model.input("x", (None, 3)))


def test_a_new_layer_that_takes_a_loaded_weight_gets_a_warning(tmp_path):
    model = pr.ModelHelper("m")
    pr.save_nets(tmp_path, model, outputs=layers.fc(model, model.input("x", (None, 3)), "fc", 3))
    loaded, _ = pr.load_nets(tmp_path)
    with pytest.warns(ParamregWarning, match="shares 'fc_w' with the loaded net"):
        layers.fc(loaded, "fc", "fc", 3)
    layers.fc(loaded, "fc", "fc", 3, reuse=True)
