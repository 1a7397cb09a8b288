"""The threads that share compiled loops. Each test has a process of its own, which must exit."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytest.importorskip("numba")

PRELUDE = """
import hashlib, os, threading, time
import numpy as np
from tests.support.single import call

rng = np.random.default_rng(0)
x, w, images, kernels, table, grad = (
    rng.random(shape, "f")
    for shape in [(99, 700), (130, 700), (9, 16, 20, 20), (16, 16, 3, 3), (50, 64), (900, 64)]
)
ids = rng.integers(0, 50, 900)

def work():
    results = [
        call("MaxPool", images, kernel=3),
        call("UnsortedSegmentSum", grad, ids),
        *call("SparseAdagrad", table, table, ids, grad, x[0, :1], outputs=2),
    ]
    from paramreg.kernels.tiles import SUIT_PROCESSOR
    if SUIT_PROCESSOR:  # BLAS promises nothing.
        results.append(call("FC", x, w, w[:, 0]))
        results += call("ConvGradient", images, kernels, images, kernel=3, pad=1, outputs=3)
    return hashlib.sha256(b"".join(y.tobytes() for y in results)).hexdigest()

def workers():
    return sum(thread.name == "paramreg" for thread in threading.enumerate())

first = work()
"""


def printed(script, threads):
    result = subprocess.run(
        [
            sys.executable,
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            PRELUDE + textwrap.dedent(script),
        ],
        env={**os.environ, "OMP_NUM_THREADS": str(threads), "PARAMREG_FAST": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


pytestmark = pytest.mark.skipif(os.name != "posix", reason="there are no workers")


def test_the_number_of_threads_changes_no_bit():
    script = "time.sleep(0.05); print(workers(), *{first, *[work() for _ in range(5)]})"
    results = [printed(script, threads) for threads in (1, 2, 5)]
    assert results == [[workers, results[0][1]] for workers in ("0", "1", "4")]


def test_python_threads_use_the_pool_at_once_and_amid_forks():
    script = """
        found = []
        def repeat():
            found.extend(work() for _ in range(15))
        users = [threading.Thread(target=repeat) for _ in range(3)]
        for user in users:
            user.start()
        while any(user.is_alive() for user in users):
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
            time.sleep(0.03)
        print(found.count(first))
    """
    assert printed(script, 3) == ["45"]


def test_a_forked_process_and_its_parent_each_get_a_pool():
    script = """
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        print(work() == first, workers())
    """
    assert printed(script, 3) == ["True", "2"] * 2


def test_idle_workers_sleep():
    script = """
        time.sleep(0.3)
        start = time.process_time()
        time.sleep(0.2)
        print(workers(), time.process_time() - start < 0.05, work() == first)
    """
    assert printed(script, 2) == ["1", "True", "True"]
