"""Two public detectors on random weights, against real Caffe2."""

import pickle

import numpy as np
import pytest

import paramreg as pr
from benchmarks import detectors
from benchmarks.detectors import FASTER_RCNN, MASK_RCNN
from paramreg.caffe2.python import workspace
from paramreg.proto import schema
from tests.support.peers import run_in_caffe2


def load(name, weights, folder):
    path = folder / "weights.pkl"
    path.write_bytes(pickle.dumps({"blobs": weights, "cfg": "MODEL: {}"}, 2))
    return pr.load_nets(path, detectors.FOLDER / name / "predict_net.pbtxt")


def assert_agree(got, expected):
    for name, value in expected.items():
        assert got[name].shape == value.shape, name
        limit = 1e-4 * np.abs(value).max(initial=0)
        np.testing.assert_allclose(got[name], value, 0, limit, err_msg=name)


@pytest.mark.parametrize("name", [FASTER_RCNN, MASK_RCNN])
@pytest.mark.parametrize("scene", ["objects", "no objects", "no proposals"])
def test_detectors_agree_with_caffe2(name, scene, shared, caffe2, tmp_path):
    net, feeds = detectors.read(name, schema.NetDef()), detectors.image(96, 128)
    weights = detectors.weights(net, 16, background=0 if scene == "objects" else 50)
    outputs = list(net.external_output)
    expected = caffe2(run_in_caffe2, [net.SerializeToString()], weights | feeds, outputs)
    assert (
        (len(expected["score_nms"]) > 10) if scene == "objects" else not expected["bbox_nms"].size
    )
    if scene == "no proposals":  # Caffe2's own depthwise convolution fails on an empty batch.
        feeds["im_info"][0, :2] = 0

    model, ws = load(name, weights, tmp_path)
    assert (model.inputs, model.outputs) == (list(feeds), outputs)
    assert_agree(ws.run(model.net, feeds, outputs), expected)
    if scene == "objects":
        workspace.ResetWorkspace()
        for blob, array in (weights | feeds).items():
            workspace.FeedBlob(blob, array)
        workspace.RunNetOnce(net)
        assert_agree(dict(zip(outputs, workspace.FetchBlobs(outputs))), expected)
        nets = [path.read_bytes() for path in pr.save_nets(tmp_path, model, ws, outputs=outputs)]
        assert_agree(caffe2(run_in_caffe2, nets, feeds, outputs), expected)


def test_a_pickle_from_training_loads_into_the_converted_net(shared, tmp_path):
    """It has momenta, no anchors, and the scales that the net has folded into its weights."""
    folded = detectors.weights(detectors.read(FASTER_RCNN, schema.NetDef()), 16)
    del folded["anchor"]
    trained, rng = dict(folded), np.random.default_rng(0)
    for bias in [name for name in folded if name.endswith("_bn_b")]:
        weight = bias.removesuffix("_bn_b").removeprefix("res_") + "_w"
        trained[bias[:-1] + "s"] = scale = rng.uniform(0.5, 2, len(folded[bias])).astype("f")
        trained[weight] = folded[weight] / scale[:, None, None, None]
        trained[f"{weight}_momentum"] = np.zeros_like(folded[weight])
    model, ws = load(FASTER_RCNN, trained, tmp_path)
    assert set(model.inputs) == {"data", "im_info", "anchor"} and set(ws) == set(folded)
    assert_agree(ws, folded)

    del trained["cls_score_w"]
    with pytest.raises(pr.FormatError, match="Weights are lost: 'cls_score_w'"):
        load(FASTER_RCNN, trained, tmp_path)
