"""A small torch module with a tied head."""

import torch
from torch import nn

import paramreg.torch as prt

IDS = torch.tensor([[1, 3], [0, 1]])


class Tied(nn.Module):
    def __init__(self, tied=True, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.mix, self.head = nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(torch.tanh(self.mix(self.embed(ids))))


def shared(seed=0):
    prt.share(module := Tied(seed=seed))
    return module


def is_tied(module):
    return module.head.weight is module.embed.weight


def state(module):
    """Each tensor with a copy of its values."""
    return {name: (x, x.detach().clone()) for name, x in module.state_dict(keep_vars=True).items()}


def assert_unchanged(module, before):
    after = state(module)
    assert list(after) == list(before)
    for name, (tensor, values) in before.items():
        assert after[name][0] is tensor and torch.equal(tensor, values), name
