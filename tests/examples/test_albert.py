"""The ALBERT example, on the published weights and against transformers."""

import shutil
from pathlib import Path

import albert
import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import paramreg as pr
from paramreg import optim
from tests.support.peers import absent


@pytest.fixture(scope="module")
def published():
    """The folder of the published files."""
    try:
        names = ("config.json", "tokenizer.json", "model.safetensors")
        paths = [hf_hub_download(albert.REPOSITORY, name) for name in names]
    except OSError as error:
        absent(f"{albert.REPOSITORY} cannot be downloaded: {error}")
    return Path(paths[0]).parent


def batch(size, length):
    """Random words in two segments. Each row has one more position of padding than the last."""
    places = np.tile(np.arange(length), (size, 1))
    mask = (places < length - np.arange(size)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(5, 2000, (size, length)) * mask
    return {"ids": ids, "types": (places > length // 2).astype(np.int64), "mask": mask}


def in_transformers(folder, feeds, mend_the_tie):
    import torch
    from transformers import AlbertForMaskedLM

    model, report = AlbertForMaskedLM.from_pretrained(folder, output_loading_info=True)
    if mend_the_tie:
        model.predictions.decoder.bias = model.predictions.bias
    ids, types, mask = map(torch.tensor, feeds.values())
    with torch.no_grad():
        logits = model.eval()(ids, attention_mask=mask, token_type_ids=types).logits
    return logits.numpy(), [*report["missing_keys"], *report["unexpected_keys"]]


def as_published(name):
    return name.replace("attention.output", "attention.dense")


def test_the_published_folder_is_repaired(published, torch, tmp_path):
    (finding,) = pr.check_checkpoint(published)
    assert pr.repair_checkpoint(published, tmp_path, keep=["predictions.bias"]) == [finding]
    expected, _ = torch(in_transformers, str(published), batch(1, 5), mend_the_tie=True)
    repaired, _ = torch(in_transformers, str(tmp_path), batch(1, 5), mend_the_tie=False)
    np.testing.assert_array_equal(repaired, expected)


def test_twelve_layers_and_the_decoder_share():
    model, logits = albert.build()
    assert sum(info.size for info in model.params()) == 11_221_680
    assert len(model.param_info("albert/encoder/layer_11/ffn_w").aliases) == 12
    assert logits.shape == (None, None, 30000)


def test_a_plain_load_refuses_the_broken_tie(published):
    model, _ = albert.build()
    ws = pr.Workspace(model)
    with pytest.raises(pr.SharingError, match="'predictions.bias' and 'predictions.decoder.bias'"):
        pr.load_checkpoint(published, ws, names="torch", params=["predictions/bias"])
    assert ws.nbytes == 0


@pytest.mark.usefixtures("published")
def test_the_capital_of_france(capsys):
    albert.main([])
    assert "[MASK]. -> paris " in capsys.readouterr().out


def test_a_sentence_needs_a_mask(capsys):
    with pytest.raises(SystemExit):
        albert.main(["Nothing is missing."])
    assert "put [MASK]" in capsys.readouterr().err


def test_logits_agree_with_transformers(published, torch):
    (model, logits), feeds = albert.build(), batch(3, 9)
    expected, _ = torch(in_transformers, str(published), feeds, mend_the_tie=True)
    ours = albert.load(model).run(model.net, feeds, fetch=logits)[logits]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


def test_transformers_loads_a_fine_tuned_checkpoint(published, torch, tmp_path):
    (model, logits), feeds = albert.build(), batch(2, 6)
    ws = albert.load(model)
    labels = model.input("labels", (None, None), "int64")
    _, loss = model.net.SoftmaxWithLoss([logits, labels], 2, axis=2)
    train_net = optim.Adam(1e-6).minimize(model, loss)
    losses = [ws.run(train_net, {**feeds, labels: feeds["ids"]}, loss)[loss] for _ in range(3)]
    assert losses[-1] < 0.95 * losses[0]

    path = tmp_path / "model.safetensors"
    pr.save_checkpoint(path, ws, names="torch", rename=as_published, state=False)
    shutil.copy(published / "config.json", tmp_path)
    expected, unmatched = torch(in_transformers, str(tmp_path), feeds, mend_the_tie=False)
    assert unmatched == []
    ours = ws.run(model.net, feeds, fetch=logits)[logits]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


@pytest.mark.usefixtures("published")
def test_the_onnx_file_holds_each_weight_once_and_agrees(tmp_path):
    (model, logits), path = albert.build(), tmp_path / "albert.onnx"
    ws = albert.load(model)
    pr.export_onnx(path, model, ws, outputs=[logits])
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 50e6
    onnx.checker.check_model(path, full_check=True)

    session = onnxruntime.InferenceSession(path)
    for feeds in (batch(1, 5), batch(3, 9)):
        ours = ws.run(model.net, feeds, fetch=logits)[logits]
        np.testing.assert_allclose(session.run(None, feeds)[0], ours, rtol=0, atol=1e-3)
