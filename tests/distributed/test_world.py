import os
import signal
import sys

import numpy as np
import pytest

import paramreg as pr
from paramreg import distributed, mpi, optim
from tests.distributed import models
from tests.distributed.ranks import attempt, launch, run

WITHOUT_MPI4PY = "import sys; sys.modules['mpi4py'] = None; import paramreg as pr; "


def test_one_rank_needs_no_mpi4py():
    job = launch(None, "-c", WITHOUT_MPI4PY + "print(pr.distributed.rank(), pr.distributed.size())")
    assert job.stdout == "0 1\n"


def test_a_launcher_without_mpi4py_is_an_error():
    job = launch(2, "-c", WITHOUT_MPI4PY + "pr.distributed.size()")
    assert job.returncode != 0 and "pip install mpi4py" in job.stdout


def misbehave(how, path):
    ours = models.prepare(models.tied(), distributed.DataParallel(optim.SGD()))
    models.train(ours, models.tied_batch, [0])
    if distributed.rank() == 1:
        {
            "raise": lambda: 1 / 0,
            "exit": sys.exit,
            "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "save": lambda: pr.save_checkpoint(path, ours.ws),
        }[how]()
    models.train(ours, models.tied_batch, [1])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "rank 1 failed, so the job ends: ZeroDivisionError"),
        ("exit", "Rank 0 is taking a step of sgd, but rank 1 is exiting"),
        ("die", "Killed"),
        ("save", "Rank 0 is taking a step of sgd, but rank 1 is saving"),
    ],
)
def test_one_rank_that_goes_wrong_ends_the_job(how, message, tmp_path):
    job = attempt(2, misbehave, how, str(tmp_path / "run"))
    assert job.returncode != 0 and message in job.stdout, job.stdout


def test_an_exception_before_mpi_starts_ends_the_job():
    script = "import os, paramreg as pr; 1 / int(os.environ['PMI_RANK']); pr.distributed.size()"
    job = launch(2, "-c", script)
    assert job.returncode != 0 and "ZeroDivisionError" in job.stdout
    assert "Terminated" in job.stdout  # The time limit would kill the ranks instead.


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1"}, "each process is rank 0 of 1"),
        ({"WORLD_SIZE": "2"}, "not torchrun"),
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "4"}, None),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),  # The script of sbatch itself.
    ],
)
def test_several_processes_without_mpi_are_warned_of(variables, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    job = launch(None, "-c", "import paramreg as pr; print(pr.distributed.size())")
    assert job.returncode == 0 and (message in job.stdout if message else job.stdout == "1\n")


def test_a_launcher_that_mpi_does_not_know_is_an_error(monkeypatch):
    monkeypatch.setenv("PALS_RANKID", "1")
    job = launch(None, "-c", "import paramreg as pr; pr.distributed.size()")
    assert job.returncode != 0 and "but mpi4py sees one" in job.stdout


class Limited:
    """A communicator that refuses a long message, as Open MPI does one of 2 GiB."""

    def __init__(self, comm):
        self.comm = comm

    def __getattr__(self, name):
        def call(*given):
            parts = [x[0] if isinstance(x, tuple) else x for x in given]
            assert all(x.nbytes <= 40 for x in parts if isinstance(x, np.ndarray)), name
            return getattr(self.comm, name)(*given)

        return call


def exchange_in_pieces():
    ranks, mpi.MESSAGE_BYTES = mpi.world(), 40
    ranks.comm, me, everyone = Limited(ranks.comm), ranks.rank, range(ranks.size)
    rng = np.random.default_rng(0)
    for _ in range(30):
        counts = rng.choice([0, 0, 1, 9], (ranks.size,) * 2)
        runs = [[rng.random((count, 3), "f") for count in row] for row in counts]
        own = [np.concatenate(row) for row in runs]
        got = ranks.exchange(own[me], counts[me].tolist(), counts[:, me].tolist())
        np.testing.assert_array_equal(got, np.concatenate([row[me] for row in runs]))
        got = ranks.gather(own[me], counts.sum(1).tolist())
        np.testing.assert_array_equal(got, np.concatenate(own))
        ranks.add_up(flat := np.arange(counts.sum(), dtype="d") + me)
        np.testing.assert_array_equal(flat, sum(np.arange(counts.sum()) + r for r in everyone))


def test_long_exchanges_go_in_pieces():
    run(3, exchange_in_pieces)
