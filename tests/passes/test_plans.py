"""The memory plan and the rewrites, against the plain plan."""

import tracemalloc

import numpy as np
import pytest

import paramreg as pr
from paramreg import layers, optim
from tests.support.models import assert_same, images, random_model, siamese, values

OPTIMIZERS = [optim.SGD(0.05, 0.9, weight_decay=0.1), optim.Adam(0.01), optim.Adagrad(0.05)]


def trained(model, net, feeds, fetch, **options):
    ws = pr.Workspace(model, **options)
    results = [ws.run(net, feeds, fetch) for _ in range(3)]
    return {
        **values(ws),
        **{(i, k): v for i, found in enumerate(results) for k, v in found.items()},
    }


@pytest.mark.parametrize("seed", range(40))
def test_the_memory_plan_changes_no_bit(seed):
    model, feeds = random_model(seed)
    options = [{}, {"clip_norm": 0.5}, {"accumulate": 2}, {}][seed % 4]
    net = OPTIMIZERS[seed % 3].minimize(model, "loss", **options)
    fetch = ["loss", *list(model.net.computed_types())[2 :: 3 + seed % 7]]
    assert_same(
        trained(model, net, feeds, fetch), trained(model, net, feeds, fetch, plan_memory=False)
    )


@pytest.mark.parametrize("seed", range(60))
def test_rewrites_change_only_rounding(seed):
    model, feeds = random_model(seed, "float64")
    net = optim.SGD(0.05, 0.9).minimize(model, "loss")
    fetch = ["loss", *list(model.net.computed_types())[2 :: 3 + seed % 17]]
    plain = trained(model, net, feeds, fetch, rewrite=False, plan_memory=False)
    for name, value in trained(model, net, feeds, fetch).items():
        np.testing.assert_allclose(value, plain[name], 1e-9, 1e-11, err_msg=str(name))


def extra_memory(depth, width, batch, optimizer=None, **options):
    """The most that a second run allocates."""
    model = pr.ModelHelper("deep")
    x = layers.embedding(model, model.input("x", (None,), "int32"), "table", 9, width)
    for i in range(depth):
        x = model.net.Relu(layers.fc(model, x, f"fc{i}", width))
    net = optimizer.minimize(model, model.net.SumElements(x)) if optimizer else model.net
    ws, feeds = pr.Workspace(model, **options), {"x": np.ones(batch, "i")}
    ws.run(net, feeds, x)
    tracemalloc.start()
    ws.run(net, feeds, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_one_gradient_is_alive_at_a_time():
    weight = 512 * 512 * 4
    assert extra_memory(12, 512, 2, optim.SGD(0.1, momentum=0.9)) < 1.6 * weight
    assert extra_memory(12, 512, 2, optim.SGD(0.1), plan_memory=False) > 12 * weight


def test_activations_die_after_their_last_use():
    activation = 2048 * 64 * 4
    assert extra_memory(20, 64, 2048) < 2.5 * activation
    assert extra_memory(20, 64, 2048, plan_memory=False) > 20 * activation


def kinds_run(ws):
    """The operators of the plans that a workspace has compiled."""
    calls = [call for calls in ws._calls.values() for call in calls.values()]
    return [s.node.op.type for c in calls for _, steps in c.plan._by_sizes.values() for s in steps]


def test_stacking_leaves_one_product_for_a_shared_weight_s_gradient():
    model = siamese()
    train = optim.SGD(0.1).minimize(model, "loss")
    for rewrite, forward, backward in ((False, 4, 4), (True, 4, 3)):
        ws = pr.Workspace(model, rewrite=rewrite)
        ws.run(train, images())
        assert [kinds_run(ws).count(kind) for kind in ("FC", "FCGradient")] == [forward, backward]


@pytest.mark.parametrize("seed", range(24))
def test_fusing_batch_norm_changes_only_rounding(seed):
    rng, model = np.random.default_rng(seed), pr.ModelHelper("m")
    shape = (1 + 8 * (seed % 3 == 0), 4, *[[5, 96][seed % 2]] * 2)  # Large ones use numba.
    blobs = [model.input("x", (None, *shape[1:]))]
    for i in range(6):
        conv = {"kernel": 3, "pad": 1, "group": 1 + i % 2, "bias": i % 3 > 0}
        y = blobs[-1] if rng.random() < 0.3 else layers.conv(model, blobs[-1], f"c{i}", 4, **conv)
        blobs += [y, layers.batch_norm(model, y, f"bn{i}", is_test=True)]
        if rng.random() < 0.6:
            pair = [blobs[-1], blobs[rng.integers(len(blobs))]]
            blobs.append(model.net.add(rng.choice(["Add", "Sum"]), pair[:: rng.choice([1, -1])]))
        if rng.random() < 0.6:
            blobs.append(model.net.Relu(blobs[-1]))
    fetch = [blobs[-1], *rng.choice(blobs, seed % 4)]
    feeds, results = {"x": rng.normal(size=shape).astype("f")}, []
    for rewrite in (False, True):
        ws = pr.Workspace(model, rewrite=rewrite)
        for info in model.params(match="bn*") + model.params(match="c*_b"):
            ws[info.name] = np.random.default_rng(info.param_id).uniform(0.5, 1, 4)
        results.append(ws.run(model.net, feeds, fetch))
    assert "SpatialBN" not in kinds_run(ws)
    for name in fetch:
        np.testing.assert_allclose(results[1][name], results[0][name], 1e-4, 1e-4)
