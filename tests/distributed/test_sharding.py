import tracemalloc

import numpy as np
import pytest

import paramreg as pr
from paramreg import distributed, init, layers, optim
from paramreg.distributed import DataParallel
from tests.distributed import models
from tests.distributed.models import assert_same, prepare, train
from tests.distributed.ranks import run


def first_values_and_lookups():
    batch = models.lookups_batch(np.random.default_rng(distributed.rank()), 5)
    for initializer in (init.Xavier(), init.Orthogonal(), init.Half(init.Gaussian())):
        plain, model = models.lookups(11, initializer), models.lookups(11, initializer)
        whole, early, filled = pr.Workspace(plain), pr.Workspace(model), pr.Workspace(model)
        expected = whole.run(plain.net, batch, "found")["found"]
        early.run(model.net, batch, "found")
        rows = distributed.shard(model, "table")
        assert rows == [range(4), range(4, 8), range(8, 11)][distributed.rank()]
        filled.run(model.param_init_net)
        for ws in (pr.Workspace(model), early, filled):
            np.testing.assert_array_equal(ws["table"], whole["table"][rows])
            for net in (model.net, model.predict_net("found")):
                np.testing.assert_array_equal(ws.run(net, batch, "found")["found"], expected)


def test_rows_and_lookups_are_bit_equal_to_those_of_the_whole():
    run(3, first_values_and_lookups)


def own_rows_only(path):
    ours = prepare(models.lookups(2**21), DataParallel(optim.Adagrad()), ["table"])
    train(ours, models.lookups_batch, [0])  # The first step imports modules.
    ours = ours._replace(ws=pr.Workspace(ours.model))
    tracemalloc.start()
    train(ours, models.lookups_batch, range(2))
    pr.save_checkpoint(path, ours.ws)
    pr.load_checkpoint(path, ours.ws)
    train(ours, models.lookups_batch, range(2))
    table_and_state = 2 * ours.model.registry["table"].nbytes
    assert tracemalloc.get_traced_memory()[1] < 0.35 * table_and_state


def test_a_rank_allocates_only_its_own_rows(tmp_path):
    run(4, own_rows_only, str(tmp_path / "big"))


def bad_input_on_one_rank():
    good = models.lookups_batch(np.random.default_rng(9), 4)
    faults = {"the id 11 is out of range": {"bags": good["bags"] * 0 + 11}, "'x' is": {"x": [1]}}
    for shard in ((), ["table"]):
        ours = prepare(models.lookups(), DataParallel(optim.Adam(0.1)), shard)
        unbroken = prepare(models.lookups(), DataParallel(optim.Adam(0.1)), shard)
        for step, (phrase, fault) in enumerate(faults.items()):
            with pytest.raises(pr.ParamregError, match=phrase):
                ours.ws.run(ours.net, {**good, **fault} if distributed.rank() == 1 else good)
            for each in (ours, unbroken):
                train(each, models.lookups_batch, [step])
        for name in ours.model.registry.blobs:
            np.testing.assert_array_equal(ours.ws[name], unbroken.ws[name])


def test_bad_input_on_one_rank_changes_nothing_on_any():
    run(2, bad_input_on_one_rank)


def other_uses(folder):
    ours = prepare(models.lookups(), optim.SGD(0.1), ["table"])
    with pytest.raises(pr.ParamregError, match="Train it with distributed.DataParallel"):
        train(ours, models.lookups_batch, [0])
    assert_same(ours, prepare(models.lookups(), optim.SGD(0.1)), 0)
    for export in (pr.save_nets, pr.export_onnx):
        with pytest.raises(pr.ParamregError, match="'table' is split over ranks"):
            export(f"{folder}/{distributed.rank()}", ours.model, ours.ws, outputs=["found"])
    with pytest.raises(pr.FormatError, match="cannot be saved as .npz"):
        pr.save_checkpoint(f"{folder}/weights.npz", ours.ws)


def test_what_needs_the_whole_table_is_refused(tmp_path):
    run(2, other_uses, str(tmp_path))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_what_cannot_be_sharded_is_refused_on_one_rank_too():
    model = models.lookups()
    layers.embedding(model, "ids", "dense", 3, 2, param_type=pr.ParameterType.DENSE)
    model.create_param("scalar", ())
    for name, phrase in {
        "head_w": "only lookups of rows may use it, not FC",
        "dense_w": "declared DENSE",
        "scalar": "a scalar",
        "tabel": "Did you mean 'table'",
    }.items():
        with pytest.raises(pr.ParamregError, match=phrase):
            distributed.shard(model, name)
    optim.SGD().minimize(model, "loss")
    with pytest.raises(pr.ParamregError, match="Shard it before"):
        distributed.shard(model, "table")
