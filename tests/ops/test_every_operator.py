"""What holds for every operator, on its own examples."""

import itertools

import numpy as np
import pytest

from paramreg.arrays import FLOAT32
from paramreg.errors import ParamregError
from paramreg.graph import Graph, TensorType, Versions
from paramreg.ops import OPERATORS, Operator
from paramreg.passes.gradients import Request, blobs_of, differentiate
from paramreg.passes.shapes import infer_blobs, infer_op
from paramreg.proto.convert import graph_from_proto, graph_to_proto
from tests.support.operators import defined_in_paramreg, dense, evaluate, nodes, with_examples
from tests.support.peers import run_in_caffe2

TESTED = with_examples()
DIFFERENTIABLE = [name for name in TESTED if OPERATORS[name].gradient is not Operator.gradient]
SECOND_ORDER_FAMILIES = (
    "linear",
    "conv",
    "arithmetic",
    "functions",
    "activations",
    "reductions",
    "sums",
    "rectifiers",
    "comparisons",
    "ranking",
)


def types_of(feeds):
    return {name: TensorType.of(value) for name, value in feeds.items()}


def serialized(ops):
    return graph_to_proto(Graph("test", tuple(ops))).SerializeToString()


def assert_close(got, expected, op, tolerance=1e-4):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (op, op.args)
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=f"{op} {op.args}")
    else:
        np.testing.assert_array_equal(got, expected, err_msg=f"{op} {op.args}")


def test_every_operator_is_described():
    assert [name for name in defined_in_paramreg() if not OPERATORS[name].summary()] == []


@pytest.mark.parametrize("name", [name for name in TESTED if OPERATORS[name].in_caffe2])
def test_values_match_caffe2(name, caffe2):
    compared = 0
    for case, op, feeds in nodes(name, range(6)):
        if case.caffe2 != "nothing":
            op = op._replace(seed=7)
            expected = caffe2(run_in_caffe2, [serialized([op])], feeds, op.outputs)
            got = evaluate([op], feeds)
            for output in op.outputs:
                if isinstance(expected[output], np.ndarray):  # Caffe2 leaves some unset.
                    assert_close(got[output], expected[output], op)
                    compared += 1
    if not compared:
        pytest.skip("its values are random or Caffe2's are wrong; its family's tests cover them")


@pytest.mark.parametrize("name", TESTED)
def test_shape_rule_holds_with_free_dimensions(name):
    for _, op, feeds in nodes(name):
        actual = types_of(evaluate([op], feeds))
        given = list(types_of(feeds).values())
        variants = [[TensorType((None,) * len(t.shape), t.dtype) for t in given]]
        variants.append([TensorType(None, t.dtype) for t in given])
        for i, (shape, dtype) in enumerate(given):
            for axis in range(len(shape)):
                freed = TensorType((*shape[:axis], None, *shape[axis + 1 :]), dtype)
                variants.append([*given[:i], freed, *given[i + 1 :]])
        for inputs in variants:
            for output, kind in zip(op.outputs, infer_op(op, tuple(inputs))):
                assert kind.admits(actual[output]), (op, inputs)


@pytest.mark.parametrize("name", TESTED)
def test_strides_and_serialization_change_nothing(name):
    for _, op, feeds in nodes(name):
        expected = evaluate([op], feeds)
        reread = graph_from_proto(graph_to_proto(Graph("test", (op,)))).ops
        got = evaluate(reread, {k: np.array(value, order="F") for k, value in feeds.items()})
        for output in op.outputs:
            assert_close(got[output], expected[output], op, 1e-5)


def backward(ops, feeds, outputs, seed, typed=True):
    """`ops` and their gradient operators, under random head gradients that join the feeds."""
    rng = np.random.default_rng(seed)
    values = evaluate(ops, feeds)
    heads = {
        f"head{seed}_{y}": np.asarray(rng.normal(size=values[y].shape), values[y].dtype)
        for y in outputs
    }
    feeds = {**feeds, **heads}
    wrt = [x for x in Versions(ops).external if feeds[x].dtype.kind == "f"]
    types = types_of(feeds) if typed else {}
    result = differentiate(ops, Request(list(zip(outputs, heads)), wrt, types, reserved=feeds))
    return [*result.forward, *result.backward], feeds, dict(zip(outputs, heads)), result.gradients


def check_finite_differences(ops, feeds, outputs, seed):
    every, feeds, heads, gradients = backward(ops, feeds, outputs, seed)
    blobs = evaluate(every, feeds)
    rng = np.random.default_rng(seed)

    def loss(changed):
        values = evaluate(ops, {**feeds, **changed})
        return sum(float((values[y] * feeds[head]).sum()) for y, head in heads.items())

    for x in Versions(ops).external:
        if feeds[x].dtype.kind == "f" and x not in constants(ops):
            step = 1e-6 * rng.normal(size=feeds[x].shape)
            measured = (loss({x: feeds[x] + step}) - loss({x: feeds[x] - step})) / 2e-6
            claimed = (dense(gradients.get(x), blobs, feeds[x]) * step).sum() / 1e-6
            assert claimed == pytest.approx(measured, rel=1e-4, abs=1e-5), (ops[0], ops[0].args, x)
    return every, feeds, gradients


def constants(ops):
    """Inputs that no gradient is defined for: running statistics and boxes."""
    return {
        blob
        for op in ops
        for position, blob in enumerate(op.inputs)
        if OPERATORS[op.type].role(position) in ("computed", "boxes")
    }


def differentiable_outputs(op, feeds):
    slots = OPERATORS[op.type].signature()[1]
    values = evaluate([op], feeds)
    return [
        y
        for y, slot in zip(op.outputs, itertools.chain(slots, itertools.repeat(slots[-1])))
        if values[y].dtype.kind == "f" and slot.mark != "~" and slot.role != "computed"
    ]


def in_double(name, seeds):
    for _, op, feeds in nodes(name, seeds):
        feeds = {k: v.astype("float64") if v.dtype == FLOAT32 else v for k, v in feeds.items()}
        try:
            types = infer_blobs([op], types_of(feeds))
        except ParamregError:  # It takes float32 alone; its family's tests cover it.
            continue
        outputs = differentiable_outputs(op, feeds)
        if outputs and all(types[y].dtype == "float64" for y in outputs):
            yield op, feeds, outputs


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if any(in_double(name, [0]))])
def test_gradients_match_finite_differences(name):
    second_order = OPERATORS[name].__module__.split(".")[-1] in SECOND_ORDER_FAMILIES
    for op, feeds, outputs in in_double(name, range(3)):
        every, fed, gradients = check_finite_differences([op], feeds, outputs, 1)
        results = [gradient for gradient in gradients.values() if isinstance(gradient, str)]
        try:
            check_finite_differences(every, fed, results, 2)
        except ParamregError as error:
            assert not second_order and "has no gradient" in str(error)

        for a, b in itertools.combinations(op.inputs, 2):
            alike = TensorType.of(feeds[a]) == TensorType.of(feeds[b])
            if alike and feeds[a].dtype.kind == "f" and not constants([op]) & {a, b}:
                twice = op.renamed({a: b})
                if all(np.isfinite(v).all() for v in evaluate([twice], feeds).values()):
                    check_finite_differences([twice], feeds, outputs, 3)


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if OPERATORS[name].in_caffe2])
@pytest.mark.parametrize("typed", [True, False], ids=["shapes known", "shapes unknown"])
def test_caffe2_runs_our_gradient_operators(name, typed, caffe2):
    compared = 0
    for case, op, feeds in nodes(name):
        outputs = differentiable_outputs(op, feeds)
        if case.caffe2 == "all" and outputs:
            every, feeds, _, gradients = backward([op], feeds, outputs, 1, typed)
            fetch = [blob for gradient in gradients.values() for blob in blobs_of(gradient)]
            expected = caffe2(run_in_caffe2, [serialized(every)], feeds, fetch)
            got = evaluate(every, feeds)
            for blob in fetch:
                assert_close(got[blob], expected[blob], op, 5e-4)
                compared += 1
    if not compared:
        pytest.skip("Caffe2 cannot confirm its gradient; finite differences do")
