"""Translators from operators to ONNX nodes, a module per family."""

import importlib
import pkgutil

from paramreg.formats.onnx.translators.table import TRANSLATORS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["TRANSLATORS"]
