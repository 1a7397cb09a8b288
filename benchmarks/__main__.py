"""Runs each workload on paramreg and its peers, each in a fresh process, and prints one table."""

import argparse
import compileall
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import detectors

ROOT = Path(__file__).parents[1]
PEERS = Path(os.environ.get("PARAMREG_PEERS", Path.home() / ".cache" / "paramreg-peers"))
NATIVE = [sys.executable, "-m", "benchmarks.with_native"]
PORTED = [sys.executable, "-m", "paramreg.caffe2", "-m", "benchmarks.with_caffe2"]
LANGUAGE = [sys.executable, "-m", "benchmarks.language"]
MODULE = [sys.executable, "-m", "benchmarks.with_module"]
SHARING = [sys.executable, "-m", "benchmarks.shared_modules"]
FILES = [sys.executable, "-m", "benchmarks.checkpoints"]
CAFFE2 = [PEERS / "caffe2/bin/python", "-m", "benchmarks.with_caffe2"]
TORCH = [PEERS / "torch/bin/python", "-m", "benchmarks.with_torch"]
# What goes before a command to run it without the `fast` extra, and with no kernel compiled yet.
PLAIN, COLD = ["env", "PARAMREG_FAST=0"], ["env", "NUMBA_CACHE_DIR={empty}"]

GRAPHS = ["build", "backward", "clone"]
CHECKPOINTS = ["save_checkpoint", "save_npz", "load_checkpoint", "load_npz", "resume"]
TRAINING = ["train_siamese", "train_rnn", "train_sparse"]
INFERENCE = ["resnet50", "albert"]
GPT2 = {"decode": "transformers", "decode_batch": "transformers", "train_lora": "peft"}
MEMORY = ["memory_training", "memory_inference"]
# Per workload: each peer's name, its command, and the suffix of the workload's name there.
WORKLOADS = {
    **{name: [("Caffe2", CAFFE2, "")] for name in [*GRAPHS, "init", "export", "load"]},
    **{name: [("Caffe2", CAFFE2, ""), ("PyTorch", TORCH, "")] for name in TRAINING + MEMORY},
    **{n: [("PyTorch", TORCH, ""), ("ONNX Runtime", NATIVE, "_onnx")] for n in INFERENCE},
    **{name: [(peer, TORCH, "")] for name, peer in GPT2.items()},
    "open_checkpoint": [("torch.load", TORCH, ""), ("safetensors", TORCH, "_safetensors")],
}
if detectors.FOLDER.is_dir():
    WORKLOADS |= {name: [("Caffe2", CAFFE2, "")] for name in detectors.WORKLOADS}
# The least ratio to a peer: for both APIs, or for the native one and for Caffe2's.
FLOORS = {
    "build": {"Caffe2": 2.5},
    "backward": {"Caffe2": 2},
    "clone": {"Caffe2": 50},
    "init": {"Caffe2": 1.5},
    "export": {"Caffe2": (8, 5)},
    "load": {"Caffe2": 6},
    "train_siamese": {"Caffe2": 1.5, "PyTorch": 1},
    "train_rnn": {"Caffe2": 1.5, "PyTorch": 1.1},
    "train_sparse": {"Caffe2": 1, "PyTorch": 2},
    "resnet50": {"PyTorch": 0.7},
    "albert": {"PyTorch": 0.7},
    "decode": {"transformers": 1},
    "train_lora": {"peft": 1},
    "faster_rcnn": {"Caffe2": 1},
    "mask_rcnn": {"Caffe2": 1},
}
LEAST_AS_MODULE, MOST_SHARED_STEP, MOST_SHARE_SECONDS = 0.95, 1.02, 0.2
MOST_WITH_EXTRA, MOST_AT_TEN_TIMES, MOST_IMPORT_SECONDS, MOST_COLD_SECONDS = 1.1, 12, 0.3, 2
MOST_READS_PER_CHECK, MOST_MIB_OF_COMMAND, MOST_INSPECT_SECONDS = 2, 200, 0.5
IMPORT = (
    "import time; t = time.perf_counter(); import paramreg; print([time.perf_counter() - t, 0])"
)


class Bench:
    """Runs the commands of a row in turns, so that they meet the same conditions.

    A row is its name, its figures for the native API, without the extra and for Caffe2's API, and
    what they compare with.
    """

    def __init__(self, threads, rounds):
        settings = dict.fromkeys(
            ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], str(threads)
        )
        self.environment, self.rounds = os.environ | settings, rounds
        self.misses = []

    def best(self, *commands, pick=min):
        """Per command, the `pick` of its figures and of its peaks; None if it is not installed."""
        results = [[] for _ in commands]
        for _ in range(self.rounds):
            for found, command in zip(results, commands):
                if command and shutil.which(command[0]):
                    found.append(self.once(command))
        return [tuple(map(pick, zip(*found))) or None for found in results]

    def once(self, command):
        with tempfile.TemporaryDirectory() as empty:
            words = [str(word).replace("{empty}", empty) for word in command]
            done = subprocess.run(
                words, cwd=ROOT, env=self.environment, capture_output=True, text=True
            )
        if done.returncode:
            raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout.splitlines()[-1])

    def expect(self, holds, miss):
        if not holds:
            self.misses.append(miss)

    def compared(self, name):
        peers, native = WORKLOADS[name], [*(LANGUAGE if name in GPT2 else NATIVE), name]
        ported = [*PORTED, name] if peers[0][1] is CAFFE2 else None
        others = [[*command, name + end] for _, command, end in peers]
        figures = [r and r[0] for r in self.best(native, [*PLAIN, *native], ported, *others)]
        extra = figures[0] / figures[1]
        self.expect(extra <= MOST_WITH_EXTRA, f"{name} takes {ratio(extra)} with the extra")
        cells = []
        for (peer, _, _), figure in zip(peers, figures[3:]):
            if figure is None:
                cells.append(f"{peer} is not installed")
                continue
            ratios = [figure / ours for ours in (figures[0], figures[2]) if ours]
            cells.append(f"{peer} {shown(name, figure)}: {', '.join(map(ratio, ratios))}")
            floors = FLOORS.get(name, {}).get(peer, 0)
            for found, floor in zip(ratios, floors if type(floors) is tuple else [floors] * 2):
                self.expect(found >= floor, f"{name} is {ratio(found)} {peer}, not {floor}×")
        return [name, *(shown(name, x) if x else "" for x in figures[:3]), "; ".join(cells)]

    def bandwidth(self, name):
        command = [*LANGUAGE, name]
        ours, plain = self.best(command, [*PLAIN, *command], pick=max)
        cells = [f"{weights / 1e9:.1f} GB/s" for weights, _ in (ours, plain)]
        most = max(ours[1], plain[1])
        share = f"memory {most / 1e9:.1f} GB/s: {ours[0] / most:.0%}"
        return ["decode, weights read", *cells, "", share]

    def first_token(self, name):
        (cold, _), (plain, _) = self.best([*COLD, *LANGUAGE, name], [*PLAIN, *LANGUAGE, name])
        self.expect(
            cold - plain <= MOST_COLD_SECONDS, f"the first token waits {cold - plain:.1f} s"
        )
        return [f"{name}, empty kernel cache", shown(name, cold), shown(name, plain), "", ""]

    def compiling(self, names):
        def seconds(*command):
            began = time.perf_counter()
            self.once(command)
            return time.perf_counter() - began

        cells = []
        for name in names:
            with tempfile.TemporaryDirectory() as cache:
                command = "env", f"NUMBA_CACHE_DIR={cache}", *NATIVE, name
                cells.append(f"{name} {seconds(*command) - seconds(*command):.1f} s")
        return ["compiling", ", ".join(cells), "", "", ""]

    def as_module(self, name):
        ours, plain, peer = self.best([*MODULE, name], [*PLAIN, *MODULE, name], [*TORCH, name])
        cell = "PyTorch is not installed"
        if peer:
            found = peer[0] / ours[0]
            cell = f"PyTorch {shown(name, peer[0])}: {ratio(found)}"
            self.expect(found >= LEAST_AS_MODULE, f"{name} as a module is {ratio(found)} PyTorch")
        return [f"{name}, through to_module", shown(name, ours[0]), shown(name, plain[0]), "", cell]

    def scaled(self, name):
        apis = NATIVE, [*PLAIN, *NATIVE], PORTED if name in GRAPHS else None
        apis = (FILES, None, None) if name in CHECKPOINTS else apis
        commands = [api and [*api, name, scale] for api in apis for scale in ("1", "10")]
        results, cells = self.best(*commands, pick=statistics.median), []
        for small, large in zip(results[::2], results[1::2]):
            growth = [b / a for a, b in zip(small, large)] if small else []
            cells.append("{} time, {} memory".format(*map(ratio, growth)) if growth else "")
            self.expect(max(growth, default=0) <= MOST_AT_TEN_TIMES, f"{name} grows {cells[-1]}")
        return [f"{name}, ten times the size", *cells, ""]

    def hub_folder(self, name):
        compileall.compile_dir(ROOT / "paramreg", quiet=1)
        (found,), cells = self.once([*FILES, name]), []
        for cache, key in (("cached", ""), ("from disk", "cold ")):
            call, read = found[f"{key}call"], found[f"{key}read"]
            cells.append(f"{cache} {shown(name, call)}, {ratio(call / read)} a read")
            self.expect(call / read <= MOST_READS_PER_CHECK, f"check_checkpoint takes {cells[-1]}")
        commands = []
        for command in ("inspect", "check", "repair"):
            seconds, peak = found[command]
            commands.append(f"{command} {shown(name, seconds)}, {peak:.0f} MiB")
            self.expect(peak <= MOST_MIB_OF_COMMAND, commands[-1])
        self.expect(found["inspect"][0] <= MOST_INSPECT_SECONDS, commands[0])
        reads = found["check"][0] / found["read"]
        self.expect(reads <= MOST_READS_PER_CHECK, f"the check command takes {ratio(reads)} a read")
        peer = f"read {shown(name, found['read'])}; check_checkpoint {'; '.join(cells)}"
        return ["commands on a folder of 2 GiB", "; ".join(commands), "", "", peer]

    def torch_save(self, name):
        if not importlib.util.find_spec("torch"):
            return [name, "", "", "", "PyTorch is not installed"]
        ((ours, peer),) = self.best([*FILES, name])
        self.expect(ours <= peer, f"{name} is {ratio(peer / ours)} torch.load")
        cell = f"torch.load(mmap=True) {shown(name, peer)}: {ratio(peer / ours)}"
        return [name, shown(name, ours), "", "", cell]

    def lora_memory(self, name):
        (_, ours), (_, plain), peer = self.best(
            [*LANGUAGE, name], [*PLAIN, *LANGUAGE, name], [*TORCH, name]
        )
        self.expect(not peer or ours <= peer[1], f"{name} needs more memory than peft")
        cell = (
            f"peft {peer[1]:.0f} MiB: {ratio(peer[1] / ours)}" if peer else "peft is not installed"
        )
        return [f"{name}, peak memory", f"{ours:.0f} MiB", f"{plain:.0f} MiB", "", cell]

    def shared_step(self, name):
        ((ours, plain),) = self.best([*SHARING, name], pick=statistics.median)
        self.expect(ours / plain <= MOST_SHARED_STEP, f"a shared step takes {ratio(ours / plain)}")
        cell = f"plain module {shown(name, plain)}: {ratio(plain / ours)}"
        return ["step of a shared module", shown(name, ours), "", "", cell]

    def share(self, name):
        ((adopting, tying),) = self.best([*SHARING, name])
        self.expect(max(adopting, tying) <= MOST_SHARE_SECONDS, f"share takes {shown(name, tying)}")
        cell = f"{shown(name, adopting)} with one tie, {shown(name, tying)} with all tied"
        return ["share, 10,000 parameters", cell, "", "", ""]

    def load_meta(self, name):
        ours, peer = self.best([*SHARING, name], [*SHARING, "from_pretrained"])
        self.expect(ours[0] <= peer[0] and ours[1] <= peer[1], f"{name} is behind from_pretrained")
        own, theirs = (f"{shown(name, seconds)}, {peak:.0f} MiB" for seconds, peak in (ours, peer))
        cell = f"from_pretrained {theirs}: {ratio(peer[0] / ours[0])}"
        return ["distilgpt2 into a `meta` module", own, "", "", cell]

    def imported(self, name):
        compileall.compile_dir(ROOT / "paramreg", quiet=1)  # As installing does.
        command = [sys.executable, "-c", IMPORT]
        (ours, _), (plain, _) = self.best(command, [*PLAIN, *command])
        self.expect(ours <= MOST_IMPORT_SECONDS, f"import takes {shown(name, ours)}")
        return [name, shown(name, ours), shown(name, plain), "", ""]


def ratio(number):
    return f"{number:.0f}×" if number >= 20 else f"{number:.{1 if number >= 3 else 2}f}×"


def shown(name, figure):
    if name in MEMORY:
        return f"{figure:.0f} MiB"
    return f"{figure * 1000:.{0 if figure >= 0.1 else 1}f} ms"


def rows():
    """Per name on the command line, its rows: a method of `Bench`, and what that takes."""
    found = {name: [(Bench.compared, name)] for name in WORKLOADS}
    found["decode"] += [(Bench.bandwidth, "bandwidth"), (Bench.first_token, "first_token")]
    found["train_lora"] += [(Bench.lora_memory, "train_lora")]
    found["compiling"] = [(Bench.compiling, TRAINING + INFERENCE)]
    found["module"] = [(Bench.as_module, n) for n in ("train_siamese", "train_rnn", "resnet50")]
    found["sharing"] = [(getattr(Bench, n), n) for n in ("shared_step", "share", "load_meta")]
    found["scaling"] = [(Bench.scaled, name) for name in GRAPHS]
    found["scaling_files"] = [(Bench.scaled, name) for name in CHECKPOINTS]
    found["hub_folder"] = [(Bench.hub_folder, "hub_folder")]
    found["open_torch_save"] = [(Bench.torch_save, "open_torch_save")]
    found["import"] = [(Bench.imported, "import")]
    return found


def main():
    parser, known = argparse.ArgumentParser(description=__doc__), rows()
    parser.add_argument("names", nargs="*", help=f"of: {' '.join(known)}")
    parser.add_argument("--threads", type=int, default=min(4, os.cpu_count()))
    parser.add_argument("--rounds", type=int, default=2, help="processes per figure")
    options = parser.parse_args()
    for name in set(options.names) - known.keys():
        parser.error(f"there is no workload {name!r}")

    bench = Bench(options.threads, options.rounds)
    print(f"{options.threads} threads. A ratio is the peer's figure over ours.\n")
    peers = "peer: ratios to native, Caffe2 API"
    print(f"| workload | native API | without `fast` | Caffe2 API | {peers} |\n{'|---' * 5}|")
    for name in options.names or known:
        for measure, workload in known[name]:
            print(f"| {' | '.join(measure(bench, workload))} |", flush=True)
    print(
        "",
        *[f"Missed: {miss}." for miss in bench.misses] or ["These rows meet their floors."],
        sep="\n",
    )


if __name__ == "__main__":
    main()
