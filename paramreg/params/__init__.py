"""Parameters as declarations, the registry that holds them, and initializers as data."""

from paramreg.params.initializer import Initializer
from paramreg.params.parameter import Parameter, ParameterTags, ParameterType, Request, Role
from paramreg.params.registry import Registry

__all__ = [
    "Initializer",
    "Parameter",
    "ParameterTags",
    "ParameterType",
    "Registry",
    "Request",
    "Role",
]
