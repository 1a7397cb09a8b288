"""Translators from operators to PyTorch, a module per family. Importing them registers them."""

from paramreg.torch.translators import (
    branches,
    elementwise,
    fills,
    images,
    layers,
    lookups,
    losses,
    recurrent,
    reductions,
    shapes,
    sizes,
)
