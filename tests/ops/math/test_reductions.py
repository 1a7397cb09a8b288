import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.single import call, floats, slopes


@pytest.mark.parametrize("kind", ["ReduceMax", "ReduceBackMax", "RowwiseMax"])
def test_elements_that_tie_share_the_gradient(kind):
    assert_array_equal(slopes(kind, floats([[3, 1, 3]]))[0], [[[0.5, 0, 0.5]]])


def test_the_l2_norm_has_no_slope_at_zero():
    assert_array_equal(slopes("ReduceL2", floats(0, 0))[0], [0, 0])


def test_values_beyond_the_lengths_are_ignored():
    x, lengths = floats([2, 4, np.nan], [np.inf, 1, 1]), np.array([2, 0], "int32")
    assert_array_equal(call("ReduceBackMean", x, lengths), [3, 0])
    assert_array_equal(slopes("ReduceBackMean", x, lengths)[0], [[0.5, 0.5, 0], [0, 0, 0]])


def test_the_mean_of_many_halves_does_not_overflow():
    assert call("ReduceMean", np.full(5000, 100, "float16")) == 100


def test_old_nets_give_the_gradient_a_shape_in_place_of_x():
    dx = call("ReduceFrontMeanGradient", floats(2, 4), np.array([2, 2], "int64"))
    assert_array_equal(dx, [[1, 2], [1, 2]])
