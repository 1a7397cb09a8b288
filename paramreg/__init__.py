"""A Caffe2-style parameter registry in which a tie, once declared, holds everywhere."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from paramreg.errors import (
    FormatError,
    ParamregError,
    ShapeError,
    SharingError,
    UnusedSharingWarning,
)
from paramreg.registry import NameScope, ParameterSharing, ParameterTags, ParameterType, Registry
from paramreg.registry.values import ADAPTERS as _ADAPTERS

if "MPI_LOCALRANKID" in os.environ:  # A rank that fails must end its job, even before MPI starts.
    from paramreg import mpi  # noqa: F401


def _module_values(module: Any) -> Any:
    from paramreg.torch.values import ModuleValues

    return ModuleValues(module)


_ADAPTERS["torch"] = _module_values

if TYPE_CHECKING:
    from paramreg import derive, distributed, init, layers, optim, visit
    from paramreg.checkpoints.checking import check_checkpoint
    from paramreg.checkpoints.loading import load_checkpoint
    from paramreg.checkpoints.mappings import open_checkpoint
    from paramreg.checkpoints.repairing import repair_checkpoint
    from paramreg.checkpoints.saving import save_checkpoint
    from paramreg.formats.nets.loading import load_nets
    from paramreg.formats.nets.saving import save_nets
    from paramreg.formats.onnx import export_onnx
    from paramreg.formats.yaml import load_yaml
    from paramreg.graph import GradientSlice
    from paramreg.model import BlobReference, ModelHelper, Net, ParameterInfo
    from paramreg.ops import Operator, register_op
    from paramreg.runtime import Workspace
else:
    # Each is imported when it is first used, so that a checkpoint needs no engine.
    _LATER = {
        **{name: name for name in ("derive", "distributed", "init", "layers", "optim", "visit")},
        **dict.fromkeys(("BlobReference", "ModelHelper", "Net", "ParameterInfo"), "model"),
        "GradientSlice": "graph",
        "Operator": "ops",
        "Workspace": "runtime",
        "check_checkpoint": "checkpoints.checking",
        "export_onnx": "formats.onnx",
        "load_checkpoint": "checkpoints.loading",
        "load_nets": "formats.nets.loading",
        "load_yaml": "formats.yaml",
        "open_checkpoint": "checkpoints.mappings",
        "register_op": "ops",
        "repair_checkpoint": "checkpoints.repairing",
        "save_checkpoint": "checkpoints.saving",
        "save_nets": "formats.nets.saving",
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
    "derive",
    "distributed",
    "export_onnx",
    "init",
    "layers",
    "load_checkpoint",
    "load_nets",
    "load_yaml",
    "open_checkpoint",
    "optim",
    "register_op",
    "repair_checkpoint",
    "save_checkpoint",
    "save_nets",
    "visit",
]
