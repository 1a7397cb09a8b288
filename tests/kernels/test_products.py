"""Compiled products and convolutions, against float64."""

import math

import numpy as np
import pytest

from paramreg import kernels
from paramreg.ops.math.linear import product
from tests.support.single import call

pytest.importorskip("numba")
if not (kernels.multiplies(1 << 30)):
    pytest.skip("compiled products are off", allow_module_level=True)
from paramreg.kernels import convolution, products


@pytest.fixture
def multiplied(monkeypatch):
    """The keywords of each compiled product. Those of any size are compiled."""
    calls, multiply = [], products.multiply
    monkeypatch.setattr(kernels, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(kernels, "LEAST_MULTIPLICATIONS", 1)
    for module in (convolution, products):
        monkeypatch.setattr(
            module, "multiply", lambda *a, **k: calls.append(k) or multiply(*a, **k)
        )
    return calls


def strewn(rng, shape, *, repeats=True):
    """Small whole numbers, whose sums are exact, in a random layout; and the NaNs around them."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2], len(shape))
    if rng.random() < 0.4:
        order.sort()
    sizes = [1 if repeats and rng.random() < 0.1 else size for size in shape]
    outer = [sizes[axis] * abs(steps[axis]) + rng.choice([0, 0, 3]) for axis in order]
    room = np.empty(4 * math.prod(outer) + 259, np.uint8)[rng.choice([0, 0, 1]) :]
    room = room[: len(room) // 4 * 4].view("f")
    room.fill(np.nan)
    x = room[32 : 32 + math.prod(outer)].reshape(outer).transpose(order.argsort())
    x = x[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, sizes))]
    x[...] = rng.integers(-4, 5, sizes)
    return np.broadcast_to(x, shape) if repeats else x, room


def some_axes(rng, *choices):
    return (int(rng.choice(choices)),) if rng.random() < 0.7 else tuple(rng.integers(1, 9, 2))


@pytest.mark.parametrize("seed", range(150))
def test_any_layout_gives_the_exact_product_and_writes_nothing_else(seed):
    rng = np.random.default_rng(seed)
    groups = tuple(rng.integers(1, 4, rng.choice([0, 0, 1, 2])))
    rows = some_axes(rng, 1, 5, 6, 7, 50, 390)
    depths = some_axes(rng, 1, 7, 16, 33, 512, 513, 1100)
    columns = some_axes(rng, 1, 8, 15, 17, 64, 65, 150)
    (a, _), (b, _) = strewn(rng, groups + rows + depths), strewn(rng, groups + depths + columns)
    c, room = strewn(rng, groups + rows + columns, repeats=False)
    g, m, k, n = map(math.prod, (groups, rows, depths, columns))
    expected = a.reshape(g, m, k).astype(float) @ b.reshape(g, k, n).astype(float)
    by_row, by_column = (rng.integers(-9, 9, size).astype("f") for size in (g * m, n))
    options, extra = [
        ({}, 0),
        ({"row_bias": by_row}, by_row.reshape(g, m, 1)),
        ({"row_bias": by_row[:m]}, by_row[:m, None]),
        ({"column_bias": by_column}, by_column),
        ({"adds": True}, c.copy().reshape(g, m, n)),
    ][seed % 5]
    products.multiply(a, b, c, (len(groups), len(rows)), **options)
    np.testing.assert_array_equal(c.reshape(g, m, n), expected + extra)
    assert np.isnan(room).sum() == room.size - c.size


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 70), (70, 40)),
        ((40, 70), (70, 3)),
        ((2, 1, 9, 20), (3, 20, 17)),
        ((9, 20), (3, 20, 17)),
        ((3, 9, 20), (20, 17)),
    ],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_batches_broadcast_and_nan_stays_in_its_line(multiplied, left, right, is_transposed):
    rng = np.random.default_rng(0)
    a, b, bias = (rng.normal(size=shape).astype("f") for shape in (left, right, right[-1]))
    a[..., 1, 2], a[..., 2, -1], b[..., 0, -1] = np.nan, np.inf, -np.inf
    b = b.swapaxes(-1, -2).copy().swapaxes(-1, -2) if is_transposed else b
    with np.errstate(invalid="ignore"):
        expected = (a[..., None].astype(float) * b[..., None, :, :]).sum(-2) + bias
    np.testing.assert_allclose(product(a, b, bias), expected, 1e-5, 1e-5)
    assert len(multiplied) == 1


def random_convolution(rng, kind):
    """X, W and the arguments."""
    rank, group = rng.integers(1, 4), int(rng.choice([1, 1, 2, 3]))
    sizes, strides = rng.integers(1, 4, (2, rank)).tolist()
    args = {"kernels": sizes, "strides": strides, "group": group}
    if kind == "Conv":
        args["dilations"] = rng.integers(1, 3, rank).tolist()
    if rng.random() < 0.3:
        args["legacy_pad"] = int(rng.integers(1, 4 if kind == "Conv" else 3))
    else:
        args["pads"] = rng.integers(0, 3, 2 * rank).tolist()
    sizes = rng.integers(5, [40, 14, 7][rank - 1], rank)
    inner, outer = rng.choice([1, 2, 5, 16]), rng.choice([1, 3, 7])
    x = rng.integers(-3, 4, (rng.choice([1, 2, 7, 8, 9, 25]), group * inner, *sizes))
    channels = (group * outer, inner) if kind == "Conv" else (group * inner, outer)
    w = rng.integers(-3, 4, (*channels, *args["kernels"]))
    if rng.random() < 0.3:
        x, w, args["order"] = np.moveaxis(x, 1, -1).copy(), np.moveaxis(w, 1, -1).copy(), "NHWC"
    return x, w, rng.integers(-3, 4, group * outer), args


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_convolutions_and_their_gradients_are_exact_on_whole_numbers(multiplied, kind):
    for seed in range(80):
        rng = np.random.default_rng(seed)
        x, w, b, args = random_convolution(rng, kind)
        dy = rng.integers(-3, 4, call(kind, x * 1.0, w * 1.0, **args).shape)
        results = []
        for dtype in ("float64", "float32"):
            multiplied_before = len(multiplied)
            x, w, b, dy = (array.astype(dtype) for array in (x, w, b, dy))
            gradients = call(f"{kind}Gradient", x, w, dy, outputs=3, **args)
            results.append([call(kind, x, w, b, **args), *gradients])
            assert (len(multiplied) > multiplied_before) == (dtype == "float32")
        for expected, found in zip(*results):
            np.testing.assert_array_equal(found, expected, f"{seed} {args}")
    assert sum("adds" in keywords for keywords in multiplied) > 10


@pytest.mark.parametrize("seed", range(30))
def test_batch_norm_within_a_convolution_is_exact(multiplied, seed):
    rng = np.random.default_rng(seed)
    x, w, b, args = random_convolution(rng, "Conv")
    if seed % 5 == 0:  # Deeper than one block.
        x, w, args = (
            rng.integers(-3, 4, (1, 600, 9, 9)),
            rng.integers(-3, 4, (len(b), 600, 1, 1)),
            {},
        )
    y = call("Conv", x * 1.0, w * 1.0, **args)
    along = (-1,) + (1,) * (0 if "order" in args else y.ndim - 2)
    gain, mean = rng.integers(-3, 4, (2, len(b)))
    shortcut = [rng.integers(-9, 9, y.shape)] * (seed % 2)
    y = (y - mean.reshape(along)) * gain.reshape(along) / 2 + b.reshape(along) + sum(shortcut)
    inputs = (a.astype("f") for a in (x, w, gain, b, mean, np.full(len(b), 3), *shortcut))
    found = call("FusedConv", *inputs, epsilon=1, relu=seed % 3 > 0, **args)
    np.testing.assert_array_equal(found, y.clip(0) if seed % 3 else y)
    assert bool(multiplied[0]["scaling"]) == ("order" not in args)


@pytest.mark.parametrize("batch", [1, 16])
def test_threads_share_a_convolution_of_real_size(batch):
    rng = np.random.default_rng(0)
    shapes = (batch, 64, 26, 26), (70, 64, 3, 3), (batch, 70, 26, 26)
    x, w, dy = (rng.integers(-2, 3, shape).astype("f") for shape in shapes)
    assert kernels.multiplies(w.size * dy[:, 0].size, x, w)

    def results(x, w, dy):
        args = {"kernel": 3, "pad": 1}
        return call("Conv", x, w, **args), *call("ConvGradient", x, w, dy, outputs=3, **args)

    for found, expected in zip(results(x, w, dy), results(*(a.astype(float) for a in (x, w, dy)))):
        np.testing.assert_allclose(found, expected, 0, 1e-6)
