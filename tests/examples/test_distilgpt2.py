"""The distilgpt2 example, on the published weights and against transformers."""

import runpy
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import paramreg as pr
from tests.support.peers import ROOT, absent

SCRIPT, REPOSITORY = ROOT / "examples" / "distilgpt2.py", "distilbert/distilgpt2"


def in_transformers(folder, prompt, count):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    with torch.no_grad():
        result = model(tokens, labels=tokens)
    text = AutoTokenizer.from_pretrained(folder).decode(tokens[0])
    return tokens.numpy(), text, result.logits.numpy(), result.loss.item()


def test_it_has_at_most_80_lines():
    assert len(SCRIPT.read_text("utf-8").splitlines()) <= 80


def test_transformers_loads_what_was_tuned(torch, tmp_path, monkeypatch, capsys):
    try:
        published = Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    except OSError as error:
        absent(f"{REPOSITORY} cannot be downloaded: {error}")
    monkeypatch.setattr(sys, "argv", ["distilgpt2.py", "--steps", "3", "--out", str(tmp_path)])
    made = runpy.run_path(SCRIPT, run_name="__main__")
    assert pr.check_checkpoint(tmp_path) == []

    tokens, text, logits, loss = torch(in_transformers, str(tmp_path), made["prompt"], 20)
    assert f"After: {text}\n" in capsys.readouterr().out  # That was before the merge.
    feeds = {"ids": tokens, "places": [range(tokens.shape[1])]}
    ours = made["ws"].run(made["model"].net, feeds, ["lm_head", "loss"])
    np.testing.assert_allclose(ours["lm_head"], logits, rtol=0, atol=2e-3)
    np.testing.assert_allclose(ours["loss"], loss, 1e-4)

    before, after = map(pr.open_checkpoint, (published, tmp_path))
    changed = {name for name in after if not np.array_equal(after[name], before[name])}
    assert changed == {f"transformer.h.{level}.attn.c_attn.weight" for level in range(6)}
