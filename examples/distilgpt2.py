"""Tune distilgpt2 (a download of 350 MB) with LoRA, and write a folder for transformers."""

import shutil
from pathlib import Path

import numpy as np
from common import command_line, read_text, train
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import paramreg as pr
from paramreg import derive, layers, optim

REPOSITORY, WORDS, WIDTH = "distilbert/distilgpt2", 50257, 768
# GPT-2 stores matrices as (in, out), with query, key and value side by side. Layers read views.
SIZES = {"attn/c_attn": (1, 3), "attn/c_proj": (1, 1), "mlp/c_fc": (1, 4), "mlp/c_proj": (4, 1)}
VIEWS = {}
for name, source in {"attn/output": "attn/c_proj", "up": "mlp/c_fc", "down": "mlp/c_proj"}.items():
    VIEWS |= {f"{name}_w": derive.Transposed(f"{source}_w"), f"{name}_b": f"{source}_b"}
for at, name in enumerate(["attn/query", "attn/key", "attn/value"]):
    for end, whole in {"w": derive.Transposed("attn/c_attn_w"), "b": "attn/c_attn_b"}.items():
        VIEWS[f"{name}_{end}"] = derive.Rows(whole, at * WIDTH, (at + 1) * WIDTH)

model = pr.ModelHelper("distilgpt2")
ids, places = (model.input(name, (None, None), "int64") for name in ("ids", "places"))
x = layers.embedding(model, ids, "transformer/wte", WORDS, WIDTH)
x += layers.embedding(model, places, "transformer/wpe", 1024, WIDTH)
for level in range(6):
    with pr.NameScope(f"transformer/h/{level}"), pr.ParameterSharing(VIEWS):
        for name, (rows, columns) in SIZES.items():
            model.create_param(f"{name}_w", (rows * WIDTH, columns * WIDTH), tags="WEIGHT")
            model.create_param(f"{name}_b", (columns * WIDTH,), tags="BIAS")
        y = layers.layer_norm(model, x, "ln_1")
        x += layers.multi_head_attention(model, y, "attn", 12, causal=True, cache=True)
        y = layers.fc(model, layers.layer_norm(model, x, "ln_2"), "up", 4 * WIDTH, axis=2)
        x += layers.fc(model, model.net.Gelu(y, fast_gelu=True), "down", WIDTH, axis=2)
x = layers.layer_norm(model, x, "transformer/ln_f")
with pr.ParameterSharing({"lm_head_w": "transformer/wte_w"}):
    logits = layers.fc(model, x, "lm_head", WORDS, axis=2, bias=False)
    last = layers.fc(model, x[:, -1], "lm_head", WORDS, bias=False, reuse=True)
loss = layers.cross_entropy(model, logits[:, :-1], "loss", ids[:, 1:])
cache = {name: name.replace("past_", "") for name in model.inputs if "past_" in name}


def generate(ws: pr.Workspace, tokens: list[int], count: int) -> list[int]:
    """Add the likeliest token `count` times. Each run sees only what is not in the cache."""
    seen, past = 0, {}
    for _ in range(count):
        feeds = {ids: [tokens[seen:]], places: [range(seen, len(tokens))], **past}
        found = ws.run(model.net, feeds, [last, *cache.values()])
        past = {name: found[blob] for name, blob in cache.items()}
        seen, tokens = len(tokens), [*tokens, int(found[last][0].argmax())]
    return tokens


if __name__ == "__main__":
    parser = command_line(__doc__, steps=40)
    parser.add_argument("--out", type=Path, default="out/distilgpt2", help="the folder to write")
    args, ws, rng = parser.parse_args(), pr.Workspace(model), np.random.default_rng(0)
    weights = hf_hub_download(REPOSITORY, "model.safetensors")
    pr.load_checkpoint(weights, ws, names="torch", params=model.params())
    args.out.mkdir(parents=True, exist_ok=True)
    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        shutil.copyfile(hf_hub_download(REPOSITORY, file), args.out / file)
    tokenizer = Tokenizer.from_file(str(args.out / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
    prompt, text = (
        tokenizer.encode(s).ids for s in ("If an error is", " ".join(read_text(None).split()))
    )
    print("Before:", tokenizer.decode(generate(ws, prompt, 20)))

    model.reparameterize(model.params(match="*/c_attn_w"), derive.LoRA(rank=8, alpha=16))
    net = optim.Adam(3e-3).minimize(model, loss, params=model.params(tags="LORA"))
    windows = np.lib.stride_tricks.sliding_window_view(text, 48)
    train(ws, net, loss, lambda: {ids: rng.choice(windows, 2), places: [range(48)]}, args.steps)
    print("After:", tokenizer.decode(generate(ws, prompt, 20)))

    model.merge(model.params(tags="LORA"))
    pr.save_checkpoint(args.out / "model.safetensors", ws, names="torch", state=False)
