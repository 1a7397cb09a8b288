"""Compiled loops against their numpy twins, and each operator's `record` against its `run`."""

import numpy as np
import pytest

from paramreg import kernels
from paramreg.graph import TensorType
from paramreg.ops import OPERATORS, Operator, bind
from paramreg.passes.gradients import Request, differentiate
from tests.support.models import assert_close
from tests.support.operators import evaluate, nodes, with_examples
from tests.support.single import call

pytest.importorskip("numba")
if not kernels.available():
    pytest.skip("compiled loops are off", allow_module_level=True)
from paramreg.kernels import formulas, machine, pool, tiles, updates


@pytest.fixture
def twins(monkeypatch):
    """Calls an operator compiled and then in numpy, and compares."""
    jobs, board = [], pool.board
    monkeypatch.setattr(pool, "board", lambda: jobs.append(1) or board())

    def compare(kind, *inputs, tolerance=0, **args):
        jobs.clear()
        found = call(kind, *inputs, **args)
        assert jobs
        jobs.clear()
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "available", lambda: False)
            expected = call(kind, *inputs, **args)
        assert not jobs
        for pair in zip(found, expected) if "outputs" in args else [(found, expected)]:
            assert_close(*pair, tolerance, tolerance)
        return found

    return compare


def whole(rng, *shape):
    """Floats whose sums are exact, and which often tie."""
    return rng.integers(-4, 5, shape).astype("f")


@pytest.mark.parametrize("seed", range(45))
def test_max_pooling(twins, seed):
    rng, order = np.random.default_rng(seed), [(0, 1, 2, 3), (1, 2, 3, 0), (0, 2, 3, 1)][seed % 3]
    x = whole(rng, rng.choice([1, 9]), 37, *rng.integers(30, 36, 2))
    x.flat[rng.integers(0, x.size, 30)] = [np.nan, np.inf, -np.inf] * 10
    x = x.transpose(order).copy().transpose(np.argsort(order))
    sizes, strides = rng.integers(1, 5, (2, 2)).tolist()
    args = {"kernels": sizes, "strides": strides, "legacy_pad": int(rng.choice([0, 0, 1, 2, 3]))}
    if args["legacy_pad"] in (0, 3):
        args["pads"] = rng.integers(0, sizes * 2).tolist()
    if seed % 2:
        x, args["order"] = np.moveaxis(x, 1, -1), "NHWC"
    y = twins("MaxPool", x, **args)
    twins("MaxPoolGradient", x, y, whole(rng, *y.shape), **args)


def test_the_gradient_of_global_max_pooling(twins):
    x = whole(np.random.default_rng(0), 4, 50, 13, 14)
    y = x.max((2, 3), keepdims=True)
    twins("MaxPoolGradient", x, y, y + 1, global_pooling=1)


def recorded(record, *inputs):
    def run(tape):
        outputs = record(tape, *tape.inputs)
        return outputs if type(outputs) is tuple else (outputs,)

    return kernels.record(inputs, run)


def replayed(record, *inputs):
    return recorded(record, *inputs).run(inputs)


def every_magnitude():
    """Floats from all over the range, NaNs included, and densely where the functions bend."""
    bits = np.arange(0, 1 << 32, 8191).astype(np.uint32).view("f")
    return np.concatenate([bits, np.linspace(-110, 110, 1 << 17), [np.inf, -np.inf]], dtype="f")


@pytest.mark.parametrize(
    ("formula", "exact"), [("tanh", np.tanh), ("sigmoid", lambda x: 1 / (1 + np.exp(-x)))]
)
@np.errstate(all="ignore")
def test_activations_are_accurate_everywhere(formula, exact):
    x = every_magnitude()
    (y,) = replayed(lambda tape, x: tape.apply(formula, x), x)
    np.testing.assert_allclose(y, exact(x.astype(float)), 4e-7, np.finfo("f").tiny)


@np.errstate(all="ignore")
def test_exp_is_accurate_everywhere():
    import numba

    exp, x = formulas.exp, every_magnitude()
    y = numba.njit(lambda x: np.array([exp(value) for value in x]))(x)
    assert_close(y, np.exp(x.astype(float)).astype("f"), 2.5e-7, 2e-45)


@pytest.mark.parametrize("offset", [0, 1e6, -1e6])
@pytest.mark.parametrize("classes", [1, 3, 100])
def test_the_softmax_loss_is_accurate_for_logits_far_from_zero(offset, classes):
    rng = np.random.default_rng(0)
    x, labels = (rng.normal(size=(90, classes)) + offset).astype("f"), rng.integers(0, classes, 90)
    x[np.arange(90), labels - 1] -= np.inf if classes > 1 else 0  # A masked class.
    p, loss = replayed(lambda tape, *inputs: tape.softmax_loss(*inputs, 0.5), x, labels)
    powers = np.exp(x.astype(float) - offset)
    expected = powers / powers.sum(1, keepdims=True)
    np.testing.assert_allclose(p, expected, 1e-5)
    np.testing.assert_allclose(loss, -0.5 * np.log(expected[np.arange(90), labels]).sum(), 1e-5)


@pytest.mark.parametrize("width", [1, 37])
@pytest.mark.parametrize(
    ("kind", "outputs", "args"),
    [
        ("Adagrad", 2, {"decay": 0.9, "weight_decay": 0.1}),
        ("SparseAdagrad", 2, {"weight_decay": 0.1}),
        ("RowWiseSparseAdagrad", 2, {}),
        ("Adam", 3, {}),
        ("SparseAdam", 3, {}),
        ("AdamUpdate", 3, {}),
        ("MomentumSGDUpdate", 3, {"momentum": 0.9}),
        ("MomentumSGDUpdate", 3, {"momentum": 0.9, "nesterov": 1}),
    ],
)
def test_updates_take_repeated_ids_in_order(twins, kind, outputs, args, width):
    rng, rows = np.random.default_rng(0), 40_000 // width
    given = {"indices": rng.integers(0, rows // 9, rows, "i"), "lr": np.float32([0.1])}
    given["iter"] = given["step"] = np.array([3])
    given["grad"] = rng.normal(size=(width, rows)).astype("f").T
    if kind.startswith("RowWise"):
        given["moment"] = rng.random(rows, "f")
    labels = [slot.label for slot in OPERATORS[kind].signature()[0] if not slot.mark]
    inputs = [given.get(label, rng.random((rows, width), "f") + 0.1) for label in labels]
    twins(kind, *inputs, outputs=outputs, tolerance=1e-5, **args)


@pytest.mark.parametrize("width", [1, 37])
def test_bags_and_segments(twins, width):
    rng = np.random.default_rng(0)
    lengths = np.int32([0, *rng.integers(0, 9, 10_000 // width), 0])
    ids, segments = rng.integers(0, 50, (2, lengths.sum()))
    table, rows = (whole(rng, size, width) for size in (50, len(ids)))
    weights = whole(rng, len(ids))[::-1]
    for kind in ("Sum", "Mean"):
        twins(f"SparseLengths{kind}", table, ids.astype("i"), lengths)
        twins(f"Lengths{kind}", rows, lengths)
    twins("SparseLengthsWeightedSum", table, weights, ids, lengths)
    twins("UnsortedSegmentSum", rows[::-1], 2 * segments, num_segments=120)
    expected = np.zeros((50, width))
    np.add.at(expected, segments, table[ids])
    np.testing.assert_array_equal(twins("SparseUnsortedSegmentSum", table, ids, segments), expected)


#: They inherit `record`, but decline all their examples.
NEVER = {"BatchGather", "Div"}


def is_recorded(name):
    definition = OPERATORS[name]
    return definition.record is not Operator.record and getattr(definition, "formula", True)


def with_gradients(name):
    """The nodes of an operator's examples and of their gradients, each with all blobs."""
    for _, op, feeds in nodes(name, range(6)):
        feeds = {k: v.astype("f") if v.dtype.kind == "f" else v for k, v in feeds.items()}
        types = {blob: TensorType((None,) * x.ndim, x.dtype) for blob, x in feeds.items()}
        ops, blobs = [op], evaluate([op], feeds)
        y = op.outputs[name == "SoftmaxWithLoss"]
        if blobs[y].dtype == "f" and not OPERATORS[name].stops_gradient:
            feeds["dy"] = np.asarray(np.random.default_rng(0).normal(size=blobs[y].shape), "f")
            wrt = [blob for blob, kind in types.items() if kind.dtype == "f"]
            result = differentiate(ops, Request([(y, "dy")], wrt, types))
            ops = [*result.forward, *result.backward]
            blobs = evaluate(ops, feeds)
        yield from ((op, blobs) for op in ops if is_recorded(op.type))


@pytest.mark.parametrize("name", sorted(set(filter(is_recorded, with_examples())) - NEVER))
def test_record_does_what_run_does(name):
    if name.startswith(("FC", "MatMul")) and not tiles.SUIT_PROCESSOR:
        pytest.skip("compiled products are off")
    compared = set()
    for op, blobs in with_gradients(name):
        operator, inputs = bind(op), [blobs[blob] for blob in op.inputs]
        if not operator.records(*map(TensorType.of, inputs)):
            continue
        if not (replay := recorded(operator.record, *inputs)):
            continue
        if (outputs := replay.run(inputs)) is None:
            assert op.type == "Gather" and inputs[1].min() < 0
            continue
        for blob, found in zip(op.outputs, outputs):
            assert_close(found, blobs[blob], 1e-5, 1e-6, err_msg=str(op))
        compared.add(op.type)
    assert name in compared
    assert f"{name}Gradient" in compared or f"{name}Gradient" not in OPERATORS


def test_the_walks_of_two_rules_have_different_names(monkeypatch):
    """Else, if separate processes cached them, a third could link both to the first one's code."""
    monkeypatch.setattr(machine, "kernel", lambda function: function.__qualname__)
    assert updates.loop.__wrapped__("momentum") != updates.loop.__wrapped__("momentum_steps")


def test_a_huge_window_takes_only_the_time_of_its_input(twins):
    x, args = whole(np.random.default_rng(0), 40, 100, 3, 3), {"kernel": 1 << 30, "legacy_pad": 2}
    y = twins("MaxPool", x, **args)
    twins("MaxPoolGradient", x, y, y, **args)
