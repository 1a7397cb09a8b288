"""A Caffe2-style parameter registry in which a tie, once declared, holds everywhere."""

from paramreg import init, layers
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
