"""Window geometry, and the mistakes that it catches."""

import itertools

import numpy as np
import pytest

from paramreg.arrays import FLOAT32
from paramreg.errors import ParamregError, ShapeError
from paramreg.graph import Graph, Op, TensorType
from paramreg.ops import bind
from paramreg.ops.vision.geometry import Axis
from paramreg.passes.shapes import infer_op
from paramreg.proto.convert import graph_to_proto
from tests.support.operators import evaluate
from tests.support.peers import run_in_caffe2

IMAGE, FILTER = (2, 4, 6, 6), (8, 4, 3, 3)


def pool(**args):
    return bind(Op("MaxPool", ("x",), ("y",), args))


@pytest.mark.parametrize(
    "args",
    [
        {"kernel": 3, "stride": 2, "pad": 1},
        {"kernels": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_h": 3, "kernel_w": 3, "stride_h": 2, "stride_w": 2}
        | {f"pad_{side}": 1 for side in "tlbr"},
    ],
)
def test_spellings_agree_and_need_no_sizes(args):
    assert pool(**args).axes((None,) * 4) == (Axis(3, 2, 1, 1, 1),) * 2


def test_sizes_decide_legacy_and_global_windows():
    rounding = pool(kernel=3, stride=2, legacy_pad=3)
    assert [(axis.head, axis.tail) for axis in rounding.axes((1, 1, 6, 7))] == [(0, 1), (0, 0)]
    whole = pool(global_pooling=1, order="NHWC")
    assert [axis.kernel for axis in whole.axes((1, 6, 7, 2))] == [6, 7]
    for operator in (rounding, whole):
        with pytest.raises(ShapeError, match="free"):
            operator.axes((1, 1, None, 7))


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_legacy_padding_matches_caffe2_at_every_small_size(kind, caffe2):
    feeds = {f"x{n}": np.random.default_rng(n).random((1, 1, n, 9), "f") for n in range(4, 10)}
    modes = [{"legacy_pad": 2}, {"legacy_pad": 3}, {"legacy_pad": 3, "pad": 1}]
    ops = [
        Op(kind, (x,), (f"y{i}",), {"kernel": kernel, "stride": stride, **mode})
        for i, (x, kernel, stride, mode) in enumerate(
            itertools.product(feeds, (2, 3, 4), (1, 2, 3, 4), modes)
        )
        if stride <= kernel or mode["legacy_pad"] == 2
    ]
    outputs = [op.outputs[0] for op in ops]
    net = graph_to_proto(Graph("test", tuple(ops))).SerializeToString()
    expected, got = caffe2(run_in_caffe2, [net], feeds, outputs), evaluate(ops, feeds)
    for op, y in zip(ops, outputs):
        np.testing.assert_allclose(got[y], expected[y], 1e-5, err_msg=f"{op} {op.args}")


@pytest.mark.parametrize(
    ("kind", "shapes", "args", "message"),
    [
        ("Conv", [IMAGE, FILTER], {"kernel": 5}, "5 and 3"),
        ("Conv", [IMAGE, (8, 3, 3, 3)], {}, "channels of X .* 4 and 3"),
        ("Conv", [IMAGE, (7, 2, 3, 3)], {"group": 2}, "group=2 must divide"),
        ("Conv", [IMAGE, FILTER], {"group": 0}, "group must be at least 1"),
        ("Conv", [IMAGE, FILTER, (7,)], {}, "8 and 7"),
        ("Conv", [IMAGE, FILTER], {"dilation": 3}, "spans 7, more than the 6"),
        ("Conv", [IMAGE, FILTER], {"stride": 0}, "stride must be at least 1"),
        ("Conv", [IMAGE, FILTER], {"stride_h": 2}, "all of stride_h, stride_w"),
        ("Conv", [IMAGE, FILTER], {"pads": [1, 1]}, "pads must list 4"),
        ("Conv", [IMAGE, FILTER], {"pad": 1, "legacy_pad": 2}, "sets the pads"),
        ("Conv3D", [IMAGE, FILTER], {}, "3 spatial axes, not 2"),
        ("ConvTranspose", [IMAGE, (4, 2, 3, 3)], {"adj": 2}, "must not exceed the stride"),
        ("ConvTranspose", [IMAGE, (4, 2, 3, 3)], {"pad": 4}, "leave nothing"),
        ("MaxPool", [IMAGE], {}, "needs kernel"),
        ("MaxPool", [IMAGE], {"kernel": 2, "pad": 2}, "less than the kernel"),
        ("MaxPool", [IMAGE], {"kernel": 2, "dilation": 2}, "no dilation"),
        ("AveragePool", [(2, 3)], {"global_pooling": 1}, "spatial axes"),
        ("PadImage", [IMAGE], {"pad": 6, "mode": "reflect"}, "7 or more, not 6"),
        ("ResizeNearest", [IMAGE], {"width_scale": 0.0}, "must be positive"),
        ("ChannelShuffle", [IMAGE], {"group": 3}, "must divide the 4 channels"),
    ],
)
def test_mistakes_are_named(kind, shapes, args, message):
    op = Op(kind, tuple("xwb"[: len(shapes)]), ("y",), args)
    with pytest.raises(ParamregError, match=message):
        infer_op(op, tuple(TensorType(shape, FLOAT32) for shape in shapes))
