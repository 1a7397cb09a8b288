"""Views and changes in mid-run, against PyTorch with the ties written out by hand."""

import random

import numpy as np
import pytest

import paramreg as pr
from paramreg import derive, init, layers, optim
from tests.support.models import assert_close, assert_same, values

ROWS, WIDTH, STEPS = 7, 4, 9
FEW = derive.Rows("table", 1, 5)
RULES = {
    "head_w": "table",
    "back": derive.Transposed("table"),
    "few": FEW,
    "few_back": derive.Transposed("few"),
    "fewer": derive.Rows(FEW, 1, 3),
}
#: Each name as steps from "table", for the reference.
STEPS_OF = {
    "head_w": [],
    "back": ["T"],
    "few": [(1, 5)],
    "few_back": [(1, 5), "T"],
    "fewer": [(2, 4)],
}


def build(kind):
    model = pr.ModelHelper("m", seed=3)
    net, normal = model.net, init.Gaussian(std=0.5)
    ids = model.input("ids", (None,), "int64")
    table = model.create_param("table", (ROWS, WIDTH), normal, param_type=kind)
    mix, other = (model.create_param(name, (WIDTH, WIDTH), normal) for name in ("mix", "other"))
    with pr.ParameterSharing(RULES):
        back, few = model.create_param("back", (WIDTH, ROWS)), model.create_param("few", (4, WIDTH))
        few_back = model.create_param("few_back", (WIDTH, 4))
        fewer = model.create_param("fewer", (2, WIDTH))
        h = net.Gather([table, ids]) + net.Gather([few, ids])
        h = net.Tanh(net.MatMul([net.Tanh(h @ mix), other], trans_b=1))
        terms = [
            layers.fc(model, h, "head", ROWS, bias=False),
            h @ back,
            net.FCTransposed([h, few_back, net.ConstantFill(shape=(4,))]),
            net.MatMul([fewer, h], trans_b=1),
        ]
    return model, net.Sum([net.SumSqrElements(net.Tanh(term)) for term in terms])


def reference(start, script, settings):
    import torch

    stored = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
    names = {name: ("table", steps) for name, steps in script.pop(0).items()}
    how, state, losses = {}, {}, []

    def through(x, steps):
        for step in steps:
            x = x.T if step == "T" else x[step[0] : step[1]]
        return x

    def read(name):
        name, steps = names.get(name, (name, []))
        w = stored[name]
        if how.get(name) == "norm":
            w = torch._weight_norm(w, stored[f"{name}_g"][:, None], 0)
        elif name in how:
            w = w + 1.5 * stored[f"{name}_lora_b"] @ stored[f"{name}_lora_a"]
        return through(w, steps)

    def put(name, value):
        stored[name] = torch.as_tensor(value).detach().clone().requires_grad_()

    for event, name, *details in script:
        if event == "step":
            ids = torch.tensor(name)
            h = read("table")[ids] + read("few")[ids]
            h = torch.tanh(torch.tanh(h @ read("mix")) @ read("other").T)
            terms = [h @ read("head_w").T, h @ read("back"), h @ read("few_back")]
            loss = sum(torch.tanh(term).square().sum() for term in [*terms, read("fewer") @ h.T])
            loss.backward()
            losses.append(loss.item())
            for own, tensor in stored.items():
                if how.get(own) != "lora":
                    optimizer = getattr(torch.optim, settings[0])([tensor], **settings[1])
                    optimizer.state[tensor] = state.setdefault(own, {})
                    optimizer.step()
                tensor.grad = None
        elif event == "untie":
            source, steps = names.pop(name)
            put(name, through(stored[source], steps))
            old = state.get(source, {}).items()
            state[name] = {k: (through(x, steps) if x.dim() else x).clone() for k, x in old}
        elif event == "tie":
            names[name] = ("mix", details[0])
            del stored[name]
        elif event == "resize":
            for own, rows in details[0].items():
                put(own, torch.cat([stored[own], torch.tensor(rows)]))
                for key, x in state.get(own, {}).items():
                    zeros = torch.zeros(rows.shape)
                    state[own][key] = torch.cat([x, zeros]) if x.dim() else x
        elif event == "norm":
            put(f"{name}_g", stored[name].norm(dim=1))
            how[name] = event
        elif event == "lora":
            put(f"{name}_lora_a", details[0])
            put(f"{name}_lora_b", torch.zeros(len(stored[name]), 2))
            how[name] = event
        else:
            put(name, read(name))
            del how[name]
            for own in (f"{name}_g", f"{name}_lora_a", f"{name}_lora_b"):
                stored.pop(own, None), state.pop(own, None)
    return losses, {name: tensor.detach().numpy() for name, tensor in stored.items()}


def change(rng, model, ws):
    """Make a random change that the model allows, and describe it."""
    registry = model.registry
    plain = [n for n, p in registry.items() if not (p.reparameterization or p.owner)]
    adapted = [name for name, p in registry.items() if p.reparameterization]
    aliases = [alias for name in plain for alias in registry[name].aliases]
    event = rng.choice(["untie", "tie", "resize", "lora", "norm", "merge", "merge"])
    if event == "untie" and aliases:
        model.untie(name := rng.choice(aliases))
        return event, name
    if event == "tie" and {"mix", "other"} <= set(plain):
        steps = rng.choice([[], ["T"]])
        model.tie("other", to=derive.Transposed("mix") if steps else "mix")
        return event, "other", steps
    if event == "resize":
        old = registry["table"].shape[0]
        model.resize("table", old + 2)
        grown = ["table", *(n for n in registry["table"].adapters if not n.endswith("_a"))]
        return event, "table", {name: ws[name][old:].copy() for name in grown}
    if event in ("lora", "norm") and plain:
        name = rng.choice(plain + ["table"] * 2 * ("table" in plain))
        model.reparameterize(name, derive.LoRA(2, 3) if event == "lora" else derive.WeightNorm())
        return event, name, ws[f"{name}_lora_a"].copy() if event == "lora" else None
    if event == "merge" and adapted:
        model.merge(name := rng.choice(adapted))
        return event, name
    return None


OPTIMIZERS = [
    ("Adam", {"lr": 0.02, "eps": 1e-4}, "dense"),
    ("SGD", {"lr": 0.005}, None),
    ("SGD", {"lr": 0.003, "momentum": 0.8}, "dense"),
]


def trained(seed, resume_at=None, folder=None):
    kind, settings, param_type = OPTIMIZERS[seed % 3]
    rng, (model, loss) = random.Random(seed), build(param_type)
    ws, net = pr.Workspace(model), getattr(optim, kind)(**settings).minimize(model, loss)
    start, script, losses = {n: x.copy() for n, x in ws.items()}, [STEPS_OF], []
    for step in range(STEPS):
        script += filter(None, [change(rng, model, ws) for _ in range(rng.choice([0, 1, 1, 2]))])
        if step == resume_at:
            pr.save_checkpoint(folder / f"a.{suffix(seed)}", ws)
            ws = pr.Workspace(model)
            pr.load_checkpoint(folder / f"a.{suffix(seed)}", ws)
        script.append(("step", [rng.randrange(4) for _ in range(5)]))
        losses.append(ws.run(net, {"ids": script[-1][1]}, loss)[loss])
    return ws, losses, (start, script, (kind, settings))


def suffix(seed):
    return "npz" if seed % 2 else "safetensors"


@pytest.mark.parametrize("seed", range(24))
def test_training_through_changes_agrees_with_pytorch(seed, torch):
    ws, losses, program = trained(seed)
    expected_losses, expected = torch(reference, *program)
    np.testing.assert_allclose(losses, expected_losses, 2e-4)
    assert ws.keys() == sorted(expected, key=ws.keys().index)
    for name, value in expected.items():
        assert_close(ws[name], value, 1e-3, 1e-4, err_msg=name)


@pytest.mark.parametrize("seed", range(8))
def test_a_checkpoint_after_changes_resumes_bit_equal(seed, tmp_path):
    assert_same(values(trained(seed, STEPS - 3, tmp_path)[0]), values(trained(seed)[0]))
