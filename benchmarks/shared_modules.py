"""What `paramreg.torch.share` costs, and loading into a module on `meta`. Prints two figures."""

import gc
import json
import statistics
import sys

import torch
from torch import nn

import paramreg as pr
import paramreg.torch as prt
from benchmarks.measure import once


def shared_step():
    """A small transformer whose four layers are one: with `share`, and tied by assignment."""

    def stepper(is_shared):
        torch.manual_seed(0)
        layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(4)]
        module = nn.Sequential(nn.Embedding(500, 64), nn.Sequential(*layers), nn.Linear(64, 500))
        module[2].weight = module[0].weight
        for layer in layers[1:]:
            for name, tensor in layers[0].named_parameters():
                scope, _, key = name.rpartition(".")
                setattr(layer.get_submodule(scope), key, tensor)
        if is_shared:
            prt.share(module)
        optimizer, ids = torch.optim.Adam(module.parameters()), torch.randint(500, (8, 16))

        def step():
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(ids).flatten(0, 1), ids.flatten()).backward()
            optimizer.step()

        return step

    steps = stepper(True), stepper(False)
    times = [[once(step) for step in steps] for _ in range(220)][20:]
    return [statistics.median(column) for column in zip(*times)]


def share():
    """10,000 parameters: with one tie among them, and with a rule that ties them all."""

    def timed(rules):
        module = nn.ModuleDict({"blocks": nn.ModuleList(nn.Linear(2, 2) for _ in range(5000))})
        gc.collect()
        return once(lambda: prt.share(module, rules))

    rules = {"blocks.1": "blocks.0"}, {"blocks.*": "blocks.0"}
    return [min(timed(rule) for _ in range(8)) for rule in rules]


def loading(load):
    """The time to a model, and the peak memory in MiB once it has run."""
    from huggingface_hub import snapshot_download
    from transformers import GPT2LMHeadModel

    folder = snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["config.json", "*.safetensors"]
    )
    times = []
    for _ in range(5):
        models = []
        gc.collect()
        times.append(once(lambda: models.append(load(GPT2LMHeadModel, folder))))  # noqa: B023
        with torch.no_grad():
            models[0](torch.tensor([[1, 2, 3]]))
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return min(times), peak / 1024


def load_meta():
    def load(kind, folder):
        with torch.device("meta"):
            model = kind(kind.config_class.from_pretrained(folder))
        prt.share(model)
        assert not pr.load_checkpoint(folder, model, strict=False).missing
        return model.eval()

    return loading(load)


def from_pretrained():
    return loading(lambda kind, folder: kind.from_pretrained(folder))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
