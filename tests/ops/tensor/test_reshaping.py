"""Casts and operators on shapes: free dimensions, views, refusals and partial gradients."""

import numpy as np
import pytest

from paramreg.arrays import FLOAT32
from paramreg.errors import ParamregError
from paramreg.graph import Op, TensorType
from paramreg.passes.gradients import Request, differentiate
from paramreg.passes.shapes import infer_op
from tests.support.operators import evaluate

X = np.arange(24, dtype="float32").reshape(2, 3, 4)


def run(kind, *inputs, outputs=1, **args):
    feeds = {f"x{i}": np.asarray(value) for i, value in enumerate(inputs)}
    op = Op(kind, tuple(feeds), tuple(f"y{i}" for i in range(outputs)), args)
    return evaluate([op], feeds)["y0"]


def gradients(op, feeds, head):
    """The gradients of `feeds`, given that of the first output, with no shape known."""
    result = differentiate([op], Request([(op.outputs[0], "head")], list(feeds)))
    blobs = evaluate([*result.forward, *result.backward], {**feeds, "head": head})
    return {name: blobs[blob] for name, blob in result.gradients.items()}


@pytest.mark.parametrize(
    ("wish", "expected"),
    [
        ((0, -1), (None, 12)),
        ((-1, 12), (None, 12)),
        ((0, 0, -1, 2), (None, 3, 2, 2)),
        ((5, 12), (5, 12)),
    ],
)
def test_reshape_keeps_known_sizes_beside_a_free_batch(wish, expected):
    op = Op("Reshape", ("x",), ("y",), {"shape": wish})
    assert infer_op(op, (TensorType((None, 3, 4), FLOAT32),))[0].shape == expected


@pytest.mark.parametrize("wish", [(0, -1), (-1, 12), (0, 12)])
def test_reshape_keeps_the_width_of_an_empty_batch(wish):
    assert run("Reshape", X[:0], shape=wish).shape == (0, 12)


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        ("Copy", {}),
        ("CopyCPUToGPU", {}),
        ("Cast", {"to": "float"}),
        ("Reshape", {"shape": (0, -1)}),
        ("Flatten", {}),
        ("Transpose", {}),
        ("ExpandDims", {"dims": (1,)}),
        ("Split", {"outputs": 3}),
        ("Slice", {"starts": (1,), "ends": (2,)}),
    ],
)
def test_results_are_views(kind, args):
    assert np.shares_memory(run(kind, X, **args), X)


@pytest.mark.parametrize(
    ("kind", "inputs", "args", "message"),
    [
        ("Cast", [X], {"to": "string"}, "cannot cast to strings"),
        ("HalfToFloat", [X], {}, "must be float16, not float32"),
        ("Reshape", [X], {}, "either the argument 'shape'"),
        ("Reshape", [X], {"shape": (5, -1)}, r"cannot reshape \(2, 3, 4\) to \(5, -1\)"),
        ("Reshape", [X], {"shape": (-1, -1)}, "one -1"),
        ("Reshape", [X, [0, 5]], {}, "cannot reshape"),
        ("ResizeLike", [X, X[0]], {}, "are 24 and 12"),
        ("Squeeze", [X], {"dims": (1,)}, "size 1, not 3"),
        ("ExpandDims", [X], {"dims": (4,)}, "below 4"),
        ("PrependDim", [X], {"dim_size": 3}, "divide the first size, 2"),
        ("Transpose", [X], {"axes": (0, 0, 1)}, "each axis once"),
        ("Transpose", [X], {"axes": (1, 0)}, "all 3 axes"),
        ("Expand", [X, [5]], {}, "do not broadcast"),
        ("Tile", [X, [2**60]], {}, "memory limit"),
        ("Tile", [X, [0]], {}, "must be positive"),
        ("Concat", [X, X[:1]], {}, "sizes of axis 0 must be equal, but are 2 and 1"),
        ("Concat", [X, X[0]], {}, "numbers of axes"),
        ("Split", [X], {"outputs": 2}, "3 entries into 2 equal parts"),
        ("Split", [X, [1, 1]], {"outputs": 2}, "must add up to 3"),
        ("Split", [X], {"outputs": 2, "split": (4, -1)}, "must not be negative"),
        ("Slice", [X], {"starts": (2,), "ends": (1,)}, "from 2 to 1"),
        ("Slice", [X, [-9], [1]], {}, "from -9 to 1"),
    ],
)
def test_refusals_give_the_cause(kind, inputs, args, message):
    with pytest.raises(ParamregError, match=message):
        run(kind, *inputs, **args)


def test_slice_cuts_several_axes_at_once():
    got = run("Slice", X, starts=(1, 0, -3), ends=(2, -2, -1))
    np.testing.assert_array_equal(got, X[1:, :2, 2:])


def test_split_gives_zeros_for_outputs_without_a_gradient():
    op = Op("Split", ("x",), ("a", "b"), {"split": (1, 2)})
    got = gradients(op, {"x": X}, X[:, :1])["x"]
    np.testing.assert_array_equal(got, X * np.array([[1], [0], [0]]))


def test_concat_has_a_gradient_without_its_second_output():
    got = gradients(Op("Concat", ("a", "b"), ("y",)), {"a": X[:, :1], "b": X[:, 1:]}, -X)
    np.testing.assert_array_equal(got["a"], -X[:, :1])
    np.testing.assert_array_equal(got["b"], -X[:, 1:])


def test_cast_gradient_is_float32_when_the_source_is_unknown():
    op = Op("Cast", ("x",), ("y",), {"to": "float64"})
    assert gradients(op, {"x": X}, X.astype("float64"))["x"].dtype == FLOAT32
