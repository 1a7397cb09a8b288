"""The workloads in paramreg's own API, and its ONNX files under ONNX Runtime."""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

import paramreg as pr
from benchmarks import detectors, measure
from benchmarks.measure import RNG, fastest
from paramreg import layers, optim
from paramreg.proto import schema


def stack(depth, width):
    model = pr.ModelHelper("stack")
    x = model.input("x", (None, width))
    for level in range(depth):
        with pr.NameScope(f"layer{level}"):
            x = model.net.Relu(layers.fc(model, x, "fc", width))
    return model, x


def recurrence(length, width, symbols):
    model, losses = pr.ModelHelper("rnn"), []
    net, state = model.net, model.input("h0", (None, width))
    with pr.ParameterSharing({"t*": "cell"}):
        for t in range(length):
            ids, label = (model.input(f"{kind}{t}", (None,), "int32") for kind in ("ids", "label"))
            with pr.NameScope(f"t{t}"):
                x = layers.embedding(model, ids, "table", symbols, width)
                both = net.Concat([x, state], axis=1)
                gate, update = (layers.fc(model, both, n, width) for n in ("gate", "update"))
                state += net.Sigmoid(gate) * (net.Tanh(update) - state)
                scores = layers.fc(model, state, "out", symbols)
                losses.append(net.SoftmaxWithLoss([scores, label])[1])
    net.Scale(net.Sum(losses), "loss", scale=1 / length)
    return model


def build(scale=1):
    def action():
        model, _ = stack(5000 * scale, 8)
        return [net.to_proto().SerializeToString() for net in (model.net, model.param_init_net)]

    return fastest(action, 2)


def backward(scale=1):
    def action():
        train = optim.Adam(0.01).minimize(recurrence(500 * scale, 8, 16), "loss")
        return train.to_proto().SerializeToString()

    return fastest(action, 2)


def clone(scale=1):
    model, _ = stack(500 * scale, 8)
    return fastest(lambda: [info.cloned_init_net()[0].to_proto() for info in model.params()], 1)


def init():
    model, _ = stack(6, 2048)
    return fastest(lambda: pr.Workspace(model).run(model.param_init_net))


def initialized(depth=6):
    model, y = stack(depth, 2048)
    ws = pr.Workspace(model)
    ws.run(model.param_init_net)
    return model, ws, y


def export():
    model, ws, y = initialized()
    with tempfile.TemporaryDirectory() as folder:
        return fastest(lambda: pr.save_nets(folder, model, ws, outputs=y), 1)


def load():
    model, ws, y = initialized()
    with tempfile.TemporaryDirectory() as folder:
        pr.save_nets(folder, model, ws, outputs=y)
        return fastest(lambda: dict(pr.load_nets(folder)[1].scope("")), 2)


def open_checkpoint():
    model, ws, _ = initialized(24)
    with tempfile.TemporaryDirectory() as folder:
        pr.save_checkpoint(path := Path(folder, "model.safetensors"), ws)
        return fastest(lambda: pr.load_checkpoint(path, pr.Workspace(model)))


def train(model, optimizer, batch):
    net, ws = optimizer.minimize(model, "loss"), pr.Workspace(model)
    return measure.fastest_step(lambda: ws.run(net, batch, "loss")["loss"])


def compare(model, first, second):
    scores = layers.fc(model, first * second, "head", 2)
    model.net.SoftmaxWithLoss([scores, model.input("label", (None,), "int32")], ["p", "loss"])


def siamese():
    model, towers = pr.ModelHelper("siamese"), []
    with pr.ParameterSharing({"right": "left"}):
        for side in ("left", "right"):
            with pr.NameScope(side):
                x = model.input("image", (None, 1, 28, 28))
                for level, channels in enumerate([20, 50]):
                    x = layers.conv(model, x, f"conv{level}", channels, 5)
                    x = model.net.MaxPool(x, kernel=2, stride=2)
                x = model.net.Relu(layers.fc(model, x, "hidden", 500))
                towers.append(layers.fc(model, x, "embed", 32))
    compare(model, *towers)
    return model


def train_siamese():
    return train(siamese(), optim.SGD(0.001, momentum=0.9), measure.siamese_batch())


def train_rnn():
    return train(recurrence(32, 256, 128), optim.Adam(0.001), measure.rnn_batch())


def train_sparse():
    model, towers = pr.ModelHelper("sparse"), []
    with pr.ParameterSharing({"item/embed": "user/embed"}):
        for side in ("user", "item"):
            with pr.NameScope(side):
                ids = model.input("ids", (None,), "int64")
                lengths = model.input("lengths", (None,), "int32")
                x = layers.embedding_bag(model, ids, "embed", 10**6, 64, lengths=lengths)
                x = model.net.Relu(layers.fc(model, x, "hidden", 256))
                towers.append(layers.fc(model, x, "out", 64))
    compare(model, *towers)
    return train(model, optim.Adagrad(0.001), measure.sparse_batch())


def _resnet50():
    model = pr.ModelHelper("resnet50")
    net = model.net

    def unit(x, name, channels, kernel, stride=1):
        x = layers.conv(
            model, x, name, channels, kernel, stride=stride, pad=kernel // 2, bias=False
        )
        return layers.batch_norm(model, x, f"{name}_bn")

    x = net.Relu(unit(model.input("image", (None, 3, 224, 224)), "stem", 64, 7, 2))
    x = net.MaxPool(x, kernel=3, stride=2, pad=1)
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(blocks):
            with pr.NameScope(f"stage{stage}/block{block}"):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = net.Relu(unit(net.Relu(unit(x, "a", width, 1)), "b", width, 3, stride))
                shortcut = x if block else unit(x, "shortcut", 4 * width, 1, stride)
                x = net.Relu(unit(y, "c", 4 * width, 1) + shortcut)
    scores = layers.fc(model, net.AveragePool(x, global_pooling=True), "scores", 1000)
    return model, scores, {"image": RNG.rand(1, 3, 224, 224).astype("f")}


def _albert():
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from albert import build

    ids = RNG.randint(30000, size=(1, 128))
    return *build(), {"ids": ids, "types": np.zeros_like(ids), "mask": np.ones_like(ids)}


def _infer(model, output, feeds):
    net, ws = model.predict_net(output), pr.Workspace(model)
    return fastest(lambda: ws.run(net, feeds, output), 12)


def _infer_in_onnx_runtime(model, output, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    with tempfile.TemporaryDirectory() as folder:
        pr.export_onnx(path := f"{folder}/m.onnx", model, pr.Workspace(model), outputs=[output])
        session = onnxruntime.InferenceSession(path, options)
    return fastest(lambda: session.run(None, feeds), 12)


def resnet50():
    return _infer(*_resnet50())


def albert():
    return _infer(*_albert())


def resnet50_onnx():
    return _infer_in_onnx_runtime(*_resnet50())


def albert_onnx():
    return _infer_in_onnx_runtime(*_albert())


def _detect(name):
    weights, feeds = detectors.workload(name, net := schema.NetDef())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights.pkl").write_bytes(pickle.dumps(weights))
        Path(folder, "net.pb").write_bytes(net.SerializeToString())
        model, ws = pr.load_nets(f"{folder}/weights.pkl", f"{folder}/net.pb")
    outputs = model.outputs
    return fastest(lambda: ws.run(model.net, feeds, outputs), 4)


def faster_rcnn():
    return _detect("faster_rcnn")


def mask_rcnn():
    return _detect("mask_rcnn")


def _run_stack(depth, width, batch, training=False):
    model, y = stack(depth, width)
    net = optim.SGD(0.001).minimize(model, model.net.SumElements(y)) if training else model.net
    pr.Workspace(model).run(net, {"x": np.ones((batch, width), "f")}, y)


def memory_training():
    return measure.peak_after_warm_up(lambda *sizes: _run_stack(*sizes, True), 24, 2048, 8)


def memory_inference():
    return measure.peak_after_warm_up(_run_stack, 100, 256, 8192)


if __name__ == "__main__":
    measure.main(globals())
