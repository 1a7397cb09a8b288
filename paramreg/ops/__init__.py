"""Operator definitions, a module per family. Importing this package registers them all."""

import importlib
import pkgutil

from paramreg.ops.base import OPERATORS, Operator, bind, lookup, register_op

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPERATORS", "Operator", "bind", "lookup", "register_op"]
