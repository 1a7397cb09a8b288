"""ALBERT fills in a masked word. Its twelve layers are one, and its decoder is its embedding.

The first run downloads albert/albert-base-v2 (47 MB) from Hugging Face.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from rich.progress import track
from tokenizers import Tokenizer

import paramreg as pr
from paramreg import layers

REPOSITORY = "albert/albert-base-v2"
WORDS, POSITIONS, NARROW, WIDE, EPSILON = 30000, 512, 128, 768, 1e-12
TIES = {
    "albert/encoder/layer_*": "albert/encoder/albert_layer_groups/0/albert_layers/0",
    "predictions/decoder_w": "albert/embeddings/word_embeddings_w",
    "predictions/decoder_b": "predictions/bias",
}


def encoder_layer(model: pr.ModelHelper, x: pr.BlobReference, mask: str) -> pr.BlobReference:
    x += layers.multi_head_attention(model, x, "attention", 12, mask=mask)
    x = layers.layer_norm(model, x, "attention/LayerNorm", epsilon=EPSILON)
    inner = model.net.Gelu(layers.fc(model, x, "ffn", 4 * WIDE, axis=2), fast_gelu=True)
    x += layers.fc(model, inner, "ffn_output", WIDE, axis=2)
    return layers.layer_norm(model, x, "full_layer_layer_norm", epsilon=EPSILON)


def build() -> tuple[pr.ModelHelper, pr.BlobReference]:
    """The model and its logits. Each input has the shape (batch, length), and both are free."""
    model = pr.ModelHelper("albert")
    net = model.net
    ids, types, mask = (model.input(n, (None, None), "int64") for n in ("ids", "types", "mask"))
    places = net.Cast(net.RangeFill(net.Shape(ids, axes=[1]), input_as_shape=True), to="int64")
    with pr.ParameterSharing(TIES):
        with pr.NameScope("albert/embeddings"):
            x = layers.embedding(model, ids, "word_embeddings", WORDS, NARROW)
            x += layers.embedding(model, types, "token_type_embeddings", 2, NARROW)
            x += layers.embedding(model, places, "position_embeddings", POSITIONS, NARROW)
            x = layers.layer_norm(model, x, "LayerNorm", epsilon=EPSILON)
        with pr.NameScope("albert/encoder"):
            x = layers.fc(model, x, "embedding_hidden_mapping_in", WIDE, axis=2)
            for depth in range(12):
                with pr.NameScope(f"layer_{depth}"):
                    x = encoder_layer(model, x, mask)
        with pr.NameScope("predictions"):
            x = net.Gelu(layers.fc(model, x, "dense", NARROW, axis=2), fast_gelu=True)
            x = layers.layer_norm(model, x, "LayerNorm", epsilon=EPSILON)
            return model, layers.fc(model, x, "decoder", WORDS, axis=2)


def rename(name: str) -> str | None:
    """The file breaks a tie: `predictions.bias` is trained, and its alias is all zeros. Loading
    refuses the two values, so the zeros are dropped.
    """
    if name == "predictions.decoder.bias":
        return None
    return name.replace("attention.dense", "attention.output")


def load(model: pr.ModelHelper) -> pr.Workspace:
    """The published weights, without the pooler that the file also holds."""
    path, ws = hf_hub_download(REPOSITORY, "model.safetensors"), pr.Workspace(model)
    pr.load_checkpoint(path, ws, names="torch", params=model.params(), rename=rename)
    return ws


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=["The capital of France is [MASK]."])
    sentences = parser.parse_args(argv).sentences
    if not all("[MASK]" in sentence for sentence in sentences):
        parser.error("put [MASK] where a sentence's missing word goes")

    model, logits = build()
    print(model)
    ws = load(model)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, which Python 3.10 cannot install.
        tokenizer = tokenizer.compile()
    for sentence in track(sentences, "albert"):
        text = tokenizer.encode(sentence)
        feeds = {"ids": [text.ids], "types": [text.type_ids], "mask": [text.attention_mask]}
        scores = ws.run(model.net, feeds, fetch=[logits])[logits][0]
        for row in scores[np.equal(text.ids, tokenizer.token_to_id("[MASK]"))]:
            print(sentence, "->", *(tokenizer.decode([word]) for word in np.argsort(-row)[:5]))


if __name__ == "__main__":
    main()
