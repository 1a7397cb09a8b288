"""Lookups, scatters and sums by ids: every route, the refusals, and cost beside a huge table."""

import tracemalloc

import numpy as np
import pytest

from paramreg import kernels
from paramreg.errors import ParamregError
from paramreg.graph import Op, TensorType
from paramreg.ops import bind
from paramreg.ops.sparse.lookups import check_ids
from paramreg.ops.sparse.segments import segment_sum
from paramreg.passes.gradients import Request, differentiate
from tests.support.operators import dense, evaluate

TABLE = np.arange(12, dtype="float32").reshape(4, 3)
ONE = np.ones(1, "float32")


def node(kind, inputs, **args):
    feeds = {f"x{i}": np.asarray(value) for i, value in enumerate(inputs)}
    return Op(kind, tuple(feeds), ("y",), args), feeds


def run(kind, *inputs, **args):
    op, feeds = node(kind, inputs, **args)
    return evaluate([op], feeds)["y"]


def table_gradient(kind, inputs, head, **args):
    op, feeds = node(kind, inputs, **args)
    feeds["head"] = head
    types = {name: TensorType.of(value) for name, value in feeds.items()}
    result = differentiate([op], Request([("y", "head")], ["x0"], types))
    return result.gradients["x0"], evaluate([op, *result.backward], feeds)


@pytest.fixture(params=[False, True], ids=["numpy", "numba"])
def route(request, monkeypatch):
    if request.param:
        pytest.importorskip("numba")
    monkeypatch.setattr(kernels, "available", lambda: request.param)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "int16"])
@pytest.mark.parametrize("entries", [0, 5, 3000])
def test_segment_sum_adds_rows_with_equal_ids(dtype, entries):
    rng = np.random.default_rng(0)
    values, ids = rng.integers(-9, 9, (entries, 4, 4)), rng.integers(0, 900, entries)
    expected = np.zeros((1000, 4, 4), dtype)
    for row, at in zip(values, ids):
        expected[at] += row.astype(dtype)
    got = segment_sum(values.astype(dtype), ids, 1000)
    np.testing.assert_array_equal(got, expected, strict=True)


def test_half_precision_sums_keep_small_terms():
    assert segment_sum(np.ones(4000, "float16"), np.zeros(4000, int), 1)[0] == 4000


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", ["Sum", "Mean", "WeightedSum"])
def test_large_bags_match_a_sum_per_bag(kind, sparse):
    rng = np.random.default_rng(1)
    table, lengths = rng.random((500, 32), "float32"), rng.integers(0, 20, 200)
    ids, weights = rng.integers(0, 500, lengths.sum()), rng.random(lengths.sum(), "float32")
    factors = [weights] if kind == "WeightedSum" else []
    inputs = [table, *factors, ids] if sparse else [table[ids], *factors]
    got = run("Sparse" * sparse + "Lengths" + kind, *inputs, lengths)
    bags = np.split(table[ids] * (weights[:, None] if factors else 1), lengths.cumsum()[:-1])
    expected = [bag.sum(0) / (max(len(bag), 1) if kind == "Mean" else 1) for bag in bags]
    np.testing.assert_allclose(got, expected, 1e-5)


def test_a_half_table_gives_float32_sums_and_merges_its_gradient_in_float32():
    inputs = [TABLE.astype("float16"), [3, 1], [2]]
    gradient, blobs = table_gradient("SparseLengthsSum", inputs, TABLE[:1])
    np.testing.assert_array_equal(blobs["y"], TABLE[[3]] + TABLE[[1]], strict=True)
    assert blobs[gradient.values].dtype == "float32"


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_gather_takes_any_integer_type(dtype):
    np.testing.assert_array_equal(run("Gather", TABLE, np.array([[3, 0]], dtype))[0], TABLE[[3, 0]])


def test_wrapped_ids_share_the_gradient_row_of_their_twins():
    gradient, blobs = table_gradient("Gather", [TABLE, [-1, 3]], TABLE[:2], wrap_indices=1)
    assert blobs[gradient.indices].tolist() == [3]
    np.testing.assert_array_equal(dense(gradient, blobs, TABLE)[3], TABLE[0] + TABLE[1])


def test_scatter_weighted_sum_scales_a_row_as_often_as_it_is_named():
    got = run("ScatterWeightedSum", TABLE, 2 * ONE, [1, 1], TABLE[2:], -ONE)
    np.testing.assert_array_equal(got[1], 4 * TABLE[1] - TABLE[2] - TABLE[3])


@pytest.mark.parametrize(
    ("kind", "inputs", "args", "message"),
    [
        ("Gather", [TABLE, [0, 4]], {}, r"id 4 is out of range.*\[-4, 4\)"),
        ("Gather", [TABLE, [-5]], {}, "id -5"),
        ("Gather", [TABLE, [-1]], {"wrap_indices": 0}, r"id -1 .*\[0, 4\)"),
        ("Gather", [TABLE, np.array([2**64 - 1], "uint64")], {}, "id 18446744073709551615"),
        ("Gather", [TABLE, [0.5]], {}, "must hold integers"),
        ("BatchGather", [TABLE, [3]], {}, "id 3"),
        ("OneHot", [[2], 2], {}, "id 2"),
        ("ReversePackedSegs", [TABLE[..., None], [1, 5, 0]], {}, "length 5"),
        ("SparseLengthsSum", [TABLE, [0, -1], [2]], {}, "id -1"),
        ("SparseLengthsSum", [TABLE, [0, 1], [1, 2]], {}, "add up to 3, but there are 2"),
        ("LengthsMean", [TABLE, [5, -1]], {}, "one is -1"),
        ("LengthsSum", [TABLE, [2**62] * 4 + [4]], {}, "but there are 4"),
        ("LengthsWeightedSum", [TABLE, ONE, [4]], {}, "are 1 and 4"),
        ("LengthsRangeFill", [[2**60]], {}, "memory limit"),
        ("UnsortedSegmentSum", [TABLE, [0, 1, 2, 3]], {"num_segments": 3}, "id 3"),
        ("SparseToDense", [[4], TABLE[:1], TABLE], {}, "id 4"),
        ("SparseToDense", [[2**60], TABLE[:1]], {}, "memory limit"),
        ("ScatterAssign", [TABLE, [0], TABLE], {}, "are 12 and 3"),
    ],
)
def test_refusals_give_the_cause(kind, inputs, args, message):
    with pytest.raises(ParamregError, match=message):
        run(kind, *inputs, **args)


def test_check_ids_takes_numpy_scalars():
    assert check_ids(np.int32(-1), 4, wrap=True) == 3
    with pytest.raises(ParamregError, match="id 4"):
        check_ids(np.int32(4), 4)


@pytest.mark.parametrize(
    ("kind", "rest"),
    [
        ("ScatterAssign", [[0, 9], TABLE[2:]]),
        ("ScatterWeightedSum", [2 * ONE, [0, 9], TABLE[2:], ONE]),
    ],
)
def test_a_refused_scatter_writes_nothing(kind, rest):
    op, feeds = node(kind, [TABLE.copy(), *rest])
    with pytest.raises(ParamregError, match="id 9"):
        bind(op).run(*feeds.values())
    np.testing.assert_array_equal(feeds["x0"], TABLE)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("kind", "rest"),
    [
        ("Gather", [[0, 9]]),
        ("SparseLengthsSum", [[0, 9], [2]]),
        ("ScatterAssign", [[0, 9], TABLE[2:]]),
        ("ScatterWeightedSum", [2 * ONE, [0, 9], TABLE[2:], ONE]),
    ],
)
def test_memory_does_not_grow_with_the_table(kind, rest, order):
    op, feeds = node(kind, [np.zeros((4_000_000, 3), "float32", order), *rest])
    operator = bind(op)
    operator.run(*feeds.values())  # Lazy imports happen here.
    tracemalloc.start()
    operator.run(*feeds.values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
