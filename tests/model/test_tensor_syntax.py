import operator
import pickle
import random

import numpy as np
import pytest

import paramreg as pr
from paramreg import layers, optim
from tests.layers.test_language import in_module, in_onnx
from tests.support.peers import run_in_caffe2

X = np.arange(60, dtype="f").reshape(3, 4, 5)


def start(shape=X.shape, dtype="float32"):
    model = pr.ModelHelper("m")
    return model, model.input("x", shape, dtype)


def value(model, blob, **feeds):
    return pr.Workspace(model).run(model.net, {"x": X} | feeds, blob)[blob]


def drawn_index(rng):
    def bound():
        return rng.choice([None, None, *range(-6, 7)])

    def item():
        window = slice(bound(), bound(), rng.choice([None, None, 1, 2, -1, -3]))
        return rng.choice([window, window, slice(None), rng.randrange(-3, 3)])

    items = [item() for _ in range(rng.randint(0, 3))]
    for extra in rng.sample([None, None, ...], rng.randint(0, 2)):
        items.insert(rng.randint(0, len(items)), extra)
    return tuple(items)


@pytest.mark.parametrize("shape", [X.shape, (None,) * 3])
def test_indices_and_their_gradients_are_numpys(shape):
    rng = random.Random(0)
    for index in (drawn_index(rng) for _ in range(200)):
        model, x = start(shape)
        y, expected = x[index], np.zeros_like(X)
        assert y.shape == X[index].shape or None in shape, index
        np.testing.assert_array_equal(value(model, y), X[index], str(index), strict=True)
        expected[index] = 2 * X[index]
        slope = model.add_gradients(model.net.SumSqrElements(y), wrt=x)[x]
        np.testing.assert_array_equal(value(model, slope), expected, str(index))


@pytest.mark.parametrize("export", [in_onnx, in_module])
def test_indices_export(export, tmp_path):
    (model, x), rng = start((None, 4, None)), random.Random(1)
    indices = [drawn_index(rng) for _ in range(40)]
    outputs = [model.net.Copy(x[index]) for index in indices]
    for index, got in zip(indices, export(model, outputs, tmp_path)({x: X}, outputs).values()):
        np.testing.assert_array_equal(got, X[index], str(index), strict=True)


def test_real_caffe2_runs_the_syntax(caffe2):
    def results(x):
        return [x[1:, -1, :40], x[..., None, ::-2], x[:, [2, -1]], x.T, (x > 3) & ~(x >= 9)]

    model, x = start((None, 4, 5))
    names = [blob.name for blob in results(x)]
    got = caffe2(run_in_caffe2, [model.net.to_proto().SerializeToString()], {"x": X}, names)
    for name, expected in zip(names, results(X)):
        np.testing.assert_array_equal(got[name], expected, strict=True)
        np.testing.assert_array_equal(value(model, name), expected, strict=True)


def test_ids_look_up():
    (model, x), rows = start(), np.array([[2, -1], [0, 0]])
    ids = model.input("ids", (None, 2), "int32")
    for blob, expected in [(x[ids], X[rows]), (x[:, ids, 1:], X[:, rows, 1:]), (x[rows], X[rows])]:
        np.testing.assert_array_equal(value(model, blob, ids=rows), expected)


def test_a_transposed_alias_follows_its_tie():
    model, x = start((None, 5))
    with pr.ParameterSharing({"b": "a"}):
        a, b = (model.create_param(name, (2, 5)) for name in "ab")
    y, ws = x @ a.T + x @ b[:, :].T, pr.Workspace(model)
    model.untie("b")
    ws["b"] = np.zeros((2, 5))
    np.testing.assert_allclose(ws.run(model.net, {x: X[0]}, y)[y], X[0] @ ws["a"].T, 1e-5)


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_comparisons_with_numbers(compare, dtype):
    (model, x), data = start(dtype=dtype), X.astype(dtype)
    for other in (7, 7.5, np.float32(7), np.int64(7), np.arange(5) * 9):
        np.testing.assert_array_equal(value(model, compare(x, other), x=data), compare(X, other))
        np.testing.assert_array_equal(value(model, compare(other, x), x=data), compare(other, X))


def test_a_comparison_is_a_blob_like_any_other(tmp_path):
    model, x = start((None, 4, 5))
    mask = x[..., 0] > 9
    y = layers.multi_head_attention(model, x, "a", 1, mask=mask)
    loss = model.net.SumElements(model.net.Where([mask, y[..., 0], y[..., 1]]))
    model.outputs = [mask]
    found = pr.Workspace(model).run(optim.SGD().minimize(model, loss), {x: X}, [mask])
    assert found[mask].sum() == 10 and pickle.loads(pickle.dumps(mask)) == mask
    pr.save_nets(tmp_path, model, outputs=mask)


def test_a_reference_is_still_a_string():
    model, x = start()
    y = model.input("other", ())
    assert (y[0], y[1:3], y[np.int64(-1)], y[::-1]) == ("o", "th", "r", "rehto")
    assert sorted([x, "p", y]) == ["other", "p", "x"] and x >= "x" and x != 0 and {x: 1}["x"]
    assert not model.net.ops


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("x[0, 4]", "index 4 is outside 'x'"),
        ("x[0, 0, 0, 0]", "too many"),
        ("x[1:, ::0]", "no step of 0"),
        ("x[:, :x]", "takes integers"),
        ("x[:, 1.0]", "Cannot index"),
        ("x[:, True]", "Cannot index"),
        ("x['name']", "Cannot index"),
        ("x[[0], [1]]", "one array"),
        ("x[..., 0, ...]", "one '...'"),
    ],
)
def test_a_bad_index_adds_nothing(mistake, message):
    model, x = start()
    with pytest.raises(pr.ShapeError, match=message):
        eval(mistake, {"x": x})
    assert not model.net.ops


@pytest.mark.parametrize("mistake", ["0 < x < 1", "max(x, 0)", "1 if ~(x > 0) else 2"])
def test_a_comparison_is_not_taken_for_true(mistake):
    with pytest.raises(pr.ParamregError, match="no value until the net runs"):
        eval(mistake, {"x": start()[1]})
