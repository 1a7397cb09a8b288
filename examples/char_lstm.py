"""A character LSTM whose output layer is its embedding table.

The table gets a sparse gradient from the lookup and a dense one from the output layer. They are
summed, and it is stepped once. The LSTM's steps share their weights through a sharing rule too.
"""

import re
from pathlib import Path

import numpy as np
from common import Batch, command_line, read_text, train

import paramreg as pr
from paramreg import layers, optim

LENGTH = 24  # The steps that the LSTM is unrolled for.


def build(characters: int, width: int = 128) -> tuple[pr.ModelHelper, pr.BlobReference]:
    """The model and its loss. The blob `output` scores the character after each of `text`."""
    model = pr.ModelHelper("char_lstm")
    text = model.input("text", (None, LENGTH), "int32")
    with pr.ParameterSharing({"output_w": "embed_w"}):
        x = layers.embedding(model, text, "embed", characters, width)
        x, _ = layers.unroll(model, x, "lstm", width, cell="lstm")
        scores = layers.fc(model, x, "output", characters, axis=2)
    following = model.input("following", (None, LENGTH), "int32")
    _, loss = model.net.SoftmaxWithLoss([scores, following], ["probabilities", "loss"], axis=2)
    return model, loss


def windows(ids: np.ndarray, size: int, rng: np.random.Generator) -> Batch:
    """Random pieces of the text, and the character that follows each of theirs."""
    places = rng.integers(len(ids) - LENGTH, size=(size, 1)) + np.arange(LENGTH)
    return {"text": ids[places], "following": ids[places + 1]}


def write(
    model: pr.ModelHelper, ws: pr.Workspace, start: np.ndarray, rng: np.random.Generator
) -> list[int]:
    """`start` and 200 more characters, drawn one by one."""
    ids = list(start)
    for _ in range(200):
        scores = ws.run(model.net, {"text": [ids[-LENGTH:]]}, fetch=["output"])["output"][0, -1]
        ids.append(np.argmax(scores + 0.6 * rng.gumbel(size=len(scores))))
    return ids


def main(argv: list[str] | None = None) -> None:
    parser = command_line(__doc__, steps=500)
    parser.add_argument("--text", type=Path, help="a text file (Python's language reference)")
    args = parser.parse_args(argv)

    text = re.sub(r"\s+", " ", read_text(args.text))
    if len(text) <= LENGTH:
        raise SystemExit(f"{args.text} is too short: it needs more than {LENGTH} characters.")
    alphabet, ids = np.unique(list(text), return_inverse=True)
    model, loss = build(len(alphabet))
    print(model)

    train_net = optim.Adam(0.01).minimize(model, loss, clip_norm=1.0)
    ws, rng = pr.Workspace(model), np.random.default_rng(0)
    train(ws, train_net, loss, lambda: windows(ids, 32, rng), args.steps)
    print("".join(alphabet[write(model, ws, ids[:LENGTH], rng)]))


if __name__ == "__main__":
    main()
