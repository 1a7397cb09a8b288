"""Views, LoRA and weight norm hold through `to_module`."""

import pickle

import numpy as np
import pytest

import paramreg as pr
from paramreg import derive, layers, optim

torch = pytest.importorskip("torch")

from paramreg.torch import to_module  # noqa: E402
from tests.support.modules import DEVICE, tensors  # noqa: E402

IDS = {"ids": np.array([1, 4, 4, 0])}


def autoencoder(how):
    """Its decoder is its encoder transposed, and its head the first rows of its table."""
    model = pr.ModelHelper("autoencoder")
    rules = {"decoder_w": derive.Transposed("encoder_w"), "head_w": derive.Rows("embed_w", 0, 4)}
    with pr.ParameterSharing(rules):
        x = layers.embedding(model, model.input("ids", (None,), "int64"), "embed", 6, 5)
        x = layers.fc(model, model.net.Tanh(layers.fc(model, x, "encoder", 3)), "decoder", 5)
        model.net.SumSqrElements(layers.fc(model, x, "head", 4) - 1.0, "loss")
    if how:
        model.reparameterize(["encoder_w", "embed_w"], how)
    return model


@pytest.mark.parametrize("how", [None, derive.LoRA(2, alpha=4), derive.WeightNorm()], ids=repr)
def test_three_steps_reach_the_same_weights(how):
    model = autoencoder(how)
    ws, train = pr.Workspace(model), optim.SGD(0.01).minimize(model, "loss")
    module, first = to_module(model, ws, outputs="loss").to(DEVICE), dict(ws)
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    for _ in range(3):
        expected = ws.run(train, IDS, "loss")["loss"]
        optimizer.zero_grad()
        (loss := module(*tensors(IDS))).backward()
        optimizer.step()
        assert loss.item() == pytest.approx(expected, 1e-5)
    found = {name: x.numpy(force=True) for name, x in module.named_parameters()}
    assert found.keys() == first.keys()
    for name, value in found.items():
        np.testing.assert_allclose(value, ws[name], 1e-4, 1e-6, err_msg=name)
    still = {name for name in found if np.array_equal(found[name], first[name])}
    assert still == ({"encoder_w", "embed_w"} if isinstance(how, derive.LoRA) else set())

    again = pr.Workspace(model)
    pr.visit.copy(again, pickle.loads(pickle.dumps(module)))
    assert again.run(model.net, IDS, "loss")["loss"] == pytest.approx(module(*tensors(IDS)).item())

    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*tensors(IDS)), module(*tensors(IDS)))
    assert module.to("meta")(*tensors(IDS, "meta")).is_meta


def test_a_view_reads_through_the_lora_of_its_source():
    model = autoencoder(derive.LoRA(2))
    ws = pr.Workspace(model)
    ws["encoder_w_lora_b"] = np.ones((3, 2))
    found = to_module(model, ws, outputs=model.net.Copy("decoder_w"))()
    expected = ws["encoder_w"] + ws["encoder_w_lora_b"] @ ws["encoder_w_lora_a"]
    np.testing.assert_allclose(found.detach(), expected.T, 1e-5)


def test_a_merged_lora_leaves_plain_weights():
    model = autoencoder(derive.LoRA(2))
    ws = pr.Workspace(model)
    ws["encoder_w_lora_b"] = np.ones((3, 2))
    before = to_module(model, ws, outputs="loss")
    model.merge(["encoder_w", "embed_w"])
    after = to_module(model, ws, outputs="loss")
    torch.testing.assert_close(after(*tensors(IDS, "cpu")), before(*tensors(IDS, "cpu")))
    assert all(x.requires_grad and "lora" not in name for name, x in after.named_parameters())
