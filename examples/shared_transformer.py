"""An ordinary PyTorch transformer whose four layers are one, and whose head is its embedding.

It learns to predict the next byte of a text, is saved, and is loaded again on the meta device.
"""

from pathlib import Path

import torch
from common import command_line, read_text
from torch import nn

import paramreg as pr
import paramreg.torch as prt

WIDTH, LENGTH = 64, 32
RULES = {"head": "embed", "blocks.*": "blocks.0"}


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 128, 0.0, batch_first=True) for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, 256, bias=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x, mask = self.embed(ids), nn.Transformer.generate_square_subsequent_mask(LENGTH)
        x = x + self.position.weight
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x) / WIDTH**0.5


def main(argv: list[str] | None = None) -> None:
    parser = command_line(__doc__, steps=500)
    parser.add_argument("--out", type=Path, default=Path("out"), help="where to save it (out)")
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    model = Transformer()
    print(prt.share(model, RULES))

    text, losses = torch.tensor(list(read_text(None).encode())), []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(options.steps):
        batch = text[torch.randint(len(text) - LENGTH, (16, 1)) + torch.arange(LENGTH + 1)]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"Loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")

    pr.save_checkpoint(path := options.out / "transformer.safetensors", model)
    with torch.device("meta"):
        loaded = Transformer()
    prt.share(loaded, RULES)
    pr.load_checkpoint(path, loaded)
    is_same = torch.equal(loaded(batch[:, 1:]), model(batch[:, 1:]))
    print(f"Loaded on meta, the same outputs: {is_same}, findings: {prt.check(loaded)}")


if __name__ == "__main__":
    main()
