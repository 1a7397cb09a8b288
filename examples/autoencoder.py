"""A tied autoencoder of digits: each decoding layer reads an encoding weight, transposed."""

import numpy as np
from common import command_line, digits, train

import paramreg as pr
from paramreg import derive, layers, optim

TIES = {f"decode{n}_w": derive.Transposed(f"encode{n}_w") for n in (1, 2)}


def main(argv: list[str] | None = None) -> None:
    options = command_line(__doc__, steps=1000).parse_args(argv)
    model = pr.ModelHelper("autoencoder")
    x = image = model.input("image", (None, 64))
    with pr.ParameterSharing(TIES):
        for name, width in (("encode1", 32), ("encode2", 8), ("decode2", 32)):
            x = model.net.Tanh(layers.fc(model, x, name, width))
        x = layers.fc(model, x, "decode1", 64)
    loss = model.net.AveragedLoss(model.net.SquaredL2Distance([x, image]), "loss")
    print(model)

    seen, held_out = (images.reshape(-1, 64) for images, _ in digits())
    ws, rng = pr.Workspace(model), np.random.default_rng(0)
    step = optim.Adam(0.01).minimize(model, loss)
    train(ws, step, loss, lambda: {"image": rng.choice(seen, 64)}, options.steps)
    print(f"Held out: {ws.run(model.net, {'image': held_out}, loss)[loss]:.3f}")


if __name__ == "__main__":
    main()
