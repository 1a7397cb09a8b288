"""Workloads on checkpoints: of many parameters, and a sharded Hugging Face folder of 2 GiB."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import paramreg as pr
from benchmarks import measure
from benchmarks.measure import fastest, once

WIDTH, WORDS, LAYERS, SHARDS = 2048, 32000, 21, 4
#: Runs the command line, and leaves its peak resident memory in KiB on standard error.
COMMAND = """
import atexit, re, sys
from paramreg.cli import main
status = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(status(), file=sys.stderr))
main(sys.argv[1:])
"""


def trained(scale):
    """A model of 400 × `scale` parameters, each with an alias, and its workspace after a step."""

    def build():
        model = pr.ModelHelper("many")
        with pr.ParameterSharing({"b": "a"}):
            names = [f"{side}/p{i}" for i in range(400 * scale) for side in "ab"]
            parameters = [model.create_param(name, (256,)) for name in names]
        model.net.SumSqrElements(model.net.Sum(parameters), "loss")
        return model

    ws = pr.Workspace(model := build())
    ws.run(pr.optim.Adam().minimize(model, "loss"))
    return build, ws


def saving(suffix):
    def workload(scale=1):
        with tempfile.TemporaryDirectory() as folder:
            ws = trained(scale)[1]
            return fastest(lambda: pr.save_checkpoint(Path(folder, f"a.{suffix}"), ws), 2)

    return workload


def loading(suffix, resumes=False):
    def workload(scale=1):
        def load():
            own = build() if resumes else model
            pr.load_checkpoint(path, fresh := pr.Workspace(own))
            if resumes:
                fresh.run(pr.optim.Adam().minimize(own, "loss"))

        with tempfile.TemporaryDirectory() as folder:
            build, ws = trained(scale)
            pr.save_checkpoint(path := Path(folder, f"a.{suffix}"), ws)
            model = build()
            return fastest(load, 2)

    return workload


def llama_shapes():
    yield from ((name, (WORDS, WIDTH)) for name in ("model.embed_tokens", "lm_head"))
    for layer in range(LAYERS):
        block = {f"self_attn.{kind}_proj": (WIDTH, WIDTH) for kind in "qkvo"}
        block |= {f"mlp.{kind}_proj": (5120, WIDTH) for kind in ("gate", "up")}
        block |= {"mlp.down_proj": (WIDTH, 5120), "input_layernorm": (WIDTH,)}
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in block.items())


def write_llama(folder):
    """A Llama in bfloat16 whose config says tied, and whose head is another."""
    from safetensors.numpy import save_file

    pool = np.random.default_rng(0).standard_normal(WORDS * WIDTH + 1000, "f")
    pool, shapes, places = pool.astype(ml_dtypes.bfloat16), list(enumerate(llama_shapes())), {}
    folder.mkdir()
    for shard in range(SHARDS):
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        tensors = {
            f"{name}.weight": pool[start : start + np.prod(shape)].reshape(shape)
            for start, (name, shape) in shapes[shard::SHARDS]
        }
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    config = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    os.sync()


def read_once(folder):
    buffer = bytearray(1 << 20)
    for path in folder.iterdir():
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def from_disk(folder, action):
    """The seconds of `action`, once the system has dropped the files from its cache."""
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return once(action)


def command(*words, timed=fastest):
    """The seconds and the peak MiB of a whole process, mapped pages included."""
    runs, line = [], [sys.executable, "-c", COMMAND, *map(str, words)]
    seconds = timed(lambda: runs.append(subprocess.run(line, capture_output=True)))
    if runs[0].returncode:
        raise SystemExit(runs[0].stderr.decode())
    return [seconds, int(runs[0].stderr.split()[-1]) / 1024]


def hub_folder():
    with tempfile.TemporaryDirectory() as scratch:
        write_llama(broken := Path(scratch, "broken"))
        folder = Path(scratch, "sound")
        mend = "repair", broken, "-o", folder, "--keep", "lm_head.weight"
        figures = {"repair": command(*mend, timed=once)}
        figures |= {name: command(name, folder) for name in ("inspect", "check")}
        actions = {"read": lambda: read_once(folder), "call": lambda: pr.check_checkpoint(folder)}
        figures |= {f"cold {name}": from_disk(folder, action) for name, action in actions.items()}
        return [figures | {name: fastest(action) for name, action in actions.items()}]


def open_torch_save():
    """Our seconds and PyTorch's, to open a file of 1,000 tensors and map each."""
    import torch

    with tempfile.TemporaryDirectory() as folder:
        tensors = {f"layers.{i}.weight": torch.randn(256, 256) for i in range(1000)}
        torch.save(tensors, path := Path(folder, "a.pt"))
        ours = fastest(lambda: dict(pr.open_checkpoint(path)), 5)
        return [ours, fastest(lambda: torch.load(path, mmap=True), 5)]


SCALED = {
    "save_checkpoint": saving("safetensors"),
    "save_npz": saving("npz"),
    "load_checkpoint": loading("safetensors"),
    "load_npz": loading("npz"),
    "resume": loading("safetensors", resumes=True),
}

if __name__ == "__main__":
    measure.main(SCALED | {"hub_folder": hub_folder, "open_torch_save": open_torch_save})
