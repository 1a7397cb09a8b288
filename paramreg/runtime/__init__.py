"""Values, and the compiled plans that compute with them."""

from paramreg.runtime.workspace import Workspace

__all__ = ["Workspace"]
