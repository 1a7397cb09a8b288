"""paramreg for PyTorch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paramreg.torch.conversion import to_module

__all__ = ["to_module"]


def __getattr__(name: str) -> Any:
    if name == "to_module":  # It alone needs the engine.
        from paramreg.torch.conversion import to_module

        return to_module
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
