"""Whole programs give the same names and numbers here as under real Caffe2."""

import json
import subprocess
import sys

import numpy as np
import pytest


def train_random_program(package, seed):
    """Build a model that `seed` decides, train it, and return its names and persistent blobs."""
    import contextlib
    import importlib
    import random
    import zlib

    brew, core, model_helper, optimizer, workspace, sharing, initializers, tags = (
        importlib.import_module(f"{package}.python.{name}")
        for name in (
            "brew",
            "core",
            "model_helper",
            "optimizer",
            "workspace",
            "modeling.parameter_sharing",
            "modeling.initializers",
            "optimizer_context",
        )
    )
    pick, rng = random.Random(seed), np.random.RandomState(seed)
    workspace.ResetWorkspace()
    optimizer.reset_optimizer_instance_count()
    model = model_helper.ModelHelper("program")
    model.param_init_net.Proto().device_option.random_seed = zlib.crc32(b"%d" % seed) >> 1
    net, width, feeds = model.net, 4, {"label": rng.randint(3, size=6).astype("int32")}
    kind = pick.choice(["sgd", "sgd", "adagrad", "adam", "adadelta", "rms_prop"])
    front = pick.choice(["fc", "conv"] + ["rows", "bags"] * (kind != "rms_prop"))

    def feed(name, value):
        blob = core.ScopedBlobReference(name)
        feeds[str(blob)] = value
        return blob

    def start():
        if front == "fc":
            return brew.fc(model, feed("x", rng.randn(6, 5).astype("f")), "first", 5, width)
        if front == "conv":
            x = brew.conv(model, feed("x", rng.randn(6, 2, 5, 5).astype("f")), "conv", 2, 3, 2)
            x = brew.max_pool(model, x, "pool", kernel=2, stride=2)
            return brew.fc(model, x, "first", 12, width)
        table = model.create_param("table", [9, width], initializers.Initializer("XavierFill"))
        if front == "rows":
            return net.Gather([table, feed("ids", rng.randint(9, size=6))], "rows")
        ids, lengths = feed("ids", rng.randint(9, size=12)), feed("n", np.full(6, 2, "int32"))
        return net.SparseLengthsSum([table, ids, lengths], "bags")

    sides = ["a", "b", "c"][: pick.randint(1, 3)]
    rules = {
        side: pick.choice(sides[:i]) for i, side in enumerate(sides) if i and pick.random() < 0.7
    }
    towers = []
    with sharing.ParameterSharing(rules):
        for side in sides:
            inner = pick.choice([{}, {"block1": "block0"}, {"block1": "", "block2": "block0"}])
            with core.NameScope(side), sharing.ParameterSharing(inner):
                x = start()
                for depth in range(pick.randint(0, 3)):
                    with core.NameScope(f"block{depth}"):
                        y = brew.fc(model, x, "fc", width, width)
                        y = getattr(net, pick.choice(["Tanh", "Sigmoid", "Relu"]))(y, "active")
                        x = net.Add([x, y], "sum") if pick.random() < 0.5 else y
                towers.append(x)

    settings = pick.choice(
        [
            {},
            {"policy": "step", "stepsize": 2, "gamma": 0.5},
            {"policy": "inv", "gamma": 0.1, "power": 0.75},
            {"policy": "linearWarmup", "num_iter": 3, "start_multiplier": 0.2},
        ]
    )
    has_own = pick.random() < 0.2
    own = tags.UseOptimizer({"BIAS": optimizer.SgdOptimizer(0.3, momentum=0.5)})
    with own if has_own else contextlib.nullcontext():
        logits = brew.fc(model, net.Sum(towers, "joined"), "head", width, 3)
    model.AddGradientOperators([net.SoftmaxWithLoss([logits, "label"], ["p", "loss"])[1]])
    if pick.random() < 0.4:
        optimizer.add_weight_decay(model, 0.05)
    if not has_own and pick.random() < 0.4:  # Caffe2 fails to clip for a tag's own optimizer.
        settings["max_gradient_norm"] = 0.3
    if kind != "rms_prop":
        settings["sparse_dedup_aggregator"] = pick.choice([None, "sum", "mean"])
    options = {
        "sgd": {"momentum": [0.0, 0.9], "nesterov": [0, 1], "lars": [None, None, 0.5]},
        "adagrad": {"epsilon": [1e-2], "weight_decay": [0.0, 0.1]},
        "adam": {"epsilon": [1e-3], "beta1": [0.9, 0.5], "enableRAdam": [False, True]},
        "adadelta": {"decay": [0.95, 0.8]},
        "rms_prop": {"epsilon": [1e-3], "momentum": [0.0, 0.5]},
    }[kind]
    settings.update({name: pick.choice(values) for name, values in options.items()})
    built = getattr(optimizer, f"build_{kind}")(model, 0.05, **settings)

    workspace.RunNetOnce(model.param_init_net)
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    workspace.CreateNet(net)
    workspace.RunNet(net, 4)
    names = [list(map(str, blobs)) for blobs in (model.params, *built.get_auxiliary_parameters())]
    blobs = [blob for op in model.param_init_net.Proto().op for blob in op.output]
    blobs += ["loss", built.get_cpu_blob_name("lr")]
    return names, {blob: workspace.FetchBlob(blob) for blob in blobs if blob != "iteration_mutex"}


def train_one_table(package, kind, settings, scope):
    """Two steps on a table alone, which row-wise optimizers need."""
    import importlib

    core, optimizer, workspace = (
        importlib.import_module(f"{package}.python.{name}")
        for name in ("core", "optimizer", "workspace")
    )
    workspace.ResetWorkspace()
    optimizer.reset_optimizer_instance_count()
    net, init = core.Net("train"), core.Net("init")
    values = np.linspace(-1, 1, 12, dtype="f").reshape(4, 3)
    table = init.GivenTensorFill([], "table", shape=[4, 3], values=values)
    ids = init.GivenTensorIntFill([], "ids", shape=[3], values=[2, 0, 2])
    grad = core.GradientSlice(ids, net.Gather([table, ids], "rows"))
    with core.NameScope(scope):
        getattr(optimizer, kind)(0.1, **settings)(net, init, table, grad)
    workspace.RunNetOnce(init)
    workspace.RunNetOnce(net)
    workspace.RunNetOnce(net)
    blobs = [blob for op in init.Proto().op for blob in op.output if "mutex" not in blob]
    return {blob: workspace.FetchBlob(blob) for blob in blobs}


def assert_same_blobs(got, expected):
    assert sorted(got) == sorted(expected)
    for name, value in expected.items():
        assert (got[name].shape, got[name].dtype) == (value.shape, value.dtype), name
        np.testing.assert_allclose(got[name], value, 2e-4, 2e-5, err_msg=name)


@pytest.mark.filterwarnings("ignore::paramreg.errors.UnusedSharingWarning")
@pytest.mark.parametrize("seed", range(60))
def test_random_programs_train_alike(seed, caffe2):
    expected_names, expected = caffe2(train_random_program, "caffe2", seed)
    names, got = train_random_program("paramreg.caffe2", seed)
    assert names == expected_names
    assert_same_blobs(got, expected)


@pytest.mark.parametrize("scope", ["", "tower"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SgdOptimizer", {"momentum": 0.9}),
        ("AdagradOptimizer", {}),
        ("AdagradOptimizer", {"rowWise": True, "weight_decay": 0.1}),
        ("AdadeltaOptimizer", {}),
        ("AdamOptimizer", {"rowWise": True}),
        ("AdamOptimizer", {"use_lr_adaption": True}),
    ],
)
def test_optimizers_called_on_a_table_train_alike(kind, settings, scope, caffe2):
    expected = caffe2(train_one_table, "caffe2", kind, settings, scope)
    assert_same_blobs(train_one_table("paramreg.caffe2", kind, settings, scope), expected)


def test_training_workloads_run_unchanged(shared):
    names = ["train_siamese", "train_rnn", "train_sparse"]
    command = [sys.executable, "-m", "paramreg.caffe2", shared / "peers" / "workloads.py", *names]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr  # Each one checks that its loss falls.
    assert list(json.loads(result.stdout)) == names
