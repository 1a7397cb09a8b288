"""The model of `examples/distilgpt2.py` on random weights: decoding, and a step of LoRA."""

import sys
import time
from pathlib import Path

import paramreg as pr
from benchmarks import measure
from benchmarks.measure import NEW_TOKENS, PROMPT, RNG, WORDS, fastest
from paramreg import derive, optim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from distilgpt2 import cache, ids, last, loss, model, places


def generator(batch=1, length=PROMPT):
    """A function that greedily adds tokens to a prompt, and the bytes that each of them reads."""
    ws, prompt = pr.Workspace(model), RNG.randint(WORDS, size=(batch, length))
    ws.run(model.param_init_net)

    def generate(count):
        feeds = {ids: prompt, places: [range(length)]}
        for place in range(length, length + count):
            found = ws.run(model.net, feeds, [last, *cache.values()])
            feeds = {name: found[blob] for name, blob in cache.items()}
            feeds |= {ids: found[last].argmax(1)[:, None], places: [[place]]}

    return generate, sum(ws[p.name].nbytes for p in model.params() if "wpe" not in p.name)


def decode():
    generate, _ = generator()
    return fastest(lambda: generate(NEW_TOKENS))


def decode_batch():
    generate, _ = generator(4, 4)
    return fastest(lambda: generate(8))


def first_token():
    generate, _ = generator()
    return measure.once(lambda: generate(1))


def bandwidth():
    """Bytes of weights per second in one-token steps, and what the same threads can read."""
    generate, size = generator()
    steps = fastest(lambda: generate(NEW_TOKENS)) - fastest(lambda: generate(1))
    time.sleep(0.2)  # Until the threads of BLAS stop spinning.
    return [size * (NEW_TOKENS - 1) / steps, measure.memory_bandwidth(size)]


def train_lora():
    model.reparameterize(model.params(match="*/c_attn_w"), derive.LoRA(rank=8, alpha=16))
    net = optim.Adam(0.001).minimize(model, loss, params=model.params(tags="LORA"))
    ws, batch = pr.Workspace(model), {ids: RNG.randint(WORDS, size=(2, 32)), places: [range(32)]}
    return measure.fastest_step(lambda: ws.run(net, batch, loss)[loss], 8)


if __name__ == "__main__":
    measure.main(globals())
