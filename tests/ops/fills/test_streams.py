"""Random numbers keep their values, whatever numpy does to `Generator` (NEP 19)."""

import numpy as np
import pytest

from paramreg.errors import ParamregWarning
from paramreg.ops.fills import random_blocks
from tests.support.single import call

STREAM = {"paramreg_stream": (1, 7)}


def generator(*key):
    return np.random.Generator(np.random.SFC64(*key))


@pytest.fixture
def changed_numpy(monkeypatch):
    class Changed(np.random.Generator):
        def __getattribute__(self, name):
            if name not in ("bit_generator", "__class__"):
                self.bit_generator.random_raw()
            return super().__getattribute__(name)

    random_blocks.check_stream.cache_clear()
    yield lambda: monkeypatch.setattr(np.random, "Generator", Changed)
    random_blocks.check_stream.cache_clear()


@pytest.mark.parametrize(("low", "high"), [(3, 3), (-5, 9), (-(2**31), 5), (-(2**31), 2**31 - 1)])
def test_integers_come_from_the_raw_bits(changed_numpy, low, high):
    expected = generator([7, 0]).integers(low, high + 1, 1001)
    changed_numpy()
    found = call("UniformIntFill", shape=(1001,), min=low, max=high, **STREAM)
    np.testing.assert_array_equal(found, expected)


def test_uniform_numbers_and_dropout_come_from_the_raw_bits(changed_numpy):
    uniform, mask = generator([7, 0]).random(99, "f"), generator(7).random((9, 11), "f") >= 0.3
    changed_numpy()
    np.testing.assert_array_equal(call("UniformFill", shape=(99,), **STREAM), uniform)
    found = call("Dropout", np.ones((9, 11), "f"), outputs=2, ratio=0.3, is_test=0, **STREAM)
    np.testing.assert_array_equal(found[1], mask)


@pytest.mark.parametrize(
    "kind",
    ["GaussianFill", "MSRAFill", "TruncatedNormalFill", "OrthogonalFill", "UniqueUniformFill"],
)
def test_other_draws_warn_once_if_numpy_changes_them(changed_numpy, kind):
    args = {"shape": (3, 3), **STREAM} | ({"min": 0, "max": 99} if "Unique" in kind else {})
    call(kind, **args)
    random_blocks.check_stream.cache_clear()
    changed_numpy()
    with pytest.warns(ParamregWarning, match="random stream") as caught:
        call(kind, **args), call(kind, **args)
    assert len(caught) == 1
