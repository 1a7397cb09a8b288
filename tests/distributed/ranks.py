"""Running a function of a test module on several ranks of this machine."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.peers import program

ROOT = Path(__file__).parents[2]
SECONDS = 120
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples")]),
    "MPIEXEC_TIMEOUT": str(SECONDS),
    # One thread a rank, and nothing but shared memory and the loopback interface.
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"),
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_IFACE": "lo0" if sys.platform == "darwin" else "lo",
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo0" if sys.platform == "darwin" else "lo",
}


def launch(ranks, *arguments):
    """Python with `arguments`, under mpiexec unless `ranks` is None."""
    launcher = [] if ranks is None else [program("mpiexec"), "-n", str(ranks)]
    return subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        env={**os.environ, **ENVIRONMENT},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=SECONDS + 10,
    )


def attempt(ranks, function, *arguments):
    """The finished job in which each rank called `function` with literal `arguments`."""
    name = function.__name__
    return launch(ranks, "-c", f"from {function.__module__} import {name}; {name}(*{arguments!r})")


def run(ranks, function, *arguments):
    """Like `attempt`, but every rank must succeed."""
    job = attempt(ranks, function, *arguments)
    assert job.returncode == 0, job.stdout
