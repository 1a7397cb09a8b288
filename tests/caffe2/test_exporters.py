import json

import numpy as np
import pytest

from paramreg.caffe2.python import core, net_drawer, workspace
from paramreg.caffe2.python.predictor import mobile_exporter, predictor_exporter
from paramreg.caffe2.python.predictor import predictor_py_utils as utils
from paramreg.caffe2.python.predictor_constants import predictor_constants
from tests.formats.test_predictor import VALUES, predict_in_caffe2
from tests.support.peers import run_in_caffe2

X = np.ones((1, 2), "f")


@pytest.fixture
def net():
    workspace.ResetWorkspace()
    workspace.blobs.update(VALUES)
    net = core.Net("net")
    net.Relu(net.FC(["x", "w", "b"], "y"), "y")
    return net


def test_export_keeps_forgotten_weights_and_an_output_made_in_place(net, caffe2):
    def predict(init, net, x):
        from caffe2.python import workspace

        return workspace.Predictor(init, net).run([x])

    nets = mobile_exporter.Export(workspace, net, ["w"])
    assert [y.tolist() for y in workspace.Predictor(*nets).run([X])] == [[[13, 27]]]
    results = caffe2(predict, *[proto.SerializeToString() for proto in nets], X)
    assert [y.tolist() for y in results] == [[[13, 27]]]


def test_export_refuses_weights_without_a_value(net):
    del workspace.blobs["b"]
    with pytest.raises(AssertionError, match="no value for 'b'"):
        mobile_exporter.Export(workspace, net, ["w"])


def test_export_keeps_every_dtype(net, caffe2):
    arrays = {code: np.array([3, 0.5]).astype(code) for code in ("f2", "f8", "i1", "u1", "i8", "?")}
    workspace.blobs.update(arrays)
    init, _ = mobile_exporter.Export(workspace, net, arrays)
    for name, value in caffe2(run_in_caffe2, [init.SerializeToString()], {}, list(arrays)).items():
        np.testing.assert_array_equal(value, arrays[name], strict=True)


def test_predictor_files_cross_in_both_directions(net, tmp_path, caffe2):
    def save_again(source, target):
        from caffe2.python.predictor import predictor_exporter

        net = predictor_exporter.prepare_prediction_net(source, "minidb")
        meta = predictor_exporter.PredictorExportMeta(net, ["w", "b"], ["x"], ["y"])
        predictor_exporter.save_to_db("minidb", target, meta)

    ours, theirs = str(tmp_path / "ours"), str(tmp_path / "theirs")
    workspace.blobs["x"] = X
    workspace.RunNetOnce(net)
    meta = predictor_exporter.PredictorExportMeta(net, ["w", "b"], ["x"], ["y"])
    with core.NameScope("elsewhere"):
        predictor_exporter.save_to_db("minidb", ours, meta)
    assert caffe2(predict_in_caffe2, ours, {"x": X}, ["y"])[0].tolist() == [[13, 27]]

    caffe2(save_again, ours, theirs)
    workspace.ResetWorkspace()
    loaded = predictor_exporter.prepare_prediction_net(theirs, "minidb")
    workspace.blobs["x"] = X
    workspace.RunNet(loaded)
    assert workspace.blobs["y"].tolist() == [[13, 27]]
    table = predictor_exporter.load_from_db(theirs, "minidb")
    assert utils.GetBlobs(table, predictor_constants.PARAMETERS_BLOB_TYPE) == ["w", "b"]


def test_mistakes_in_the_description_of_a_predictor(net):
    with pytest.raises(AssertionError, match="'w' cannot be both"):
        predictor_exporter.PredictorExportMeta(net, ["w"], ["w"], ["y"])
    with pytest.raises(ValueError, match="shape of 'x' is unknown"):
        meta = predictor_exporter.PredictorExportMeta(net, ["w"], ["x"], ["y"])
        predictor_exporter.get_meta_net_def(meta)


def test_drawings(net, tmp_path):
    import pydot

    odd = 'a:"b" <c> \\'
    net.Add(["y", net.Sigmoid("y", odd)], "z")
    (drawn,) = pydot.graph_from_dot_data(net_drawer.GetPydotGraph(net).to_string())
    labels = [json.loads(node.get_label()) for node in drawn.get_nodes() if node.get_label()]
    assert labels == ["x", "w", "b", "y", "y", odd, "z"]
    assert len(drawn.get_edges()) == 11
    for minimal, edges in ((False, 4), (True, 3)):
        graph = net_drawer.GetPydotGraphMinimal(net.Proto().op, minimal_dependency=minimal)
        assert len(graph.get_edges()) == edges
    net_drawer.GetGraphInJson(net, tmp_path / "net.json")
    assert len(json.loads((tmp_path / "net.json").read_text())["edges"]) == 11
