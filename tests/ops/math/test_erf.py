import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paramreg.ops.math.erf import erf


@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda x: x[::-1], lambda x: x[:, ::2]])
def test_float32_is_within_a_few_roundings(view):
    x = view(np.linspace(-7, 7, 90_000, dtype="float32").reshape(300, 300))
    exact = np.vectorize(math.erf)(x.astype("float64"))
    assert_allclose(erf(x), exact, 5e-7)
    assert_allclose(erf(x, gate=True), x * (1 + exact) / 2, 5e-7, 1e-6)


def test_extreme_values_saturate():
    x = np.resize(np.float32([-3e38, -1e4, -9, 0, 9, 1e4, 3e38, np.nan]), 1 << 16)
    with np.errstate(over="ignore"):
        assert_array_equal(erf(x), np.sign(x))
        assert_array_equal(erf(x, gate=True), np.maximum(x, 0))
