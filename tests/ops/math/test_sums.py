import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from paramreg.ops import OPERATORS
from tests.support.single import call, floats, slopes


def weighted_sum(*inputs):
    return OPERATORS["WeightedSum"]({}, len(inputs), 1).run(*inputs)


def test_sum_adds_from_left_to_right():
    assert call("Sum", floats(1e8), floats(-1e8), floats(1)) == 1
    assert call("Sum", floats(1), floats(1e8), floats(-1e8)) == 0


@pytest.mark.parametrize("kind", ["Max", "Min"])
def test_inputs_that_tie_share_the_gradient(kind):
    assert_array_equal(slopes(kind, floats(1), floats(1)), [[0.5], [0.5]])


@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda x: x[:, ::2]])
def test_weighted_sum_updates_in_place_without_a_full_temporary(view):
    rng = np.random.default_rng(0)
    x = view(rng.random((1000, 1001), "float32"))
    step = rng.random(x.shape, "float32")
    expected = x * 0.5 + step * -0.25
    weighted_sum(x.copy(), floats(0.5), step, floats(-0.25))  # Loads the compiled loop.
    tracemalloc.start()
    result = weighted_sum(x, floats(0.5), step, floats(-0.25))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result is x
    assert_array_equal(x, expected)
    assert peak < x.nbytes / 3


def test_weighted_sum_reads_its_target_as_it_was():
    x = floats(1, 2)
    assert_array_equal(weighted_sum(x, floats(2), x, floats(3)), [5, 10])
