"""The workloads in Caffe2's API, for real Caffe2 and for `python -m paramreg.caffe2`."""

import tempfile
from pathlib import Path

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, optimizer, workspace
from caffe2.python.modeling.initializers import Initializer
from caffe2.python.modeling.parameter_sharing import ParameterSharing
from caffe2.python.predictor import mobile_exporter

from benchmarks import detectors, measure
from benchmarks.measure import fastest


def stack(depth, width):
    model, x = model_helper.ModelHelper("stack"), core.BlobReference("x")
    model.net.AddExternalInput(x)
    for level in range(depth):
        with core.NameScope(f"layer{level}"):
            x = brew.relu(model, brew.fc(model, x, "fc", width, width), "relu")
    return model, x


def recurrence(length, width, symbols):
    model, state, losses = model_helper.ModelHelper("rnn"), core.BlobReference("h0"), []
    net = model.net
    with ParameterSharing({f"t{t}": "cell" for t in range(length)}):
        for t in range(length):
            ids, label = (core.BlobReference(f"{kind}{t}") for kind in ("ids", "label"))
            with core.NameScope(f"t{t}"):
                table = model.create_param("table", [symbols, width], Initializer("XavierFill"))
                both = brew.concat(model, [net.Gather([table, ids], "x"), state], "xh", axis=1)
                gate, update = (
                    brew.fc(model, both, n, 2 * width, width) for n in ("gate", "update")
                )
                change = net.Sub([net.Tanh(update, "u"), state], "d")
                state = net.Add([state, net.Mul([net.Sigmoid(gate, "z"), change], "zd")], "h")
                scores = brew.fc(model, state, "out", width, symbols)
                losses.append(net.SoftmaxWithLoss([scores, label], ["p", "loss"])[1])
    net.Scale(net.Sum(losses, "total"), "loss", scale=1 / length)
    return model


def build(scale=1):
    def action():
        model, _ = stack(5000 * scale, 8)
        return model.Proto().SerializeToString(), model.InitProto().SerializeToString()

    return fastest(action, 2)


def backward(scale=1):
    def action():
        model = recurrence(500 * scale, 8, 16)
        model.AddGradientOperators(["loss"])
        optimizer.build_adam(model, 0.01)
        return model.Proto().SerializeToString()

    return fastest(action, 2)


def clone(scale=1):
    model, _ = stack(500 * scale, 8)
    cut = model.param_init_net.ClonePartial
    return fastest(lambda: [cut("one", [], [blob])[0].Proto() for blob in model.GetParams()], 1)


def init():
    model, _ = stack(6, 2048)
    return fastest(lambda: (workspace.ResetWorkspace(), workspace.RunNetOnce(model.param_init_net)))


def export(path=None):
    model, _ = stack(6, 2048)
    workspace.RunNetOnce(model.param_init_net)
    with tempfile.TemporaryDirectory() as folder:
        path = path or Path(folder, "init_net.pb")

        def action():
            net, _ = mobile_exporter.Export(workspace, model.net, model.GetParams())
            path.write_bytes(net.SerializeToString())

        return fastest(action, 1)


def load():
    with tempfile.TemporaryDirectory() as folder:
        export(path := Path(folder, "init_net.pb"))

        def action():
            workspace.ResetWorkspace()
            workspace.RunNetOnce(caffe2_pb2.NetDef.FromString(path.read_bytes()))

        return fastest(action, 2)


def prepare(model, batch):
    workspace.ResetWorkspace()
    workspace.RunNetOnce(model.param_init_net)
    for name, value in batch.items():
        workspace.FeedBlob(name, value)
    workspace.CreateNet(model.net)


def train(model, add_optimizer, batch, **settings):
    model.AddGradientOperators(["loss"])
    add_optimizer(model, 0.001, **settings)
    prepare(model, batch)
    return measure.fastest_step(lambda: workspace.RunNet(model.net) and workspace.FetchBlob("loss"))


def compare(model, towers, width):
    scores = brew.fc(model, model.net.Mul(towers, "both"), "head", width, 2)
    model.net.SoftmaxWithLoss([scores, "label"], ["p", "loss"])


def train_siamese():
    model, towers = model_helper.ModelHelper("siamese"), []
    with ParameterSharing({"right": "left"}):
        for side in ("left", "right"):
            with core.NameScope(side):
                x = "image"
                for level, channels in enumerate([(1, 20), (20, 50)]):
                    x = brew.conv(model, x, f"conv{level}", *channels, 5)
                    x = brew.max_pool(model, x, f"pool{level}", kernel=2, stride=2)
                x = brew.relu(model, brew.fc(model, x, "hidden", 800, 500), "relu")
                towers.append(brew.fc(model, x, "embed", 500, 32))
    compare(model, towers, 32)
    return train(model, optimizer.build_sgd, measure.siamese_batch(), momentum=0.9)


def train_rnn():
    return train(recurrence(32, 256, 128), optimizer.build_adam, measure.rnn_batch())


def train_sparse():
    model, towers = model_helper.ModelHelper("sparse"), []
    with ParameterSharing({"item/embed": "user/embed"}):
        for side in ("user", "item"):
            with core.NameScope(f"{side}/embed"):
                table = model.create_param("table", [10**6, 64], Initializer("XavierFill"))
            with core.NameScope(side):
                x = model.net.SparseLengthsSum([table, "ids", "lengths"], "bag")
                x = brew.relu(model, brew.fc(model, x, "hidden", 64, 256), "relu")
                towers.append(brew.fc(model, x, "out", 256, 64))
    compare(model, towers, 64)
    return train(model, optimizer.build_adagrad, measure.sparse_batch())


def _detect(name):
    net = caffe2_pb2.NetDef()
    for arrays in detectors.workload(name, net):
        for blob, array in arrays.items():
            workspace.FeedBlob(blob, array)
    workspace.CreateNet(net)
    return fastest(lambda: workspace.RunNet(net.name), 4)


def faster_rcnn():
    return _detect("faster_rcnn")


def mask_rcnn():
    return _detect("mask_rcnn")


def _run_stack(depth, width, batch, training=False):
    model, y = stack(depth, width)
    if training:
        model.AddGradientOperators([model.net.SumElements(y, "loss")])
        optimizer.build_sgd(model, 0.001)
    prepare(model, {"x": np.ones((batch, width), "f")})
    workspace.RunNet(model.net)


def memory_training():
    return measure.peak_after_warm_up(lambda *sizes: _run_stack(*sizes, True), 24, 2048, 8)


def memory_inference():
    return measure.peak_after_warm_up(_run_stack, 100, 256, 8192)


if __name__ == "__main__":
    measure.main(globals())
