"""A siamese net that tells whether two images show the same digit.

Two towers share every parameter. The net is trained, written as a Caffe2 init net and predict
net, and loaded again.
"""

from pathlib import Path

import numpy as np
from common import Batch, Digits, command_line, digits, train

import paramreg as pr
from paramreg import layers, optim

MARGIN = 2.0  # Training pushes different digits this far apart.
OUTPUTS = ["left/embedding", "right/embedding", "distance"]


def tower(model: pr.ModelHelper) -> pr.BlobReference:
    """An image input and its embedding, in the current name scope."""
    x = model.input("image", (None, 1, 8, 8))
    for depth, channels in enumerate((16, 32), 1):
        x = layers.conv(model, x, f"conv{depth}", channels, kernel=3, bias=False)
        x = model.net.Relu(layers.batch_norm(model, x, f"norm{depth}"))
    return layers.fc(model, x, "embedding", 16)


def build() -> tuple[pr.ModelHelper, pr.BlobReference]:
    """The model and its contrastive loss."""
    model = pr.ModelHelper("siamese")
    net, embeddings = model.net, []
    with pr.ParameterSharing({"right": "left"}):
        for side in ("left", "right"):
            with pr.NameScope(side):
                embeddings.append(tower(model))

    squared = 2 * net.SquaredL2Distance(embeddings)  # The operator gives half the square.
    distance = net.Sqrt(squared + 1e-6, "distance")
    same = model.input("same", (None,))
    errors = same * squared + (1 - same) * net.Sqr(net.Relu(MARGIN - distance))
    return model, net.AveragedLoss(errors, "loss")


def pairs(data: Digits, size: int, rng: np.random.Generator) -> Batch:
    """Pairs of two different images. Every other pair shows one digit twice."""
    images, labels = data
    left = rng.integers(len(images), size=size)
    same = np.arange(size) % 2 == 0
    fits = (labels == labels[left, None]) == same[:, None]
    fits[np.arange(size), left] = False
    right = np.argmax(fits * rng.random(fits.shape), axis=1)
    return {"left/image": images[left], "right/image": images[right], "same": np.float32(same)}


def main(argv: list[str] | None = None) -> None:
    parser = command_line(__doc__, steps=1000)
    parser.add_argument("--out", type=Path, default="out", help="the folder for the nets (out)")
    args = parser.parse_args(argv)

    model, loss = build()
    ws = pr.Workspace(model)
    print(model)

    # A cloned init net makes one parameter alone. Any of the parameter's names finds it.
    weight = model.param_info("right/conv2_w")
    init_net, blob = weight.cloned_init_net()
    alone = pr.Workspace().run(init_net, fetch=[blob])[blob]
    print(f"Cloned init net gives the same {weight.name}:", np.array_equal(alone, ws[weight.name]))

    (seen, held_out), rng = digits(), np.random.default_rng(0)
    train_net = optim.Adam(optim.LinearDecay(0.02, args.steps)).minimize(model, loss)
    train(ws, train_net, loss, lambda: pairs(seen, 64, rng), args.steps)

    images = dict(pairs(held_out, 2000, rng))
    same = images.pop("same")
    results = ws.run(model.predict_net(OUTPUTS), images, fetch=OUTPUTS)
    print(f"Held-out pairs right: {np.mean((results['distance'] < MARGIN / 2) == same):.1%}")

    print("Wrote", *pr.save_nets(args.out, model, ws, outputs=OUTPUTS))
    loaded, loaded_ws = pr.load_nets(args.out)
    again = loaded_ws.run(loaded.net, images, fetch=OUTPUTS)
    agree = all(np.array_equal(again[name], results[name]) for name in OUTPUTS)
    print("Reloaded nets give the same embeddings:", agree)


if __name__ == "__main__":
    main()
