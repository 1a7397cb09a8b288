"""Translators from operators to ONNX nodes, a module per family. Importing them registers them."""

from paramreg.formats.onnx.translators import (
    branches,
    elementwise,
    fills,
    images,
    linear,
    lookups,
    losses,
    normalization,
    recurrent,
    reductions,
    shapes,
    windows,
)
from paramreg.formats.onnx.translators.table import TRANSLATORS

__all__ = ["TRANSLATORS"]
