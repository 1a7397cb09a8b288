"""The tied examples train as they do in PyTorch and in real Caffe2."""

import char_lstm
import numpy as np
import siamese
from common import digits, read_text

import paramreg as pr
from paramreg import optim

STEPS, SGD = 20, {"lr": 0.01, "momentum": 0.9}


def values(ws):
    return {name: ws[name] for name in ws}


def train(ws, net, batches):
    return [float(ws.run(net, batch, fetch="loss")["loss"]) for batch in batches]


def assert_same_values(ws, expected):
    for name in ws:
        np.testing.assert_allclose(ws[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def assert_tracks(peer):
    """`peer(model, net, ws, pairs)` gives the losses and values of our own training.

    In about one run of five, some Relu's input is within rounding of zero, and two correct runs
    part there. A fault parts them all, so two of five runs on different pairs must agree.
    """
    seen, failures = digits()[0], []
    for seed in range(5):
        rng, (model, loss) = np.random.default_rng(seed), siamese.build()
        net, ws = optim.SGD(**SGD).minimize(model, loss), pr.Workspace(model)
        pairs = [siamese.pairs(seen, 16, rng) for _ in range(STEPS)]
        losses, expected = peer(model, net, ws, pairs)
        ours = train(ws, net, pairs)
        np.testing.assert_allclose(ours[0], losses[0], rtol=1e-5)
        try:
            np.testing.assert_allclose(ours, losses, rtol=1e-4)
            assert_same_values(ws, expected)
        except AssertionError as failure:
            failures.append(failure)
    assert len(failures) <= 3, failures[0]


def siamese_in_torch(start, batches, margin, settings):
    import torch
    from torch.nn import functional

    held = {name: torch.tensor(value) for name, value in start.items()}
    trained = [v.requires_grad_() for n, v in held.items() if not n.endswith(("_rm", "_riv"))]
    optimizer, losses = torch.optim.SGD(trained, **settings), []

    def tower(x):
        for depth in (1, 2):
            x = functional.conv2d(x, held[f"left/conv{depth}_w"])
            norm = [held[f"left/norm{depth}_{part}"] for part in ("rm", "riv", "s", "b")]
            x = functional.batch_norm(x, *norm, training=True).relu()
        return functional.linear(x.flatten(1), held["left/embedding_w"], held["left/embedding_b"])

    for batch in batches:
        left, right, same = map(torch.tensor, batch.values())
        squared = (tower(left) - tower(right)).square().sum(1)
        too_near = (margin - (squared + 1e-6).sqrt()).relu()
        loss = torch.where(same == 1, squared, too_near.square()).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: value.detach().numpy() for name, value in held.items()}


def test_the_siamese_net_tracks_pytorch(torch):
    assert_tracks(
        lambda model, net, ws, pairs: torch(
            siamese_in_torch, values(ws), pairs, siamese.MARGIN, SGD
        )
    )


def train_in_caffe2(net, start, batches):
    from caffe2.python import workspace

    workspace.ResetWorkspace()
    losses = []
    for name, value in start.items():
        workspace.FeedBlob(name, value)
    for batch in batches:
        for name, value in batch.items():
            workspace.FeedBlob(name, value)
        workspace.C.run_net_once(net)
        losses.append(float(workspace.FetchBlob("loss")))
    return losses, {name: workspace.FetchBlob(name) for name in start}


def test_real_caffe2_trains_the_siamese_net_to_the_same_weights(caffe2):
    def peer(model, net, ws, pairs):
        proto = net.to_proto()
        start = {name: ws[name] for name in proto.external_input if name not in model.inputs}
        return caffe2(train_in_caffe2, proto.SerializeToString(), start, pairs)

    assert_tracks(peer)


def lstm_in_torch(start, batches, settings):
    import torch

    characters, width = start["embed_w"].shape
    embed, output = torch.nn.Embedding(characters, width), torch.nn.Linear(width, characters)
    lstm = torch.nn.LSTM(width, width, batch_first=True)
    output.weight = embed.weight
    held = {
        "embed_w": embed.weight,
        "lstm/layer0/cell/i2h_w": lstm.weight_ih_l0,
        "lstm/layer0/cell/i2h_b": lstm.bias_ih_l0,
        "lstm/layer0/cell/h2h_w": lstm.weight_hh_l0,
        "lstm/layer0/cell/h2h_b": lstm.bias_hh_l0,
        "output_b": output.bias,
    }
    for name, parameter in held.items():
        parameter.data = torch.tensor(start[name])
    optimizer, losses = torch.optim.Adam(held.values(), **settings), []
    for batch in batches:
        text, following = map(torch.tensor, batch.values())
        scores = output(lstm(embed(text))[0])
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), following.flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(held.values(), 0.25)
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: value.detach().numpy() for name, value in held.items()}


def test_the_tied_lstm_tracks_pytorch(torch):
    alphabet, ids = np.unique(list(read_text(None)[:5000]), return_inverse=True)
    rng = np.random.default_rng(0)
    batches = [char_lstm.windows(ids, 8, rng) for _ in range(STEPS)]
    model, loss = char_lstm.build(len(alphabet), width=16)
    ws = pr.Workspace(model)
    start = values(ws)
    losses, expected = torch(lstm_in_torch, start, batches, {"lr": 0.01})
    ours = train(ws, optim.Adam(0.01).minimize(model, loss, clip_norm=0.25), batches)
    np.testing.assert_allclose(ours, losses, rtol=1e-4)
    assert_same_values(ws, expected)
