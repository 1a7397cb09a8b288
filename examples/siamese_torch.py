"""The siamese net of siamese.py, trained as a PyTorch module: on the GPU if there is one."""

import time

import numpy as np
import torch
from common import Batch, command_line, digits
from siamese import MARGIN, build, pairs

import paramreg as pr
import paramreg.torch as prt


def main(argv: list[str] | None = None) -> None:
    parser = command_line(__doc__, steps=1000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    model, loss = build()
    ws = pr.Workspace(model)
    module = prt.to_module(model, ws, outputs=[loss, "distance"]).to(args.device)
    print(module)

    def tensors(batch: Batch) -> list[torch.Tensor]:
        return [torch.from_numpy(batch[name]).to(args.device) for name in model.inputs]

    (seen, held_out), rng = digits(), np.random.default_rng(0)
    batches = [tensors(pairs(seen, 64, rng)) for _ in range(args.steps)]
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)
    losses, seconds = [], []
    for batch in batches:
        began = time.perf_counter()
        optimizer.zero_grad()
        value, _ = module(*batch)
        value.backward()
        optimizer.step()
        schedule.step()
        losses.append(value.item())
        seconds.append(time.perf_counter() - began)
    print(f"Loss: {np.mean(losses[:10]):.3f} at first, {np.mean(losses[-10:]):.3f} at last")
    print(f"Median step on {args.device}: {1000 * np.median(seconds):.1f} ms")

    pr.visit.copy(ws, module)  # From here on, the weights need no PyTorch.
    images = pairs(held_out, 2000, rng)
    distance = ws.run(model.predict_net("distance"), images, "distance")["distance"]
    print(f"Held-out pairs right: {np.mean((distance < MARGIN / 2) == images['same']):.1%}")


if __name__ == "__main__":
    main()
