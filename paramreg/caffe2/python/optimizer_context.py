"""Choosing optimizers by a parameter's tags, at the place where it is created."""

from collections.abc import Mapping
from typing import Any

from paramreg.caffe2.errors import require
from paramreg.caffe2.python.context import Managed

DEFAULT_OPTIM = "DEFAULT"


class OptimizerContext(Managed):
    """The optimizers in force, by tag."""

    def __init__(self) -> None:
        self.optimizers: dict[str, Any] = {}

    @classmethod
    def current(cls, value: "OptimizerContext | None" = None, required: bool = True) -> Any:
        """The innermost context; outside any, an empty one."""
        return super().current(value, required=False) or cls()

    def has_optimizer(self, name: str) -> bool:
        """Whether the tag `name` has an optimizer."""
        return name in self.optimizers

    def get_optimizer(self, name: str) -> Any:
        """The optimizer of the tag `name`."""
        require(self.has_optimizer(name), f"No optimizer is in use for the tag {name!r}.")
        return self.optimizers[name]


class UseOptimizer(OptimizerContext):
    """Gives the parameters created inside it an optimizer, or one per tag. Inner uses win."""

    def __init__(self, modifier_or_dict: Any) -> None:
        super().__init__()
        by_tag = isinstance(modifier_or_dict, Mapping)
        self._own = dict(modifier_or_dict) if by_tag else {DEFAULT_OPTIM: modifier_or_dict}

    def __enter__(self) -> "UseOptimizer":
        self.optimizers = {**OptimizerContext.current().optimizers, **self._own}
        return super().__enter__()
