import math

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers, optim
from tests.support.models import assert_same, images, lookup, siamese, values

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01, "dampening": 0.3}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.01}),
    ("RMSProp", {"lr": 1e-3}),
    ("RMSProp", {"lr": 1e-3, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "eps": 1e-4}),
]


def train_in_torch(name, settings, start, batches, clip_norm):
    import torch

    w1, b1, w2, b2 = weights = [torch.tensor(value, requires_grad=True) for value in start]
    optimizer = getattr(torch.optim, name.replace("Prop", "prop"))(weights, **settings)
    for batch in batches:
        a, b = (torch.tanh(torch.tensor(x) @ w1.T + b1) @ w2.T + b2 for x in batch.values())
        optimizer.zero_grad()
        (((a - b) ** 2).sum(1).mean() / 2 + a.sum()).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(weights, clip_norm)
        optimizer.step()
    return [w.detach().numpy() for w in weights]


@pytest.mark.parametrize("clip_norm", [None, 7.0])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_twenty_steps_match_torch(name, settings, clip_norm, torch):
    model = siamese()
    losses = ["loss", model.net.SumElements("left/fc2")]
    train = getattr(optim, name)(**settings).minimize(model, losses, clip_norm=clip_norm)
    ws, batches = pr.Workspace(model), [images(step, 2) for step in range(20)]
    expected = torch(train_in_torch, name, settings, [ws[n] for n in ws], batches, clip_norm)
    for batch in batches:
        ws.run(train, batch)
    for parameter, value in zip(ws, expected, strict=True):
        np.testing.assert_allclose(ws[parameter], value, 1e-5, 1e-5)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [*CASES, ("Adagrad", {"row_wise": True}), ("Adagrad", {"row_wise": True, "weight_decay": 0.1})],
)
def test_sparse_steps_equal_dense_ones_on_their_rows_and_touch_no_other(name, settings, half):
    tables = []
    for kind in pr.ParameterType:
        model = lookup(param_type=kind, weight_init=init.Half(init.Xavier()) if half else None)
        ws = pr.Workspace(model)
        start = ws["e_w"]
        train = getattr(optim, name)(**settings).minimize(model, "loss", clip_norm=3, accumulate=2)
        for ids in [[1, 4, 1, 1], [4, 6]] * 3:
            ws.run(train, {"ids": ids})
        tables.append(ws["e_w"])
    dense, sparse = tables
    np.testing.assert_allclose(sparse[[1, 4, 6]], dense[[1, 4, 6]], 1e-5, 1e-3 if half else 1e-6)
    np.testing.assert_array_equal(sparse[[0, 2, 3, 5, 7]], start[[0, 2, 3, 5, 7]])
    assert (sparse[1] != start[1]).any()


def scalar_model(registry=None, slope=1.0, initializer=None):
    """The loss slope * w, with w under two names."""
    model = pr.ModelHelper("m", registry=registry)
    with pr.ParameterSharing({"b": "a"}):
        _, w = (model.create_param(f"{s}/w", (), initializer) for s in "ab")
    model.net.Scale(model.net.Cast(w, to="float32"), "loss", scale=slope)
    return model


def test_uses_are_summed():
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"b": "a"}):
        ys = [
            layers.fc(
                model,
                model.input(s, (1, 2)),
                f"{s}/fc",
                1,
                bias=False,
                weight_init=init.Constant(1),
            )
            for s in "ab"
        ]
    ws, before = pr.Workspace(model), model.net.ops
    train = optim.SGD(0.1).minimize(model, ys)
    feeds = {"a": [[1, 2]], "b": [[3, 4]]}
    ws.run(model.net, feeds, ys)
    ws.run(train, feeds)
    np.testing.assert_allclose(ws["b/fc_w"], [[0.6, 0.4]], 1e-6)
    assert model.net.ops == before


def test_two_aliases_step_once():
    model = scalar_model()
    ws = pr.Workspace(model)
    ws.run(optim.SGD(0.1, momentum=0.9).minimize(model, "loss", params=["a/w", "b/w"]))
    assert ws["a/w"] == np.float32(-0.1)
    assert [state.name for state in model.registry.state("b/w")] == ["a/w:sgd/momentum_buffer"]


def test_repeated_rows_are_merged():
    model = pr.ModelHelper("m")
    rows = layers.embedding(
        model, model.input("ids", (4,), "int32"), "e", 3, 2, weight_init=init.Constant()
    )
    ws = pr.Workspace(model)
    ws.run(optim.Adagrad(0.1).minimize(model, rows), {"ids": [1] * 4})
    np.testing.assert_allclose(ws["e_w"], [[0, 0], [-0.1, -0.1], [0, 0]], 1e-6)


def test_each_model_has_its_own_gradient_state_and_count():
    up = scalar_model(slope=-1)
    down = scalar_model(up.registry, slope=10)
    halving = optim.SGD(optim.ExponentialDecay(1, 0.5), momentum=0.5)
    rise, fall = halving.minimize(up, "loss"), halving.minimize(down, "loss")
    ws, seen = pr.Workspace(up), []
    for net in (rise, fall, rise, fall):
        seen.append(float(ws.run(net, fetch="a/w")["a/w"]))
    assert seen == [1, 1 - 10, -9 + 0.75, -8.25 - 7.5]


@pytest.mark.parametrize("how", ["set", "load"])
def test_a_step_starts_from_the_value_that_a_half_parameter_was_given(how, tmp_path):
    model = scalar_model(initializer=init.Half(init.Constant(0)))
    train, ws = optim.SGD(1e-4).minimize(model, "loss"), pr.Workspace(model)
    ws.run(train)
    if how == "set":
        ws["b/w"] = 1.0
    else:
        np.savez(tmp_path / "w.npz", **{"b/w": np.float16(1)})
        pr.load_checkpoint(tmp_path / "w.npz", ws)
    for _ in range(100):  # Each step alone is too small for float16.
        ws.run(train)
    assert ws["a/w_fp32"] == pytest.approx(0.99, abs=1e-5) and ws["a/w"] == np.float16(0.99)


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        (optim.StepDecay(2, 3, 0.5), lambda t: 2 * 0.5 ** (t // 3)),
        (optim.ExponentialDecay(2, 0.9), lambda t: 2 * 0.9**t),
        (optim.LinearDecay(2, 4, 1), lambda t: 2 - min(t, 4) / 4),
        (optim.CosineDecay(2, 5), lambda t: 1 + math.cos(math.pi * min(t, 5) / 5)),
        (
            optim.Warmup(optim.ExponentialDecay(2, 0.9), 4),
            lambda t: 2 * 0.9**t * min(1, (t + 1) / 4),
        ),
    ],
)
def test_schedules(schedule, rate):
    model = scalar_model()
    train, ws = optim.SGD(schedule).minimize(model, "loss"), pr.Workspace(model)
    path = [0] + [ws.run(train, fetch="a/w")["a/w"] for _ in range(8)]
    np.testing.assert_allclose(-np.diff(path), [rate(t) for t in range(8)], atol=2e-6)


def test_accumulating_equals_one_large_batch():
    results = []
    for parts in (1, 3):
        model = siamese()
        train, ws = (
            optim.SGD(0.3, 0.9).minimize(model, "loss", accumulate=parts),
            pr.Workspace(model),
        )
        for step in range(2):
            for part in range(parts):
                before = ws["left/fc1_w"]
                ws.run(
                    train, {k: np.split(v, parts)[part] for k, v in images(step, 6).items()}, "loss"
                )
                assert (ws["left/fc1_w"] == before).all() == (part < parts - 1)
        results.append(ws["left/fc1_w"])
    np.testing.assert_allclose(*results, atol=1e-6)


def test_groups_and_their_mistakes():
    model = siamese(bias_init=init.Constant(1))
    groups = [{}, {"params": model.params(tags="BIAS"), "lr": 0.0}]
    ws = pr.Workspace(model)
    start = values(ws)
    ws.run(optim.SGD(0.1, weight_decay=1).minimize(model, "loss", params=groups), images())
    assert [name for name in ws if (ws[name] != start[name]).any()] == ["left/fc1_w", "left/fc2_w"]

    clash = [{"params": ["left/fc1_w"], "lr": 1}, {"params": ["right/fc1_w"], "lr": 2}]
    for params, message in [
        (clash, "'left/fc1_w' and 'right/fc1_w' are one parameter"),
        (model.params(scope="nowhere"), "is empty"),
        ([{"momentun": 0.9}], "Did you mean 'momentum'"),
    ]:
        with pytest.raises(pr.ParamregError, match=message):
            optim.SGD(0.1, momentum=0.5).minimize(model, "loss", params=params)
    assert len(model.registry.blobs) == 4
    with pytest.raises(pr.ParamregError, match="lr must be a number of at least 0"):
        optim.Adam(-1)


def test_freezing_stops_batch_norm_statistics():
    model = siamese(norm=True)
    model.freeze(model.params(match="right/bn*"))
    train, ws = optim.SGD(0.1).minimize(model, "loss"), pr.Workspace(model)
    start = values(ws)
    expected = ws.run(model.predict_net("loss"), images(), "loss")
    assert ws.run(model.net, images(), "loss") == expected == ws.run(train, images(), "loss")
    assert {name.split("_")[0] for name in ws if (ws[name] != start[name]).any()} == {
        "left/fc1",
        "left/fc2",
    }
    model.unfreeze(model.params())
    ws.run(model.net, images())
    assert ws["left/bn_rm"].any()


def test_state_is_made_on_first_use_and_reset_with_its_parameter():
    model = siamese()
    train, ws = optim.Adam(0.1).minimize(model, "loss"), pr.Workspace(model)
    assert ws.nbytes == 0
    ws.run(train, images())
    assert ws.nbytes == 3 * 53 * 4 + 4 * 8
    ws.reinitialize(model.params())
    assert_same(values(ws), values(pr.Workspace(model)))


def test_a_float16_parameter_gets_a_master_that_starts_from_its_value():
    model = pr.ModelHelper("m")
    w = model.create_param("w", (1,), dtype="float16")
    ws = pr.Workspace(model)
    ws[w] = [1]
    train = optim.SGD(1e-4).minimize(model, w)
    for _ in range(100):
        ws.run(train)
    assert ws[w] == np.float16(0.99)


def test_many_uses_of_a_float16_row_do_not_overflow():
    model = pr.ModelHelper("m")
    ids, half = model.input("ids", (None,), "int32"), init.Half(init.Constant(1))
    train = optim.SGD(1e-4).minimize(
        model, layers.embedding(model, ids, "e", 2, 1, weight_init=half)
    )
    ws = pr.Workspace(model)
    ws.run(train, {ids: np.zeros(70_000, "i")})
    np.testing.assert_allclose(ws["e_w"], [[-6], [1]], 1e-3)


@pytest.mark.parametrize("ends_frozen", [False, True])
def test_freezing_does_not_depend_on_earlier_gradients(ends_frozen):
    results = []
    for earlier in (False, True):
        model = siamese(norm=True)
        if earlier:
            (model.unfreeze if ends_frozen else model.freeze)(model.params(match="*/bn*"))
            model.add_gradients("loss")
        (model.freeze if ends_frozen else model.unfreeze)(model.params(match="*/bn*"))
        ws = pr.Workspace(model)
        ws.run(optim.SGD(0.1).minimize(model, "loss"), images())
        results.append(dict(ws))
    assert_same(*results)


def test_a_branch_that_the_loss_does_not_need_is_not_fed():
    model = siamese()
    layers.batch_norm(model, model.input("other", (None, 2)), "bn")
    model.add_gradients("loss", wrt="left/image")
    ws = pr.Workspace(model)
    ws.run(optim.SGD(0.1).minimize(model, "loss"), images())
    assert not ws["bn_rm"].any()


def test_evaluating_does_not_change_training_and_reinitializing_restarts_it():
    model = siamese(dropout=0.5)
    train = optim.SGD(optim.LinearDecay(0.1, 2)).minimize(model, "loss")
    plain, evaluated = pr.Workspace(model), pr.Workspace(model)
    for _ in range(2):
        evaluated.run(model.predict_net("loss"), images(), "loss")
        for ws in (plain, evaluated):
            ws.run(train, images())
    assert_same(values(plain), values(evaluated))
    plain.reinitialize(model.params())
    assert plain["sgd/iteration"] == 0


def test_a_master_follows_a_write_to_its_parameter_and_takes_no_activations_name():
    model = pr.ModelHelper("m")
    w = model.create_param("w", (), init.Constant(2), dtype="float16")
    train = optim.SGD(0.25).minimize(model, model.net.Sqr(model.net.HalfToFloat(w, "w_fp32")))
    clipper = pr.ModelHelper("clipper", registry=model.registry)
    clipper.net.Clip(w, w, min=-0.5, max=0.5)
    ws = pr.Workspace(model)
    assert [ws.run(net, fetch=w)[w] for net in (train, clipper.net, train)] == [1, 0.5, 0.25]


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_a_fed_rate_steps_as_the_same_schedule_does(name, settings):
    results = []
    for is_fed in (False, True):
        model = siamese()
        fast, slow = optim.ExponentialDecay(0.02, 0.5), optim.ExponentialDecay(0.005, 0.5)
        if is_fed:
            fast = model.input("lr", (), "float64")
            slow = fast / 4
        groups = [{"params": "right/fc1_w", "lr": slow}, {}]
        optimizer = getattr(optim, name)(**settings | {"lr": fast})
        train = optimizer.minimize(model, "loss", params=groups, accumulate=2)
        ws = pr.Workspace(model)
        for run in range(6):
            ws.run(train, images(run, 2) | ({"lr": 0.02 * 0.5 ** (run // 2)} if is_fed else {}))
        results.append(np.concatenate([ws[n].ravel() for n in ws]))
    np.testing.assert_allclose(*results, 1e-5, 1e-6)


def test_a_parameter_can_hold_the_rate_of_a_sparse_step():
    model = pr.ModelHelper("m")
    rate = model.create_param("rate", (1,), init.Constant(0.5), "COMPUTED")
    rows = layers.embedding(model, model.input("ids", (None,), "int64"), "e", 3, 1)
    train, ws = optim.SGD(rate).minimize(model, model.net.SumElements(rows)), pr.Workspace(model)
    before = ws["e_w"]
    ws.run(train, {"ids": [1]})
    ws["rate"] = [2]
    ws.run(train, {"ids": [2]})
    np.testing.assert_allclose(before - ws["e_w"], [[0], [0.5], [2]], 1e-6)


def test_a_bad_rate_is_refused_and_changes_nothing():
    model = siamese()
    with pytest.raises(pr.ShapeError, match="'rates' must be a scalar"):
        optim.SGD(model.input("rates", (2,))).minimize(model, "loss")
    with pytest.raises(pr.ParamregError, match="no blob 'theirs'"):
        optim.SGD(pr.ModelHelper("other").input("theirs", ())).minimize(model, "loss")
    train = optim.Adam(model.input("lr", ())).minimize(model, "loss", accumulate=2)
    ws = pr.Workspace(model)
    for feed in ({}, {"lr": -1}, {"lr": np.nan}, {"lr": np.inf}):
        with pytest.raises(pr.ParamregError, match="'lr'"):
            ws.run(train, images(0, 2) | feed)
    assert ws["adam/batches"] == 0
