import numpy as np
import pytest

from tests.support.single import call


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
@pytest.mark.parametrize("distinct", [3, 200])
def test_top_k_prefers_the_first_of_equal_values(dtype, distinct):
    for row in np.random.default_rng(0).integers(0, distinct, (20, 60)).astype(dtype):
        values, indices = call("TopK", row, outputs=2, k=8)
        expected = sorted(range(60), key=lambda i: -int(row[i]))[:8]
        assert indices.tolist() == expected
        assert values.tolist() == row[expected].tolist()
