"""Views, reparameterizations and changes after `minimize`, on several ranks."""

import gc

import numpy as np
import pytest

import paramreg as pr
from paramreg import derive, distributed, layers, optim
from paramreg.distributed import DataParallel
from tests.distributed import models
from tests.distributed.models import assert_same, prepare, train
from tests.distributed.ranks import run

RULES = {
    "few_w": derive.Rows("words_w", 2, 7),
    "more_w": "words_w",
    "up_w": derive.Transposed("down_w"),
    "head_w": "out_w",
}
CHANGES = [
    lambda model: None,
    lambda model: model.reparameterize(["down_w", "words_w"], derive.LoRA(2, 4)),
    lambda model: model.merge(["down_w", "words_w"]),
    lambda model: model.resize("words_w", 14),
    lambda model: model.untie("up_w"),
    lambda model: model.untie("few_w"),
    lambda model: model.untie("head_w"),
    lambda model: model.reparameterize("head_w", derive.WeightNorm()),
    lambda model: model.tie("up_w", to=derive.Transposed("down_w")),
]


def build():
    model = pr.ModelHelper("views")
    ids = model.input("ids", (None,), "int64")
    with pr.ParameterSharing(RULES):
        x = layers.embedding(model, ids, "words", 11, 4) + layers.embedding(model, ids, "few", 5, 4)
        x += layers.embedding(model, ids + 6, "more", 11, 4)
        x = layers.fc(model, model.net.Tanh(layers.fc(model, x, "down", 3)), "up", 4)
        logits = layers.fc(model, x, "out", 5) - layers.fc(model, x * x, "head", 5)
    layers.cross_entropy(model, logits, "loss", ids)
    return model


def draw(rng, size):
    return {"ids": rng.integers(5, size=size)}


def follow_changes():
    optimizer = optim.Adam(0.05, eps=1e-3)
    whole, ours = (prepare(build(), o, clip_norm=1) for o in (optimizer, DataParallel(optimizer)))
    for step, change in enumerate(CHANGES):
        for side in (whole, ours):
            change(side.model)
            train(side, draw, [2 * step, 2 * step + 1])
        assert_same(ours, whole, 1e-4)
    assert ours.ws["words_w"].shape == (14, 4) and (ours.ws["head_w"] != ours.ws["out_w"]).any()
    np.testing.assert_array_equal(ours.ws["up_w"], ours.ws["down_w"].T)


def ignore_discarded_nets():
    gc.disable()
    model = build()
    DataParallel(optim.SGD()).minimize(model, "loss")
    ours = prepare(model, DataParallel(optim.SGD()))
    if distributed.rank():
        gc.collect()
    model.untie("head_w")
    assert (train(ours, draw, [0]).ws["head_w"] != ours.ws["out_w"]).any()


def refuse_different_changes():
    ours = prepare(build(), DataParallel(optim.SGD()))
    with pytest.raises(pr.ParamregError, match="ranks differ in the type of 'words_w'"):
        ours.model.resize("words_w", 12 + distributed.rank())
    assert train(ours, draw, [0]).ws["words_w"].shape == (11, 4)


def refuse_changes_to_a_sharded_table():
    def start(optimizer, shard):
        model = models.lookups()
        with pr.ParameterSharing({"alias": "table"}):
            model.create_param("alias", (11, 4))
        model.create_param("other", (11, 4))
        model.create_param("flipped", (4, 11))
        return prepare(model, optimizer, shard)

    whole, ours = start(optim.SGD(0.1), ()), start(DataParallel(optim.SGD(0.1)), ["table"])
    model = ours.model
    for change in (
        lambda: model.resize("table", 12),
        lambda: model.untie("alias"),
        lambda: model.reparameterize("alias", derive.LoRA(2)),
        lambda: model.tie("table", to="other"),
        lambda: model.tie("other", to="table"),
        lambda: model.tie("flipped", to=derive.Transposed("table")),
    ):
        with pytest.raises(pr.ParamregError, match="shard"):
            change()
    with (
        pr.ParameterSharing({"part": derive.Rows("table", 0, 3)}),
        pytest.raises(pr.ParamregError, match="split over ranks"),
    ):
        model.create_param("part", (3, 4))
    for side in (whole, ours):
        side.model.reparameterize("head_w", derive.LoRA(1))
        train(side, models.lookups_batch, range(3))
    assert_same(ours, whole)
    with pytest.raises(pr.ParamregError, match="has views"):
        distributed.shard(build(), "words_w")


@pytest.mark.parametrize(
    "scenario",
    [
        follow_changes,
        ignore_discarded_nets,
        refuse_different_changes,
        refuse_changes_to_a_sharded_table,
    ],
)
def test_two_ranks(scenario):
    run(2, scenario)
