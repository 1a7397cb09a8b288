"""Timing and memory, for a process that runs one workload. It also runs on Caffe2's Python 3.9."""

import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

RNG = np.random.RandomState(0)
STEPS, SECONDS = 30, 2.5
#: distilgpt2's vocabulary, and the tokens that decoding is given and adds.
WORDS, PROMPT, NEW_TOKENS = 50257, 64, 20


def once(action):
    """The seconds that `action` takes."""
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def fastest(action, repeats=3):
    """The least seconds that `action` takes, of at least `repeats` times and `SECONDS` in all.

    Where the command line gives a scale, it is the mean: only the shorter of two sizes could fall
    wholly into a quiet moment.
    """
    seconds = []
    while len(seconds) < repeats or sum(seconds) < SECONDS:
        seconds.append(once(action))
    return statistics.mean(seconds) if sys.argv[2:] else min(seconds)


def fastest_step(step, steps=STEPS):
    """The least seconds of a training step, which returns its loss. The loss must fall."""
    losses = [float(step())]
    seconds = fastest(lambda: losses.append(float(step())), steps)
    if not losses[steps] < losses[0]:
        raise SystemExit(f"The loss went from {losses[0]} to {losses[steps]}.")
    return seconds


def memory_bandwidth(size):
    """The most bytes per second that our threads read, by numpy's `max` or by BLAS."""
    threads = int(os.environ["OMP_NUM_THREADS"])
    matrix = np.ones((size // 4096, 1024), "f")
    with ThreadPoolExecutor(threads) as pool:
        plain = fastest(lambda: list(pool.map(np.max, np.array_split(matrix, threads))), 5)
    return size / min(plain, fastest(lambda: matrix @ matrix[0], 5))


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak_mib(action):
    """The most resident memory during `action`, above that before it. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    action()
    return _status("VmHWM") - before


def peak_after_warm_up(run, *sizes):
    """The peak of `run(depth, width, batch)`, after a tiny run of it."""
    run(2, 8, 2)
    return peak_mib(lambda: run(*sizes))


def siamese_batch():
    images = RNG.rand(2, 64, 1, 28, 28).astype("f")
    return {"left/image": images[0], "right/image": images[1], "label": labels(2, 64)}


def rnn_batch():
    columns = {f"{kind}{t}": labels(128, 32) for t in range(32) for kind in ("ids", "label")}
    return {"h0": np.zeros((32, 256), "f"), **columns}


def sparse_batch():
    batch = {"label": labels(2, 512)}
    for side in ("user", "item"):
        batch[f"{side}/ids"] = labels(10**6, 512 * 20).astype("int64")
        batch[f"{side}/lengths"] = np.full(512, 20, "int32")
    return batch


def labels(below, count):
    return RNG.randint(below, size=count).astype("int32")


def main(workloads):
    """Run `NAME [SCALE]` of the command line, and print its figure and peak memory, or its pair."""
    name, *scale = sys.argv[1:]
    figures = []
    peak = peak_mib(lambda: figures.append(workloads[name](*map(int, scale))))
    print(json.dumps(figures[0] if type(figures[0]) is list else [figures[0], peak]))
