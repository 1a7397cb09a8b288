"""If, While and Do against real Caffe2, and their gradients against finite differences."""

import inspect
import random

import numpy as np
import pytest

from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import brew, core, model_helper, optimizer, workspace
from paramreg.caffe2.python.net_builder import NetBuilder, ops
from paramreg.caffe2.python.predictor import mobile_exporter
from paramreg.errors import ParamregError
from tests.caffe2.conftest import run_program
from tests.support.peers import run_in_caffe2


def train_branches(flags):
    """Both branches use `shared`, and only one of them uses `own`."""
    model = model_helper.ModelHelper("outer")
    then, otherwise = (model_helper.ModelHelper(n, param_model=model) for n in ("then", "else"))
    model.param_init_net.Proto().device_option.random_seed = 3
    brew.tanh(then, brew.fc(then, "x", "shared", 3, 3), "y")
    hidden = brew.relu(otherwise, brew.fc(otherwise, "x", "shared", 3, 3), "shared")
    otherwise.net.Copy(brew.fc(otherwise, hidden, "own", 3, 3), "y")
    brew.cond(model, "flag", ["x", "y", *map(str, model.params)], then, otherwise)
    model.AddGradientOperators([model.net.Sqr("y", "squares").SumElements([], "loss")])
    optimizer.build_sgd(model, 0.05, momentum=0.5)
    workspace.FeedBlob("x", np.random.RandomState(0).randn(4, 3).astype("f"))
    workspace.FeedBlob("flag", np.array(True))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    steps = []
    for flag in flags:
        workspace.FeedBlob("flag", np.array(flag))
        workspace.RunNet(model.net)
        steps.append({str(b): workspace.FetchBlob(b) for b in ["loss", "x_grad", *model.params]})
    return steps, workspace.HasBlob("own")


def test_branches_train_as_in_caffe2(agrees):
    steps, _ = agrees(train_branches, [True, False, False, True])
    assert sorted(steps[0]) == ["loss", "own_b", "own_w", "shared_b", "shared_w", "x_grad"]


def loop_of_powers(turns, as_proto=False):
    builder = load("net_builder")  # noqa: F821 (`agrees` provides it)
    ops = builder.ops
    with builder.NetBuilder(_use_control_ops=True) as built:
        for name, value in {"i": 0, "one": 1, "turns": turns, "x": 1.1, "y": 0.5, "z": 0.9}.items():
            ops.Const(value, name)
        with ops.WhileNet():
            with ops.Condition():
                ops.LE([ops.Add(["i", "one"], "i"), "turns"])
            ops.Tanh(ops.Scale("x", scale=1.5), "x")
            with ops.IfNet(ops.LT(["i", "turns"])):
                ops.Sigmoid(ops.Scale("y", scale=2.0), "y")
            with ops.Else():
                ops.Exp(ops.Scale("z", scale=0.5), "z")
        ops.Sum(["x", "y", "z"], "s")
    [net] = built.get()
    net.AddGradientOperators(["s"])
    workspace.RunNetOnce(net)
    found = {name: workspace.FetchBlob(name) for name in ("i", "s", "x_grad", "y_grad", "z_grad")}
    return (net.Proto().SerializeToString(), found) if as_proto else found


@pytest.mark.parametrize("turns", [0, 1, 3])
def test_a_loop_and_its_gradient_agree_with_caffe2(agrees, turns):
    assert agrees(loop_of_powers, turns)["i"] == turns + 1


def test_a_training_net_that_caffe2_made_runs_here(caffe2):
    source = inspect.getsource(loop_of_powers)
    data, expected = caffe2(run_program, "caffe2", source, "loop_of_powers", (3, True))
    workspace.ResetWorkspace()
    workspace.RunNetOnce(caffe2_pb2.NetDef.FromString(data))
    for name, value in expected.items():
        np.testing.assert_allclose(workspace.FetchBlob(name), value, 1e-5)


def bare_branch():
    """An If that lists no blobs, and leaves its result unwritten for an empty input."""
    then, otherwise, net = core.Net("then"), core.Net("else"), core.Net("bare")
    otherwise.Negative(otherwise.Sqr("x", "inner"), "y")
    otherwise.Iter("count", "count")
    net.If(net.IsEmpty("x", "empty"), [], then_net=then.Proto(), else_net=otherwise.Proto())
    workspace.FeedBlob("x", np.zeros(0, "f"))
    workspace.FeedBlob("count", np.array([0]))
    workspace.CreateNet(net)
    seen = []
    for size in (0, 2, 0, 3):
        workspace.FeedBlob("x", np.arange(size, dtype="f"))
        workspace.RunNet(net)
        values = workspace.FetchBlobs(["inner", "y", "count"])
        seen.append([None if isinstance(value, bytes) else value for value in values])
    return seen


def test_a_branch_works_on_the_blobs_around_it(agrees):
    assert agrees(bare_branch)[0][:2] == [None, None]


def cloned_branch():
    model = model_helper.ModelHelper("outer")
    then, otherwise = (model_helper.ModelHelper(name) for name in ("then", "else"))
    then.net.Sqr("x", "y")
    otherwise.net.Negative("x", "y")
    brew.cond(model, "flag", ["x", "y"], then, otherwise)
    workspace.FeedBlob("other", np.float32([3]))
    workspace.FeedBlob("flag", np.array(True))
    workspace.RunNetOnce(model.net.Clone("clone", {"x": "other", "y": "z"}))
    workspace.FeedBlob("flag", np.array(False))
    part, [result] = model.net.ClonePartial("part", {"x": "other", "flag": "flag"}, ["y"])
    workspace.RunNetOnce(part)
    return workspace.FetchBlobs(["z", result]), workspace.HasBlob("y")


def test_a_clone_renames_the_blobs_in_its_branches(agrees):
    assert agrees(cloned_branch) == ([9, -3], False)


def test_a_weight_that_only_a_branch_reads_is_exported(caffe2):
    then, net = core.Net("then"), core.Net("outer")
    then.FC(["x", "w", "b"], "y")
    net.If(net.Const(True), "y", then_net=then.Proto())
    workspace.blobs.update(w=np.float32([[2, 3]]), b=np.float32([1]))
    init, predict = (
        part.SerializeToString() for part in mobile_exporter.Export(workspace, net, [])
    )
    x = np.ones((1, 2), "f")
    workspace.ResetWorkspace()
    assert workspace.Predictor(init, predict).run([x]) == [6]
    feed = core.Net("feed")
    feed.Const(x, "x")
    nets = [init, feed.Proto().SerializeToString(), predict]
    assert caffe2(run_in_caffe2, nets, {}, ["y"])["y"] == 6


def scopes():
    first, second, net = core.Net("first"), core.Net("second"), core.Net("scopes")
    first.Sqr("a", "kept")
    second.Add(["kept", "b"], "c")
    scope = net.CreateScope([], "scope")
    net.HasScope(scope, "before")
    net.Do(["x", scope], scope, net=first.Proto(), inner_blobs=["a"], outer_blobs_idx=[0])
    bindings = {"inner_blobs": ["c", "b"], "outer_blobs_idx": [1, 0], "reuse_workspace": True}
    net.Do(["x", scope], ["y", scope], net=second.Proto(), **bindings)
    net.HasScope(scope, "after")
    workspace.FeedBlob("x", np.float32([2, 3]))
    workspace.RunNetOnce(net)
    return workspace.FetchBlobs(["y", "before", "after"]), workspace.HasBlob("kept")


def test_a_scope_keeps_the_blobs_of_a_do(agrees):
    agrees(scopes)


def random_block(rng, depth):
    """Statements that overwrite a, b and c in place, nested in branches and loops."""
    for _ in range(rng.randint(1, 3)):
        kind, (x, y, z) = rng.randrange(6 if depth else 3), rng.choices("abc", k=3)
        if kind < 3:
            ops.Sin(getattr(ops, ("Mul", "Add", "Sub")[kind])([x, y]), z)
        elif kind < 5:
            with ops.IfNet(ops.LT([x, y])):
                random_block(rng, depth - 1)
            if kind == 4:
                with ops.Else():
                    random_block(rng, depth - 1)
        else:
            count = ops.Const(0, f"count{rng.random()}")
            with ops.WhileNet():
                with ops.Condition():
                    ops.LE([ops.Add([count, ops.Const(1)], count), ops.Const(rng.randrange(3))])
                random_block(rng, depth - 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_match_caffe2_and_finite_differences(caffe2, seed):
    with NetBuilder(_use_control_ops=True) as built:
        for name in "abc":
            ops.Copy(name.upper(), name)
        random_block(random.Random(seed), 2)
        random_block(random.Random(-seed - 1), 2)
        ops.Sum([ops.Mul(["a", "b"]), "c"], "loss")
    [net] = built.get()
    start = {"A": 0.3, "B": -0.8, "C": 1.1}

    def loss(**moved):
        workspace.ResetWorkspace()
        workspace.blobs.update({name: np.array([x]) for name, x in (start | moved).items()})
        workspace.RunNetOnce(net)
        return workspace.FetchBlob("loss").item()

    feeds = {name: np.float32([value]) for name, value in start.items()}
    theirs = caffe2(run_in_caffe2, [net.Proto().SerializeToString()], feeds, ["loss"])
    assert loss() == pytest.approx(theirs["loss"].item(), abs=1e-5)
    slopes = {n: (loss(**{n: x + 1e-6}) - loss(**{n: x - 1e-6})) / 2e-6 for n, x in start.items()}
    head = net.ConstantFill("loss", "head", value=1.0, dtype=core.DataType.DOUBLE)
    grads = net.AddGradientOperators({"loss": head})
    loss()
    for name, slope in slopes.items():
        claimed = workspace.FetchBlob(grads[name]).item() if name in grads else 0
        assert claimed == pytest.approx(slope, abs=1e-6)


def test_the_gradient_of_a_branch_sees_its_own_random_numbers(capsys):
    with NetBuilder(initial_scope=["x", "y"], _use_control_ops=True) as built:
        with ops.IfNet(ops.Const(True)):
            ops.Dropout("x", ["y", "mask"], ratio=0.5, is_test=0)
        with ops.IfNet(ops.Const(True)):
            ops.Print(ops.Const(7), [])
    [net] = built.get()
    net.AddGradientOperators(["y"])
    workspace.ResetWorkspace()
    workspace.FeedBlob("x", np.ones(64, "f"))
    workspace.RunNetOnce(net)
    assert set(workspace.FetchBlob("y")) == {0, 2}
    np.testing.assert_array_equal(*workspace.FetchBlobs(["x_grad", "y"]))
    assert capsys.readouterr().err.count("\n") == 1


def test_mistakes_are_named():
    model, body = model_helper.ModelHelper("m"), model_helper.ModelHelper("body")
    body.net.Negative("x", "y")
    with pytest.raises(AssertionError, match="reads 'x', which its outer blobs leave out"):
        brew.cond(model, "flag", ["y"], body)
    with pytest.raises(AssertionError, match="does not write the condition 'flag'"):
        brew.loop(model, "flag", ["x"], body, body)
    assert not model.net.Proto().op
    brew.cond(model, "x", ["x", "y"], body)
    workspace.FeedBlob("x", np.ones(2, "f"))
    with pytest.raises(RuntimeError, match="condition must be one bool"):
        workspace.RunNetOnce(model.net)
    with pytest.raises(RuntimeError, match="must name each of its blobs once"):
        workspace.RunOperatorOnce(core.CreateOperator("Do", ["x", "s"], "s", net=body.Proto()))
    with NetBuilder(), pytest.raises(AssertionError, match="right after"):
        ops.Else()
    with NetBuilder(), pytest.raises(ParamregError, match="ops.loop is out of scope"):
        ops.loop()
