"""distilgpt2 in paramreg's own API, with random weights: decoding, and a step of LoRA."""

import time

import numpy as np

import paramreg as pr
from benchmarks import measure
from benchmarks.measure import NEW_TOKENS, PROMPT, RNG, WORDS, fastest
from paramreg import derive, init, layers, optim

DEPTH, WIDTH, HEADS, POSITIONS = 6, 768, 12, 1024


def attention(model, x, later, cached):
    net, shape = model.net, (0, 0, HEADS, WIDTH // HEADS)
    joined = layers.fc(model, x, "qkv", 3 * WIDTH, axis=2)
    query, keys, values = (
        net.Transpose(net.Reshape(part, shape=shape), axes=(0, 2, 1, 3))
        for part in net.Split(joined, 3, axis=2)
    )
    if cached:
        past = (None, HEADS, None, WIDTH // HEADS)
        keys = net.Concat([model.input("past_keys", past), keys], "keys", axis=2)
        values = net.Concat([model.input("past_values", past), values], "values", axis=2)
    scores = net.BatchMatMul([query * 0.125, keys], trans_b=1) + later
    mixed = net.BatchMatMul([net.Softmax(scores, axis=3), values])
    joined = net.Reshape(net.Transpose(mixed, axes=(0, 2, 1, 3)), shape=(0, 0, WIDTH))
    return layers.fc(model, joined, "output", WIDTH, axis=2)


def distilgpt2(cached=False):
    model = pr.ModelHelper("distilgpt2")
    net, small = model.net, init.Gaussian(std=0.02)
    ids, places = (model.input(name, (None, None), "int64") for name in ("ids", "places"))
    later = model.input("later", (None, None))
    with pr.ParameterSharing({"head_w": "words_w"}):
        x = layers.embedding(model, ids, "words", WORDS, WIDTH, weight_init=small)
        x += layers.embedding(model, places, "places", POSITIONS, WIDTH, weight_init=small)
        for level in range(DEPTH):
            with pr.NameScope(f"block{level}"):
                x += attention(model, layers.layer_norm(model, x, "norm1"), later, cached)
                y = layers.fc(model, layers.layer_norm(model, x, "norm2"), "up", 4 * WIDTH, axis=2)
                x += layers.fc(model, net.Gelu(y, fast_gelu=True), "down", WIDTH, axis=2)
        if cached:
            x = net.Slice(x, starts=(0, -2, 0), ends=(-1, -1, -1))
        x = layers.layer_norm(model, x, "norm")
        return model, layers.fc(model, x, "head", WORDS, axis=2, bias=False)


def text(ids, past=0):
    places = np.arange(past + ids.shape[1])
    later = np.float32(-1e9) * (places[past:, None] < places)
    return {"ids": ids, "places": places[None, past:], "later": later}


def generator(batch=1, length=PROMPT):
    """A function that greedily adds tokens to a prompt, and the bytes that each of them reads."""
    model, logits = distilgpt2(cached=True)
    ws = pr.Workspace(model)
    ws.run(model.param_init_net)
    kinds = [(level, kind) for level in range(DEPTH) for kind in ("keys", "values")]
    cache = {f"block{level}/past_{kind}": f"block{level}/{kind}" for level, kind in kinds}
    prompt = RNG.randint(WORDS, size=(batch, length))

    def generate(count):
        past = dict.fromkeys(cache, np.zeros((batch, HEADS, 0, WIDTH // HEADS), "f"))
        feeds = text(prompt)
        for made in range(count):
            found = ws.run(model.net, feeds | past, [logits, *cache.values()])
            past = {name: found[blob] for name, blob in cache.items()}
            feeds = text(found[logits].argmax(2), length + made)

    return generate, sum(ws[p.name].nbytes for p in model.params() if p.name != "places_w")


def decode():
    generate, _ = generator()
    return fastest(lambda: generate(NEW_TOKENS))


def decode_batch():
    generate, _ = generator(4, 4)
    return fastest(lambda: generate(8))


def first_token():
    generate, _ = generator()
    return fastest(lambda: generate(1), 1)


def bandwidth():
    """Bytes of weights per second in one-token steps, and what the same threads can sum."""
    generate, size = generator()
    steps = fastest(lambda: generate(NEW_TOKENS)) - fastest(lambda: generate(1))
    time.sleep(0.2)  # Until the threads of BLAS stop spinning.
    return [size * (NEW_TOKENS - 1) / steps, measure.memory_bandwidth(size)]


def train_lora():
    model, logits = distilgpt2()
    model.reparameterize(model.params(match="*/qkv_w"), derive.LoRA(rank=8, alpha=16))
    labels = model.input("labels", (None, None), "int64")
    _, loss = model.net.SoftmaxWithLoss([logits, labels], axis=2)
    net = optim.Adam(0.001).minimize(model, loss, params=model.params(tags="LORA"))
    ws, ids = pr.Workspace(model), RNG.randint(WORDS, size=(2, 33))
    batch = text(ids[:, :-1]) | {"labels": ids[:, 1:]}
    return measure.fastest_step(lambda: ws.run(net, batch, loss)[loss], 8)


if __name__ == "__main__":
    measure.main(globals())
