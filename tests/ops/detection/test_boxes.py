"""What the operators' examples are too small or too valid to show."""

import numpy as np
import pytest

import paramreg as pr
from paramreg import layers, optim
from paramreg.graph import Graph, Op
from paramreg.ops.cases import Draw
from paramreg.ops.detection.boxes import draw_rois
from paramreg.proto.convert import graph_to_proto
from tests.support.peers import run_in_caffe2
from tests.support.single import call, floats

X = np.arange(16, dtype="float32").reshape(1, 1, 4, 4)


@pytest.mark.parametrize("most", [0, 40, 300])
def test_suppression_of_many_boxes_agrees_with_caffe2(most, caffe2):
    draw = Draw(most)
    feeds = {"s": draw.floats(1500, 2), "b": np.tile(draw_rois(draw, 1500, (0, 99))[:, 1:], 2)}
    args = {"nms": 0.6, "score_thresh": -9.0, "detections_per_im": most}
    op = Op("BoxWithNMSLimit", tuple(feeds), ("scores", "boxes", "classes"), args)
    net = graph_to_proto(Graph("n", (op,))).SerializeToString()
    expected = caffe2(run_in_caffe2, [net], feeds, ["boxes"])["boxes"]
    np.testing.assert_array_equal(call(op.type, *feeds.values(), outputs=3, **args)[1], expected)


@pytest.mark.parametrize("kind", ["RoIAlign", "RoIPool"])
@pytest.mark.parametrize(
    ("roi", "cause"),
    [
        ([1, 0, 0, 2, 2], "for image 1, but there are 1"),
        ([-1, 0, 0, 2, 2], "for image -1"),
        ([0, 0, 0, np.nan, 2], "not finite"),
        ([0, 0, 0, 1e30, 2], "far outside"),
        ([0, 2, 2], "4 or 5 columns"),
    ],
)
def test_bad_rois_are_refused(kind, roi, cause):
    with pytest.raises(pr.ParamregError, match=cause):
        call(kind, X, floats(roi))


def test_rotated_boxes_are_refused():
    info = floats([9, 9, 1])
    with pytest.raises(pr.ParamregError, match="rotated"):
        call("BBoxTransform", floats([1] * 5), floats([0] * 5), info, rotated=1)
    with pytest.raises(pr.ParamregError, match="rotated"):
        call("GenerateProposals", X, np.tile(X, (1, 5, 1, 1)), info, floats([1] * 5), outputs=2)


def test_a_head_that_the_levels_of_a_pyramid_share_learns_from_all():
    model, pooled = pr.ModelHelper("fpn"), []
    net, image = model.net, model.input("image", (1, 1, 4, 4))
    *levels, restore = net.DistributeFpnProposals(
        model.input("rois", (None, 5)), roi_max_level=3, roi_canonical_scale=16
    )
    with pr.ParameterSharing({"level*": "head"}):
        for number, rois in enumerate(levels):
            with pr.NameScope(f"level{number}"):
                pooled.append(layers.fc(model, net.RoIPool([image, rois]), "fc", 1))
    loss = net.SumElements(net.BatchPermutation([net.Concat(pooled, axis=0), restore]))
    ws = pr.Workspace(model)
    before = ws["head/fc_w"]
    rois = floats([0, 0, 0, 9, 9], [0, 0, 0, 1, 1])
    ws.run(optim.SGD(1.0).minimize(model, loss), {"image": X, "rois": rois})
    np.testing.assert_allclose(before - ws["head/fc_w"], [[15 + 5]], 1e-6)
