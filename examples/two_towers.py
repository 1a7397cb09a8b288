"""Word vectors from two towers on one sparse table.

One tower embeds a word and the other the words around it. Together they learn to tell a real
pair from a random one. A step reads and writes only the table's rows that its batch names.
"""

import re
from collections import Counter
from pathlib import Path

import numpy as np
from common import Batch, command_line, read_text, train

import paramreg as pr
from paramreg import init, layers, optim

AROUND = np.array([-3, -2, -1, 1, 2, 3])


def build(words: int, width: int = 32) -> tuple[pr.ModelHelper, pr.BlobReference]:
    """The model and its loss. The inputs are `word/ids`, `context/ids` and `is_real`."""
    model = pr.ModelHelper("two_towers")
    net, towers = model.net, []
    with pr.ParameterSharing({"word/table": "table", "context/table": "table"}):
        for side, count in (("word", 1), ("context", len(AROUND))):
            with pr.NameScope(side):
                ids = model.input("ids", (None, count), "int64")
                vector = layers.embedding_bag(
                    model, ids, "table", words, width, weight_init=init.Gaussian(std=0.1)
                )
                towers.append(layers.fc(model, vector, "project", width))
    score = net.ExpandDims(net.DotProduct(towers), dims=[1])
    errors = net.SigmoidCrossEntropyWithLogits([score, model.input("is_real", (None, 1))])
    return model, net.AveragedLoss(errors, "loss")


def encode(text: str) -> tuple[list[str], np.ndarray]:
    """The vocabulary, commonest first, and the text as ids. Rare words are left out."""
    tokens = re.findall(r"\w{3,}", text.lower())
    vocabulary = [word for word, count in Counter(tokens).most_common() if count >= 5]
    id_of = {word: number for number, word in enumerate(vocabulary)}
    return vocabulary, np.array([id_of[word] for word in tokens if word in id_of], np.int64)


def pairs(ids: np.ndarray, size: int, rng: np.random.Generator) -> Batch:
    """Contexts, of which about half come with their own word and the rest with a random one."""
    here, elsewhere = rng.integers(AROUND.max(), len(ids) - AROUND.max(), (2, size, 1))
    is_real = rng.random((size, 1)) < 0.5
    return {
        "word/ids": ids[np.where(is_real, here, elsewhere)],
        "context/ids": ids[here + AROUND],
        "is_real": is_real.astype(np.float32),
    }


def main(argv: list[str] | None = None) -> None:
    parser = command_line(__doc__, steps=3000)
    parser.add_argument("--text", type=Path, help="a text file (Python's language reference)")
    args = parser.parse_args(argv)

    vocabulary, ids = encode(read_text(args.text))
    if len(ids) <= len(AROUND):
        raise SystemExit(f"{args.text} is too short: too few of its words come five times.")
    model, loss = build(len(vocabulary))
    print(model)

    train_net = optim.Adagrad(0.1, row_wise=True).minimize(model, loss)
    print("The table's gradient:", model.param_info("context/table_w").grad_type())
    ws, rng = pr.Workspace(model), np.random.default_rng(0)
    train(ws, train_net, loss, lambda: pairs(ids, 512, rng), args.steps)

    vectors = ws["table_w"] / np.linalg.norm(ws["table_w"], axis=1, keepdims=True)
    for word in range(len(vocabulary))[10:110:10]:
        nearest = np.argsort(-vectors @ vectors[word])[1:6]
        print(f"{vocabulary[word]:>12}:", *(vocabulary[other] for other in nearest))


if __name__ == "__main__":
    main()
