"""Products of few rows with a large matrix, which take their own ways through BLAS."""

import tracemalloc

import numpy as np
import pytest

from paramreg import kernels
from tests.support.single import call


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 65])
def test_a_transposed_view_is_multiplied_without_a_copy(rows, is_compiled, monkeypatch):
    if not is_compiled:
        monkeypatch.setattr(kernels, "available", lambda: False)
    rng = np.random.default_rng(0)
    x, w, b = (rng.integers(-3, 4, s).astype("f") for s in ((rows, 1000), (1100, 1000), 1100))
    view, expected = w.T.copy().T, x.astype(float) @ w.T
    back = expected @ w

    def products():
        yield call("FC", x, view, b) - b
        yield call("FCTransposed", x, w.T, b) - b
        yield call("MatMul", x, w.T)
        yield call("MatMul", x, view, trans_b=1)
        yield call("BatchMatMul", x[None], w.T, broadcast=1)[0]

    for found in products():
        np.testing.assert_array_equal(found, expected)
    _, _, dx = call("FCTransposedGradient", x, w.T, expected.astype("f"), outputs=3)
    np.testing.assert_array_equal(dx, back)
    tracemalloc.start()
    for _ in products():
        pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.nbytes / 2
