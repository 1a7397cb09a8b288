"""Small models, and training them on a rank's part of the global batches."""

from typing import NamedTuple

import numpy as np

import paramreg as pr
from paramreg import distributed, init, layers


class Run(NamedTuple):
    model: pr.ModelHelper
    net: pr.Net
    ws: pr.Workspace


def tied():
    model = pr.ModelHelper("tied")
    towers = []
    with pr.ParameterSharing({"right": "left"}):
        for side in ("left", "right"):
            with pr.NameScope(side):
                hidden = model.net.Tanh(layers.fc(model, model.input("x", (None, 5)), "fc1", 8))
                towers.append(layers.fc(model, hidden, "fc2", 3))
    model.net.AveragedLoss(model.net.SquaredL2Distance([towers[0], towers[1] * -1.0]), "loss")
    return model


def tied_batch(rng, size):
    return {f"{side}/x": rng.normal(size=(size, 5)).astype("f") for side in ("left", "right")}


def lookups(rows=11, initializer=None):
    """Uses one table in every kind of lookup."""
    model = pr.ModelHelper("lookups")
    net = model.net
    table = model.create_param("table", (rows, 4), initializer or init.Gaussian(std=0.5))
    ids, bags = model.input("ids", (None,), "int32"), model.input("bags", (None, 3), "int64")
    lengths, flat = net.ConstantFill(ids, value=3, dtype="int32"), net.FlattenToVec(bags)
    weights = net.FlattenToVec(layers.fc(model, model.input("x", (None, 2)), "weigh", 3))
    found = [
        net.Cast(net.Gather([table, ids], wrap_indices=1), to="float32"),
        net.SparseLengthsSum([table, flat, lengths]),
        net.SparseLengthsMean([table, flat, lengths]),
        net.SparseLengthsWeightedSum([table, weights, flat, lengths]),
    ]
    y = layers.fc(model, net.Tanh(net.Sum(found, "found")), "head", 1)
    net.AveragedLoss(net.Sqr(y - 1.0), "loss")
    return model


def lookups_batch(rng, size, rows=11):
    return {
        "ids": rng.integers(-rows, rows, size),
        "bags": rng.integers(rows, size=(size, 3)),
        "x": rng.normal(size=(size, 2)).astype("f"),
    }


def prepare(model, optimizer, shard=(), **options):
    for name in shard:
        distributed.shard(model, name)
    return Run(model, optimizer.minimize(model, "loss", **options), pr.Workspace(model))


def own_part(batch):
    return {name: x[distributed.rank() :: distributed.size()] for name, x in batch.items()}


def train(run, draw, steps, size=12):
    """Take the steps of these numbers: on whole batches, unless the model is part of the job."""
    for step in steps:
        batch = draw(np.random.default_rng(step), size)
        run.ws.run(run.net, own_part(batch) if run.ws.snapshot().group.size > 1 else batch)
    return run


def assert_same(run, whole, tolerance=1e-5):
    """Every parameter and piece of state of `run` is that of `whole`, or this rank's rows of it."""
    blobs = run.model.registry.blobs
    assert blobs.keys() == whole.model.registry.blobs.keys()
    for name, blob in blobs.items():
        if None not in blob.shape:
            expected = whole.ws[name]
            expected = expected if blob.shard is None else expected[list(blob.shard)]
            assert run.ws[name].shape == expected.shape, name
            np.testing.assert_allclose(run.ws[name], expected, tolerance, tolerance, err_msg=name)
