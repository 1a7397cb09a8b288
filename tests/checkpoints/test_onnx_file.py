"""The initializers of ONNX files. onnx writes them, and ONNX Runtime runs the repairs."""

import numpy as np
import pytest

import paramreg as pr
from paramreg.checkpoints.reader import Checkpoint

onnx = pytest.importorskip("onnx")
helper, FLOAT = onnx.helper, onnx.TensorProto.FLOAT
TABLE = np.random.default_rng(0).normal(size=(8, 4)).astype("f")


def save(path, external=False):
    """An embedding, and a head that is its transpose."""
    arrays = {"table": TABLE, "head": TABLE.T, "copy": TABLE}
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    tensors.append(helper.make_tensor("listed", FLOAT, [2], [1, 2]))
    tensors.append(helper.make_tensor("brain", onnx.TensorProto.BFLOAT16, [2], [1, 2]))
    nodes = [
        helper.make_node("Add", ["table", "copy"], ["both"]),
        helper.make_node("MatMul", ["both", "head"], ["y"]),
    ]
    output = helper.make_tensor_value_info("y", FLOAT, [8, 8])
    graph = helper.make_graph(nodes, "tied", [], [output], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.save(model, str(path), save_as_external_data=external, location="data", size_threshold=0)
    return path


@pytest.mark.parametrize("external", [False, True])
def test_a_table_and_its_transpose_are_found_and_stored_once(tmp_path, external):
    file = Checkpoint(save(tmp_path / "a.onnx", external))
    np.testing.assert_array_equal(file["head"], TABLE.T)
    assert file["listed"].tolist() == file["brain"].tolist() == [1, 2]
    (found,) = pr.check_checkpoint(file.path)
    assert (found.kind, found.names) == ("duplicate", ["table", "head", "copy"])
    assert found.wasted_bytes == 2 * TABLE.nbytes and "'head' transposed" in found.message

    target = tmp_path / "new" / "b.onnx"
    assert pr.repair_checkpoint(file.path, target) == [found]
    assert list(Checkpoint(target)) == ["table", "listed", "brain"]
    onnx.checker.check_model(str(target))
    (y,) = pytest.importorskip("onnxruntime").InferenceSession(str(target)).run(None, {})
    np.testing.assert_allclose(y, 2 * TABLE @ TABLE.T, atol=1e-5)


def test_an_export_loads_with_its_aliases(tmp_path):
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"b": "a"}):
        y = pr.layers.fc(model, pr.layers.fc(model, model.input("x", (1, 2)), "a", 2), "b", 2)
    source, ws = pr.Workspace(model), pr.Workspace(model)
    source["a_w"] = TABLE[:2, :2]
    pr.export_onnx(tmp_path / "a.onnx", model, source, outputs=[y])
    pr.load_checkpoint(tmp_path / "a.onnx", ws)
    np.testing.assert_array_equal(ws["b_w"], TABLE[:2, :2])
    assert Checkpoint(tmp_path / "a.onnx").table.aliases == {"b_w": "a_w", "b_b": "a_b"}
    with pytest.raises(pr.FormatError, match="an ONNX model"):
        pr.load_nets(tmp_path / "a.onnx")


def test_external_data_must_be_whole_and_in_the_folder(tmp_path):
    path = save(tmp_path / "a.onnx", external=True)
    (tmp_path / "data").write_bytes(bytes(10))
    with pytest.raises(pr.FormatError, match="beyond the end of data"):
        Checkpoint(path)
    path.write_bytes(path.read_bytes().replace(b"\x04data", b"\x04../a"))
    with pytest.raises(pr.FormatError, match="outside the model's folder"):
        Checkpoint(path)


def test_a_repair_moves_all_external_data_and_overwrites_none(tmp_path):
    model = onnx.load(str(save(tmp_path / "plain.onnx")))
    value = onnx.numpy_helper.from_array(TABLE + 1)
    model.graph.node.append(helper.make_node("Constant", [], ["k"], value=value))
    (old := tmp_path / "old").mkdir()
    options = {"location": "b.onnx.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, str(old / "a.onnx"), save_as_external_data=True, **options)
    with pytest.raises(pr.ParamregError, match=r"b\.onnx\.data is the source"):
        pr.repair_checkpoint(old / "a.onnx", old / "b.onnx")

    pr.repair_checkpoint(old, new := tmp_path / "new")
    assert {path.name for path in new.iterdir()} == {"a.onnx", "a.onnx.data"}
    constant = onnx.load(str(new / "a.onnx")).graph.node[-1].attribute[0].t
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(constant), TABLE + 1)
