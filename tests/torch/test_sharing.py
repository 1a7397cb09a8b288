"""Each way in which a tie breaks in plain PyTorch holds or is loud; the rest works as before."""

import copy
import gc
import pickle
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.func import functional_call  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402

import paramreg as pr  # noqa: E402
import paramreg.torch as prt  # noqa: E402
from paramreg.derive import Rows, Transposed  # noqa: E402
from tests.support.tied import IDS, Tied, assert_unchanged, is_tied, shared, state  # noqa: E402


def converted(flag, module):
    getattr(torch.__future__, f"set_{flag}_module_params_on_conversion")(True)
    try:
        return module.double()
    finally:
        getattr(torch.__future__, f"set_{flag}_module_params_on_conversion")(False)


def loaded(module):
    module.load_state_dict({n: x.clone() for n, x in module.state_dict().items()}, assign=True)


BREAKING = {
    "assign=True": loaded,
    "meta": lambda m: m.to("meta"),
    "to_empty": lambda m: m.to("meta").to_empty(device="cpu"),
    "overwriting cast": lambda m: converted("overwrite", m),
    "new head weight": lambda m: setattr(m.head, "weight", nn.Parameter(torch.ones(5, 3))),
    "new embed weight": lambda m: setattr(m.embed, "weight", nn.Parameter(torch.ones(5, 3))),
    "new head": lambda m: setattr(m, "head", nn.Linear(3, 5)),
    "copied head": lambda m: setattr(m, "head", copy.deepcopy(m.head)),
    "new embed": lambda m: setattr(m, "embed", nn.Embedding(5, 3)),
}


@pytest.mark.parametrize("name", BREAKING)
@pytest.mark.parametrize(
    "copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_what_breaks_a_plain_tie_holds(name, copied):
    plain, module = Tied(), copied(shared())
    for one in (plain, module):
        BREAKING[name](one)
    assert not is_tied(plain) and is_tied(module) and prt.check(module) == []
    assert type(module) is Tied and list(module.state_dict()) == list(plain.state_dict())
    for then in BREAKING.values():
        then(module.to_empty(device="cpu"))
        assert is_tied(module)


def test_whose_tensor_wins():
    module, weight = shared(), nn.Parameter(torch.ones(7, 3))
    trained, old_head = module.embed.weight, module.head
    module.head = nn.Linear(3, 5, bias=False)
    assert module.head.weight is trained
    module.embed = embed = nn.Embedding(5, 3)
    assert module.head.weight is embed.weight is not trained and old_head.weight is trained
    module.head.weight = weight
    assert module.embed.weight is weight
    assert module.embed.num_embeddings == module.head.out_features == 7
    head, module.head = module.head, nn.Identity()
    module.head = head
    assert is_tied(module.to("meta"))
    module.head, head = nn.Identity(), None
    prune.identity(module.embed, "weight")


def differing(module):
    given = {name: torch.zeros_like(x) for name, x in module.state_dict().items()}
    module.load_state_dict({**given, "head.weight": torch.ones(5, 3)})


def fused(module):
    norm = nn.BatchNorm1d(5).eval()
    norm.running_var.fill_(4)
    module.head = nn.utils.fuse_linear_bn_eval(copy.deepcopy(module.head).eval(), norm)


LOUD = {
    "fusing": fused,
    "quantizing": lambda m: torch.ao.quantization.quantize_dynamic(m, {nn.Linear}),
    "differing values": differing,
    "another classifier": lambda m: setattr(m, "head", nn.Linear(3, 2)),
    "a deeper head": lambda m: setattr(m, "head", nn.Sequential(nn.Linear(3, 5))),
    "prune": lambda m: prune.l1_unstructured(m.head, "weight", 0.5),
    "weight_norm": lambda m: parametrizations.weight_norm(m.embed),
    "old weight_norm": lambda m: nn.utils.weight_norm(m.head),
    "spectral_norm": lambda m: nn.utils.spectral_norm(m.head),
    "parametrize": lambda m: parametrize.register_parametrization(m.head, "weight", nn.Tanh()),
    "None": lambda m: setattr(m.head, "weight", None),
    "del": lambda m: delattr(m.embed, "weight"),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", LOUD)
def test_a_change_of_one_side_is_loud_and_changes_nothing(name):
    module = shared()
    before = state(module)
    with pytest.raises(pr.SharingError, match=r"(?=.*'embed.weight')(?=.*'head.weight')"):
        LOUD[name](module)
    assert_unchanged(module, before)


def test_what_worked_works_the_same():
    plain, module = Tied(), shared()
    expected = plain(IDS)
    for run in (
        module,
        torch.compile(module, fullgraph=True, backend="aot_eager"),
        torch.export.export(module, (IDS,)).module(),
        torch.export.export(module, (IDS,), strict=True).module(),
        torch.jit.trace(module, IDS),
        torch.fx.symbolic_trace(module),
        torch.optim.swa_utils.AveragedModel(module),
    ):
        assert torch.allclose(run(IDS), expected)
    module = converted("swap", shared())
    assert is_tied(module) and module.head.weight.dtype == torch.float64
    with pytest.raises(RuntimeError, match="Missing key"):
        module.load_state_dict({"embed.weight": torch.ones(5, 3)})
    head = copy.deepcopy(module.head)
    prune.identity(head, "weight")
    assert is_tied(module)


def test_a_shared_module_is_freed_at_once():
    gc.disable()
    try:
        weight = weakref.ref(shared().embed.weight)
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("tie_weights", [True, False])
@pytest.mark.parametrize("wrap", [torch.Tensor.clone, nn.Parameter])
def test_functional_call_leaves_the_module_as_it_was(tie_weights, wrap):
    module, given = shared(), {"embed.weight": wrap(torch.ones(5, 3))}
    if not tie_weights:
        given["head.weight"] = wrap(torch.full((5, 3), 2.0))
    before = state(module)
    found, expected = (
        functional_call(one, dict(given), IDS, tie_weights=tie_weights) for one in (module, Tied())
    )
    assert torch.equal(found, expected)
    assert_unchanged(module, before)


def stack(count=3):
    blocks = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(count)]
    return nn.ModuleDict({"blocks": nn.ModuleList(blocks)})


def test_a_glob_makes_a_stack_share_one_layer():
    module = stack()
    first = module.blocks[0][0].weight
    registry = prt.share(module, {"blocks.*": "blocks.0"})
    assert all(block[0].weight is first for block in module.blocks)
    module.double()
    assert module.blocks[2][1].running_mean is module.blocks[0][1].running_mean
    assert "the rule blocks.* -> blocks.0 at test_sharing.py:" in registry.explain(
        "blocks.2.0.bias"
    )
    assert "7 parameters, 25 values, 104 B; sharing saves 50 values" in str(registry)
    assert prt.params(module) == list(module.parameters())
    assert len(prt.params(module, tags="BIAS")) == 2
    assert prt.params(module, scope="blocks.2.0", match="*weight") == [first]
    assert prt.share(module) is registry and "the rule" in registry.explain("blocks.2.0.bias")


def test_ties_stay_with_their_modules_when_a_list_changes():
    module = stack()
    prt.share(module, {"blocks.2": "blocks.0"})
    a, b, c = module.blocks
    module.blocks.insert(0, new := stack(1).blocks[0])
    module.blocks[2], module.blocks[3] = c, b
    module.to("meta")
    assert a[0].weight is c[0].weight and len({id(x[0].weight) for x in (a, b, new)}) == 3
    assert prt.share(module).canonical("blocks.2.0.weight") == "blocks.1.0.weight"


def test_a_module_that_is_registered_twice_is_tied_too():
    module = nn.Sequential(*[nn.Linear(2, 2)] * 3)
    weight = module[0].weight
    prt.share(module)
    module[1] = nn.Linear(2, 2)
    assert module[1].weight is weight
    module[0] = new = nn.Linear(2, 2)
    assert module[1].weight is module[2].weight is new.weight is not weight


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"haed": "embed"}, "matched no parameter. Did you mean 'head'"),
        ({"head": "embed"}, "leaves out 'head.bias'"),
        ({"head": "embde"}, "leaves out 'head.weight'"),
    ],
)
def test_a_rule_that_does_less_than_it_says_warns(rules, message):
    with pytest.warns(pr.UnusedSharingWarning, match=message):
        prt.share(Tied(tied=False), rules)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            {"head.weight": "embed.weight", "mix": "head"},
            r"'mix.weight' is tied to 'embed.weight' by the rules mix -> head, .* shapes",
        ),
        ({"head": "embed", "embed": "head"}, "cycle"),
    ],
)
def test_a_conflict_changes_nothing(rules, message):
    module = Tied(tied=False)
    before = state(module)
    with pytest.raises(pr.SharingError, match=message):
        prt.share(module, rules)
    assert_unchanged(module, before)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.decoder, self.encoder, self.few = nn.Linear(2, 4), nn.Linear(4, 2), nn.Embedding(3, 2)

    def forward(self, x):
        return self.decoder(self.encoder(x) + self.few.weight[1])


def viewing():
    rules = {
        "decoder.weight": Transposed("encoder.weight"),
        "few.weight": Rows("decoder.weight", 1, 4),
    }
    prt.share(module := Viewing(), rules)
    return module


@pytest.mark.parametrize(
    "name", ["assign=True", "to_empty", "overwriting cast", "deepcopy", "pickle"]
)
def test_views_hold(name):
    module, start = viewing(), viewing().state_dict()
    assert list(start) == list(Viewing().state_dict()) and isinstance(module.decoder, nn.Linear)
    if name in BREAKING:
        BREAKING[name](module)
    else:
        module = copy.deepcopy(module) if name == "deepcopy" else pickle.loads(pickle.dumps(module))
    module.float().load_state_dict(start)
    x, w = torch.rand(3, 4), start["encoder.weight"].clone().requires_grad_()
    expected = (x @ w.T + start["encoder.bias"] + w.T[2]) @ w + start["decoder.bias"]
    for run in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        module.zero_grad()
        run(x).sum().backward()
        gradient = torch.autograd.grad(expected.sum(), w, retain_graph=True)[0]
        assert torch.allclose(module.encoder.weight.grad, gradient, atol=1e-6)
    assert len(list(module.parameters())) == 3
    assert torch.allclose(torch.export.export(module, (x,)).module()(x), expected, atol=1e-6)


def test_views_are_written_through():
    module, ones = viewing(), torch.arange(8.0).reshape(4, 2)
    module.load_state_dict({"decoder.weight": ones}, strict=False)
    assert torch.equal(module.encoder.weight, ones.T) and torch.equal(module.few.weight, ones[1:])
    with pytest.raises(pr.SharingError, match="different values"):
        module.load_state_dict({"decoder.weight": ones, "few.weight": ones[:3]}, strict=False)
    module.decoder.weight = nn.Parameter(2 * ones)
    module.decoder = nn.Linear(2, 4)
    assert torch.equal(module.encoder.weight, 2 * ones.T) and torch.equal(
        module.decoder.weight, 2 * ones
    )
    with pytest.raises(pr.SharingError, match="'few.weight' would no longer fit"):
        module.encoder = nn.Linear(3, 2)
    prt.untie(module, "decoder.weight")
    assert type(module.decoder) is nn.Linear and list(module.state_dict()) == list(
        Viewing().state_dict()
    )
    module.encoder.weight.data.zero_()
    assert torch.equal(module.decoder.weight, 2 * ones) and not module.few.weight.any()


def trained(module, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        module(IDS).square().sum().backward()
        optimizer.step()
    return optimizer


def grouped(module):
    groups = [
        {"params": prt.params(module, tags=tag), "lr": lr}
        for tag, lr in (("BIAS", 0.1), ("WEIGHT", 0.01))
    ]
    return torch.optim.Adam(groups)


def test_untie_carries_state_and_group():
    optimizer = trained(module := shared(), grouped(module))
    prt.untie(module, "head.weight", optimizer=optimizer)
    ours, theirs = (optimizer.state[x.weight] for x in (module.head, module.embed))
    assert torch.equal(ours["exp_avg"], theirs["exp_avg"]) and ours["step"] == 2
    assert optimizer.param_groups[1]["params"] == prt.params(module, tags="WEIGHT")
    trained(module, optimizer, 1)
    assert ours["step"] == theirs["step"] == 3 and not torch.equal(
        module.head.weight, module.embed.weight
    )
    assert prt.check(module, optimizer) == [] and "head.weight" in list(prt.share(module))
    with pytest.raises(pr.SharingError, match="canonical name and has no aliases"):
        prt.untie(module, "head.weight")


@pytest.mark.parametrize("rows", [4, 8])
def test_resize_carries_state_and_sizes(rows):
    optimizer = trained(module := shared(), grouped(module))
    before, old = state(module), optimizer.state[module.embed.weight]["exp_avg"]
    with pytest.raises(pr.ShapeError, match="'head.bias'"):
        prt.resize(module, "embed.weight", rows, optimizer=optimizer)
    assert_unchanged(module, before)
    prt.resize(module, ["embed.weight", "head.bias"], rows, optimizer=optimizer)
    weight, moments = module.head.weight, optimizer.state[module.embed.weight]["exp_avg"]
    assert torch.equal(weight[:5], before["embed.weight"][1][:rows]) and weight[5:].all()
    assert torch.equal(moments[:5], old[:rows]) and not moments[5:].any()
    assert module.embed.num_embeddings == module.head.out_features == len(moments) == rows
    assert prt.check(module, trained(module, optimizer)) == []


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_check_finds_what_cannot_be_stopped():
    module = shared()
    twice = torch.optim.SGD([module.embed.weight, module.head.weight])
    optimizer = grouped(module)
    names = ["embed.weight", "head.weight"]
    assert [f[:2] for f in prt.check(module, twice)] == [("stale-optimizer", names)]
    module.head.weight = nn.Parameter(torch.ones(5, 3))
    assert [f[:2] for f in prt.check(module, optimizer)] == [("stale-optimizer", names)]
    module.head._parameters.update(weight=nn.Parameter(torch.ones(5, 3)))
    assert [(f.kind, f.names, f.wasted_bytes) for f in prt.check(module)] == [
        ("broken-tie", names, 60)
    ]


def test_sharing_a_part_keeps_its_ties_to_the_rest():
    outer = nn.Sequential(inner := Tied(), nn.Linear(3, 5))
    prt.share(outer, {"1.weight": "0.embed.weight"})
    prt.share(inner), prt.share(inner.head)
    outer.to("meta")
    assert outer[1].weight is inner.embed.weight is inner.head.weight
    outer[0] = Tied(tied=False)
    assert outer[1].weight is outer[0].embed.weight is outer[0].head.weight


def test_a_head_that_comes_first_does_not_resize_the_embedding():
    module = nn.ModuleDict({"head": nn.Linear(4, 9, bias=False), "embed": nn.Embedding(9, 4)})
    module.head.weight = module.embed.weight
    prt.share(module)
    with pytest.raises(pr.SharingError, match="'head.weight' is tied to 'embed.weight'"):
        module["head"] = nn.Linear(4, 2)


def test_swapped_submodules_keep_their_tensors():
    module = nn.ModuleDict({key: nn.Linear(2, 2) for key in "abc"})
    prt.share(module, {"b": "a"})
    own = module.c.weight
    module["b"], module["c"] = module["c"], module["b"]
    assert module.b.weight is own and module.c.weight is module.a.weight is not own


def test_a_view_is_found_under_someone_elses_subclass():
    module = viewing()
    parametrize.register_parametrization(module.decoder, "bias", nn.Tanh())
    assert "decoder.weight" in prt.share(module)["encoder.weight"].views
    prt.untie(module, "decoder.weight")
    assert isinstance(module.decoder.weight, nn.Parameter)


@pytest.mark.parametrize("kind", ["Adafactor", "Rprop", "Adagrad", "SGD"])
def test_other_optimizers_go_on_after_a_resize(kind):
    optimizer = trained(module := shared(), getattr(torch.optim, kind)(module.parameters()))
    prt.resize(module, "head", 7, optimizer=optimizer)
    before = module.head.weight.detach().clone()
    trained(module, optimizer)
    assert (module.head.weight - before)[5:].abs().max() > 1e-4


@pytest.mark.parametrize("rules", [{"h.1": "h.0"}, {"h.1": "h.0", "h.3": "h.2"}, {"h.0": "h.1"}])
@pytest.mark.parametrize("kept", [(0, 2), (1, 2), (3, 2, 1), (2,)])
def test_dropping_layers_changes_none_that_stay(rules, kept):
    module = nn.ModuleDict({"h": nn.ModuleList(nn.Linear(2, 2) for _ in range(4))})
    prt.share(module, rules)
    whole = module.h
    weights = [layer.weight for layer in whole]
    module["h"] = nn.ModuleList(whole[at] for at in kept)
    assert all(layer.weight is weights[at] for at, layer in zip(kept, module.h))
    assert prt.check(module) == []
    module["h"] = whole
    assert module.to("meta").h[0].weight is module.h[1].weight is not module.h[2].weight


def test_a_borrowed_submodule_leaves_its_own_model_whole():
    donor, module = shared(1), shared()
    before = state(donor)
    with pytest.raises(pr.SharingError, match="'head.weight'.*still tied to 'embed.weight'"):
        module.head = donor.head
    module.embed = donor.embed
    assert_unchanged(donor, before)
    donor.to("meta")
    assert is_tied(donor) and is_tied(module) and module.head.weight is donor.head.weight


@pytest.mark.parametrize(
    ("made", "rule"), [(lambda x: x, "'a.weight'"), (lambda x: x.T, r"derive.Transposed\(")]
)
def test_parameters_on_one_array_are_said_to_be_no_tie(made, rule):
    module = nn.ModuleDict({key: nn.Linear(3, 3) for key in "ab"})
    module.b.weight.data = made(module.a.weight.data)
    with pytest.warns(pr.errors.ParamregWarning, match=f"add the rule 'b.weight': {rule}"):
        prt.share(module)


def test_untying_the_canonical_submodule_names_an_alias():
    with pytest.raises(pr.SharingError, match="such as 'head.weight'"):
        prt.untie(shared(), "embed")
