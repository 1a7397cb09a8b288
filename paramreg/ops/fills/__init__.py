"""Operators that make a tensor from their arguments."""

from paramreg.ops.fills import constant, given, random
