"""Values, and the compiled plans that compute with them."""

from paramreg.runtime.workspace import ScopeView, Workspace

__all__ = ["ScopeView", "Workspace"]
