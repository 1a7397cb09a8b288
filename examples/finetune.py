"""Fine-tuning: load a saved pair of nets, reinitialize the head, and freeze the rest.

The pair is a classifier of the digits 0 to 4, which is trained and saved first. Its head then
learns the digits 5 to 9.
"""

from pathlib import Path

import numpy as np
from common import Batch, Digits, command_line, digits, train

import paramreg as pr
from paramreg import layers, optim, visit


def build() -> pr.ModelHelper:
    """A classifier whose blob `head` scores five classes."""
    model = pr.ModelHelper("classifier")
    x = model.input("image", (None, 1, 8, 8))
    for depth, channels in enumerate((16, 32), 1):
        x = layers.conv(model, x, f"conv{depth}", channels, kernel=3, bias=False)
        x = model.net.Relu(layers.batch_norm(model, x, f"norm{depth}"))
    layers.fc(model, x, "head", 5)
    return model


def five_classes(data: Digits, first: int) -> Digits:
    """The digits from `first` to `first + 4`, labelled from 0."""
    images, labels = data
    chosen = (first <= labels) & (labels < first + 5)
    return images[chosen], labels[chosen] - first


def learn(model: pr.ModelHelper, ws: pr.Workspace, first: int, steps: int) -> None:
    """Train whatever is not frozen on five digits, and print the held-out accuracy."""
    (images, labels), (new_images, new_labels) = (five_classes(part, first) for part in digits())
    rng = np.random.default_rng(0)

    def next_batch() -> Batch:
        chosen = rng.integers(len(images), size=64)
        return {"image": images[chosen], "label": labels[chosen]}

    label = model.input("label", (None,), "int32")
    _, loss = model.net.SoftmaxWithLoss(["head", label], ["probabilities", "loss"])
    train(ws, optim.Adam(3e-3).minimize(model, loss), loss, next_batch, steps)

    scores = ws.run(model.predict_net(["head"]), {"image": new_images}, fetch=["head"])["head"]
    accuracy = np.mean(scores.argmax(axis=1) == new_labels)
    print(f"Held-out digits {first} to {first + 4} right: {accuracy:.1%}")


def main(argv: list[str] | None = None) -> None:
    parser = command_line(__doc__, steps=300)
    parser.add_argument("--out", type=Path, default="out/pretrained", help="the pair's folder")
    args = parser.parse_args(argv)

    model = build()
    ws = pr.Workspace(model)
    learn(model, ws, first=0, steps=args.steps)
    pr.save_nets(args.out, model, ws, outputs=["head"])

    model, ws = pr.load_nets(args.out)
    head = model.params(match="head_*")
    ws.reinitialize(head)
    model.freeze([info for info in model.params() if info not in head])
    learn(model, ws, first=5, steps=args.steps)

    _, saved = pr.load_nets(args.out)
    print("Changed by fine-tuning:", *visit.diff(ws, saved))


if __name__ == "__main__":
    main()
