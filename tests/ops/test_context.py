"""Kernels that enlarge their input honour the run's memory limit."""

import numpy as np
import pytest

import paramreg as pr

IMAGE = np.ones((1, 1, 2, 2), "float32")


@pytest.mark.parametrize(
    ("kind", "inputs", "args"),
    [
        ("Tile", [IMAGE], {"tiles": 100}),
        ("NumpyTile", [IMAGE, np.int64([1, 1, 10, 10])], {}),
        ("Expand", [IMAGE, np.int64([100, 1, 2, 2])], {}),
        ("OneHot", [np.int64([0]), np.int64(400)], {}),
        ("ResizeNearest", [IMAGE], {"height_scale": 10.0, "width_scale": 10.0}),
        ("UpsampleBilinear", [IMAGE], {"height_scale": 10.0, "width_scale": 10.0}),
        ("UpsampleNearest", [IMAGE], {"scale": 10}),
        ("LengthsRangeFill", [np.int32([400])], {}),
        ("SparseToDense", [np.int32([399]), np.float32([1])], {}),
    ],
)
def test_a_result_may_take_max_memory_and_no_more(kind, inputs, args):
    feeds = {f"x{position}": value for position, value in enumerate(inputs)}
    net = pr.Net("growing")
    net.add(kind, list(feeds), "y", **args)
    with pytest.raises(pr.ParamregError, match="over the memory limit"):
        pr.Workspace(max_memory=1599).run(net, feeds, "y")
    for limit in (None, 1600):
        assert pr.Workspace(max_memory=limit).run(net, feeds, "y")["y"].nbytes == 1600
