"""The speed-up of two ranks with one thread each, and each rank's memory with a 2 GB table.

python benchmarks/distributed.py speed
python benchmarks/distributed.py memory
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import paramreg as pr
from paramreg import distributed, layers, optim

BATCH, WIDTH = 2048, 1024
ROWS, COLUMNS = 2**23, 64


def report(number: float) -> None:
    """Write a line in one piece, so that those of two ranks do not mix."""
    sys.stdout.write(f"{number}\n")


def step_seconds(folder: Path) -> None:
    """The median step of a perceptron of four layers, on this rank's part of the batch."""
    model = pr.ModelHelper("perceptron")
    y = model.input("x", (None, WIDTH))
    for layer in range(4):
        y = model.net.Relu(layers.fc(model, y, f"fc{layer}", WIDTH))
    loss = model.net.AveragedLoss(model.net.Sqr(y))
    net, ws = distributed.DataParallel(optim.SGD(0.01)).minimize(model, loss), pr.Workspace(model)
    x = np.random.default_rng(0).standard_normal((BATCH // distributed.size(), WIDTH), np.float32)
    times = []
    for _ in range(12):
        start = time.perf_counter()
        ws.run(net, {"x": x})
        times.append(time.perf_counter() - start)
    report(statistics.median(times[2:]))


def peak_bytes(folder: Path) -> None:
    """The peak resident memory of making the table, training it and saving it."""
    model = pr.ModelHelper("table")
    ids = model.input("ids", (None, 8), "int64")
    y = layers.fc(model, layers.embedding_bag(model, ids, "table", ROWS, COLUMNS), "head", 1)
    loss = model.net.AveragedLoss(model.net.Sqr(y))
    distributed.shard(model, "table_w")
    net = distributed.DataParallel(optim.Adagrad(row_wise=True)).minimize(model, loss)
    ws, rng = pr.Workspace(model), np.random.default_rng(distributed.rank())
    for _ in range(10):
        ws.run(net, {"ids": rng.integers(ROWS, size=(BATCH // distributed.size(), 8))})
    pr.save_checkpoint(folder / "table.safetensors", ws)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    report(peak * (1 if sys.platform == "darwin" else 1024))


def measure(what: str, ranks: int) -> list[float]:
    """Each rank's figure. One rank is a plain process."""
    beside = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = [shutil.which("mpiexec", path=beside) or "mpiexec", "-n", str(ranks)]
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    with tempfile.TemporaryDirectory() as folder:
        command = [*(launcher if ranks > 1 else []), sys.executable, __file__, what, folder]
        output = subprocess.check_output(command, env={**os.environ, **threads}, text=True)
    return [float(line) for line in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("folder", nargs="?", type=Path, help=argparse.SUPPRESS)  # For a rank.
    args = parser.parse_args()
    if args.folder:
        (step_seconds if args.what == "speed" else peak_bytes)(args.folder)
    elif args.what == "speed":
        one, two = (max(measure("speed", ranks)) for ranks in (1, 2))
        print(f"1 rank: {one * 1e3:.0f} ms, 2 ranks: {two * 1e3:.0f} ms, speed-up {one / two:.2f}")
    else:
        (one,), four = measure("memory", 1), measure("memory", 4)
        print(f"1 process: {one / 2**20:.0f} MiB")
        for peak in four:
            print(f"a rank of 4: {peak / 2**20:.0f} MiB, {peak / one:.1%}")


if __name__ == "__main__":
    main()
