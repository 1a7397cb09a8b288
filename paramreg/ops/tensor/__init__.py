"""Operators that copy, reshape, join or cut tensors."""

from paramreg.ops.tensor import axes, casts, joining, reshaping, slicing, tiling
