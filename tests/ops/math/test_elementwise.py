"""What holds across the elementwise families and the reductions."""

import numpy as np
import pytest

from paramreg.errors import ParamregError
from paramreg.graph import Graph, Op, TensorType
from paramreg.ops import OPERATORS, Operator
from paramreg.passes.gradients import Request, differentiate
from paramreg.proto.convert import graph_from_proto, graph_to_proto
from tests.support.operators import evaluate, nodes, with_examples
from tests.support.peers import run_in_caffe2

FAMILIES = (
    "activations",
    "arithmetic",
    "comparisons",
    "functions",
    "ranking",
    "rectifiers",
    "reductions",
    "sums",
)
NAMES = [name for name in with_examples() if OPERATORS[name].__module__.endswith(FAMILIES)]
NO_GRADIENT_IN_CAFFE2 = ("Glu", "ReplaceNaN", "SumReduceLike", "SumSqrElements", "Where")
DIFFERENTIABLE = [
    name
    for name in NAMES
    if OPERATORS[name].gradient is not Operator.gradient and not OPERATORS[name].stops_gradient
]


def with_gradients(op, feeds):
    """The node and its gradient operators, and the gradients' names."""
    wrt = [name for name, value in feeds.items() if value.dtype.kind == "f"]
    types = {name: TensorType.of(value) for name, value in feeds.items()}
    result = differentiate([op], Request([(op.outputs[0], None)], wrt, types))
    return [*result.forward, *result.backward], result.gradients


def caffe2_gradient_net(serialized, head):
    from caffe2.proto import caffe2_pb2
    from caffe2.python import core

    net = caffe2_pb2.NetDef.FromString(serialized)
    op = net.op[0]
    heads = [head] + [None] * (len(op.output) - 1)
    ops, gradients = core.GradientRegistry.GetGradientForOp(op, heads)
    net.op.extend(ops)
    return net.SerializeToString(), [str(name) for name in gradients if name]


@pytest.mark.parametrize("name", [n for n in DIFFERENTIABLE if n not in NO_GRADIENT_IN_CAFFE2])
def test_we_run_the_gradient_operators_of_caffe2(name, caffe2):
    rng = np.random.default_rng(0)
    for case, op, feeds in nodes(name, [0]):
        if case.caffe2 != "all" or case.inputs[0].dtype.kind != "f":
            continue
        args = {**op.args, "grad_on_w": 1} if name == "WeightedSum" else op.args
        op = op._replace(outputs=("y", *op.outputs[1:]), args=args)
        forward = graph_to_proto(Graph("test", (op,)))
        net, fetch = caffe2(caffe2_gradient_net, forward.SerializeToString(), "y_grad")
        shape = evaluate([op], feeds)["y"].shape
        feeds = {**feeds, "y_grad": np.asarray(rng.normal(size=shape), "float32")}
        expected = caffe2(run_in_caffe2, [net], feeds, fetch)
        got = evaluate(graph_from_proto(type(forward).FromString(net)).ops, feeds)
        for blob in fetch:
            np.testing.assert_allclose(got[blob], expected[blob], 1e-3, 1e-4, err_msg=str(op.args))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_half_precision_stays_half_and_close(name):
    for _, op, feeds in nodes(name, [0]):
        floats = [blob for blob, value in feeds.items() if value.dtype.kind == "f"]
        halves = {**feeds, **{blob: feeds[blob].astype("float16") for blob in floats}}
        singles = {**feeds, **{blob: halves[blob].astype("float32") for blob in floats}}
        ops, gradients = with_gradients(op, halves)
        got, expected = evaluate(ops, halves), evaluate(with_gradients(op, singles)[0], singles)
        for blob in [op.outputs[0], *gradients.values()] if floats else []:
            assert got[blob].dtype == "float16"
            np.testing.assert_allclose(got[blob], expected[blob], 2e-2, 2e-2)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_empty_batch_has_empty_gradients(name):
    _, op, feeds = next(nodes(name, [0]))
    shape = max((value.shape for value in feeds.values()), key=len)
    feeds = {blob: x[:0] if x.shape == shape else x for blob, x in feeds.items()}
    ops, gradients = with_gradients(op, feeds)
    blobs = evaluate(ops, feeds)
    assert gradients
    for blob, gradient in gradients.items():
        assert blobs[gradient].shape == feeds[blob].shape
        assert not blobs[gradient].any()


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("kind", "inputs", "args", "message"),
    [
        ("Add", [ones(2, 3), ones(2)], {}, "do not broadcast"),
        ("Add", [ones(2), ones(2, dtype="int32")], {}, "add a Cast"),
        ("Mul", [ones(2, 3), ones(2)], {"broadcast": 1}, "must match the last axes"),
        ("Mul", [ones(3), ones(2, 3)], {"broadcast": 1}, "must match the last axes"),
        ("Mul", [ones(2, 3), ones(3)], {"broadcast": 1, "axis": 2}, "axes from 2 on"),
        ("Sub", [ones(2, 3), ones(3)], {"broadcast": 1, "axis_str": "Q"}, "no letter"),
        ("Div", [ones(2, dtype="int32"), np.zeros(2, "int32")], {}, "holds a zero"),
        ("Pow", [ones(2)], {}, "'exponent' or a second input"),
        ("Sum", [ones(2), ones(1)], {}, "must be equal"),
        ("WeightedSum", [ones(2), ones(2)], {}, "one number"),
        ("WeightedSum", [ones(2), ones(1), ones(2)], {}, "pairs"),
        ("Clip", [ones(2)], {"min": 1.0, "max": 0.0}, "must not exceed"),
        ("Where", [ones(2), ones(2), ones(2)], {}, "must be bool"),
        ("Exp", [ones(2, dtype="int32")], {}, "floating-point"),
        ("Mod", [ones(2, dtype="int32")], {"divisor": 0}, "must not be 0"),
        ("PRelu", [ones(2, 3), ones(2)], {}, "channels and slopes"),
        ("ReduceSum", [ones(2)], {"axes": [1]}, "out of range"),
        ("ReduceBackSum", [ones(1, 3), np.array([4])], {}, "length 4 is outside"),
        ("ReduceBackSum", [ones(2, 3), np.array([1])], {}, "lengths and results"),
        ("ReduceFrontMax", [ones(2)], {"num_reduce_dim": 2}, "out of range"),
        ("RowwiseMax", [ones(2, 3)], {}, "3 axes"),
        ("ArgMax", [ones(2, 0)], {}, "must not be empty"),
    ],
)
def test_mistakes_are_refused(kind, inputs, args, message):
    feeds = {f"x{i}": value for i, value in enumerate(inputs)}
    with pytest.raises(ParamregError, match=message):
        evaluate([Op(kind, tuple(feeds), ("y",), args)], feeds)
