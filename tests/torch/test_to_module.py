"""Whole models as modules: they agree, train alike, and are ordinary PyTorch."""

import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers, optim
from paramreg.cli import main
from paramreg.errors import ParamregWarning
from tests.formats.test_foreign_nets import PINN, ZOO, assert_agree, reference
from tests.support import models
from tests.support.peers import run_in_caffe2

torch = pytest.importorskip("torch")

from paramreg.torch import to_module  # noqa: E402
from paramreg.torch.exporting import export_program  # noqa: E402
from tests.support.modules import DEVICE, run, tensors  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"


def module_of(model, outputs="loss"):
    return to_module(model, pr.Workspace(model), outputs=outputs).to(DEVICE)


def values_of(module):
    state = module.state_dict()
    return {name: state[path].cpu().numpy() for path, name in module._paramreg_names.items()}


@pytest.mark.parametrize("name", [*PINN, *ZOO, "adain", "tinyyolo", "lenet-tutorial"])
def test_public_models_agree_with_caffe2(name, shared):
    feeds, outputs, inner = reference(shared / "models" / name)
    model, ws = pr.load_nets(shared / "models" / name)
    expected = outputs | inner
    module = pickle.loads(pickle.dumps(to_module(model, ws, outputs=list(expected))))
    assert_agree(run(module.to(DEVICE).eval(), model, feeds, list(expected)), expected)


def siamese_example(rng):
    from siamese import build

    images = {f"{s}/image": rng.random((8, 1, 8, 8), "f") for s in ("left", "right")}
    return build()[0], images | {"same": np.float32(np.arange(8) % 2)}


def tied_lstm(rng):
    from char_lstm import LENGTH, build

    text = rng.integers(11, size=(2, 3, LENGTH), dtype="int32")
    return build(11, 8)[0], {"text": text[0], "following": text[1]}


def sparse_table(rng):
    return models.lookup(param_type="SPARSE"), {"ids": rng.integers(8, size=5)}


@pytest.mark.parametrize("make", [siamese_example, tied_lstm, sparse_table])
def test_three_steps_reach_the_same_weights(make, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    model, feeds = make(np.random.default_rng(0))
    ws, train = pr.Workspace(model), optim.SGD(0.05).minimize(model, "loss")
    module = to_module(model, ws, outputs="loss").to(DEVICE)
    optimizer, first = torch.optim.SGD(module.parameters(), 0.05), dict(ws)
    for _ in range(3):
        ws.run(train, feeds)
        optimizer.zero_grad()
        module(*tensors(feeds)).backward()
        optimizer.step()
    found = values_of(module)
    assert found.keys() == first.keys()
    for name, value in found.items():
        np.testing.assert_allclose(value, ws[name], 1e-4, 1e-5, err_msg=name)
    assert all(np.abs(found[n] - first[n]).max() > 1e-4 for n in found if not n.endswith("_b"))


@pytest.mark.parametrize(("make", "output"), [(siamese_example, "distance"), (tied_lstm, "output")])
def test_trained_weights_go_out_to_caffe2(make, output, monkeypatch, caffe2, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    model, feeds = make(np.random.default_rng(0))
    ws = pr.Workspace(model)
    module = to_module(model, ws, outputs=["loss", output]).to(DEVICE)
    module(*tensors(feeds))[0].backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    pr.visit.copy(ws, module)
    nets = [path.read_bytes() for path in pr.save_nets(tmp_path, model, ws, outputs=output)]
    expected = run(module.eval(), model, feeds, ["loss", output])[output]
    assert_agree(caffe2(run_in_caffe2, nets, feeds, [output]), {output: expected})


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_have_the_same_gradients(seed):
    model, feeds = models.random_model(seed)
    ws, module = pr.Workspace(model), module_of(model)
    first = dict(ws)
    taken = {name: feeds[name] for name in inspect.signature(module.forward).parameters}
    ws.run(optim.SGD(1.0).minimize(model, "loss"), feeds)
    module(*tensors(taken)).backward()
    for name, parameter in module.named_parameters():
        step = first[name] - ws[name]
        np.testing.assert_allclose(parameter.grad.to_dense().cpu(), step, 1e-3, 1e-5)


def test_each_parameter_is_one_tensor_of_its_kind():
    model = models.siamese(norm=True)
    model.freeze("right/fc2_w")
    module = module_of(model)
    learns = {name: x.requires_grad for name, x in module.named_parameters()}
    assert [name for name, _ in module.named_buffers()] == ["left.bn_rm", "left.bn_riv"]
    assert len(learns) == 6 and [name for name in learns if not learns[name]] == ["left.fc2_w"]


def test_a_sparse_table_gets_sparse_gradients():
    module = module_of(models.lookup(param_type="SPARSE"))
    module(torch.tensor([1, 5], device=DEVICE)).backward()
    assert module.e_w.grad.is_sparse and module.e_w.grad.coalesce().indices().tolist() == [[1, 5]]


def test_the_module_has_values_of_its_own():
    model = models.siamese()
    ws = pr.Workspace(model)
    before = ws["left/fc1_w"].copy()
    to_module(model, ws, outputs="loss").left.fc1_w.data.zero_()
    np.testing.assert_array_equal(ws["left/fc1_w"], before)


def test_train_and_eval_switch_dropout_and_batch_norm():
    model, feeds = models.siamese(norm=True, dropout=0.5), models.images(batch=16)
    module, given = module_of(model).eval(), tensors(feeds)
    expected = pr.Workspace(model).run(model.predict_net("loss"), feeds, "loss")["loss"]
    assert module(*given).item() == pytest.approx(expected, 1e-5)
    assert not module.left.bn_rm.any()
    assert module.train()(*given) != module(*given)
    assert module.left.bn_rm.all()


def test_it_is_ordinary_pytorch():
    class Local(init.Gaussian):
        """Does not pickle."""

    model = models.siamese(norm=True, weight_init=Local())
    module = module_of(model).eval()
    free = [{0: (batch := torch.export.Dim("batch"))}, {0: batch}]
    others = [
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        torch.compile(module, fullgraph=True, backend="aot_eager"),
        torch.export.export(module, tuple(tensors(models.images())), dynamic_shapes=free).module(),
    ]
    given = tensors(models.images(1, batch=7))
    for other in others:
        torch.testing.assert_close(other(*given), module(*given))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert module(*given).item() == pytest.approx(others[0].float()(*given).item(), 0.05)
    assert others[0].double()(*[x.double() for x in given]).dtype == torch.float64
    assert others[1].to("meta")(*[x.to("meta") for x in given]).is_meta
    assert "left_fc1 = F.linear(left_image, self.left.fc1_w, self.left.fc1_b)" in str(module)


def test_a_transformer_keeps_its_batch_and_length_free():
    model = pr.ModelHelper("transformer")
    ids, mask = (model.input(name, (None, None), "int64") for name in ("ids", "mask"))
    with pr.ParameterSharing({"head_w": "embed_w"}):
        x = layers.embedding(model, ids, "embed", 11, 8)
        x += layers.multi_head_attention(model, x, "attention", 2, mask=mask, causal=True)
        y = layers.fc(model, layers.layer_norm(model, x, "norm"), "head", 11, axis=2)
    module, rng = module_of(model, y), np.random.default_rng(0)
    batches = [
        {"ids": rng.integers(11, size=size), "mask": np.tri(*size, 2, "int64")}
        for size in ((3, 5), (1, 9))
    ]
    free = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2
    program = torch.export.export(module, tuple(tensors(batches[0])), dynamic_shapes=free)
    for other in (program.module(), torch.compile(module, fullgraph=True, backend="eager")):
        for feeds in batches:
            assert_agree(
                run(other, model, feeds, [y]), pr.Workspace(model).run(model.net, feeds, y)
            )
    assert module.to("meta")(*tensors(batches[1], "meta")).shape == (1, 9, 11)


def test_names_that_python_refuses_still_work():
    model = pr.ModelHelper("1 odd")
    x = model.input("lambda", (None, 2))
    for name in ("training", "a", "a/b", "a.b", "forward/0", "x'); 1/0 #"):
        x = x + model.create_param(name, (2,), init.Constant(1))
    assert module_of(model, x)(torch.zeros(1, 2, device=DEVICE)).tolist() == [[6, 6]]


def test_one_error_names_all_that_does_not_translate():
    model = pr.ModelHelper("m")
    x = model.input("x", (None,))
    outputs = [model.net.NanCheck(x), model.net.Summarize(x, "summary")]
    with pytest.raises(pr.ParamregError, match=r"(?s)no PyTorch translation.*NanCheck.*Summarize"):
        module_of(model, outputs)


LOAD = """
import sys, torch
module = torch.export.load("m.pt2").module()
torch.save([module(*given) for given in torch.load("given.pt")], "results.pt")
assert "paramreg" not in sys.modules
"""


def test_an_exported_program_loads_without_paramreg(tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(EXAMPLES / "siamese.yaml"), "-o", str(tmp_path / "m.pt2")])
    model, rng = pr.load_yaml(EXAMPLES / "siamese.yaml"), np.random.default_rng(0)
    shapes = {name: model.net.input_types[name].shape[1:] for name in model.inputs}
    batches = [{n: rng.random((size, *s), "f") for n, s in shapes.items()} for size in (1, 40)]
    torch.save([tensors(feeds, "cpu") for feeds in batches], tmp_path / "given.pt")
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)
    (output,) = model.outputs
    for feeds, found in zip(batches, torch.load(tmp_path / "results.pt"), strict=True):
        expected = pr.Workspace(model).run(model.predict_net(output), feeds, output)[output]
        np.testing.assert_allclose(found.detach(), expected, 1e-4, 1e-6)


@pytest.mark.parametrize("name", ["lenet-tutorial", "pinn-xor"])
@pytest.mark.filterwarnings("ignore:The program fixes")
def test_nets_that_declare_no_shapes_export(name, shared, tmp_path):
    feeds, outputs, _ = reference(shared / "models" / name)
    model, ws = pr.load_nets(shared / "models" / name)
    export_program(tmp_path / "m.pt2", model, ws, outputs=list(outputs), input_shapes={})
    module = torch.export.load(tmp_path / "m.pt2").module().to(DEVICE)
    assert_agree(run(module, model, feeds, list(outputs)), outputs)


def test_exporting_tells_which_free_axis_it_fixes(tmp_path):
    model = pr.ModelHelper("m")
    y = model.net.Reshape(layers.fc(model, model.input("x", (None, 2)), "fc", 2), shape=(1, 2))
    with pytest.warns(ParamregWarning, match="fixes axis 0 of 'x' at 1"):
        export_program(tmp_path / "m.pt2", model, pr.Workspace(model), outputs=y, input_shapes={})
