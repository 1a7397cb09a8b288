"""A Caffe2-style parameter registry in which a tie, once declared, holds everywhere."""

import importlib
from typing import TYPE_CHECKING, Any

from paramreg.graph.collector import collector_paused

with collector_paused():
    from paramreg import distributed, init, layers, optim
    from paramreg.errors import (
        FormatError,
        ParamregError,
        ShapeError,
        SharingError,
        UnusedSharingWarning,
    )
    from paramreg.graph import GradientSlice
    from paramreg.model import BlobReference, ModelHelper, Net, ParameterInfo
    from paramreg.naming import NameScope, ParameterSharing
    from paramreg.ops import Operator, register_op
    from paramreg.params import ParameterTags, ParameterType, Registry
    from paramreg.runtime import Workspace

if TYPE_CHECKING:
    from paramreg import visit
    from paramreg.checkpoints.checking import check_checkpoint
    from paramreg.checkpoints.repairing import repair_checkpoint
    from paramreg.formats.loading import load_checkpoint
    from paramreg.formats.nets.loading import load_nets
    from paramreg.formats.nets.saving import save_nets
    from paramreg.formats.onnx import export_onnx
    from paramreg.formats.saving import save_checkpoint
    from paramreg.formats.yaml import load_yaml
else:
    # What works on files is imported when it is first used.
    _LATER = {
        "check_checkpoint": "checkpoints.checking",
        "repair_checkpoint": "checkpoints.repairing",
        "export_onnx": "formats.onnx",
        "load_checkpoint": "formats.loading",
        "load_nets": "formats.nets.loading",
        "load_yaml": "formats.yaml",
        "save_checkpoint": "formats.saving",
        "save_nets": "formats.nets.saving",
        "visit": "visit",
    }

    def __getattr__(name: str) -> Any:
        if name not in _LATER:
            raise AttributeError(f"module 'paramreg' has no attribute {name!r}")
        module = importlib.import_module(f"paramreg.{_LATER[name]}")
        return globals().setdefault(name, getattr(module, name, module))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATER})


__all__ = [
    "BlobReference",
    "FormatError",
    "GradientSlice",
    "ModelHelper",
    "NameScope",
    "Net",
    "Operator",
    "ParameterInfo",
    "ParameterSharing",
    "ParameterTags",
    "ParameterType",
    "ParamregError",
    "Registry",
    "ShapeError",
    "SharingError",
    "UnusedSharingWarning",
    "Workspace",
    "check_checkpoint",
    "distributed",
    "export_onnx",
    "init",
    "layers",
    "load_checkpoint",
    "load_nets",
    "load_yaml",
    "optim",
    "register_op",
    "repair_checkpoint",
    "save_checkpoint",
    "save_nets",
    "visit",
]
