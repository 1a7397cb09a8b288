import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from paramreg.arrays import FLOAT32
from paramreg.graph import Op, TensorType
from paramreg.passes.gradients import Request, differentiate
from tests.support.operators import evaluate
from tests.support.single import call, floats, slopes


def test_add_sums_over_a_free_dimension_that_turns_out_to_be_one():
    types = dict.fromkeys("ab", TensorType((None, 2), FLOAT32))
    op = Op("Add", ("a", "b"), ("c",))
    result = differentiate([op], Request([("c", None)], ["a"], types))
    blobs = evaluate([op, *result.backward], {"a": floats([1, 2]), "b": np.ones((3, 2), "float32")})
    assert_array_equal(blobs["a_grad"], [[3, 3]])


def test_pow_broadcasts_as_numpy_does():
    assert_array_equal(call("Pow", floats([2], [3]), floats(1, 2)), [[2, 4], [3, 9]])


def test_pow_has_finite_gradients_at_zero():
    base, exponent = slopes("Pow", floats(0, 0, 2), floats(2, 0, 0))
    assert_array_equal(base, [0, 0, 0])
    assert_allclose(exponent, [0, 0, np.log(2)], 1e-6)


def test_the_old_div_gradient_matches_caffe2(caffe2):
    def old_form(b, c, dc):
        from caffe2.python import core, workspace

        for name, value in zip(("b", "c", "dc"), (b, c, dc)):
            workspace.FeedBlob(name, value)
        op = core.CreateOperator("DivGradient", ["b", "c", "dc"], ["da", "db"], broadcast=1)
        workspace.RunOperatorOnce(op)
        return workspace.FetchBlob("da"), workspace.FetchBlob("db")

    inputs = floats(2, -4), floats([1, 2], [3, 4]), floats([5, 6], [7, 8])
    got = call("DivGradient", *inputs, outputs=2, broadcast=1)
    for ours, theirs in zip(got, caffe2(old_form, *inputs)):
        assert_allclose(ours, theirs)
