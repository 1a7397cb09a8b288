"""Other people's files: the public models, and small nets with the oddities of real ones."""

import numpy as np
import pytest
from google.protobuf import text_format

import paramreg as pr
from paramreg import init, layers, optim, visit
from paramreg.errors import ParamregWarning
from paramreg.formats.nets.saving import save_predictor
from paramreg.proto import schema
from tests.support.peers import run_in_caffe2

PINN = ["pinn-ac", "pinn-hemt", "pinn-xor", "pinn-xor-adjoint"]
ZOO = [
    f"zoo-{n}" for n in ("bvlc_alexnet", "densenet121", "inception_v1", "resnet50", "squeezenet")
]


def reference(folder):
    with np.load(folder / "reference.npz") as stored:
        return [
            {key.split(":", 1)[1]: stored[key] for key in stored if key.startswith(kind)}
            for kind in ("in:", "out:", "mid:")
        ]


def assert_agree(got, expected):
    for name, value in expected.items():
        assert np.abs(got[name] - value).max() <= 1e-4 * np.abs(value).max(), name


@pytest.mark.parametrize("name", [*PINN, *ZOO, "adain", "tinyyolo", "lenet-tutorial"])
def test_public_models_load_run_agree_and_resave(name, shared, caffe2, tmp_path):
    feeds, outputs, inner = reference(shared / "models" / name)
    model, ws = pr.load_nets(shared / "models" / name)
    assert (set(model.inputs), set(model.outputs)) == (set(feeds), set(outputs))
    assert_agree(ws.run(model.net, feeds, [*outputs, *inner]), outputs | inner)
    paths = pr.save_nets(tmp_path, model, ws, outputs=model.outputs)
    again, values = pr.load_nets(*paths)
    assert_agree(values.run(again.net, feeds, outputs), outputs)
    nets = [path.read_bytes() for path in paths]
    assert_agree(caffe2(run_in_caffe2, nets, feeds, list(outputs)), outputs)


@pytest.mark.parametrize("name", [*PINN, "tinyyolo", "zoo-resnet50"])
def test_public_models_fine_tune_their_weights_but_not_their_statistics(name, shared):
    feeds, *_ = reference(shared / "models" / name)
    model, ws = pr.load_nets(shared / "models" / name)
    loss = model.net.SumSqrElements(model.outputs[0])
    train = optim.Adam(1e-4).minimize(model, loss)
    assert ws.run(train, feeds, loss)[loss] > ws.run(train, feeds, loss)[loss]
    moved = set(visit.diff(ws, pr.Workspace(model)))
    statistics = {op.inputs[i] for op in model.net.ops if op.type == "SpatialBN" for i in (3, 4)}
    assert moved == set(model.registry) - statistics
    assert statistics == {info.name for info in model.params(tags="COMPUTED")}


def test_a_new_head_goes_on_a_foreign_net(shared):
    model, ws = pr.load_nets(shared / "models/zoo-resnet50")
    assert layers.fc(model, "gpu_0/pred", "head", 3).shape == (None, 3)
    ws.reinitialize("gpu_0/pred_w", init.Constant(2))
    assert (ws["gpu_0/pred_w"] == 2).all()


@pytest.mark.parametrize(
    ("name", "inputs", "missing"),
    [
        ("style-crayon", 1, "StylizerPreprocess, BRG.*Deprocess"),
        ("reagent-parametric", 3, "SparseToDenseMask, "),
    ],
)
def test_unknown_operators_load_resave_and_are_listed(name, inputs, missing, shared, tmp_path):
    model, ws = pr.load_nets(shared / "models" / name)
    assert len(model.inputs) == inputs
    pr.save_nets(tmp_path, model, ws, outputs=model.outputs)
    again, values = pr.load_nets(tmp_path)
    assert [op[:3] for op in again.net.ops] == [
        op[:3] for op in model.predict_net(model.outputs).ops
    ]
    assert again.params() and all(np.array_equal(values[n], ws[n]) for n in values)
    with pytest.raises(pr.ParamregError, match=missing):
        values.run(again.net)


def test_an_lfs_pointer_is_named(shared):
    with pytest.raises(pr.FormatError, match="init_net.pb.*Git LFS"):
        pr.load_nets(shared / "models/lfs-pointer")


def test_a_loaded_net_touches_no_file_unless_allowed(tmp_path):
    save = f'''op {{ type: "Save" input: "y" arg {{ name: "db" s: "{tmp_path}/out" }}
        arg {{ name: "db_type" s: "minidb" }} arg {{ name: "absolute_path" i: 1 }} }}'''
    model, ws = load(tmp_path, WEIGHTS, FC + save)
    with pytest.raises(pr.ParamregError, match="allow_files"):
        ws.run(model.net, {"x": np.ones((1, 2))})
    assert not (tmp_path / "out").exists()
    model, ws = load(tmp_path, WEIGHTS, FC + save, allow_files=True)
    ws.run(model.net, {"x": np.ones((1, 2))})
    assert (tmp_path / "out").exists()


def fill(name, shape, values=None, kind=None):
    kind = kind or ("ConstantFill" if values is None else "GivenTensorFill")
    given = "" if values is None else f'arg {{ name: "values" floats: {values} }}'
    return (
        f'op {{ type: "{kind}" output: "{name}" arg {{ name: "shape" ints: {shape} }} {given} }}\n'
    )


W, B = fill("w", [2, 2], [1, 2, 3, 4]), fill("b", [2], [0, 1])
WEIGHTS = W + B
FC = 'op { type: "FC" input: ["x", "w", "b"] output: "y" }\n'
ON_GPU = """ engine: "CUDNN" arg { name: "use_cudnn" i: 1 }
    device_option { device_type: 1 cuda_gpu_id: 3 } }"""


def load(folder, init_text, predict_text, **options):
    (folder / "init").write_text(init_text)
    (folder / "predict").write_text(predict_text)
    return pr.load_nets(folder / "init", folder / "predict", **options)


@pytest.mark.parametrize(
    ("init_text", "predict_text"),
    [
        (WEIGHTS, FC),
        (WEIGHTS, FC + 'external_input: ["w", "x", "unused", "b", "x"] external_output: "y"'),
        (WEIGHTS + fill("x", [1]) + fill("y", [1]), FC),
        (fill("x", [1, 1], [0]) + WEIGHTS + W, FC),
        (fill("x", [1, 2]) + WEIGHTS, FC),
        (fill("x", [1, 2], [5, 6]) + WEIGHTS, FC),
        (
            WEIGHTS,
            FC.replace(
                " }",
                ON_GPU,
            ),
        ),
    ],
)
def test_the_data_input_is_found(init_text, predict_text, tmp_path):
    model, ws = load(tmp_path, init_text, predict_text)
    assert (model.inputs, model.outputs) == (["x"], ["y"])
    assert [(p.name, *p.tags) for p in model.params()] == [("w", "WEIGHT"), ("b", "BIAS")]
    assert ws.run(model.net, {"x": np.ones((1, 2))}, "y")["y"].tolist() == [[3, 8]]


def test_a_real_weight_of_one_element_is_no_placeholder(tmp_path):
    model, _ = load(tmp_path, fill("w", [1, 1], [0]) + fill("b", [1]) + fill("x", [1]), FC)
    assert (model.inputs, list(model.registry)) == (["x"], ["w", "b"])


def nested(depth):
    return 'op { type: "If" input: "x" arg { name: "n" n { ' * depth + "} } }" * depth


@pytest.mark.parametrize(
    ("init_text", "predict_text", "message"),
    [
        ("", FC, "init: The file is empty"),
        ("\n<!DOCTYPE html><html>", FC, "init: This is an HTML page"),
        (WEIGHTS, "op { tpye: 1 }", "predict: It is text, but not a Caffe2 net: 1:"),
        (WEIGHTS, "\x08\x07\x12\x07pytorch", "predict: It is not a"),
        (FC, WEIGHTS, "swapped"),
        (WEIGHTS, WEIGHTS, "predict is not a predict net"),
        (FC, FC, "init is not an init net"),
        (W, FC, "init: Weights are lost: 'b'"),
        (fill("w", [1, 1], [0]) + fill("b", [1, 1], [0]), FC, "Weights are lost: 'b'"),
        (fill("w", [1, 1], [0]) + B, FC, "Weights are lost: 'w'"),
        (WEIGHTS + fill("w", [2, 2], [1, 2, 3, 5]), FC, "fills 'w' twice"),
        (fill("w", [2, 2], [1, 2, 3]) + B, FC, "init: .*'w'.*has 3 values"),
        (fill("w", [-2, 2]) + B, FC, "init: .*negative"),
        (fill("w", [2**40, 2**40]) + B, FC, "init: .*overflows"),
        (fill("w", [2, 2**41], kind="XavierFill") + B, FC, "init: .*16.0 TiB.*max_memory"),
        (W + fill("b", [3]), FC, "predict: FC.*2 and 3"),
        (WEIGHTS, nested(40), "predict: .*32 levels"),
        (WEIGHTS, nested(2000), "predict: .*32 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_named_with_its_cause(init_text, predict_text, message, tmp_path):
    with pytest.raises(pr.FormatError, match=message):
        load(tmp_path, init_text, predict_text)


def test_a_seeded_fill_gives_caffe2s_values(caffe2, tmp_path):
    own_seed = fill("b", [2], kind="GaussianFill").replace(
        "output", "device_option { random_seed: 9 } output"
    )
    text = "device_option { random_seed: 5 }" + fill("w", [2, 2], kind="XavierFill") + own_seed
    _, ws = load(tmp_path, text, FC)
    data = text_format.Parse(text, schema.NetDef()).SerializeToString()
    for name, value in caffe2(run_in_caffe2, [data], {}, ["w", "b"]).items():
        np.testing.assert_allclose(ws[name], value, 1e-5)


def test_unknown_fields_and_fills_survive_resaving(tmp_path):
    predict, unknown = schema.NetDef(name="n"), b"\xf8\x07\x2a"
    op = predict.op.add(type="Int8FC", input=["x", "w"], output=["y"], engine="DNNLOWP")
    op.arg.add(name="table").t.dims.append(4)
    op.MergeFromString(unknown)
    (tmp_path / "predict").write_bytes(predict.SerializeToString() + unknown)
    (tmp_path / "init").write_text(fill("w", [2], kind="Int8GivenTensorFill"))
    model, ws = pr.load_nets(tmp_path)
    assert (model.param_info("w").shape, model.param_info("w").dtype) == ((2,), "uint8")
    paths = pr.save_nets(tmp_path / "out", model, ws, outputs="y")
    init_net, saved = (schema.NetDef.FromString(path.read_bytes()) for path in paths)
    assert saved.op[0].SerializeToString() == op.SerializeToString()
    assert (
        saved.SerializeToString().endswith(unknown) and init_net.op[0].type == "Int8GivenTensorFill"
    )
    with pytest.raises(pr.ParamregError, match="Int8GivenTensorFill, Int8FC"):
        ws.run(model.net, {"x": 1})


IDS = fill("ids", [1], [1], "GivenTensorIntFill").replace("floats", "ints")


def node(kind, inputs, output):
    return f'op {{ type: "{kind}" input: {inputs.split()} output: "{output}" }}\n'


@pytest.mark.parametrize(
    ("fills", "ops", "inputs", "computed"),
    [
        (fill("x", [0], []) + fill("z", [0], []), FC + node("Add", "y z", "s"), ["x", "z"], []),
        (fill("d", [1]), node("Scale", "d", "x") + FC + node("Add", "y z", "s"), ["d", "z"], []),
        (fill("x", [1, 2]) + fill("z", [1, 2]), FC + node("FC", "z w b", "s"), ["x", "z"], []),
        (fill("x", [1]) + fill("gate", [1], [0]), FC + node("Mul", "gate y", "s"), ["x"], []),
        (
            fill("x", [1], [0]) + fill("pos", [1, 2]),
            node("Add", "pos x", "h") + node("FC", "h w b", "y"),
            ["x"],
            [],
        ),
        (
            fill("x", [1, 2], [1, 2]) + fill("z", [1, 2], [3, 4]),
            FC + node("FC", "z w b", "s"),
            ["x", "z"],
            [],
        ),
        (IDS, node("Gather", "w ids", "x") + FC, ["ids"], []),
        (fill("k", [], [255]), node("Div", "d k", "x") + FC, ["d"], ["k"]),
        (fill("anchor", [2], [1, 2]), FC + node("Propose", "y anchor", "s"), ["x"], ["anchor"]),
    ],
)
def test_inputs_are_told_from_constants(fills, ops, inputs, computed, tmp_path):
    model, _ = load(tmp_path, WEIGHTS + fills, ops)
    assert (model.inputs, [p.name for p in model.params(tags="COMPUTED")]) == (inputs, computed)


def test_a_wrong_guess_can_be_corrected(tmp_path):
    files = WEIGHTS + fill("z", [1, 2], [3, 4]), FC + node("Add", "y z", "s")
    assert load(tmp_path, *files)[0].inputs == ["x"]
    assert load(tmp_path, *files, input_shapes={"z": (None, 2)})[0].inputs == ["x", "z"]


def test_a_net_without_weights_may_have_an_empty_init_net(tmp_path):
    load(tmp_path, "", 'op { type: "Relu" input: "x" output: "y" }')
    model, ws = pr.load_nets(tmp_path)
    assert ws.run(model.net, {"x": np.float32([-1, 2])}, "y")["y"].tolist() == [0, 2]


ODD_INIT = (
    WEIGHTS
    + fill("spare_w", [2, 2], [1, 0, 0, 1])
    + r"""op { type: "Int8GivenIntTensorFill" output: "q" arg { name: "shape" ints: 1 }
               arg { name: "values" ints: 7 } arg { name: "Y_scale" f: 0.5 } }
          op { type: "NovelFill" output: "table" }
          op { type: "Pin" input: "table" }"""
)
ODD_PREDICT = (
    FC
    + """op { type: "Watch" input: "y" }
         op { type: "FC" input: ["y", "spare_w", "b"] output: "unread" }
         op { type: "Print" input: "unread" }
         op { type: "Novel" input: ["y", "q", "table"] output: "z" }
         op { type: "Watch" input: "z" }
         external_output: "z" """
)


def saved_ops(folder, model, ws, outputs):
    paths = pr.save_nets(folder, model, ws, outputs=outputs)
    return [list(schema.NetDef.FromString(path.read_bytes()).op) for path in paths]


@pytest.mark.parametrize("by_way_of_a_predictor", [False, True])
def test_whatever_loads_saves_whole(tmp_path, by_way_of_a_predictor):
    model, ws = load(tmp_path, ODD_INIT, ODD_PREDICT)
    if by_way_of_a_predictor:
        save_predictor(tmp_path / "a.minidb", model, ws, outputs=model.outputs)
        model, ws = pr.load_nets(tmp_path / "a.minidb")
    model.net.Relu("y")
    for ops, text in zip(saved_ops(tmp_path / "out", model, ws, "z"), (ODD_INIT, ODD_PREDICT)):
        assert ops == list(text_format.Parse(text, schema.NetDef()).op)


def test_a_cut_net_keeps_only_the_unknown_operators_that_act_on_its_part(tmp_path):
    model, ws = load(tmp_path, ODD_INIT, ODD_PREDICT)
    model.outputs = ["y"]
    ops = saved_ops(tmp_path / "out", model, ws, model.outputs)[1]
    assert [op.type for op in ops] == ["FC", "Watch"]


def test_a_net_without_outputs_saves(tmp_path):
    model, ws = load(tmp_path, W, 'op { type: "Send" input: ["x", "w"] }')
    init_ops, ops = saved_ops(tmp_path / "out", model, ws, model.outputs)
    assert [op.type for op in init_ops + ops] == ["GivenTensorFill", "Send"]


def test_a_checkpoint_says_that_it_leaves_out_quantized_weights(tmp_path):
    with pytest.warns(ParamregWarning, match="quantized 'q'"):
        pr.save_checkpoint(tmp_path / "a.npz", load(tmp_path, ODD_INIT, ODD_PREDICT)[1])
