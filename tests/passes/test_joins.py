"""The rewrites that spare copying rows, against the plain plan."""

import numpy as np
import pytest

import paramreg as pr
from paramreg import optim
from paramreg.caffe2.python import core, workspace
from paramreg.ops import jit
from paramreg.ops.sparse import segments, unwritten
from paramreg.runtime import plan
from tests.support.models import assert_close, assert_same, values

ROWS, WIDTH, USES = 11, 8, 3
SPREAD = "SparseLengthsIndicesInGradientSumGradient"


@pytest.fixture
def kinds(monkeypatch):
    """The operators of the latest plan that was compiled."""
    found, compile_plan = [], plan.Plan._compile

    def watched(self, types):
        flow, steps = compile_plan(self, types)
        if self.inputs:  # Not an initializer's.
            found[:] = [part.op.type for node in flow.nodes for part in node.parts or [node]]
        return flow, steps

    monkeypatch.setattr(plan.Plan, "_compile", watched)
    return found


def add_bags(net, poolings):
    bags = [
        getattr(net, f"SparseLengths{pooling}")(["table", f"ids{i}", f"lengths{i}"], f"bag{i}")
        for i, pooling in enumerate(poolings)
    ]
    net.Concat(bags, ["joined", "sizes"], axis=1)
    net.AveragedLoss(net.Tanh("joined", "bent"), "loss")


def bag_model(poolings):
    model = pr.ModelHelper("bags", seed=0)
    model.create_param("table", (ROWS, WIDTH), pr.init.Uniform(-0.3, 0.3))
    for i in range(USES):
        model.input(f"ids{i}", (None,), "int64")
        model.input(f"lengths{i}", (None,), "int32")
    add_bags(model.net, poolings)
    return model


def batches():
    """The last but one is large enough for compiled loops, and the last has only empty bags."""
    rng = np.random.default_rng(0)
    for size, longest in [(4, 3), (1, 3), (0, 3), (900, 5), (2, 0)]:
        lengths = rng.integers(0, longest + 1, (USES, size), "i")
        yield {f"lengths{i}": row for i, row in enumerate(lengths)} | {
            f"ids{i}": rng.integers(0, ROWS, row.sum()) for i, row in enumerate(lengths)
        }


@pytest.mark.parametrize("optimizer", [optim.SGD(0.1), optim.Adagrad(0.1), optim.Adam(0.01)])
@pytest.mark.parametrize("poolings", [["Sum"] * 3, ["Mean"] * 3, ["Sum", "Mean", "Sum"]])
def test_a_shared_table_s_gradient_is_spread_at_most_once(kinds, optimizer, poolings):
    model, results, spreads = bag_model(poolings), [], []
    net = optimizer.minimize(model, "loss")
    for rewrite in (False, True):
        ws = pr.Workspace(model, rewrite=rewrite)
        outputs = [ws.run(net, feeds, "bent")["bent"] for feeds in batches()]
        results.append(dict(enumerate(outputs)) | values(ws))
        spreads.append(sum(kind.startswith("SparseLengthsIndicesInGradient") for kind in kinds))
    for name, expected in results[0].items():
        assert_close(results[1][name], expected, 1e-5, 1e-6)
    is_summed = "UnsortedSegmentSum" in " ".join(kinds) and poolings == ["Sum"] * 3
    assert spreads == [3, 3 if len(set(poolings)) > 1 else 0 if is_summed else 1]


@pytest.mark.parametrize("name", ["ids2", "lengths1"])
def test_bad_bags_name_their_operator_and_change_nothing(kinds, name):
    model, messages = bag_model(["Sum"] * 3), []
    net = optim.Adagrad(0.1).minimize(model, "loss")
    for rewrite in (False, True):
        ws, feeds = pr.Workspace(model, rewrite=rewrite), next(batches())
        ws.run(net, feeds, "loss")
        before, feeds[name][0] = values(ws), ROWS
        with pytest.raises(pr.ParamregError, match="SparseLengthsSum") as caught:
            ws.run(net, feeds, "loss")
        messages.append(str(caught.value))
        assert_same(values(ws), before)
    assert messages[0] == messages[1]
    assert "SparseUnsortedSegmentSum" in kinds


def test_every_blob_of_a_caffe2_net_stays_fetchable(kinds, monkeypatch):
    def history():
        workspace.ResetWorkspace()
        net = core.Net("net")
        add_bags(net, ["Sum"] * 3)
        net.Concat(["bag0", "bag1", "bag2"], ["again", "same_sizes"], axis=1)
        gradient = net.AddGradientOperators(["loss"])["table"]
        net.UnsortedSegmentSum([gradient.values, gradient.indices], "dense", num_segments=ROWS)
        workspace.FeedBlob("table", np.random.default_rng(0).random((ROWS, WIDTH), "f"))
        for feeds in batches():
            workspace.blobs.update(feeds)
            workspace.RunNetOnce(net)
            yield {name: workspace.FetchBlob(name) for name in workspace.Blobs()}

    found, spreads = list(history()), kinds.count(SPREAD)
    monkeypatch.setattr(plan, "REWRITES", ())
    for pair in zip(found, history(), strict=True):
        assert_same(*pair)
    assert spreads < kinds.count(SPREAD)


@pytest.mark.parametrize("seed", range(10))
def test_equal_joins_are_made_once(kinds, seed):
    rng, model = np.random.default_rng(seed), pr.ModelHelper("m")
    feeds = {name: rng.normal(size=(2, 2)) for name in "ab"}
    inputs = [model.input(name, (2, 2), "float64") for name in feeds]
    choices = [(int(order), int(axis)) for order, axis in rng.integers(0, 2, (7, 2))]
    joins = [model.net.Concat(inputs[:: 1 - 2 * order], axis=axis) for order, axis in choices]
    fetch = [model.net.Negative(join) for join in joins]
    results = pr.Workspace(model).run(model.net, feeds, [*fetch, joins[-1]])
    for blob, (order, axis) in zip(fetch, choices):
        expected = np.concatenate(list(feeds.values())[:: 1 - 2 * order], axis)
        np.testing.assert_array_equal(results[blob], -expected)
    np.testing.assert_array_equal(results[joins[-1]], expected)
    assert kinds.count("Concat") == len(set(choices[:-1])) + 1


def test_segment_ids_of_two_axes_keep_the_spread_rows(kinds):
    feeds = {
        "dy": np.float32([[1, 2]]),
        "lengths": np.int32([2]),
        "ids": np.int32([[0, 1], [1, 1]]),
    }
    model = pr.ModelHelper("m")
    inputs = [model.input(name, x.shape, x.dtype) for name, x in feeds.items()]
    model.net.UnsortedSegmentSum([model.net.add(SPREAD, inputs), "ids"], "y")
    assert pr.Workspace(model).run(model.net, feeds, "y")["y"].tolist() == [1, 5]
    assert SPREAD in kinds


@pytest.mark.skipif(not jit.available(), reason="numpy writes every row")
@pytest.mark.parametrize("seed", range(18))
def test_an_update_takes_single_rows_from_their_source(seed, monkeypatch):
    rng, model, made = np.random.default_rng(seed), pr.ModelHelper("m", seed=seed), []
    rows, tail = int(rng.choice([5, 3000, 90_000])), [(), (19,), (3, 8)][seed % 3]
    table = model.create_param("table", (rows, *tail), pr.init.Uniform(-1, 1))
    count = 40_000 if not tail else 2000
    feeds, losses = {"lengths": np.full(count // 4, 4, "i")}, []
    lengths = model.input("lengths", (None,), "int32")
    for use in range(rng.integers(1, 4)):
        feeds[ids := model.input(f"ids{use}", (None,), "int32")] = rng.integers(0, rows, count, "i")
        found = (
            model.net.SparseLengthsSum([table, ids, lengths])
            if seed % 2
            else model.net.Gather([table, ids])
        )
        losses.append(model.net.SumElements(model.net.Tanh(found)))
    optimizer = optim.Adagrad(0.1, initial_accumulator_value=1, row_wise=bool(rng.integers(2)))
    net, results = optimizer.minimize(model, model.net.Sum(losses)), []
    monkeypatch.setattr(segments, "locate", lambda *a: made.append(1) or unwritten.locate(*a))
    for rewrite in (False, True):
        ws = pr.Workspace(model, rewrite=rewrite)
        for _ in range(2):
            ws.run(net, feeds)
        results.append(values(ws))
        assert len(made) == 2 * rewrite
    for name, expected in results[0].items():
        assert_close(results[1][name], expected, 1e-4, 1e-5)


@pytest.mark.parametrize("fetch", [[], ["sums"]])
@pytest.mark.parametrize("kind", ["SparseAdagrad", "SparseMomentumSGDUpdate"])
def test_unwritten_rows_serve_any_update_and_any_segments(kind, fetch):
    rng, model = np.random.default_rng(0), pr.ModelHelper("m")
    feeds = {
        "rows": rng.integers(-3, 4, (3000, 16)).astype("f"),
        "segments": rng.integers(0, 2000, 3000),  # Some have no row, some one and some more.
        "ids": rng.integers(0, 500, 2000),
        "lr": np.float32([0.5]),
    }
    for name, x in feeds.items():
        model.input(name, x.shape, x.dtype)
    w, m = (model.create_param(name, (500, 16), pr.init.Constant(1.0)) for name in "wm")
    sums = model.net.UnsortedSegmentSum(["rows", "segments"], "sums", num_segments=2000)
    if kind == "SparseAdagrad":
        model.net.SparseAdagrad([w, m, "ids", sums, "lr"], [w, m])
    else:
        model.net.SparseMomentumSGDUpdate([sums, m, "lr", w, "ids"], ["step", m, w], momentum=0.5)
    results = []
    for rewrite in (False, True):
        ws = pr.Workspace(model, rewrite=rewrite)
        results.append(ws.run(model.net, feeds, fetch) | values(ws))
    assert_same(*results)
