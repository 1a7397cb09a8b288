import os
import signal
import sys

import pytest

import paramreg as pr
from paramreg import distributed, optim
from tests.distributed import models
from tests.distributed.ranks import attempt, launch

WITHOUT_MPI4PY = "import sys; sys.modules['mpi4py'] = None; import paramreg as pr; "


def test_one_rank_needs_no_mpi4py():
    job = launch(None, "-c", WITHOUT_MPI4PY + "print(pr.distributed.rank(), pr.distributed.size())")
    assert job.stdout == "0 1\n"


def test_a_launcher_without_mpi4py_is_an_error():
    job = launch(2, "-c", WITHOUT_MPI4PY + "pr.distributed.size()")
    assert job.returncode != 0 and "paramreg[mpi]" in job.stdout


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
