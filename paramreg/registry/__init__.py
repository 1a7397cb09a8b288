"""Names, sharing rules, and every parameter's one declaration. It knows nothing of operators."""

from paramreg.registry.parameter import (
    FirstValue,
    Parameter,
    ParameterTags,
    ParameterType,
    Request,
    Role,
)
from paramreg.registry.registry import Registry
from paramreg.registry.rules import NameScope, ParameterSharing, Step, current_scope, fresh_name

__all__ = [
    "FirstValue",
    "NameScope",
    "Parameter",
    "ParameterSharing",
    "ParameterTags",
    "ParameterType",
    "Registry",
    "Request",
    "Role",
    "Step",
    "current_scope",
    "fresh_name",
]
