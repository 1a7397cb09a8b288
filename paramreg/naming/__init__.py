"""Name scopes, and the sharing rules that decide which names mean one parameter."""

from paramreg.naming.rules import Step
from paramreg.naming.scopes import NameScope, ParameterSharing, current_scope, resolve

__all__ = ["NameScope", "ParameterSharing", "Step", "current_scope", "resolve"]
