"""A GAN that draws digits: two models on one registry, each trained on its own parameters.

The critic's loss holds a gradient penalty, so its training takes the gradient of a gradient. A
third model on the registry draws with a moving average of the generator.
"""

import numpy as np
from common import Batch, command_line, digits
from rich.progress import track

import paramreg as pr
from paramreg import layers, optim, visit

NOISE, PIXELS, BATCH = 16, 64, 64
SHADES = np.array(list(" .:+*#"))


def perceptron(model: pr.ModelHelper, x: str, scope: str, dim_out: int) -> pr.BlobReference:
    """Three layers under `scope`. Models on one registry share the scopes that they both use."""
    with pr.NameScope(scope):
        for name in ("fc1", "fc2"):
            x = model.net.LeakyRelu(layers.fc(model, x, name, 128), alpha=0.2)
        return layers.fc(model, x, "fc3", dim_out)


def generate(model: pr.ModelHelper, scope: str) -> pr.BlobReference:
    """Images from the input `noise`."""
    noise = model.input("noise", (None, NOISE))
    return model.net.Sigmoid(perceptron(model, noise, scope, PIXELS), "fake")


def build_generator(registry: pr.Registry) -> tuple[pr.ModelHelper, pr.BlobReference]:
    """The generator wants high scores for its images."""
    model = pr.ModelHelper("generator", registry=registry)
    scores = perceptron(model, generate(model, "generator"), "critic", 1)
    return model, -model.net.AveragedLoss(scores)


def build_critic(registry: pr.Registry) -> tuple[pr.ModelHelper, pr.BlobReference]:
    """The critic wants real images to outscore fake ones, with a slope of 1 between them."""
    model = pr.ModelHelper("critic", registry=registry)
    net = model.net
    real, fake = model.input("real", (None, PIXELS)), generate(model, "generator")
    mixed = real + model.input("share", (None, 1)) * (fake - real)
    with pr.ParameterSharing({"on_*": "critic"}):
        real_score = perceptron(model, real, "on_real", 1)
        fake_score = perceptron(model, fake, "on_fake", 1)
        mixed_score = perceptron(model, mixed, "on_mixed", 1)

    gradient = model.add_gradients(mixed_score, wrt=[mixed])[mixed]
    slope = net.Sqrt(net.ReduceSum(net.Sqr(gradient), axes=[1]) + 1e-12)
    return model, net.AveragedLoss(fake_score - real_score + 10 * net.Sqr(slope - 1))


def noise(size: int, rng: np.random.Generator) -> Batch:
    return {"noise": rng.standard_normal((size, NOISE), np.float32)}


def main(argv: list[str] | None = None) -> None:
    args = command_line(__doc__, steps=1000).parse_args(argv)

    registry, adam = pr.Registry(), optim.Adam(2e-3, betas=(0.5, 0.9))
    generator, loss = build_generator(registry)
    train_generator = adam.minimize(generator, loss, params=generator.params(scope="generator"))
    critic, loss = build_critic(registry)
    train_critic = adam.minimize(critic, loss, params=critic.params(scope="critic"))
    painter = pr.ModelHelper("painter", registry=registry)
    fake = generate(painter, "average")
    print(critic)

    ws, rng = pr.Workspace(registry), np.random.default_rng(0)
    (seen, _), (held_out, _) = digits()
    seen, held_out = seen.reshape(-1, PIXELS), held_out.reshape(-1, PIXELS)

    def paint() -> tuple[np.ndarray, float]:
        """Images, and how far a held-out digit is from the nearest of them."""
        images = ws.run(painter.net, noise(500, rng), fetch=[fake])[fake]
        return images, np.linalg.norm(held_out[:, None] - images, axis=2).min(axis=1).mean()

    visit.copy(ws.scope("average"), ws.scope("generator"))
    _, before = paint()
    for _ in track(range(args.steps), "gan"):
        for _ in range(3):
            real, share = rng.choice(seen, BATCH), rng.random((BATCH, 1), np.float32)
            ws.run(train_critic, {"real": real, "share": share, **noise(BATCH, rng)})
        ws.run(train_generator, noise(BATCH, rng))
        visit.ema(ws.scope("average"), ws.scope("generator"), decay=0.98)

    images, after = paint()
    print(f"Distance from real digits: {before:.3f} at first, {after:.3f} at last")
    for row in np.hstack(images[:5].reshape(-1, 8, 8)):
        print("".join(2 * shade for shade in SHADES[np.rint(row * 5).astype(int)]))


if __name__ == "__main__":
    main()
