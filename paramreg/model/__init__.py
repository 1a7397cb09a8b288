"""The builder: nets, blob references, models, and a model's view of a parameter."""

from paramreg.model.blob import BlobReference
from paramreg.model.helper import ModelHelper
from paramreg.model.info import ParameterInfo
from paramreg.model.net import Net

__all__ = ["BlobReference", "ModelHelper", "Net", "ParameterInfo"]
