"""Ties that hold on PyTorch modules, and any net as such a module."""

from typing import TYPE_CHECKING, Any

from paramreg.torch.changes import resize, untie
from paramreg.torch.checking import check
from paramreg.torch.sharing import params, share

if TYPE_CHECKING:
    from paramreg.torch.conversion import to_module

__all__ = ["check", "params", "resize", "share", "to_module", "untie"]


def __getattr__(name: str) -> Any:
    if name == "to_module":  # It alone needs the engine.
        from paramreg.torch.conversion import to_module

        return to_module
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
