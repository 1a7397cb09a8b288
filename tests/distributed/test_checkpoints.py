import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import paramreg as pr
from paramreg import distributed, init, optim
from paramreg.checkpoints import files
from paramreg.checkpoints.reader import Checkpoint
from paramreg.distributed import DataParallel
from tests.distributed import models
from tests.distributed.models import assert_same, prepare, train
from tests.distributed.ranks import ROOT, attempt, run

ADAM = optim.Adam(0.05, eps=1e-3)
#: Three ranks wrote it: the table `arange(10).reshape(5, 2)`, also named "alias", and a bias.
KEPT = ROOT / "tests" / "data" / "sharded"


def sharded_run(shard=("table",)):
    return prepare(models.lookups(), DataParallel(ADAM), shard, accumulate=2)


def plain_run(steps):
    return train(prepare(models.lookups(), ADAM, accumulate=2), models.lookups_batch, range(steps))


def go_on(path, start, stop, shard=("table",)):
    """Resume, train, check against an unbroken run of one process, and save."""
    ours = sharded_run(shard)
    if start:
        pr.load_checkpoint(path, ours.ws)
    assert_same(train(ours, models.lookups_batch, range(start, stop)), plain_run(stop))
    pr.save_checkpoint(path, ours.ws)


def test_any_number_of_ranks_resumes_even_between_steps(tmp_path):
    path = str(tmp_path / "run.safetensors")
    go_on(path, 0, 1)
    run(3, go_on, path, 1, 3)
    run(2, go_on, path, 3, 5)
    assert sorted(file.name for file in tmp_path.glob("*.parts/*/*")) == [
        "0.safetensors",
        "1.safetensors",
    ]
    go_on(shutil.copy(path, tmp_path / "copy"), 5, 8)
    run(2, go_on, path, 5, 8, ())
    assert sorted(file.name for file in tmp_path.iterdir()) == ["copy", "run.safetensors"]


def load_before_building(path):
    model = models.lookups()
    ws = pr.Workspace(model)
    pr.load_checkpoint(path, ws)
    ours = prepare(model, DataParallel(ADAM), ["table"], accumulate=2)._replace(ws=ws)
    assert_same(train(ours, models.lookups_batch, [3, 4, 5]), plain_run(6))

    shorter = models.lookups(22)  # A rank's rows have the shape of the file's whole table.
    distributed.shard(shorter, "table")
    with pytest.raises(pr.ShapeError, match="'table' is float32 .22, 4."):
        pr.load_checkpoint(path, pr.Workspace(shorter))


def test_loading_may_come_before_sharding_and_checks_the_whole_shape(tmp_path):
    go_on(tmp_path / "run", 0, 3)
    run(2, load_before_building, str(tmp_path / "run"))


def die_saving(path, victim, at):
    ours = train(sharded_run(), models.lookups_batch, range(4))
    rename = files.rename

    def die_or_rename(source, target):
        if distributed.rank() == victim and target.name == at:
            time.sleep(0.3)  # The others get as far as they can.
            os.kill(os.getpid(), signal.SIGKILL)
        rename(source, target)

    files.rename = die_or_rename
    pr.save_checkpoint(path, ours.ws)


@pytest.mark.parametrize(("victim", "at"), [(1, "1.safetensors"), (0, "run")])
def test_a_job_killed_during_a_save_resumes_on_other_ranks(tmp_path, victim, at):
    path = str(tmp_path / "run")
    run(3, go_on, path, 0, 2)
    job = attempt(3, die_saving, path, victim, at)
    assert job.returncode != 0 and "Killed" in job.stdout
    assert len(list(tmp_path.glob("run.parts/*"))) == 2
    run(2, go_on, path, 2, 6)
    assert len(list(tmp_path.glob("run.parts/*"))) == 1


def fail_saving(folder):
    ours, path = sharded_run(), Path(folder) / "run"
    pr.save_checkpoint(path, ours.ws)
    before = path.read_bytes()
    if distributed.rank() == 1:
        files.rename = lambda source, target: os.replace(source, source / "below a file")
    with pytest.raises(pr.ParamregError, match="On rank 1: Cannot write"):
        pr.save_checkpoint(path, ours.ws)
    assert path.read_bytes() == before
    with pytest.raises(pr.ParamregError, match="Rank 0 is saving .*0, but rank 1 is saving .*1"):
        pr.save_checkpoint(f"{path}{distributed.rank()}", ours.ws)


def test_a_failed_save_is_an_error_on_all_ranks_and_leaves_nothing(tmp_path):
    run(2, fail_saving, str(tmp_path))
    assert len(list(tmp_path.glob("*.parts/*"))) == 1
    assert Checkpoint(tmp_path / "run")["table"].shape == (11, 4)


def test_the_first_format_version_still_loads():
    model = pr.ModelHelper("kept")
    model.create_param("alias", (5, 2), init.External())
    model.create_param("bias", (2,), init.External())
    ws = pr.Workspace(model)
    pr.load_checkpoint(KEPT / "table.safetensors", ws)
    np.testing.assert_array_equal(ws["alias"], np.arange(10).reshape(5, 2))
    np.testing.assert_array_equal(ws["bias"], [7, 7])


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"paramreg_sharded": 2}, "format version 2"),
        ({"folder": "../table.safetensors.parts"}, "damaged"),
        ({"token": ".."}, "damaged"),
        ({"ranks": 0}, "damaged"),
        ({"split": [[]]}, "damaged"),
        ({"ranks": 10**12}, "Cannot read .*3.safetensors"),
        ({"split": ["bias"]}, "do not add up to 'bias'"),
    ],
)
def test_a_damaged_index_is_refused(tmp_path, change, phrase):
    path = shutil.copytree(KEPT, tmp_path / "copy") / "table.safetensors"
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(pr.FormatError, match=phrase):
        Checkpoint(path)
