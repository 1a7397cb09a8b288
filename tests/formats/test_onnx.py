"""Whole models as ONNX files."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import paramreg as pr
from paramreg import init, layers
from paramreg.formats.onnx import export_onnx, writing
from paramreg.graph import Op
from tests.formats.test_onnx_operators import session

MODELS = [
    "adain",
    "lenet-tutorial",
    "pinn-ac",
    "pinn-hemt",
    "pinn-xor",
    "pinn-xor-adjoint",
    "tinyyolo",
    "zoo-bvlc_alexnet",
    "zoo-densenet121",
    "zoo-inception_v1",
    "zoo-resnet50",
    "zoo-squeezenet",
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def agreeing(path, model, outputs, feeds, **options):
    """The session of an export that computes what the workspace does."""
    ws = pr.Workspace(model)
    export_onnx(path, model, ws, outputs=outputs, **options)
    runtime = session(path)
    expected = ws.run(model.predict_net(outputs), feeds, fetch=outputs)
    for name, found in zip(outputs, runtime.run(None, feeds), strict=True):
        assert found.shape == expected[name].shape
        np.testing.assert_allclose(found, expected[name], rtol=1e-4, atol=1e-4)
    return runtime


def signature(runtime):
    return {
        given.name: (given.type[7:-1], [d if isinstance(d, int) else None for d in given.shape])
        for given in runtime.get_inputs()
    }


def weight(model, name, *shape):
    return model.create_param(name, shape, init.Gaussian(std=0.05))


def siamese():
    model, towers = pr.ModelHelper("siamese"), []
    with pr.ParameterSharing({"right": "left"}):
        for side in ("left", "right"):
            with pr.NameScope(side):
                towers.append(layers.fc(model, model.input("x", (None, 30)), "fc", dim_out=50))
    model.net.SquaredL2Distance(towers, "distance")
    return model, {"left/x": normal(3, 30), "right/x": -normal(3, 30)}


@pytest.mark.parametrize("name", MODELS)
def test_public_models_agree_with_caffe2(name, shared, path):
    model, ws = pr.load_nets(shared / "models" / name)
    reference = np.load(shared / "models" / name / "reference.npz")
    feeds = {key[3:]: reference[key] for key in reference if key.startswith("in:")}
    expected = {key[4:]: reference[key] for key in reference if not key.startswith("in:")}
    export_onnx(path, model, ws, outputs=list(expected))
    runtime = session(path)
    for output, found in zip(expected, runtime.run(list(expected), feeds)):
        want = expected[output]
        assert found.shape == want.shape
        np.testing.assert_allclose(found, want, rtol=1e-3, atol=1e-5 * np.abs(want).max())
    assert all(shape[0] is None for _, shape in signature(runtime).values())


def test_a_weight_used_ten_times_is_stored_once(path):
    model = pr.ModelHelper("tied")
    w, x = weight(model, "w", 512, 512), model.input("x", (None, 512))
    for use in range(10):
        x = model.net.MatMul([x, model.net.Transpose(w) if use == 9 else w], trans_b=use % 2) * 0.9
    agreeing(path, model, [x], {"x": normal(2, 512)})
    assert [tensor.name for tensor in onnx.load(path).graph.initializer] == ["w"]
    assert path.stat().st_size < 2**20 + 2**13


def test_ties_and_tags_are_in_the_metadata(path):
    model, feeds = siamese()
    found = agreeing(path, model, ["distance"], feeds).get_modelmeta().custom_metadata_map
    aliases = {"right/fc_w": "left/fc_w", "right/fc_b": "left/fc_b"}
    assert json.loads(found["paramreg.aliases"]) == aliases
    assert json.loads(found["paramreg.tags"]) == {"left/fc_w": ["WEIGHT"], "left/fc_b": ["BIAS"]}


def test_export_materializes_nothing(path):
    model, _ = siamese()
    ws = pr.Workspace(model)
    export_onnx(path, model, ws, outputs="distance")
    assert ws.nbytes == 0


def test_reused_names_stay_on_inputs_and_outputs(path):
    model = pr.ModelHelper("reuse")
    net, x = model.net, model.input("x", (None, 3))
    net.Tanh(x, "y")
    net.Relu(x, x)
    net.Add([x, "y"], "y")
    net.Sigmoid("y", "y")
    net.Copy("y", "z")
    runtime = agreeing(path, model, ["y", "z", weight(model, "w", 2), "x"], {"x": normal(2, 3)})
    assert list(signature(runtime)) == ["x"]
    assert [output.name for output in runtime.get_outputs()] == ["y", "z", "w", "x_out"]


def test_dropout_and_batch_norm_are_in_test_mode(path):
    model = pr.ModelHelper("train")
    vectors = [model.create_param(name, (3,), init.Uniform(0.5, 2.0)) for name in "abcd"]
    model.net.Dropout(model.net.SpatialBN([model.input("x", (None, 3, 2, 2)), *vectors]), "y")
    agreeing(path, model, ["y"], {"x": normal(2, 3, 2, 2)})


def test_zero_padding_before_a_maximum_counts(path):
    """ONNX Runtime folds some Pad nodes into the pool, which would drop the zeros."""
    model = pr.ModelHelper("padded")
    model.net.MaxPool(model.net.PadImage(model.input("x", (1, 1, 4, 4)), pad=1), "y", kernel=2)
    agreeing(path, model, ["y"], {"x": -np.abs(normal(1, 1, 4, 4))})


def test_unknown_inputs_are_worked_out_from_their_uses(path):
    model = pr.ModelHelper("foreign")
    net = model.net
    image, dense, ids, lengths, words = (
        model.input(name, None, None) for name in ("image", "dense", "ids", "lengths", "words")
    )
    table, bias = weight(model, "table", 9, 4), weight(model, "b", 4)
    maps = net.Conv([net.Scale(image, scale=2.0), weight(model, "k", 4, 3, 3, 3)], kernel=3)
    parts = [
        net.Flatten(net.AveragePool(maps, global_pooling=1)),
        net.FC([dense, weight(model, "w", 4, 7), bias]),
        net.SparseLengthsSum([table, ids, lengths]),
        net.FC([net.Gather([table, words]), weight(model, "v", 4, 8), bias]),
    ]
    feeds = {
        "image": normal(2, 3, 5, 6),
        "dense": normal(2, 7),
        "ids": np.array([1, 8, 1], "int64"),
        "lengths": np.array([0, 3], "int32"),
        "words": np.array([[1, 2], [3, 4]], "int64"),
    }
    assert signature(agreeing(path, model, [net.Sum(parts)], feeds)) == {
        "image": ("float", [None, 3, None, None]),
        "dense": ("float", [None, 7]),
        "ids": ("int64", [None]),
        "lengths": ("int32", [None]),
        "words": ("int64", [None, None]),
    }


def test_inputs_that_meet_before_their_use_get_one_rank(path):
    model = pr.ModelHelper("foreign")
    difference = model.net.Sub([model.input(name, None, None) for name in "ab"])
    model.net.Conv([difference, weight(model, "k", 2, 3, 1, 1)], "y", kernel=1)
    agreeing(path, model, ["y"], {"a": normal(1, 3, 2, 2), "b": -normal(1, 3, 2, 2)})


def test_input_shapes_overrule_the_guess(path):
    model = pr.ModelHelper("foreign")
    model.net.FC(
        [model.input("x", None, None), weight(model, "w", 2, 6), weight(model, "b", 2)], "y"
    )
    runtime = agreeing(path, model, ["y"], {"x": normal(4, 2, 3)}, input_shapes={"x": (None, 2, 3)})
    assert signature(runtime) == {"x": ("float", [None, 2, 3])}
    with pytest.raises(pr.ShapeError, match="FC"):
        export_onnx(path, model, pr.Workspace(model), outputs="y", input_shapes={"x": (1, 5)})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"left/xx": (1, 30)}, "Did you mean 'left/x'"),
        ({"left/x": (1, 31)}, r"declared as \(None, 30\)"),
        ({"left/x": "wide"}, "sequence of integers"),
        ([(1, 30)], "maps the names"),
    ],
)
def test_wrong_input_shapes_are_refused(shapes, message, path):
    model, _ = siamese()
    with pytest.raises(pr.ParamregError, match=message):
        export_onnx(path, model, pr.Workspace(model), outputs="distance", input_shapes=shapes)


def test_all_operators_without_a_translation_are_named_at_once(path):
    model = pr.ModelHelper("odd")
    model.input("x", (2,))
    model.net.builder.extend(
        [Op(kind, ("x",), ("x",)) for kind in ("Warp", "Relu", "Weave", "Warp")]
    )
    with pytest.raises(pr.ParamregError, match=r"Warp.*and 1 more\n  Weave"):
        export_onnx(path, model, pr.Workspace(model), outputs="x")
    assert not path.exists()


def test_large_models_use_external_data(path, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_LIMIT", 5000)
    model, feeds = siamese()
    more = model.net.MatMul(["left/x", weight(model, "w", 30, 20)])
    agreeing(path, model, ["distance", more], feeds)
    assert path.stat().st_size < 5000
    assert path.with_name("model.onnx.data").stat().st_size == 2 * 4096 + 30 * 20 * 4


@pytest.mark.parametrize("limit", [0, writing.INLINE_LIMIT])
def test_a_failed_export_keeps_the_old_files(limit, path, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_LIMIT", limit)
    model, feeds = siamese()
    agreeing(path, model, ["distance"], feeds)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    unloaded = model.create_param("unloaded", (2,), init.External())
    with pytest.raises(pr.ParamregError, match="unloaded"):
        export_onnx(path, model, pr.Workspace(model), outputs=["distance", unloaded])
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_missing_extra_says_how_to_install_it(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    model, _ = siamese()
    with pytest.raises(pr.ParamregError, match=r'pip install "\.\[onnx\]"'):
        export_onnx(path, model, pr.Workspace(model), outputs="distance")


def test_listing_the_operators_does_not_import_onnx():
    code = (
        "import sys; from paramreg.formats.onnx import exportable_operators as names;"
        "print('FC' in names(), 'onnx' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"


@pytest.mark.parametrize("cell", ["rnn", "lstm", "gru"])
def test_unrolled_cells(cell, path):
    model = pr.ModelHelper("steps")
    x, lengths = model.input("x", (None, 4, 3)), model.input("lengths", (None,), "int32")
    y, _ = layers.unroll(model, x, "rnn", 5, cell=cell, lengths=lengths, bidirectional=True)
    agreeing(path, model, [y], {"x": normal(3, 4, 3), "lengths": np.array([4, 0, 2], "int32")})


def test_a_transformer_with_shared_layers_and_a_free_length(path):
    model = pr.ModelHelper("encoder")
    x = layers.embedding(model, model.input("ids", (None, None), "int64"), "embed", 20, 8)
    with pr.ParameterSharing({"layer_*": "layer"}):
        for depth in range(3):
            with pr.NameScope(f"layer_{depth}"):
                attended = layers.multi_head_attention(model, x, "attention", 2, causal=True)
                x = model.net.Gelu(layers.layer_norm(model, x + attended, "norm"))
    for batch, length in ((2, 5), (1, 3)):
        agreeing(path, model, [x], {"ids": np.arange(batch * length).reshape(batch, length)})
    stored = [tensor.name for tensor in onnx.load(path).graph.initializer]
    assert sorted(stored) == sorted(info.name for info in model.params())


def _caffe2_lstm(folder, feeds):
    from caffe2.python import core, model_helper, rnn_cell, workspace

    workspace.ResetWorkspace()
    model, values = model_helper.ModelHelper(name="lstm"), core.Net("values")
    model.net.AddExternalInputs(*feeds)
    model.net.Copy(rnn_cell.LSTM(model, "x", "lengths", ["h", "c"], 3, 4, scope="lstm")[0], "y")
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    for name in map(str, model.params):
        value = workspace.FetchBlob(name)
        values.GivenTensorFill([], name, shape=value.shape, values=value.ravel())
    for name, net in (("init_net", values), ("predict_net", model.net)):
        with open(f"{folder}/{name}.pb", "wb") as file:
            file.write(net.Proto().SerializeToString())
    return workspace.FetchBlob("y")


def test_an_lstm_from_caffe2_keeps_its_length_free(caffe2, path):
    states = {"h": normal(1, 2, 4), "c": -normal(1, 2, 4)}
    feeds = {"x": normal(5, 2, 3), "lengths": np.array([5, 3], "int32"), **states}
    expected = caffe2(_caffe2_lstm, str(path.parent), feeds)
    export_onnx(path, *pr.load_nets(path.parent), outputs="y")
    runtime = session(path)
    assert signature(runtime)["x"] == ("float", [None, None, 3])
    np.testing.assert_allclose(runtime.run(None, feeds)[0], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_bfloat16_warns_if_onnx_runtime_cannot_load_it(dtype, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, path = pr.ModelHelper("m"), tmp_path / "m.onnx"
    net, table = model.net, model.create_param("table", (6, 4), dtype="bfloat16")
    rows = table[model.input("ids", (None,), "int64"), 1:, None].T[0, ...]
    moved = net.Flatten(net.Concat(net.Split(net.Reshape(rows, shape=(2, -1)), 2, axis=0)))
    y = net.Relu(net.Cast(moved, to=dtype))
    if dtype == "float32":
        export_onnx(path, model, pr.Workspace(model), outputs=y)
        runtime.InferenceSession(path)
        return
    with pytest.warns(UserWarning, match="computes 'Relu' in bfloat16"):
        export_onnx(path, model, pr.Workspace(model), outputs=y)
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        runtime.InferenceSession(path)
