"""Softmax and losses at the edges; they and the normalizations in half precision and on no data."""

import numpy as np
import pytest

from paramreg.errors import ParamregError
from paramreg.graph import Op, TensorType
from paramreg.ops import OPERATORS
from paramreg.passes.gradients import Request, differentiate
from tests.support.operators import evaluate, nodes, with_examples

MODULES = {"affine", "batch_norm", "local_response", "normalization", "norms"}
MODULES |= {"cross_entropy", "distances", "logistic", "losses", "softmax"}
FAMILY = [
    name
    for name in with_examples()
    if OPERATORS[name].__module__.split(".")[-1] in MODULES and name != "Accuracy"
]


def floats(values):
    return np.array(values, "float32")


def run(kind, *inputs, **args):
    """The operator's loss or only output."""
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    outputs = ("p", "y") if kind == "SoftmaxWithLoss" else ("y",)
    return evaluate([Op(kind, tuple(feeds), outputs, args)], feeds)["y"]


def value_and_gradients(op, feeds):
    types = {name: TensorType.of(value) for name, value in feeds.items()}
    y = op.outputs[1 if op.type == "SoftmaxWithLoss" else 0]
    wrt = [name for name, value in feeds.items() if value.dtype.kind == "f"]
    result = differentiate([op], Request([(y, None)], wrt, types))
    blobs = evaluate([*result.forward, *result.backward], feeds)
    return [blobs[name] for name in (y, *result.gradients.values())]


def cast(feeds, dtype):
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in feeds.items()}


@pytest.mark.parametrize("name", [*FAMILY, "Dropout"])
def test_half_precision_follows_single(name):
    for _, op, feeds in nodes(name, [0]):
        half = cast(feeds, "float16")
        expected = value_and_gradients(op, cast(half, "float32"))
        for got, wide in zip(value_and_gradients(op, half)[:2], expected):
            assert got.dtype == "float16"
            np.testing.assert_allclose(got, wide, 2e-2, 2e-2)


@pytest.mark.parametrize("name", [*FAMILY, "Dropout"])
def test_an_empty_batch_gives_zeros(name):
    _, op, feeds = next(example for example in nodes(name) if example[2]["x0"].ndim)
    for position, blob in enumerate(op.inputs):
        if OPERATORS[name].role(position) in ("", "index"):
            feeds[blob] = np.zeros((0, *feeds[blob].shape[1:]), feeds[blob].dtype)
    assert not any(result.any() for result in value_and_gradients(op, feeds))


@pytest.mark.parametrize("offset", [-1e4, -95, -20, 0, 55, 95, 1e4])
def test_softmax_ignores_each_rows_offset(offset):
    x = floats([[0, 1, -np.inf, -20]] * 2) + floats([[0], [offset]])
    powers = np.exp([0, 1, -np.inf, -20])
    np.testing.assert_allclose(run("Softmax", x), [powers / powers.sum()] * 2, 1e-5)


def test_losses_are_exact_where_probabilities_underflow():
    logits = floats([[0, 500, -np.inf]])
    assert run("SoftmaxWithLoss", logits, [0]) == 500
    assert run("SoftmaxWithLoss", logits, floats([[0.5, 0.5, 0]]), label_prob=1) == 250
    losses = run("SigmoidCrossEntropyWithLogits", floats([[500], [-500]]), floats([[0], [0]]))
    assert losses.tolist() == [500, 0]


def test_zero_weights_give_no_loss_and_no_gradient():
    feeds = {"x": floats([[1, 2]]), "labels": np.array([0]), "w": floats([0])}
    op = Op("SoftmaxWithLoss", tuple(feeds), ("p", "loss"))
    loss, dx, dw = value_and_gradients(op, feeds)
    assert loss == 0 and not dx.any() and np.isfinite(dw).all()


@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "LabelCrossEntropy", "Accuracy"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 3], "the label 3 is out of range: 3 classes allow 0 to 2"),
        ([-1, 0], "the label -1 is out of range"),
        ([0, 1, 2], "are 2 and 3"),
        ([0.0, 1.0], "must hold integers"),
    ],
)
def test_bad_labels_are_refused(kind, labels, message):
    with pytest.raises(ParamregError, match=message):
        run(kind, np.ones((2, 3), "float32"), labels)


@pytest.mark.parametrize(("labels", "message"), [([1, 1], "sum to 1, not 2"), ([2, -1], "not -1")])
def test_soft_labels_must_be_a_distribution(labels, message):
    with pytest.raises(ParamregError, match=message):
        run("SoftmaxWithLoss", floats([[0, 0]]), floats([labels]), label_prob=1)


def test_scores_that_are_not_numbers_are_not_accurate():
    assert run("Accuracy", floats([[np.nan, np.nan], [1, 0]]), [0, 0]) == 0.5


def test_cross_entropy_takes_probabilities_as_labels():
    with pytest.raises(ParamregError, match="from 0 to 1, not 3"):
        run("CrossEntropy", floats([[0.5, 0.5]]), floats([[0, 3]]))
