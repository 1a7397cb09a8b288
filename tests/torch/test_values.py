"""Checkpoints and `visit` on modules."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import paramreg as pr  # noqa: E402
import paramreg.torch as prt  # noqa: E402
from paramreg import derive, layers, visit  # noqa: E402
from tests.support.models import images, siamese  # noqa: E402
from tests.support.tied import IDS, Tied, assert_unchanged, is_tied, shared, state  # noqa: E402


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("make", [Tied, shared, lambda: Tied(tied=False)])
def test_a_checkpoint_loads_and_its_file_stays_as_it_is(suffix, device, make, tmp_path):
    path, source = tmp_path / f"a.{suffix}", shared(1)
    pr.save_checkpoint(path, torch.compile(source))
    assert pr.open_checkpoint(path).ties == {"head.weight": "embed.weight"}
    with torch.device(device):
        module = make()
    was_tied, written = is_tied(module), path.read_bytes()
    pr.load_checkpoint(path, module)
    assert torch.equal(module(IDS), source(IDS)) and is_tied(module) == was_tied
    module.head.weight.data.zero_()
    assert bool(module.embed.weight.any()) != was_tied and path.read_bytes() == written


def test_a_refused_load_changes_nothing():
    module = shared()
    before, arrays = state(module), {n: x.numpy() for n, x in Tied(False, 1).state_dict().items()}
    with pytest.raises(pr.SharingError, match="different values"):
        pr.load_checkpoint(arrays, module)
    assert_unchanged(module, before)
    pr.load_checkpoint(arrays, module, params=prt.params(module, scope="mix"))
    assert np.array_equal(module.mix.bias.detach(), arrays["mix.bias"])
    assert torch.equal(module.head.bias, before["head.bias"][1])


def test_values_pass_both_ways_between_a_module_and_a_workspace(tmp_path):
    model, x = pr.ModelHelper("m"), np.random.default_rng(0).normal(size=(4, 3)).astype("f")
    with pr.ParameterSharing({"back_w": derive.Transposed("fc_w")}):
        y = layers.fc(model, model.input("x", (None, 3)), "fc", 2)
        y = layers.fc(model, layers.batch_norm(model, y, "bn"), "back", 3)
    ws, path = pr.Workspace(model), tmp_path / "a.safetensors"
    ws.run(model.net, {"x": x})
    with torch.device("meta"):
        module = nn.ModuleDict(
            {"fc": nn.Linear(3, 2), "bn": nn.BatchNorm1d(2), "back": nn.Linear(2, 3)}
        )
    prt.share(module, {"back.weight": derive.Transposed("fc.weight")})
    pr.save_checkpoint(path, ws, names="torch")
    pr.load_checkpoint(path, module)
    run, expected = nn.Sequential(*module.values()), ws.run(model.predict_net(y), {"x": x}, y)[y]
    np.testing.assert_allclose(run.eval()(torch.tensor(x)).detach(), expected, 1e-5)
    run.train()(torch.tensor(x))
    assert list(visit.diff(ws, module)) == ["bn.running_mean", "bn.running_var"]
    pr.save_checkpoint(path, module)
    pr.load_checkpoint(path, ws, names="torch")
    assert visit.diff(module, ws) == visit.diff(path, module) == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_average_moves_once_per_parameter_and_resumes(dtype, tmp_path):
    shadow = shared().to(dtype)
    nn.init.ones_(shadow.embed.weight)
    live = copy.deepcopy(shadow)
    nn.init.constant_(live.head.weight, 2)
    for step in range(200):
        visit.ema(shadow, live, 0.999)
        if step == 100:
            pr.save_checkpoint(tmp_path / "a.safetensors", shadow)
            pr.load_checkpoint(tmp_path / "a.safetensors", shadow := shared(1).to(dtype))
    master = dict(visit.zip_params(shadow, masters=True))["embed.weight"]
    np.testing.assert_allclose(master, 2 - 0.999**200, 1e-5)
    assert torch.equal(shadow.head.weight, torch.tensor(master).to(dtype))
    visit.average(shadow, live, live)
    assert visit.diff(shadow, live) == {}


def test_a_module_of_a_net_has_the_models_names(tmp_path):
    model = siamese(norm=True)
    model.create_param("unneeded", (2,))
    model.reparameterize("right/fc2_w", derive.LoRA(2))
    ws = pr.Workspace(model)
    pr.save_checkpoint(
        tmp_path / "base.npz", ws, params=model.params(tags=["WEIGHT", "BIAS", "COMPUTED"])
    )
    module, feeds = prt.to_module(model, ws, outputs="distance"), images()
    assert "the rule right -> left" in prt.share(module).explain("right/fc1_w")
    assert len(prt.params(module, tags="LORA", scope="left")) == 2
    module(*map(torch.tensor, feeds.values())).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.01).step()
    visit.copy(ws, module)
    expected = module.eval()(*map(torch.tensor, feeds.values())).detach()
    found = ws.run(model.predict_net("distance"), feeds, "distance")["distance"]
    np.testing.assert_allclose(found, expected, 1e-4)
    pr.load_checkpoint(tmp_path / "base.npz", module)
    assert ws["left/fc2_w_lora_b"].any() and not module.left.fc2_w_lora_b.any()


def test_a_module_does_not_depend_on_a_file_that_torch_overwrites(tmp_path):
    torch.save((source := nn.Linear(400, 400)).state_dict(), tmp_path / "a.pt")
    pr.load_checkpoint(tmp_path / "a.pt", module := nn.Linear(400, 400, device="meta"))
    torch.save(nn.Linear(400, 400).state_dict(), tmp_path / "a.pt")
    assert torch.equal(module.weight, source.weight)


def test_odd_parts_of_a_module(tmp_path):
    class Odd(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.inner = torch.compile(nn.Linear(2, 2))
            self.register_buffer("expanded", (scale * torch.arange(3)).expand(2, 3))

        def get_extra_state(self):
            return 1

    with pytest.warns(pr.errors.ParamregWarning, match="without '_extra_state'"):
        pr.save_checkpoint(tmp_path / "a.npz", Odd(2))
    assert list(pr.open_checkpoint(tmp_path / "a.npz")) == [
        "expanded",
        "inner.weight",
        "inner.bias",
    ]
    pr.load_checkpoint(tmp_path / "a.npz", module := Odd(1))
    assert module.expanded.tolist() == [[0, 2, 4]] * 2
