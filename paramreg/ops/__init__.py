"""Operator definitions, a folder per family. Importing this package registers them all."""

from paramreg.ops import (
    collectives,
    control,
    detection,
    files,
    fills,
    math,
    nn,
    sparse,
    tensor,
    updates,
    vision,
)
from paramreg.ops.base import OPERATORS, Operator, bind, lookup, register_op

__all__ = ["OPERATORS", "Operator", "bind", "lookup", "register_op"]
