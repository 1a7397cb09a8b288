"""Runs each workload on paramreg and its peers, each in a fresh process, and prints one table."""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import detectors

ROOT = Path(__file__).parents[1]
PEERS = Path(os.environ.get("PARAMREG_PEERS", Path.home() / ".cache" / "paramreg-peers"))
NATIVE = [sys.executable, "-m", "benchmarks.with_native"]
PORTED = [sys.executable, "-m", "paramreg.caffe2", "-m", "benchmarks.with_caffe2"]
MODULE = [sys.executable, "-m", "benchmarks.with_module"]
CAFFE2 = [PEERS / "caffe2/bin/python", "-m", "benchmarks.with_caffe2"]
TORCH = [PEERS / "torch/bin/python", "-m", "benchmarks.with_torch"]

GRAPHS = ["build", "backward", "clone"]
TRAINING = ["train_siamese", "train_rnn", "train_sparse"]
MEMORY = ["memory_training", "memory_inference"]
# Per workload: each peer's name, its command, and the suffix of the workload's name there.
WORKLOADS = {
    **{name: [("Caffe2", CAFFE2, "")] for name in [*GRAPHS, "init", "export", "load"]},
    **{name: [("Caffe2", CAFFE2, ""), ("PyTorch", TORCH, "")] for name in TRAINING + MEMORY},
    **{
        n: [("PyTorch", TORCH, ""), ("ONNX Runtime", NATIVE, "_onnx")]
        for n in ("resnet50", "albert")
    },
    "open_checkpoint": [("torch.load", TORCH, ""), ("safetensors", TORCH, "_safetensors")],
}
if detectors.FOLDER.is_dir():
    WORKLOADS |= {name: [("Caffe2", CAFFE2, "")] for name in detectors.WORKLOADS}
IMPORT = (
    "import time; t = time.perf_counter(); import paramreg; print([time.perf_counter() - t, 0])"
)


class Bench:
    """Runs the commands of a row in turns, so that they meet the same conditions."""

    def __init__(self, threads, rounds):
        settings = dict.fromkeys(
            ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], str(threads)
        )
        self.environment, self.rounds = os.environ | settings, rounds

    def best(self, *commands, pick=min, times=1):
        """Per command, the `pick` of its figures and of its peaks; None if it is not installed."""
        results = [[] for _ in commands]
        for _ in range(times * self.rounds):
            for found, command in zip(results, commands):
                if command and Path(command[0]).exists():
                    found.append(self.once(command))
        return [tuple(map(pick, zip(*found))) or None for found in results]

    def once(self, command):
        done = subprocess.run(
            command, cwd=ROOT, env=self.environment, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout.splitlines()[-1])

    def compared(self, name):
        peers = WORKLOADS[name]
        ported = [*PORTED, name] if peers[0][1] is CAFFE2 else None
        results = self.best([*NATIVE, name], ported, *([*c, name + end] for _, c, end in peers))
        ours = [result[0] for result in results[:2] if result]
        cells = [
            f"{peer} {shown(name, result[0])}: " + ", ".join(ratio(result[0] / x) for x in ours)
            if result
            else f"{peer} is not installed"
            for (peer, _, _), result in zip(peers, results[2:])
        ]
        return [name, *(shown(name, r[0]) if r else "" for r in results[:2]), "; ".join(cells)]

    def as_module(self, name):
        ours, peer = self.best([*MODULE, name], [*TORCH, name])
        cell = "PyTorch is not installed"
        if peer:
            cell = f"PyTorch {shown(name, peer[0])}: {ratio(peer[0] / ours[0])}"
        return [f"{name}, through to_module", shown(name, ours[0]), "", cell]

    def scaled(self, name):
        # Only a short run can fall wholly into a quiet moment, so the least times do not compare.
        commands = [[*api, name, scale] for api in (NATIVE, PORTED) for scale in ("1", "10")]
        results = self.best(*commands, pick=statistics.median, times=3)
        cells = [
            f"{ratio(large[0] / small[0])} time, {ratio(large[1] / small[1])} memory"
            for small, large in (results[:2], results[2:])
        ]
        return [f"{name}, ten times the size", *cells, ""]

    def imported(self, name):
        compileall.compile_dir(ROOT / "paramreg", quiet=1)  # As installing does.
        (result,) = self.best([sys.executable, "-c", IMPORT])
        return [name, shown(name, result[0]), "", ""]


def ratio(number):
    return f"{number:.0f}×" if number >= 20 else f"{number:.{1 if number >= 3 else 2}f}×"


def shown(name, figure):
    if name in MEMORY:
        return f"{figure:.0f} MiB"
    return f"{figure * 1000:.{0 if figure >= 0.1 else 1}f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {' '.join(WORKLOADS)} module scaling import")
    parser.add_argument("--threads", type=int, default=min(4, os.cpu_count()))
    parser.add_argument(
        "--rounds", type=int, default=3, help="processes per figure; scaling takes thrice as many"
    )
    options = parser.parse_args()
    bench = Bench(options.threads, options.rounds)
    rows = {name: [(bench.compared, name)] for name in WORKLOADS}
    rows["module"] = [(bench.as_module, n) for n in ("train_siamese", "train_rnn", "resnet50")]
    rows |= {"scaling": [(bench.scaled, n) for n in GRAPHS], "import": [(bench.imported, "import")]}
    for name in set(options.names) - rows.keys():
        parser.error(f"there is no workload {name!r}")

    print(f"{options.threads} threads. A ratio is the peer's figure over ours.\n")
    print(
        "| workload | native API | Caffe2 API | peer: ratios to native, Caffe2 API "
        "|\n|---|---|---|---|"
    )
    for name in options.names or rows:
        for measure, workload in rows[name]:
            print(f"| {' | '.join(measure(workload))} |", flush=True)


if __name__ == "__main__":
    main()
