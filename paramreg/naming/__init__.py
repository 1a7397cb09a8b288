"""Name scopes, and the sharing rules that decide which names mean one parameter."""

from paramreg.naming.rules import Resolver, Step
from paramreg.naming.scopes import (
    NameScope,
    ParameterSharing,
    current_resolver,
    current_scope,
    resolve,
)

__all__ = [
    "NameScope",
    "ParameterSharing",
    "Resolver",
    "Step",
    "current_resolver",
    "current_scope",
    "resolve",
]
