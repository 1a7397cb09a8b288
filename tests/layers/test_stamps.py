"""Repeated calls, which skip their checks, against the same calls taken the long way."""

import contextlib
import pickle
import random

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers
from paramreg.layers import stamps
from paramreg.model import calls

pytestmark = pytest.mark.filterwarnings("ignore::paramreg.UnusedSharingWarning")

NAMES = ["a", "b", "c", "d", "a_w", "s0/a", "Relu_3"]
SCOPES = ["", "s0", "s1", "s2", "s3", "t0", "t1", "t0/s1"]
RULES = [
    {},
    {},
    {"s*": "cell"},
    {"s*": "s0"},
    {"t*": "s1", "s1": "s2"},
    {"b": "a"},
    {"s1/a_w": "c_w"},
]
INPUTS = {
    "row": ((None, 4), "float32"),
    "wide": ((None, 6), "float32"),
    "half": ((None, 4), "float16"),
    "double": ((None, 4), "float64"),
    "image": ((None, 4, 5, 5), "float32"),
    "text": ((None, 3, 4), "float32"),
    "ids": ((None,), "int32"),
}
STEPS = [
    *[lambda m, x, name, pick: layers.fc(m, x, name, pick([4, 4, 4, 6, 4.0]))] * 8,
    lambda m, x, name, pick: layers.fc(m, x, name, 4, bias=pick([True, False])),
    lambda m, x, name, pick: layers.fc(m, x, name, 4, reuse=pick([None, True, False])),
    lambda m, x, name, pick: layers.fc(m, x, name, 4, weight_init=init.Half(init.Xavier())),
    *[lambda m, x, name, pick: layers.embedding(m, x, name, 4, 4)] * 2,
    lambda m, x, name, pick: layers.conv(m, x, name, 4, 1),
    lambda m, x, name, pick: layers.layer_norm(m, x, name, epsilon=pick([0.1, 0.2])),
    lambda m, x, name, pick: layers.prelu(m, x, name),
    lambda m, x, name, pick: layers.multi_head_attention(m, x, name, 2, dropout=pick([0, 7])),
    lambda m, x, name, pick: layers.lstm_cell(m, x, name, pick([None, (x, x)]), 4)[0],
    lambda m, x, name, pick: m.create_param(f"{name}_{pick('wb')}", pick([(4, 4), (4,)])),
    lambda m, x, name, pick: m.create_param(f"{name}_w", (4, 4), init.Given([[1.0] * 4] * 4)),
    lambda m, x, name, pick: m.input(pick([name, f"{name}_b"]), (None, 4)),
    *[lambda m, x, name, pick: m.net.Relu(x)] * 2,
    lambda m, x, name, pick: m.net.Concat([x, x], axis=pick([0, 1])),
    lambda m, x, name, pick: m.net.Split(x, split=(2, 2), axis=1)[1],
    lambda m, x, name, pick: m.net.Tanh(x, pick([name, x])),
    lambda m, x, name, pick: m.tie(pick(list(m.registry) or "?"), to=pick(list(m.registry) or "?")),
    lambda m, x, name, pick: m.untie(pick(list(m.registry.names) or "?")),
]


def built(seed, before_each_step):
    """What a random program on two models of one registry leaves, and what each step gave."""
    pick, told = random.Random(seed).choice, []
    first = pr.ModelHelper("first")
    models = [first] * 4 + [pr.ModelHelper("second", registry=first.registry)]
    inputs = {m: [m.input(name, *kind) for name, kind in INPUTS.items()] for m in models}
    for _ in range(6):
        with pr.ParameterSharing(pick(RULES)):
            for _ in range(30):
                model = pick(models)
                before_each_step(model)
                x = pick([inputs[model][0], pick(inputs[model]), pick(inputs[pick(models)])])
                try:
                    with pr.NameScope(pick(SCOPES)):
                        result = pick(STEPS)(model, x, pick(NAMES), pick)
                except pr.ParamregError as error:
                    told.append(repr(error))
                else:
                    told.append(result and (result.name, result.shape, result.dtype))
                    inputs[model] += [result] if result else []
    registry = first.registry
    for name in registry:
        told += [registry[name], registry.id_of(name), registry.explain(name)]
    for m in inputs:
        told += [m.layer_sites, m.net.ops, m.net.draft.types, [info.name for info in m.params()]]
        told += [m.net.to_proto(), m.param_init_net.to_proto()]
    return told


def forget(model):
    model.stamps.clear()
    calls.outcomes.clear()


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_give_the_same_with_and_without_shortcuts(seed, monkeypatch):
    expected, hits, applied = built(seed, forget), [], stamps._applied
    monkeypatch.setattr(stamps, "_applied", lambda *args: hits.append(applied(*args)) or hits[-1])
    assert built(seed, lambda model: None) == expected
    assert True in hits


def test_a_failed_layer_takes_back_the_stamped_layers_inside_it():
    model = pr.ModelHelper("m")
    x = model.input("x", (None, 3, 4))
    with pr.ParameterSharing({"s*": "s0"}):
        for name, dropout in [("s0", 0), ("s1", 7), ("other", 7), ("s2", 0)]:
            with contextlib.suppress(pr.ParamregError):
                layers.multi_head_attention(model, x, name, 2, dropout=dropout)
    assert len(model.registry) == 8
    assert model.param_info("s0/key_w").aliases == ("s2/key_w",)
    assert [r.name for r in model.registry.requests("s0/key_w")] == ["s0/key_w", "s2/key_w"]


def test_a_subclass_sees_every_request():
    class Counting(pr.ModelHelper):
        def create_param(self, name, *args, **kwargs):
            seen.append(name)
            return super().create_param(name, *args, **kwargs)

    model, seen = Counting("m"), []
    x = model.input("x", (None, 4))
    for name in "abc":
        layers.fc(model, x, name, 4)
    assert seen == ["a_w", "a_b", "b_w", "b_b", "c_w", "c_b"]


def test_a_pickled_model_goes_on_building():
    model = pr.ModelHelper("m")
    for names in ("ab", "cd"):
        x = model.input("x", (None, 4))
        with pr.ParameterSharing({"*": "a"}):
            for name in names:
                layers.fc(model, x, name, 4)
        model = pickle.loads(pickle.dumps(model))
    assert model.param_info("d_w").aliases == ("b_w", "c_w", "d_w")
    assert "the rule * -> a" in model.registry.explain("d_w")


def test_a_table_of_another_dtype_leaves_no_stamp():
    model = pr.ModelHelper("m")
    ids = model.input("ids", (None,), "int32")
    model.create_param("a_w", (2, 1), init.Given(np.ones((2, 1), "float64")), dtype="float64")
    found = [layers.embedding(model, ids, name, 2, 1).dtype for name in "ab"]
    assert found == ["float64", "float32"]


def test_a_rule_cannot_lead_a_stamp_to_an_activation():
    first = pr.ModelHelper("first")
    second = pr.ModelHelper("second", registry=first.registry)
    x = second.input("x", (None, 4))
    second.net.Relu(x, "a_w")
    layers.fc(first, first.input("x", (None, 4)), "a", 4)
    with pr.ParameterSharing({"c": "a"}), pytest.raises(pr.SharingError, match="an activation"):
        for name in "bc":
            layers.fc(second, x, name, 4)


def test_a_repeated_operator_still_writes_its_inputs():
    net = pr.Net()
    blobs = [net.input("x", (2, 3, 4, 4)), *(net.input(name, (3,)) for name in "sbmv")]
    for _ in range(2):
        net.SpatialBN(blobs, is_test=0)
    assert [op.outputs[1:3] for op in net.ops] == [("m", "v")] * 2
