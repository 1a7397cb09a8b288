from pathlib import Path

import numpy as np
import pytest

from paramreg.checkpoints import files, minidb
from paramreg.errors import FormatError
from paramreg.formats.nets import predictor
from paramreg.graph import Graph, Op
from paramreg.proto.convert import graph_to_proto
from tests.support.operators import evaluate

DATA = Path(__file__).parents[1] / "data"
NET = Graph("tiny", (Op("FC", ("x", "w", "b"), ("y",)),), args={"note": "kept"})
VALUES = {"w": np.array([[1, 2], [3, 4]], "f"), "b": np.array([10, 20], "f")}


def predict_in_caffe2(path, feeds, outputs):
    from caffe2.python import workspace
    from caffe2.python.predictor import predictor_exporter

    workspace.ResetWorkspace()
    net = predictor_exporter.prepare_prediction_net(path, "minidb")
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    workspace.RunNet(net)
    return [workspace.FetchBlob(name) for name in outputs]


def test_caffe2_runs_what_we_write(tmp_path, caffe2):
    path = str(tmp_path / "p")
    predictor.write_predictor(path, NET, iter(VALUES.items()), ["x"], ["y"])
    assert predictor.is_predictor(files.mapped(path))
    (y,) = caffe2(predict_in_caffe2, path, {"x": np.ones((1, 2), "f")}, ["y"])
    assert y.tolist() == [[13, 27]]


def test_a_file_from_the_first_version_opens():
    init, net = predictor.read_predictor(DATA / "predictor.minidb")
    assert (net.inputs, net.outputs, net.args) == (("x", "w", "b"), ("y",), NET.args)
    assert evaluate(init.ops + net.ops, {"x": np.ones((1, 2), "f")})["y"].tolist() == [[13, 27]]


def test_we_read_what_caffe2_exports(tmp_path, caffe2):
    def export(path, values):
        from caffe2.python import core, workspace
        from caffe2.python.predictor import predictor_exporter

        workspace.ResetWorkspace()
        for name, value in values.items():
            workspace.FeedBlob(name, value)
        net, extra = core.Net("net"), core.Net("extra")
        net.Mul(
            [net.FC(["x", "w", "b"], "h"), extra.ConstantFill([], "k", shape=[2], value=2.0)], "y"
        )
        shapes = {"x": [5, 2], "y": [5, 2]}
        meta = predictor_exporter.PredictorExportMeta(
            net, list(values), ["x"], ["y"], shapes, "named", extra
        )
        predictor_exporter.save_to_db("minidb", path, meta)

    caffe2(export, str(tmp_path / "p"), VALUES)
    init, net = predictor.read_predictor(tmp_path / "p")
    assert [op.outputs[0] for op in init.ops] == ["w", "b", "k"]
    assert evaluate(init.ops + net.ops, {"x": np.ones((1, 2), "f")})["y"].tolist() == [[26, 54]]


def test_reagent_opens_and_saves_again(tmp_path, shared, caffe2):
    source, copy = str(shared / "models/reagent-parametric/predictor.minidb"), str(tmp_path / "p")
    init, net = predictor.read_predictor(source)
    values = evaluate(init.ops, {})
    inputs = [name for name in net.inputs if name not in values]
    predictor.write_predictor(copy, net, values.items(), inputs, net.outputs)
    assert graph_to_proto(predictor.read_predictor(copy)[1]).op == graph_to_proto(net).op

    features = (np.array([6], "i"), np.arange(6), np.linspace(0, 1, 6, dtype="f"))
    results = [
        caffe2(predict_in_caffe2, path, dict(zip(inputs, features)), net.outputs[:5])
        for path in (source, copy)
    ]
    assert any(result.dtype == object for result in results[0])
    for expected, got in zip(*results):
        np.testing.assert_array_equal(got, expected)


def test_lost_weights_and_plain_checkpoints_are_refused(tmp_path):
    blobs = dict(minidb.Blobs(DATA / "predictor.minidb"))
    del blobs["b"]
    minidb.write_tensors(tmp_path / "p", blobs.items())
    with pytest.raises(FormatError, match="'b', but has lost"):
        predictor.read_predictor(tmp_path / "p")
    assert not predictor.is_predictor(files.mapped(DATA / "checkpoint.minidb"))
    with pytest.raises(FormatError, match="checkpoint.minidb: .* not a predictor"):
        predictor.read_predictor(DATA / "checkpoint.minidb")


def test_cuts_and_damage_give_only_format_errors(tmp_path):
    whole, path = (DATA / "predictor.minidb").read_bytes(), tmp_path / "p"
    refused = 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        with pytest.raises(FormatError):
            predictor.read_predictor(path)
        path.write_bytes(whole[:place] + b"\xfe" + whole[place + 1 :])
        try:
            predictor.read_predictor(path)
        except FormatError:
            refused += 1
    assert refused > len(whole) // 2
