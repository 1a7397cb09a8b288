"""Corners of the API in which a difference from real Caffe2 would go unnoticed."""

import numpy as np
import pytest

from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core, rnn_cell, workspace
from tests.support.peers import run_in_caffe2


def python_operator_on_the_workspace():
    seen = []

    def look(inputs, outputs, ws):
        seen.extend([ws.blobs["y"].fetch(), workspace.FetchBlob("y")])
        ws.blobs["k"].feed(10 * seen[-1])

    net = core.Net("net")
    net.Scale("x", "y", scale=2.0)
    net.Python(look, pass_workspace=True)([], [])
    net.Add(["y", "k"], "x")
    workspace.FeedBlob("x", np.float32([1]))
    workspace.FeedBlob("k", np.float32([0]))
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)
    return seen, workspace.FetchBlob("x")


def python_operator_in_place():
    def change(inputs, outputs):
        inputs[0].data[...] *= 2
        outputs[0].data[...] += 1
        outputs[1].data[...] += inputs[1].data
        outputs[2].reshape([3])
        outputs[2].data[...] = 1.5

    names = ["input", "both", "output", "integers", "untouched"]
    for name in names:
        workspace.FeedBlob(name, np.array([1, 2], "int32" if name == "integers" else "float32"))
    net = core.Net("net")
    net.Python(change)(names[:2], names[1:])
    workspace.RunNetOnce(net)
    return workspace.FetchBlobs(names)


def python_operator_that_raises():
    net = core.Net("net")
    net.Python(lambda inputs, outputs: int("one"))([], [])
    try:
        workspace.RunNetOnce(net)
    except Exception as error:
        return type(error).__name__


def python_operator_with_a_factory():
    import sys
    import types

    sys.modules["factories"] = module = types.ModuleType("factories")  # Caffe2 pickles by name.
    source = "def counter(n):\n c = iter(np.c_[n:99])\n return lambda i, o: o[0].feed(next(c))"
    exec(source, vars(module))
    module.np, counts = np, []
    net = core.Net("net")
    net.Python((module.counter, [5], {}))([], ["count"])
    clone = net.Clone("clone")
    workspace.CreateNet(net)
    workspace.CreateNet(clone)
    for run, chosen in zip([workspace.RunNet] * 3 + [workspace.RunNetOnce], [net, net, clone, net]):
        run(chosen)
        counts.append(workspace.FetchBlob("count"))
    return counts


def adagrad_on_integer_moments():
    results, net = [], core.Net("init")
    for name, shape in {"dense": [3, 2], "sparse": [3, 2], "rows": [3]}.items():
        net.ConstantFill([], name, shape=shape, value=0)
    workspace.RunNetOnce(net)
    workspace.FeedBlob("w", np.ones((3, 2), "f"))
    workspace.FeedBlob("g", np.arange(6, dtype="f").reshape(3, 2))
    workspace.FeedBlob("ids", np.array([2, 0, 1]))
    workspace.FeedBlob("lr", np.float32([-0.1]))
    kinds = {"dense": "Adagrad", "sparse": "SparseAdagrad", "rows": "RowWiseSparseAdagrad"}
    for moment, kind in kinds.items():
        inputs = ["w", moment, *["ids"] * (moment != "dense"), "g", "lr"]
        op = core.CreateOperator(kind, inputs, inputs[:2])
        workspace.RunOperatorOnce(op)
        results.append(workspace.FetchBlob(moment).dtype.name)
        # Caffe2 starts from whatever its new buffer holds, so only a second start compares.
        workspace.FeedBlob("w", np.ones((3, 2), "f"))
        workspace.FeedBlob(moment, np.zeros_like(workspace.FetchBlob(moment)))
        workspace.RunOperatorOnce(op)
        results += workspace.FetchBlobs(inputs[:2])
    return results


def plan_as_a_message():
    double, shift = core.Net("double"), core.Net("shift")
    double.Scale("x", "x", scale=2.0)
    shift.Add(["x", "one"], "x")
    inner = core.execution_step("inner", double, num_iter=2)
    plan = core.Plan("plan")
    plan.AddStep(core.execution_step("outer", [inner, core.execution_step("last", shift)], 2))
    shift.Negative("x", "x")  # Too late for the plan.
    plan.Proto().execution_step[0].num_iter = 3
    workspace.FeedBlob("one", np.float32([1]))
    workspace.FeedBlob("x", np.float32([1]))
    for form in (plan, plan.Proto(), plan.Proto().SerializeToString()):
        workspace.RunPlan(form)
    return workspace.FetchBlob("x")


def outputs_of_stacked_cells():
    cells = [rnn_cell.LSTMCell(2, 2, 0.0, False, name=f"cell{i}") for i in range(4)]
    residuals = None, [1], [2, 3], [1, 3], [0, 1, 2, 3]
    stacks = [rnn_cell.MultiRNNCell(cells, layers, name="stack") for layers in residuals]
    return [(s.output_indices, s.output_connected_layers, s.state_names) for s in stacks]


def blobs_with_gradients():
    found = []
    for asked in (0, 1):
        net = core.Net("net")
        net.SparseLengthsWeightedSum(["t", "a", "ids", "n"], "p", grad_on_weights=asked)
        net.LengthsWeightedSum(["rows", "b", "n"], "q", grad_on_weights=asked)
        net.WeightedSum(["p", "c", "q", "d"], "y", grad_on_w=asked)
        found.append(sorted(map(str, net.AddGradientOperators(["y"]))))
    return found


def recurrence_over_a_window(differentiate=False):
    """Each step sums a window of the state whose last entry it has just written."""
    rng, step, net = np.random.RandomState(0), core.Net("step"), core.Net("net")
    step.AddExternalInputs("x_t", "window", "timestep")
    step.Tanh("x_t", "newest")
    step.ReduceSum("window", "total", axes=[0], keepdims=1)
    workspace.FeedBlob("x", rng.randn(5, 2, 3).astype("f"))
    workspace.FeedBlob("padding", rng.randn(2, 2, 3).astype("f"))
    workspace.FeedBlob("zero", np.zeros((1, 2, 3), "f"))
    net.RecurrentNetwork(
        ["x", "padding", "zero"],
        ["entries", "totals", "step_workspaces"],
        step_net=step.Proto(),
        recurrent_states=["entry_states", "total_states"],
        initial_recurrent_state_ids=[1, 2],
        link_internal=["x_t", "window", "newest", "total"],
        link_external=["x", "entry_states", "entry_states", "total_states"],
        link_offset=[0, 0, 2, 1],
        link_window=[1, 3, 1, 1],
        alias_src=["entry_states", "total_states"],
        alias_dst=["entries", "totals"],
        alias_offset=[2, 1],
    )
    if differentiate:
        net.AddGradientOperators(["totals"])
    workspace.RunNetOnce(net)
    return workspace.FetchBlobs(["entries", "totals"])


@pytest.mark.parametrize(
    "program",
    [
        python_operator_on_the_workspace,
        python_operator_in_place,
        python_operator_that_raises,
        python_operator_with_a_factory,
        adagrad_on_integer_moments,
        plan_as_a_message,
        outputs_of_stacked_cells,
        blobs_with_gradients,
        recurrence_over_a_window,
    ],
)
def test_a_program_gives_what_real_caffe2_gives(agrees, program):
    agrees(program)


def test_the_gradient_flows_through_a_window():
    recurrence_over_a_window(differentiate=True)
    windows = np.float32([3, 3, 3, 2, 1]).reshape(5, 1, 1)  # How many hold each entry.
    slope = 1 - np.tanh(workspace.FetchBlob("x")) ** 2
    np.testing.assert_allclose(workspace.FetchBlob("x_grad"), windows * slope, 1e-4)


def shared_products():
    from caffe2.python import core

    net = core.Net("products")
    parts = [net.MatMul([x, "w"]) for x in ("a", "b")]
    net.AddGradientOperators([net.Sqr(net.Sum(parts), "y")])
    return net.Proto().SerializeToString()


def test_the_matmul_gradients_that_caffe2_writes_run(caffe2):
    rng, net = np.random.default_rng(0), caffe2(shared_products)
    shapes = {"a": (64, 2, 3), "b": (64, 6), "w": (6, 4)}
    feeds = {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
    assert any(len(op.input) == 3 for op in caffe2_pb2.NetDef.FromString(net).op)
    workspace.blobs.update(feeds)
    workspace.RunNetOnce(net)
    for name, value in caffe2(run_in_caffe2, [net], feeds, ["a_grad", "w_grad"]).items():
        np.testing.assert_allclose(workspace.FetchBlob(name), value, 1e-4, 1e-4)


@pytest.mark.parametrize("field", ["should_stop_blob", "report_net"])
def test_a_plan_that_does_more_is_refused_before_it_runs(field):
    net = core.Net("net")
    net.Const(1.0, "made_by_plan")
    plan = core.Plan(core.execution_step("first", net))
    plan.Proto().execution_step.add(**{field: "x"})
    with pytest.raises(NotImplementedError, match=field):
        workspace.RunPlan(plan.Proto())
    assert not workspace.HasBlob("made_by_plan")
