import functools

import numpy as np
import pytest

import paramreg as pr
from paramreg import distributed, init, layers, optim
from paramreg.checkpoints.reader import Checkpoint
from paramreg.distributed import DataParallel
from paramreg.mpi import world
from tests.distributed import models
from tests.distributed.models import assert_same, prepare, train
from tests.distributed.ranks import ROOT, launch, run

SETUPS = [
    (optim.SGD(0.1, momentum=0.9, dampening=0.1, weight_decay=0.01), {"clip_norm": 0.3}),
    (optim.Adagrad(0.1, lr_decay=0.1, eps=1e-3), {"accumulate": 2}),
    (optim.Adagrad(0.1, row_wise=True, eps=1e-3), {}),
    (optim.Adagrad(0.1, row_wise=True, weight_decay=0.1, eps=1e-3), {}),
    (optim.Adam(optim.StepDecay(0.02, 2, 0.5), eps=1e-3), {"accumulate": 2, "clip_norm": 0.3}),
    (optim.AdamW(0.02, eps=1e-3, amsgrad=True), {}),
    (optim.RMSProp(0.01, eps=1e-3, momentum=0.5, centered=True), {}),
]


def compare(build, draw, optimizer, shard=(), size=12, weigh_by=None, tolerance=1e-5, **options):
    whole = train(prepare(build(), optimizer, **options), draw, range(4), size)
    ours = prepare(build(), DataParallel(optimizer, weigh_by=weigh_by), shard, **options)
    assert_same(train(ours, draw, range(4), size), whole, tolerance)
    assert any((ours.ws[name] != pr.Workspace(ours.model)[name]).any() for name in ours.ws)
    return ours


def every_optimizer():
    for optimizer, options in SETUPS:
        compare(models.tied, models.tied_batch, optimizer, **options)
        for shard in ((), ["table"]):
            compare(models.lookups, models.lookups_batch, optimizer, shard, **options)
    groups = [{"params": "table", "lr": 0.3}, {"params": "head_w"}]
    compare(models.lookups, models.lookups_batch, optim.SGD(0.1), ["table"], params=groups)
    compare(models.lookups, models.lookups_batch, optim.SGD(0.1), ["table"], params="head_w")
    half = functools.partial(models.lookups, initializer=init.Half(init.Gaussian(std=0.5)))
    for shard in ((), ["table"]):
        compare(half, models.lookups_batch, optim.SGD(0.1, 0.5), shard, tolerance=2e-3)


def two_towers():
    import two_towers as example

    text = np.random.default_rng(0).integers(50, size=500)

    def draw(rng, size):
        return example.pairs(text, size, rng)

    for shard in ((), ["context/table_w"]):
        compare(lambda: example.build(50)[0], draw, optim.Adagrad(0.1, row_wise=True), shard, 48)


def uneven_batches():
    for size in (7, 2):  # With 2, the last rank has no examples.
        compare(models.tied, models.tied_batch, optim.SGD(0.1), (), size, "left/x")
        compare(models.lookups, models.lookups_batch, optim.SGD(0.1), ["table"], size, "ids")


def fewer_rows_than_ranks():
    build, draw = (functools.partial(f, rows=2) for f in (models.lookups, models.lookups_batch))
    for optimizer, options in SETUPS:
        info = compare(build, draw, optimizer, ["table"], **options).model.param_info("table")
        if distributed.rank() == 2:
            assert info.grad is None and info.grad_type() is None
        else:
            assert info.grad_type() is pr.ParameterType.SPARSE


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("scenario", [every_optimizer, two_towers])
def test_ranks_reach_the_weights_of_one_process(scenario, ranks):
    run(ranks, scenario)


@pytest.mark.parametrize("scenario", [uneven_batches, fewer_rows_than_ranks])
def test_ranks_may_have_little_or_nothing(scenario):
    run(3, scenario)


def test_one_rank_is_the_plain_optimizer():
    compare(models.lookups, models.lookups_batch, optim.Adam(0.1), ["table"], tolerance=0)


def statistics_and_masks():
    def build():
        model = pr.ModelHelper("normalized")
        y = layers.batch_norm(model, model.input("x", (None, 64)), "bn")
        seen = model.create_param("seen", (), init.Constant(2**40), "COMPUTED", dtype="int64")
        model.net.Add([seen, model.net.constant(1 + distributed.rank(), "int64")], seen)
        y = y * model.create_param("gain", (), init.Constant(1))
        model.net.AveragedLoss(model.net.Sqr(model.net.Dropout(y, "dropped")), "loss")
        return model

    batch = {"x": np.random.default_rng(0).normal(3, size=(8, 64)).astype("f")}
    ours, whole = prepare(build(), DataParallel(optim.SGD())), prepare(build(), optim.SGD())
    mask = ours.ws.run(ours.net, models.own_part(batch), ["dropped"])["dropped"] == 0
    whole.ws.run(whole.net, batch)
    first, second = world().comm.allgather((mask, {name: ours.ws[name] for name in ours.ws}))
    assert (first[0] != second[0]).any()
    np.testing.assert_equal(first[1], second[1])
    assert ours.ws["seen"] == 2**40 + 1
    mean = ours.model.params(tags="COMPUTED")[0].name
    np.testing.assert_allclose(ours.ws[mean], whole.ws[mean], 1e-5)


def test_statistics_stay_in_step_and_masks_differ():
    run(2, statistics_and_masks)


def mismatches():
    odd = distributed.rank() == 1
    given = init.Given(np.arange(5000, dtype="f") * (np.arange(5000) != 2500 + odd))
    for phrase, change in {
        "type of 'extra'": lambda m: m.create_param("extra", (2 + odd,)),
        "initializer of 'extra'": lambda m: m.create_param("extra", (5000,), given),
        "Rank 1 has 'extra', but rank 0 does not": lambda m: odd and m.create_param("extra", 1),
        "gradient of 'left/fc1_b'": lambda m: odd and m.freeze("right/fc1_b"),
        "seed of the registry": lambda m: setattr(m.registry, "seed", int(odd)),
    }.items():
        model = models.tied()
        change(model)
        with pytest.raises(pr.ParamregError, match=phrase):
            DataParallel(optim.Adam()).minimize(model, "loss")
        assert not model.registry.state("left/fc1_w")
    for aspect, optimizer, options in [
        ("lr", optim.SGD(1 + odd), {}),
        ("clip_norm", optim.SGD(), {"clip_norm": 1 + odd}),
        ("params", optim.SGD(), {"params": [{"params": "left/fc1_w", "lr": 1 + odd}]}),
    ]:
        with pytest.raises(pr.ParamregError, match=f"{aspect} of the optimizer"):
            DataParallel(optimizer).minimize(models.tied(), "loss", **options)


def test_a_mismatch_names_the_parameter():
    run(2, mismatches)


class Counter:
    """A communicator that notes the bytes of each array that it is given to send."""

    def __init__(self, comm):
        self.comm, self.allgather, self.Abort, self.sent = comm, comm.allgather, comm.Abort, []

    def Allreduce(self, in_place, array):
        self.sent.append(array.nbytes)
        self.comm.Allreduce(in_place, array)

    def Allgatherv(self, array, result):
        self.sent.append(array.nbytes)
        self.comm.Allgatherv(array, result)

    def Isend(self, array, rank):
        self.sent.append(array.nbytes)
        return self.comm.Isend(array, rank)

    def Irecv(self, array, rank):
        return self.comm.Irecv(array, rank)


def count_bytes():
    import two_towers as example

    counter = world().comm = Counter(world().comm)
    train(prepare(models.tied(), DataParallel(optim.SGD())), models.tied_batch, [0])
    assert counter.sent == [4 * (6 * 8 + 9 * 3)]  # One bucket, with each tied parameter once.

    width, dense = 32, 2 * (32 * 32 + 32)
    batch = models.own_part(example.pairs(np.arange(900), 60, np.random.default_rng(0)))
    looked_up = [np.unique(batch[name]) for name in ("word/ids", "context/ids")]
    touched = len(np.union1d(*looked_up))
    for shard in ((), ["table_w"]):
        ours = prepare(example.build(900, width)[0], DataParallel(optim.SGD()), shard)
        counter.sent.clear()
        ours.ws.run(ours.net, batch)
        formula = 4 * dense + touched * (8 + 4 * width)
        if shard:
            own = ours.model.registry["table_w"].shard
            asked = sum(i in own for sets in counter.allgather(looked_up) for s in sets for i in s)
            formula += 8 * sum(map(len, looked_up)) + 4 * width * asked
        assert sum(counter.sent) == formula

    counter.sent.clear()
    distributed.optimizer.BUCKET_BYTES = 200
    compare(models.tied, models.tied_batch, optim.SGD(0.1))
    assert counter.sent == [4 * 48, 4 * 27] * 4


def test_bytes_per_step_follow_the_documented_formula():
    run(3, count_bytes)


def test_bad_arguments_are_refused():
    for wrong in (optim.Adam, DataParallel(optim.Adam())):
        with pytest.raises(pr.ParamregError, match="takes a plain optimizer"):
            DataParallel(wrong)
    with pytest.raises(pr.ParamregError, match="no blob 'left/y'"):
        DataParallel(optim.SGD(), weigh_by="left/y").minimize(models.tied(), "loss")


def test_the_example_resumes_on_other_ranks(tmp_path):
    def table_after(ranks, steps, name):
        script = ROOT / "examples" / "distributed.py"
        job = launch(ranks, script, "--steps", steps, "--checkpoint", tmp_path / name)
        assert job.returncode == 0, job.stdout
        return Checkpoint(tmp_path / name)["table_w"]

    table_after(2, 3, "split")
    np.testing.assert_allclose(table_after(3, 6, "split"), table_after(None, 6, "whole"), atol=1e-5)


def fed_rates():
    def start(wrap):
        model = models.tied()
        return prepare(model, wrap(optim.Adam(model.input("lr", ()), eps=1e-3)))

    whole, ours = start(lambda optimizer: optimizer), start(DataParallel)
    batch = models.tied_batch(np.random.default_rng(0), 8)
    for rate in (0.1, 0.03):
        whole.ws.run(whole.net, batch | {"lr": rate})
        ours.ws.run(ours.net, models.own_part(batch) | {"lr": rate})
    with pytest.raises(pr.ParamregError, match="'lr' is 0 on rank 0, but 1 on rank 1"):
        ours.ws.run(ours.net, models.own_part(batch) | {"lr": distributed.rank()})
    assert_same(ours, whole)


def test_ranks_take_a_fed_rate_if_they_agree_on_it():
    run(2, fed_rates)
