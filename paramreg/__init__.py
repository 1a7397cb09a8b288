"""A Caffe2-style parameter registry in which a tie, once declared, holds everywhere."""

from paramreg import distributed, init, layers, optim, visit
from paramreg.errors import (
    FormatError,
    ParamregError,
    ShapeError,
    SharingError,
    UnusedSharingWarning,
)
from paramreg.formats.loading import load_checkpoint
from paramreg.formats.net_loading import load_nets
from paramreg.formats.nets import save_nets
from paramreg.formats.onnx import export_onnx
from paramreg.formats.saving import save_checkpoint
from paramreg.formats.yaml import load_yaml
from paramreg.graph import GradientSlice
from paramreg.model import BlobReference, ModelHelper, Net, ParameterInfo
from paramreg.naming import NameScope, ParameterSharing
from paramreg.ops import Operator, register_op
from paramreg.params import ParameterTags, ParameterType, Registry
from paramreg.runtime import Workspace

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
    "distributed",
    "export_onnx",
    "init",
    "layers",
    "load_checkpoint",
    "load_nets",
    "load_yaml",
    "optim",
    "register_op",
    "save_checkpoint",
    "save_nets",
    "visit",
]
