"""The step net of a recurrent operator: one time step, forward or backward."""

from collections.abc import Collection, Mapping, Sequence

from paramreg.graph import Array, Graph, Versions, fresh_name
from paramreg.ops.context import Environment
from paramreg.passes.gradients import Request, differentiate
from paramreg.runtime.cells import Store
from paramreg.runtime.plan import Plan, require_known_operators


class StepNet:
    """Computes some of a net's blobs, or their gradients, from those that it reads.

    The backward step recomputes the forward one. Each write has a name of its own here, so that
    both steps have the same nodes, which draw the same random numbers.
    """

    def __init__(self, graph: Graph, linked: Collection[str]) -> None:
        require_known_operators(graph.ops)
        versions = Versions(graph.ops)
        labels = [
            name if versions.producers[value] < 0 else fresh_name(f"{name}:{value}", versions.final)
            for value, name in enumerate(versions.names)
        ]
        self._ops = tuple(
            op._replace(
                inputs=tuple(labels[value] for value in reads),
                outputs=tuple(labels[value] for value in writes),
                seed=None,
            )
            for op, reads, writes in zip(graph.ops, versions.reads, versions.writes)
        )
        #: The blobs that it reads from outside.
        self.reads = tuple(versions.external)
        #: The linked blobs that it writes, with the names of their last values.
        self.writes = {
            name: labels[value]
            for name, value in versions.final.items()
            if name in linked and versions.producers[value] >= 0
        }
        self._forward = Plan(Graph("step", self._ops), self.writes.values(), ())
        self._backward: dict[tuple[str, ...], tuple[Plan, dict[str, str]]] = {}

    def forward(self, feeds: Mapping[str, Array], environment: Environment) -> dict[str, Array]:
        """The linked blobs that one step writes."""
        results = self._forward.run(Store(), feeds, environment)
        return {name: results[label] for name, label in self.writes.items()}

    def differentiable(self, wrt: Sequence[str]) -> Collection[str]:
        """Those of `wrt` that get a gradient."""
        return self._differentiated(tuple(wrt))[1].keys()

    def backward(
        self,
        feeds: Mapping[str, Array],
        grads: Mapping[str, Array],
        wrt: Sequence[str],
        environment: Environment,
    ) -> dict[str, Array]:
        """From the gradients of what one step writes, those of the blobs `wrt` that it reads."""
        plan, found = self._differentiated(tuple(wrt))
        heads = {f"{self.writes[name]}:head": grad for name, grad in grads.items()}
        results = plan.run(Store(), {**feeds, **heads}, environment)
        return {name: results[blob] for name, blob in found.items()}

    def _differentiated(self, wrt: tuple[str, ...]) -> tuple[Plan, dict[str, str]]:
        if wrt not in self._backward:
            losses = [(label, f"{label}:head") for label in self.writes.values()]
            result = differentiate(self._ops, Request(losses, wrt, infer=False, dense=wrt))
            found = {name: str(blob) for name, blob in result.gradients.items()}
            graph = Graph("backward_step", (*result.forward, *result.backward))
            self._backward[wrt] = Plan(graph, found.values(), ()), found
        return self._backward[wrt]
