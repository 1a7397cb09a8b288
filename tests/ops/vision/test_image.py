"""Image operators on what their examples leave out."""

import numpy as np
import pytest

from paramreg.errors import ParamregError
from paramreg.graph import Op
from tests.support.operators import evaluate


def run(kind, *inputs, **args):
    feeds = {f"x{i}": value for i, value in enumerate(inputs)}
    return evaluate([Op(kind, tuple(feeds), ("y",), args)], feeds)["y"]


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_the_widest_padding_matches_numpy(mode):
    x = np.arange(24).reshape(1, 2, 3, 4)
    expected = np.pad(x, [(0, 0), (0, 0), (2, 2), (3, 1)], mode)
    np.testing.assert_array_equal(run("PadImage", x, pads=[2, 3, 2, 1], mode=mode), expected)


@pytest.mark.parametrize("scale", [0.0, -1.0, np.nan, np.inf, 1e9])
def test_scales_given_as_an_input_are_checked(scale):
    with pytest.raises(ParamregError, match="scales must be positive|memory limit"):
        run("ResizeNearest", np.ones((1, 1, 2, 2), "f"), np.full(2, scale, "f"))


@pytest.mark.parametrize(
    ("kind", "args", "shape"),
    [
        ("PadImage", {"pad": 1, "mode": "reflect"}, (0, 4, 5, 5)),
        ("ResizeNearest", {"width_scale": 2.0}, (0, 4, 3, 6)),
        ("ChannelShuffle", {"group": 2}, (0, 4, 3, 3)),
        ("NCHW2NHWC", {}, (0, 3, 3, 4)),
    ],
)
def test_an_empty_batch_passes(kind, args, shape):
    assert run(kind, np.ones((0, 4, 3, 3), "f"), **args).shape == shape
