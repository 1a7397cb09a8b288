"""transformers saves the folders, and judges the ties and the repairs."""

import pytest

import paramreg as pr
from paramreg.checkpoints import architectures, ties

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SEQ2SEQ = {"d_model": 8, "num_heads": 2, "d_kv": 4, "d_ff": 16, "num_layers": 1}
BART = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")}
#: Per class, its config and the name that is changed.
CASES = {
    "LlamaForCausalLM": (LAYERS, "lm_head.weight"),
    "AlbertForMaskedLM": (LAYERS | {"embedding_size": 4}, "predictions.decoder.bias"),
    "T5ForConditionalGeneration": (SEQ2SEQ, "lm_head.weight"),
    "BartForConditionalGeneration": (BART | {"d_model": 16}, "lm_head.weight"),
}


def logits(model):
    ids = torch.tensor([[3, 4, 5]])
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, **more).logits


def loaded(cls, folder):
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@pytest.mark.parametrize("form", ["safetensors", "shards", "bin", "bin shards"])
@pytest.mark.parametrize("name", CASES)
def test_a_repair_loads_as_meant(tmp_path, name, form):
    from safetensors.torch import save_file

    torch.manual_seed(0)
    cls, (sizes, changed) = getattr(transformers, name), CASES[name]
    model = cls(cls.config_class(**SMALL, **sizes, tie_word_embeddings=True))
    model.save_pretrained(tmp_path / "sound", max_shard_size=2000 if form == "shards" else "1GB")
    assert pr.check_checkpoint(tmp_path / "sound") == []
    tied, original = logits(model), model.get_parameter(changed)
    other = next(n for n, p in model.named_parameters() if p is original)

    owner, _, leaf = changed.rpartition(".")
    setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(torch.randn_like(original)))
    source = tmp_path / "broken"
    model.config.save_pretrained(source)
    weights = {n: p.data for n, p in (*model.named_parameters(), *model.named_buffers())}
    weights = {n: weights[n] for n in model.state_dict() if n in weights}
    if form == "bin":
        torch.save(model.state_dict(), source / "pytorch_model.bin")
    elif form == "safetensors":
        save_file(weights, source / "model.safetensors")
    else:
        import huggingface_hub

        huggingface_hub.save_torch_state_dict(
            weights, source, max_shard_size=2000, safe_serialization=form == "shards"
        )
    (finding,) = pr.check_checkpoint(source)
    assert (finding.kind, set(finding.names)) == ("broken-tie", {other, changed})

    for options, expected in (({"keep": [other]}, tied), ({"untie": True}, logits(model))):
        target = tmp_path / next(iter(options))
        assert pr.repair_checkpoint(source, target, **options) == [finding]
        assert pr.check_checkpoint(target) == []
        torch.testing.assert_close(logits(loaded(cls, target)), expected)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("GPT2LMHeadModel", {"n_layer": 1, "tie_word_embeddings": False}),
        ("MarianMTModel", BART | {"share_encoder_decoder_embeddings": False}),
        ("DebertaV2ForMaskedLM", {"num_hidden_layers": 1, "legacy": False}),
        ("BarkFineModel", {"num_layers": 1, "n_codes_total": 11}),
        ("ZambaForCausalLM", {"num_hidden_layers": 14}),
    ],
)
def test_the_table_agrees_on_configs_that_it_was_not_made_from(name, changes):
    cls = getattr(transformers, name)
    with torch.device("meta"):
        model = cls(cls.config_class(**changes, architectures=[name]))
    groups = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        groups.setdefault(id(tensor), []).append(key)
    found = architectures.of(model.config.to_dict(), {group[0] for group in groups.values()})
    expected = {frozenset(group) for group in groups.values() if len(group) > 1}
    assert set(map(frozenset, ties.grouped(found.pairs))) == expected
