"""Recorded runs of operators, against the plain plan."""

import numpy as np
import pytest

import paramreg as pr
from paramreg import kernels, layers, optim
from paramreg.caffe2.python import core, workspace
from paramreg.graph import Graph, Op
from paramreg.ops import OPERATORS
from paramreg.ops.context import Environment
from paramreg.passes import tapes
from paramreg.runtime import plan
from paramreg.runtime.cells import Store
from tests.support.models import assert_close, assert_same, random_model, values

pytest.importorskip("numba")
if not (kernels.multiplies(1 << 30)):
    pytest.skip("compiled products are off", allow_module_level=True)

WIDTH = 20


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """For each replay, whether it went through. Nets of any size are recorded."""
    from paramreg.kernels.tape import Replay

    outcomes, run = [], Replay.run

    def watched(self, inputs):
        outcomes.append((result := run(self, inputs)) is not None)
        return result

    monkeypatch.setattr(tapes, "_LEAST_TOTAL", 1)
    monkeypatch.setattr(Replay, "run", watched)
    return outcomes


def add_random_ops(net, rng):
    """From x, z, ids, labels, w0, w1, b0 and b1 to "loss". Returns the blobs between."""
    blobs = [net.Gather(["w0", "ids"], "found"), net.Mul(["x", "z"], "gated")]

    def pick(count):
        return [blobs[i] for i in rng.integers(max(0, len(blobs) - 5), len(blobs), count)]

    for i in range(rng.integers(8, 24)):
        kind, which, name = rng.integers(8), rng.integers(2), f"h{i}"
        if kind < 2:
            net.FC([*pick(1), f"w{which}", f"b{which}"], name)
        elif kind == 2:
            net.MatMul([*pick(1), f"w{which}"], name, trans_b=int(rng.integers(2)))
        elif kind == 3:
            getattr(net, rng.choice(["Add", "Sub", "Mul"]))(pick(2), name)
        elif kind == 4:
            net.Scale(net.Sum(pick(3), f"sum{i}"), name, scale=-0.4)
        elif kind == 5:
            axis = int(which)
            net.Concat(pick(2), [f"joined{i}", f"sizes{i}"], axis=axis)
            net.Tanh(f"joined{i}", f"bent{i}")
            net.Split([f"bent{i}", f"sizes{i}"], [f"other{i}", name], axis=axis)
            blobs.append(f"other{i}")
        else:
            getattr(net, rng.choice(["Relu", "Sigmoid", "Tanh", "Copy"]))(pick(1), name)
        blobs.append(name)
    net.FC([net.Sum([*blobs[:2], *blobs[-3:]], "all"), "w1", "b1"], "logits")
    net.SoftmaxWithLoss(["logits", "labels"], ["p", "loss"])
    return [str(blob) for blob in blobs]


def classifier(seed):
    model = pr.ModelHelper("m", seed=seed)
    for name in ("x", "z"):
        model.input(name, (None, WIDTH))
    model.input("ids", (None,), "int64")
    model.input("labels", (None,), "int32")
    for i in range(2):
        model.create_param(f"w{i}", (WIDTH, WIDTH), pr.init.Uniform(-0.3, 0.3))
        model.create_param(f"b{i}", (WIDTH,), pr.init.Uniform(-0.3, 0.3))
    return model, add_random_ops(model.net, np.random.default_rng(seed))


def batch(size, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, size, WIDTH)).astype("f")
    ids, labels = rng.integers(0, WIDTH, (2, size))
    return {"x": x, "z": z, "ids": ids, "labels": labels.astype("i")}


def batches():
    """One plan meets them all."""
    yield from (batch(size, seed) for seed, size in enumerate([5, 5, 1, 0, 500, 5]))
    feeds = batch(5)
    x = feeds["x"]
    yield feeds | {"z": x[:1]}
    for view in (
        x[::-1],
        x.T.copy().T,
        np.hstack([x, x])[:, 3:-17],
        np.broadcast_to(x[0], x.shape),
    ):
        yield feeds | {"x": view}
    yield feeds | {"ids": feeds["ids"].repeat(2)[::2], "labels": feeds["labels"][::-1]}


def assert_all_close(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(found[name], value, 1e-3, 1e-4, err_msg=name)


@pytest.mark.parametrize("seed", range(20))
def test_training_follows_the_plain_plan_and_leaves_old_results_alone(replays, seed):
    model, blobs = classifier(seed)
    net = optim.SGD(0.02, 0.5).minimize(model, "loss")
    fetch = ["loss", *blobs[:: 1 + seed]]
    fast, plain = pr.Workspace(model), pr.Workspace(model, rewrite=False)
    results = [[ws.run(net, feeds, fetch) for ws in (fast, plain)] for feeds in batches()]
    for found, expected in [*results, (values(fast), values(plain))]:
        assert_all_close(found, expected)
    assert len(replays) > 8
    assert all(replays)


@pytest.mark.parametrize("seed", range(20))
def test_the_memory_plan_changes_no_bit_of_recorded_runs(replays, seed):
    model, feeds = random_model(seed)
    net, results = optim.Adam(0.01).minimize(model, "loss"), []
    for plan_memory in (False, True):
        ws = pr.Workspace(model, plan_memory=plan_memory)
        losses = {step: ws.run(net, feeds, "loss")["loss"] for step in range(2)}
        results.append(losses | values(ws))
    assert replays
    assert_same(*results)


@pytest.mark.parametrize("seed", range(8))
def test_every_blob_of_a_caffe2_net_stays_fetchable(replays, monkeypatch, seed):
    def history():
        workspace.ResetWorkspace()
        net, rng = core.Net("net"), np.random.default_rng(seed)
        add_random_ops(net, rng)
        gradients = net.AddGradientOperators(["loss"])
        net.WeightedSum(["b1", "one", gradients["b1"], "rate"], "b1")
        workspace.blobs.update(batch(5), one=np.float32([1]), rate=np.float32([-0.1]))
        for name, shape in zip(["w0", "w1", "b0", "b1"], [(WIDTH, WIDTH)] * 2 + [WIDTH] * 2):
            workspace.FeedBlob(name, rng.uniform(-0.3, 0.3, shape).astype("f"))
        workspace.CreateNet(net)
        for feeds in batches():
            workspace.blobs.update(feeds)
            workspace.RunNet(net)
            yield {name: workspace.FetchBlob(name) for name in workspace.Blobs()}

    found = list(history())
    assert len(replays) > 8
    monkeypatch.setattr(plan, "REWRITES", ())
    for pair in zip(found, history(), strict=True):
        assert_all_close(*pair)


@pytest.mark.parametrize(("name", "bad"), [("ids", WIDTH), ("labels", WIDTH), ("labels", -1)])
@pytest.mark.parametrize("seed", range(3))
def test_a_bad_id_names_its_operator_and_changes_nothing(replays, seed, name, bad):
    model, _ = classifier(seed)
    net, messages = optim.SGD(0.1, 0.9).minimize(model, "loss"), []
    for rewrite in (False, True):
        ws, feeds = pr.Workspace(model, rewrite=rewrite), batch(500)
        ws.run(net, feeds, "loss")
        before, feeds[name][-1] = values(ws), bad
        with pytest.raises(pr.ParamregError, match="Gather|SoftmaxWithLoss") as caught:
            ws.run(net, feeds, "loss")
        messages.append(str(caught.value))
        assert_same(values(ws), before)
        ws.run(net, batch(500), "loss")
    assert messages[0] == messages[1]
    assert replays.count(False) == 1


def test_negative_ids_still_count_from_the_end(replays):
    model, _ = classifier(0)
    ws, feeds = pr.Workspace(model), batch(5) | {"ids": np.arange(-2, 3)}
    found = ws.run(model.net, feeds, ["found", "loss"])["found"]
    np.testing.assert_array_equal(found, ws["w0"][feeds["ids"]])
    assert False in replays


def run_ops(ops, feeds):
    """The last operator's first output, after two copies that make its run long enough."""
    copies = Op("Copy", ops[-1].outputs[:1], ("copy",), {}), Op("Copy", ("copy",), ("last",), {})
    whole = plan.Plan(Graph("net", (*ops, *copies)), ["last", *ops[-1].outputs], ())
    return whole.run(Store(), feeds, Environment())["last"]


@pytest.mark.parametrize(
    ("kind", "shapes", "outputs", "args"),
    [
        ("MatMul", [(200, 900), (100, 200)], 1, {}),
        ("FC", [(200, 200), (200, 200), 3], 1, {}),
        ("Concat", [(3, 4), (1, 4)], 2, {}),
        ("SoftmaxWithLoss", [(30, 4), 5], 2, {}),
        ("Conv", [(2, 3, 40, 40), (16, 64, 3, 3)], 1, {"kernel": 3}),
        ("Conv", [(2, 64, 40, 40), (16, 64, 3, 3), 5], 1, {"kernel": 3}),
        ("ConvTranspose", [(2, 3, 40, 40), (64, 64, 3, 3)], 1, {"kernel": 3}),
        ("MaxPoolGradient", [(9, 64, 9, 9), (9, 64, 8, 8), (9, 2, 8, 8)], 1, {"kernel": 2}),
        ("SparseLengthsWeightedSum", [(9, 64), 5, 900, 900], 1, {}),
        ("LengthsSumGradient", [(5, 64), 900], 1, {}),
        ("Adagrad", [(99, 99), 9, (99, 99), 1], 2, {}),
        ("FusedConv", [(2, 64, 40, 40), (16, 64, 3, 3), 3, 3, 3, 3], 1, {"kernel": 3}),
        ("SparseAdagrad", [(9, 64), (9, 64), 999, (900, 64), 1], 2, {}),
        ("Adagrad", [(900, 64), (900, 64), (1800, 64), 1], 2, {}),
    ],
)
def test_sizes_that_only_a_run_reveals_must_fit(kind, shapes, outputs, args):
    ops, feeds = [], {}
    for i, shape in enumerate(shapes):
        x = np.ones(shape, "i" if OPERATORS[kind].role(i) == "index" else "f")
        feeds |= {f"x{i}": x, f"shape{i}": np.array(x.shape)}
        ops.append(Op("Reshape", (f"x{i}", f"shape{i}"), (f"free{i}", f"old{i}"), {}))
    ops.append(Op(kind, tuple(op.outputs[0] for op in ops), tuple("yz"[:outputs]), args))
    with pytest.raises(pr.ParamregError, match=kind):
        run_ops(ops, feeds)


def test_a_product_over_an_empty_part_is_zero(replays):
    split = Op("Split", ("x",), ("none", "all"), {"axis": 0, "split": (0, 3)})
    ops = [split, Op("MatMul", ("none", "none"), ("y",), {"trans_a": 1})]
    np.testing.assert_array_equal(run_ops(ops, {"x": np.ones((3, 9), "f")}), np.zeros((9, 9)))
    assert not replays


def test_a_subclass_of_a_recorded_operator_keeps_its_own_kernel(monkeypatch):
    class Doubled(OPERATORS["Relu"]):
        def run(self, x):
            return 2 * super().run(x)

    monkeypatch.setitem(OPERATORS, "Doubled", Doubled)
    assert run_ops([Op("Doubled", ("x",), ("y",), {})], {"x": np.float32([3])}) == 6


def test_a_table_too_large_for_a_stand_in_is_still_looked_up(monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr("paramreg.kernels.tape.Tape.new", refuse)
    feeds = {"table": np.float32([[1], [2]]), "ids": np.array([1])}
    assert run_ops([Op("Gather", ("table", "ids"), ("y",), {})], feeds) == 2


@pytest.mark.parametrize(("width", "is_compiled"), [(1024, False), (512, True)])
def test_a_net_of_large_products_spares_the_memory_of_numba(width, is_compiled, monkeypatch):
    loaded = []
    monkeypatch.setattr(kernels.loader, "load", lambda _: loaded.append(True))
    model = pr.ModelHelper("wide")
    x = model.input("x", (None, width))
    for name in "ab":
        x = model.net.Relu(layers.fc(model, x, name, width))
    train = optim.SGD(0.1).minimize(model, model.net.SumElements(x))
    pr.Workspace(model).run(train, {"x": np.ones((128, width), "f")})
    assert bool(loaded) == is_compiled


@pytest.mark.parametrize(
    ("rows", "width", "is_compiled"),
    [(1, 512, False), (8, 512, True), (64, 1024, False), (256, 1024, True)],
)
def test_inference_on_few_rows_is_left_to_blas(rows, width, is_compiled, monkeypatch):
    loaded = []
    monkeypatch.setattr(kernels.loader, "load", lambda _: loaded.append(True))
    model = pr.ModelHelper("attends")
    y = layers.multi_head_attention(model, model.input("x", (1, None, width)), "attention", 8)
    pr.Workspace(model).run(model.net, {"x": np.ones((1, rows, width), "f")}, y)
    assert bool(loaded) == is_compiled
