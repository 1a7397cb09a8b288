"""The workloads in eager PyTorch."""

import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks import measure
from benchmarks.measure import fastest


def stack(depth, width):
    return nn.Sequential(*[m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU())])


def train(modules, loss_of, batch, kind, **settings):
    batch = {
        n: torch.tensor(x, dtype=None if x.dtype == "f" else torch.long) for n, x in batch.items()
    }
    optimizer = kind([p for module in modules for p in module.parameters()], 0.001, **settings)

    def step():
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        optimizer.step()
        return loss.item()

    return measure.fastest_step(step)


def train_siamese():
    stages = [m for sizes in [(1, 20), (20, 50)] for m in (nn.Conv2d(*sizes, 5), nn.MaxPool2d(2))]
    tower = nn.Sequential(*stages, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 32))
    head = nn.Linear(32, 2)

    def loss_of(batch):
        both = tower(batch["left/image"]) * tower(batch["right/image"])
        return cross_entropy(head(both), batch["label"])

    return train([tower, head], loss_of, measure.siamese_batch(), torch.optim.SGD, momentum=0.9)


def train_rnn():
    modules = [
        nn.Embedding(128, 256),
        nn.Linear(512, 256),
        nn.Linear(512, 256),
        nn.Linear(256, 128),
    ]
    table, gate, update, out = modules

    def loss_of(batch):
        state, losses = batch["h0"], []
        for t in range(32):
            both = torch.cat([table(batch[f"ids{t}"]), state], 1)
            state = state + torch.sigmoid(gate(both)) * (torch.tanh(update(both)) - state)
            losses.append(cross_entropy(out(state), batch[f"label{t}"]))
        return sum(losses) / 32

    return train(modules, loss_of, measure.rnn_batch(), torch.optim.Adam)


def train_sparse():
    table, head = nn.EmbeddingBag(10**6, 64, mode="sum", sparse=True), nn.Linear(64, 2)
    sides = ("user", "item")
    towers = [nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)) for _ in sides]

    def loss_of(batch):
        a, b = (tower(table(batch[f"{s}/ids"].view(512, 20))) for s, tower in zip(sides, towers))
        return cross_entropy(head(a * b), batch["label"])

    return train([table, head, *towers], loss_of, measure.sparse_batch(), torch.optim.Adagrad)


def _infer(model, x):
    model.eval()
    with torch.inference_mode():
        return fastest(lambda: model(x), 12)


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    return _infer(model, torch.rand(1, 3, 224, 224))


def albert():
    from transformers import AlbertConfig, AlbertForMaskedLM

    config = AlbertConfig(hidden_size=768, num_attention_heads=12, intermediate_size=3072)
    return _infer(AlbertForMaskedLM(config), torch.randint(30000, (1, 128)))


def _distilgpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=6)).eval()


@torch.inference_mode()
def decode(batch=1, length=measure.PROMPT, count=measure.NEW_TOKENS):
    model, prompt = _distilgpt2(), torch.randint(1, measure.WORDS, (batch, length))
    settings = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
    return fastest(lambda: model.generate(prompt, do_sample=False, **settings))


def decode_batch():
    return decode(4, 4, 8)


def train_lora():
    import peft

    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model, ids = peft.get_peft_model(_distilgpt2(), config), torch.randint(measure.WORDS, (2, 32))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.001)

    def step():
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return measure.fastest_step(step, 8)


def _open(save, load):
    with tempfile.TemporaryDirectory() as folder:
        save(stack(24, 2048).state_dict(), path := Path(folder, "weights"))
        return fastest(lambda: load(path))


def open_checkpoint():
    return _open(torch.save, torch.load)


def open_checkpoint_safetensors():
    from safetensors.torch import load_file, save_file

    return _open(save_file, load_file)


def _step_stack(depth, width, batch):
    model = stack(depth, width)
    model(torch.ones(batch, width)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.001).step()


def memory_training():
    return measure.peak_after_warm_up(_step_stack, 24, 2048, 8)


@torch.inference_mode()
def memory_inference():
    return measure.peak_after_warm_up(lambda d, w, n: stack(d, w)(torch.ones(n, w)), 100, 256, 8192)


if __name__ == "__main__":
    measure.main(globals())
