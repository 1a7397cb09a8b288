"""Operators that stop a run at a bad value."""

import numpy as np
import pytest

from paramreg.caffe2.python import core, workspace
from paramreg.errors import ParamregError


@pytest.mark.parametrize(
    ("kind", "outputs", "bad", "message"),
    [
        ("EnforceFinite", [], np.float32([1, np.inf]), "element 1 is inf"),
        ("NanCheck", ["y"], np.float32([np.nan, 1]), "element 0 is nan"),
        ("Assert", [], np.int32([[1, 1], [0, 1]]), "element 2 is 0: too few"),
    ],
)
def test_the_first_bad_element_is_named(kind, outputs, bad, message):
    op = core.CreateOperator(kind, ["x"], outputs, error_msg="too few")
    workspace.FeedBlob("x", np.ones_like(bad))
    workspace.RunOperatorOnce(op)
    workspace.FeedBlob("x", bad)
    with pytest.raises(ParamregError, match=message):
        workspace.RunOperatorOnce(op)


def test_a_net_runs_on_after_free():
    net = core.Net("freeing")
    hidden = net.Negative("x", "hidden")
    net.Relu(hidden, "y")
    net.Free(hidden, hidden)
    workspace.FeedBlob("x", np.float32([-1, 2]))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("y").tolist() == [1, 0]
