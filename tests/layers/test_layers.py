import numpy as np
import pytest

import paramreg as pr
from paramreg import layers

IMAGE, SEQUENCE, IDS = (2, 4, 5, 6), (3, 4, 6), (3, 2)
# Per layer: its input's shape, its arguments, and PyTorch's expression for it.
LAYERS = {
    "fc": (IMAGE, {"dim_out": 3}, "F.linear(x.flatten(1), w, b)"),
    "fc last": (SEQUENCE, {"dim_out": 3, "axis": -1, "bias": False}, "F.linear(x, w)"),
    "conv": (
        IMAGE,
        {"dim_out": 6, "kernel": (3, 2), "stride": 2, "pad": (1, 0), "group": 2},
        "F.conv2d(x, w, b, 2, (1, 0), groups=2)",
    ),
    "conv 1d": (
        SEQUENCE,
        {"dim_out": 2, "kernel": 2, "dilation": 2, "order": "NHWC"},
        "F.conv1d(x.mT, w.mT, b, dilation=2).mT",
    ),
    "conv_transpose": (
        IMAGE,
        {"dim_out": 3, "kernel": 3, "stride": 2, "pad": 1, "adj": 1},
        "F.conv_transpose2d(x, w, b, 2, 1, 1)",
    ),
    "embedding": (IDS, {"num_embeddings": 5, "dim_out": 3}, "F.embedding(x, w)"),
    "embedding_bag": (
        IDS,
        {"num_embeddings": 5, "dim_out": 3, "mode": "mean"},
        "F.embedding_bag(x, w)",
    ),
    "batch_norm": (IMAGE, {}, "F.batch_norm(x, rm, riv, s, b, training=True)"),
    "layer_norm": (SEQUENCE, {}, "F.layer_norm(x, (6,), s, b)"),
    "instance_norm": (IMAGE, {}, "F.instance_norm(x, weight=s, bias=b)"),
    "group_norm": (IMAGE, {"group": 2}, "F.group_norm(x, 2, s, b)"),
    "prelu": (IMAGE, {}, "F.prelu(x, slope)"),
}
SHARED = {
    **LAYERS,
    "multi_head_attention": (SEQUENCE, {"num_heads": 2}, None),
    "unroll": (SEQUENCE, {"dim_out": 2, "num_layers": 2, "bidirectional": True}, None),
    **{f"{k}_cell": ((3, 4), {"state": None, "dim_out": 2}, None) for k in ("rnn", "lstm", "gru")},
}


def randomized(model):
    ws, rng = pr.Workspace(model), np.random.default_rng(0)
    for info in model.params():
        ws[info.name] = rng.uniform(-0.7, 0.7, info.shape)
    return ws


def start(shape):
    model, rng = pr.ModelHelper("m"), np.random.default_rng(1)
    data = rng.integers(0, 5, shape) if shape == IDS else rng.normal(size=shape).astype("f")
    return model, model.input("x", (None, *shape[1:]), data.dtype), data


def evaluate_in_torch(expression, arrays):
    import torch

    tensors = {name: torch.tensor(value) for name, value in arrays.items()}
    return eval(expression, {"F": torch.nn.functional, **tensors}).numpy()


@pytest.mark.parametrize("case", LAYERS)
def test_layers_match_torch(case, torch):
    shape, options, expression = LAYERS[case]
    model, x, data = start(shape)
    y = getattr(layers, case.split()[0])(model, x, "l", **options)
    ws = randomized(model)
    expected = torch(evaluate_in_torch, expression, {"x": data, **{n[2:]: ws[n] for n in ws}})
    np.testing.assert_allclose(ws.run(model.net, {x: data}, y)["l"], expected, 1e-4, 1e-5)
    assert y.shape == (None, *expected.shape[1:])


@pytest.mark.parametrize("case", SHARED)
def test_no_layer_bypasses_sharing_or_ties_by_accident(case):
    shape, options, _ = SHARED[case]
    layer, (model, x, _) = getattr(layers, case.split()[0]), start(shape)
    with pr.ParameterSharing({"b": "a"}):
        for scope in "ab":
            with pr.NameScope(scope):
                layer(model, x, "l", **options)
    before = list(model.registry)
    assert before and all(name.startswith("a/") for name in before)
    assert len(model.params(scope="b")) == len(before)
    with pytest.raises(pr.SharingError, match="reuse=True"):
        layer(model, x, "a/l", **options)
    layer(model, x, "a/l", **options, reuse=True)
    assert list(model.registry) == before


def test_every_layer_is_checked_for_sharing():
    assert {case.split()[0] for case in SHARED} == set(layers.__all__) - {"cross_entropy"}


def recur_in_torch(kind, weights, x, lengths, state):
    import torch

    rnn = getattr(torch.nn, kind.upper())(6, 5, 2, batch_first=True, bidirectional=True)
    for name, parameter in rnn.named_parameters():
        what, source, layer = name.split("_", 2)
        ours = f"r/layer{layer[1:]}/cell/{source[0]}2h_{what[0]}"
        parameter.data = torch.tensor(weights[ours])
    state = tuple(map(torch.tensor, state))
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths, True, False)
    y, last = rnn(packed, state if kind == "lstm" else state[0])
    y = torch.nn.utils.rnn.pad_packed_sequence(y, True, total_length=4)[0]
    return y.detach().numpy(), (last[0] if kind == "lstm" else last).detach().numpy()


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("kind", ["rnn", "lstm", "gru"])
def test_unroll_matches_torch(kind, given, torch):
    model, x, data = start(SEQUENCE)
    state = given * np.random.default_rng(2).normal(size=(1 + (kind == "lstm"), 4, 3, 5)).astype(
        "f"
    )
    starts = [[model.net.constant(part[run]) for part in state] for run in range(4)]
    y, finals = layers.unroll(
        model,
        x,
        "r",
        5,
        cell=kind,
        lengths=model.input("lengths", (None,), "int32"),
        num_layers=2,
        bidirectional=True,
        initial_states=starts if given else None,
    )
    ws, lasts = randomized(model), [final[0] for final in finals]
    got = ws.run(model.net, {x: data, "lengths": [2, 4, 1]}, [y, *lasts])
    expected = torch(recur_in_torch, kind, {n: ws[n] for n in ws}, data, [2, 4, 1], state)
    np.testing.assert_allclose(got[y], expected[0], 1e-4, 1e-5)
    np.testing.assert_allclose([got[last] for last in lasts], expected[1], 1e-4, 1e-5)


def attend_in_torch(weights, x, memory, mask):
    import torch

    attention = torch.nn.MultiheadAttention(6, 2, batch_first=True)
    w, b = (
        [torch.tensor(weights[f"a/{p}_{s}"]) for p in ("query", "key", "value", "output")]
        for s in "wb"
    )
    attention.in_proj_weight.data, attention.in_proj_bias.data = torch.cat(w[:3]), torch.cat(b[:3])
    attention.out_proj.weight.data, attention.out_proj.bias.data = w[3], b[3]
    x, memory = torch.tensor(x, requires_grad=True), torch.tensor(memory)
    later = torch.ones(x.shape[1], memory.shape[1]).triu(1).bool()
    y = attention(x, memory, memory, torch.tensor(mask == 0), attn_mask=later)[0]
    y.sum().backward()
    return y.detach().numpy(), x.grad.numpy()


def test_attention_matches_torch_with_free_lengths(torch):
    model, rng = pr.ModelHelper("m"), np.random.default_rng(0)
    feeds = {
        "x": rng.normal(size=(2, 4, 6)).astype("f"),
        "memory": rng.normal(size=(2, 3, 6)).astype("f"),
        "mask": np.array([[1, 1, 0], [1, 0, 1]]),
    }
    x, memory = (model.input(name, (None, None, 6)) for name in ("x", "memory"))
    mask = model.input("mask", (None, None), "int64")
    y = layers.multi_head_attention(model, x, "a", 2, memory=memory, mask=mask, causal=True)
    slope, ws = model.add_gradients(y, wrt=x)[x], randomized(model)
    got = ws.run(model.net, feeds, [y, slope])
    expected = torch(attend_in_torch, {n: ws[n] for n in ws}, *feeds.values())
    np.testing.assert_allclose([got[y], got[slope]], expected, 1e-4, 1e-5)


def test_padding_and_float16_masks_give_no_nan():
    model = pr.ModelHelper("m")
    x, lengths = model.input("x", (None, 3, 2), "float16"), model.input("n", (None,), "int32")
    y, _ = layers.unroll(model, x, "r", 2, lengths=lengths, bidirectional=True)
    y = layers.multi_head_attention(
        model, y, "a", 2, mask=model.input("mask", (None, 3)), causal=True
    )
    feeds = {x: [[[1, 2], [np.nan] * 2, [np.inf] * 2]], lengths: [1], "mask": [[1, 0, 0]]}
    fetch = [y, *model.add_gradients(y).values()]
    results = pr.Workspace(model).run(model.net, feeds, fetch)
    assert all(np.isfinite(value).all() for value in results.values())
