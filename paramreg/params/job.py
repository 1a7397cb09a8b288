"""What the core needs to know of the processes that train together."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from paramreg.errors import ParamregError
from paramreg.graph import Graph
from paramreg.params.parameter import Parameter

Result = TypeVar("Result")


class Job:
    """A process that works alone. `paramreg.distributed` has the job of several."""

    #: This process's number, which keys its dropout masks, and how many there are.
    rank = 0
    size = 1

    def together(self, activity: str, action: Callable[[], Result]) -> list[Result]:
        """What `action` gives on each rank. If it is refused on one, all raise."""
        return [action()]

    def localize(self, graph: Graph, blobs: Mapping[str, Parameter]) -> Graph:
        """The net that this rank runs in place of `graph`."""
        return graph

    def withdraw(self, graph: Graph, blobs: Mapping[str, Parameter], error: ParamregError) -> None:
        """Tell the ranks that wait for this one that its run of `graph` was refused."""
