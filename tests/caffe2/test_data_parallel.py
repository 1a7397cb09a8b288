"""Replicas in one process reach the weights that real Caffe2 reaches."""

import subprocess
import sys

import numpy as np
import pytest

from paramreg.caffe2.python import brew, core, model_helper, optimizer, workspace
from paramreg.caffe2.python import data_parallel_model as parallel
from paramreg.errors import ParamregError, ParamregWarning


def train_replicas(devices, how, options):
    from importlib import import_module

    parallel = import_module(core.__name__.replace(".core", ".data_parallel_model"))
    rng, model = np.random.RandomState(0), model_helper.ModelHelper("replicas")
    seeds = iter(range(1, 99))

    def fill():
        return "GaussianFill", {"std": 0.3, "device_option": core.DeviceOption(0, 0, next(seeds))}

    def forward(model, scale):
        x = brew.conv(model, "x", "conv", 2, 3, 2, weight_init=fill(), no_bias=True)
        x = brew.relu(model, brew.spatial_bn(model, x, "bn", 3, is_test=False), "relu")
        x = brew.fc(model, x, "scores", 27, 4, weight_init=fill())
        loss = model.net.SoftmaxWithLoss([x, "label"], ["p", "loss"])[1]
        return [model.net.Scale(loss, "scaled", scale=scale)]

    def by_hand(model):
        one = model.param_init_net.ConstantFill([], "one", shape=[1], value=1.0)
        lr = model.net.LearningRate(brew.iter(model, "iter"), "lr", base_lr=-0.1, policy="fixed")
        for param in model.GetParams():
            model.net.WeightedSum([param, one, model.param_to_grad[param], lr], param)

    def built(model):
        optimizer.add_weight_decay(model, 0.01)
        if how == "adam":
            return optimizer.build_adam(model, 0.01)
        return optimizer.build_sgd(model, 0.1, momentum=0.9, max_gradient_norm=0.5)

    update = {"param_update_builder_fun": by_hand} if how == "by hand" else {}
    update = update or {"optimizer_builder_fun": built}
    parallel.Parallelize_CPU(model, lambda _: None, forward, devices=devices, **update, **options)
    for device in devices:
        workspace.FeedBlob(f"cpu_{device}/x", rng.randn(5, 2, 4, 4).astype("f"))
        workspace.FeedBlob(f"cpu_{device}/label", rng.randint(4, size=5).astype("int32"))
    parallel.RunInitNet(model)
    parallel.RunNet(model, 3)
    result = {"values": {str(p): workspace.FetchBlob(p) for p in model.GetAllParams()}}
    if how != "by hand":
        result["rates"] = parallel.GetLearningRateBlobNames(model)
    if not options.get("shared_model"):
        result["saved"] = sorted(map(str, parallel.GetCheckpointParams(model)))
        for name in result["saved"]:
            workspace.FeedBlob(name, workspace.FetchBlob(name) + 1)
        parallel.FinalizeAfterCheckpoint(model, cpu_mode=True)
        last = [name.replace(f"_{devices[0]}/", f"_{devices[-1]}/") for name in result["saved"]]
        result["restored"] = workspace.FetchBlobs(last)
    return result


@pytest.mark.parametrize(
    ("devices", "how", "options"),
    [
        ([0], "sgd", {}),
        ([0, 1], "sgd", {}),
        ([2, 0, 1], "adam", {"broadcast_computed_params": False}),
        ([0, 1, 2, 3], "by hand", {"optimize_gradient_memory": False}),
        ([0, 1], "adam", {"shared_model": True}),
        ([0, 1], "by hand", {"shared_model": True}),
        ([0, 1, 2], "sgd", {"combine_spatial_bn": True}),
    ],
)
def test_replicas_train_as_in_caffe2(agrees, devices, how, options):
    agrees(train_replicas, devices, how, options)


def lookups(devices, spelling=parallel.Parallelize_GPU, **options):
    """Two steps on a table, with one batch divided among the replicas."""
    workspace.ResetWorkspace()
    model = model_helper.ModelHelper("lookups")

    def forward(model, scale):
        values = np.arange(12, dtype="f").reshape(6, 2)
        model.AddParameter(table := model.param_init_net.Const(values, "table"))
        squares = model.net.Gather([table, "ids"], "rows").Sqr([], "squares")
        return [squares.SumElements([], "sum", average=True).Scale([], "loss", scale=scale)]

    def build(model):
        return optimizer.build_sgd(model, 0.1, momentum=0.5, sparse_dedup_aggregator="sum")

    spelling(
        model, lambda _: None, forward, optimizer_builder_fun=build, devices=devices, **options
    )
    for device, ids in zip(devices, np.split(np.array([0, 3, 3, 1, 3, 5]), len(devices))):
        workspace.FeedBlob(f"{model._device_prefix}_{device}/ids", ids)
    parallel.RunInitNet(model)
    parallel.RunNet(model, 2)
    return model


@pytest.mark.filterwarnings("ignore:This program asks for a GPU")
def test_sparse_gradients_of_replicas_act_like_one_batch():
    lookups([0])
    whole = workspace.FetchBlob("gpu_0/table")
    model = lookups([0, 1, 2])
    assert (whole[3] != [6, 7]).all()
    for device in model.GetDevices():
        np.testing.assert_allclose(workspace.FetchBlob(f"gpu_{device}/table"), whole, 1e-5)
    assert all(map(workspace.HasBlob, parallel.GetLearningRateBlobNames(model)))


def test_the_checkpoint_of_a_shared_model_holds_its_weights():
    model = lookups([0, 1], parallel.Parallelize_CPU, shared_model=True)
    assert not workspace.HasBlob("cpu_1/table")
    assert model.registry["cpu_1/table"].name == "cpu_0/table"
    assert {"cpu_0/table", "cpu_0/table_momentum"} <= parallel.GetCheckpointParams(model)


def test_a_net_is_converted_for_each_replica_and_extracted_again():
    inner, model = core.Net("inner"), model_helper.ModelHelper("outer")
    inner.Negative("x", "y")
    forward = lambda model, _: model.net.AppendNet(parallel.ConvertNetForDevice(inner))  # noqa: E731
    parallel.Parallelize_CPU(model, lambda _: None, forward, devices=[3, 4])
    parallel.AddBlobSync(model, ["y"])
    workspace.blobs.update({"cpu_3/x": [3.0], "cpu_4/x": [4.0], "x": [5.0]})
    workspace.RunNetOnce(model.net)
    workspace.RunNetOnce(parallel.ExtractPredictorNet(model, ["x"], ["y"], None)[0])
    assert workspace.FetchBlobs(["cpu_4/y", "y"]) == [-3, -5]


def test_a_model_for_testing_that_would_refill_the_weights_warns():
    def forward(model, _):
        brew.fc(model, "x", "y", 2, 2)

    with pytest.warns(ParamregWarning, match="init_params=False"):
        parallel.Parallelize_CPU(model_helper.ModelHelper("test"), id, forward, devices=[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rendezvous": {"num_shards": 2}}, "over MPI"),
        ({"devices": [1, 1]}, "distinct devices"),
        ({"optimizer_builder_fun": id}, "list of loss blobs"),
        ({"optimizer_builder_fun": id, "param_update_builder_fun": id}, "Give param_update"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(ParamregError, match=message):
        parallel.Parallelize_CPU(model_helper.ModelHelper("m"), id, lambda *_: "loss", **options)


def test_a_guard_ends_only_a_program_that_hangs():
    source = """
import time
from paramreg.caffe2.python.timeout_guard import CompleteInTimeOrDie
with CompleteInTimeOrDie(60):
    print("quick", flush=True)
with CompleteInTimeOrDie(0.05):
    time.sleep(60)
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "quick\n")
    assert "did not finish in 0.05 s" in done.stderr
