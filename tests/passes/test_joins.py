"""The rewrites that spare copying rows, against the plain plan."""

import numpy as np
import pytest

import paramreg as pr
from paramreg import optim
from paramreg.caffe2.python import core, workspace
from paramreg.runtime import plan
from tests.support.models import assert_close, assert_same, values

ROWS, WIDTH, USES = 11, 8, 3
SPREAD = "SparseLengthsIndicesInGradientSumGradient"


@pytest.fixture
def kinds(monkeypatch):
    """The operators of the latest plan that was compiled."""
    found, compile_plan = [], plan.Plan._compile

    def watched(self, *args):
        flow, steps = compile_plan(self, *args)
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
