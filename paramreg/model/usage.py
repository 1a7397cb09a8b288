"""What the models on one registry do with it."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from paramreg.errors import ParamregError
from paramreg.graph import Graph
from paramreg.registry import Parameter
from paramreg.registry.values import ProcessGroup


class NetGroup(ProcessGroup):
    """The processes that run nets together: here just one."""

    def localize(self, graph: Graph, blobs: Mapping[str, Parameter]) -> Graph:
        """The net that this rank runs in place of `graph`."""
        return graph

    def withdraw(self, graph: Graph, blobs: Mapping[str, Parameter], error: ParamregError) -> None:
        """Tell the ranks that wait for this one that its run of `graph` was refused."""


class OptimizerUse(NamedTuple):
    """One call of `minimize`."""

    #: Its kind, model, losses and parameters, which tell it from the others in a checkpoint.
    purpose: str
    stepped: frozenset[str]


class Usage:
    """The engine's side of a registry. `attached(registry, Usage)` finds it."""

    def __init__(self) -> None:
        #: The builders of the nets that are alive, which follow changes to the parameters.
        self.builders: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        #: The parameters that `add_gradients` made gradients for. Those cannot follow a change.
        self.differentiated: set[str] = set()
        #: Each optimizer, by the label that its state is named after. Replaced, never changed.
        self.optimizers: Mapping[str, OptimizerUse] = {}
        self.group = NetGroup()

    def __reduce__(self) -> tuple[Any, ...]:
        # A builder that is pickled too enters itself again.
        return Usage, (), {key: value for key, value in vars(self).items() if key != "builders"}

    def purposes(self) -> dict[str, str]:
        """Per label, what that optimizer is for."""
        return {label: use.purpose for label, use in self.optimizers.items()}
