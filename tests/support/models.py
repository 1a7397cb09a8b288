"""Small models that many tests use."""

import numpy as np

import paramreg as pr
from paramreg import layers


def siamese(seed=0, *, tied=True, norm=False, dropout=0.0, registry=None, **first):
    """Two towers and the blob "loss". `first` goes to the first layer of each."""
    model = pr.ModelHelper("siamese", seed=None if registry else seed, registry=registry)
    towers = []
    with pr.ParameterSharing({"right": "left"} if tied else {}):
        for side in ("left", "right"):
            with pr.NameScope(side):
                x = layers.fc(model, model.input("image", (None, 6)), "fc1", 5, **first)
                x = model.net.Tanh(layers.batch_norm(model, x, "bn") if norm else x)
                x = model.net.Dropout(x, ratio=dropout) if dropout else x
                towers.append(layers.fc(model, x, "fc2", 3))
    model.net.AveragedLoss(model.net.SquaredL2Distance(towers, "distance"), "loss")
    return model


def images(seed=0, batch=4):
    rng = np.random.default_rng(seed)
    return {f"{s}/image": rng.normal(size=(batch, 6)).astype("f") for s in ("left", "right")}


def lookup(rows=8, width=3, **table):
    """A table "e_w" whose looked-up rows enter the blob "loss"."""
    model = pr.ModelHelper("lookup")
    found = layers.embedding(model, model.input("ids", (None,), "int64"), "e", rows, width, **table)
    model.net.SumSqrElements(found + 0.5, "loss")
    return model


def values(ws):
    """Every value of a workspace, state included."""
    return {name: ws[name] for name in ws.registry.blobs}


def assert_same(a, b):
    """Bit for bit."""
    assert a.keys() == b.keys()
    for name in a:
        assert (a[name].dtype, a[name].shape) == (b[name].dtype, b[name].shape), name
        assert a[name].tobytes() == b[name].tobytes(), name


def assert_close(found, expected, *tolerances, err_msg=""):
    """With the same shape and dtype."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), err_msg
    np.testing.assert_allclose(found, expected, *tolerances, err_msg=err_msg)


def random_model(seed, dtype="float32", width=4):
    """A random graph with shared weights, in-place operators, views and lookups; and its feeds."""
    rng = np.random.default_rng(seed)
    model = pr.ModelHelper("random", seed=seed)
    net = model.net
    feeds = {"x": rng.normal(size=(3, width)).astype(dtype), "ids": rng.integers(0, width, 3)}
    blobs = [model.input("x", (None, width), dtype)]
    ids = model.input("ids", (None,), "int64")

    def pick():
        return blobs[rng.integers(max(0, len(blobs) - 5), len(blobs))]

    def weight(name, *shape):
        return model.create_param(name, shape, pr.init.Uniform(-0.6, 0.6), dtype=dtype)

    for _ in range(rng.integers(8, 24)):
        which = rng.integers(3)
        w, b = weight(f"w{which}", width, width), weight(f"b{which}", width)
        kind = rng.integers(10)
        if kind < 4:
            blobs.append(net.FC([pick(), w, b]))
        elif kind == 4:
            blobs.append(net.MatMul([pick(), net.Transpose(w)]))
        elif kind == 5:
            blobs.append(net.Gather([w, ids]) * pick())
        elif kind == 6:
            blobs.append(net.Sum([pick(), pick(), pick()]))
        elif kind == 7:
            blobs.append(pick() + net.Reshape(b, shape=(1, width)))
        else:
            source = pick()
            blobs.append(net.Tanh(source, source if kind == 8 and source != "x" else None))
    last = net.FC([net.Sum(blobs[-4:]), weight("w0", width, width), weight("b0", width)])
    net.SumSqrElements(net.Tanh(last), "loss")
    return model, feeds
