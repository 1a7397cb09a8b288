"""Running the nets that operators hold, forward and backward."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from paramreg.graph import Array, Graph, TensorType, Versions, fresh_name
from paramreg.ops.context import Environment
from paramreg.ops.control.captures import with_captures
from paramreg.passes.gradients import Request, differentiate
from paramreg.passes.labels import Labels
from paramreg.passes.shapes import infer_blobs
from paramreg.runtime.cells import Store
from paramreg.runtime.plan import Plan, require_known_operators


class StepNet:
    """Computes some of a net's blobs, or their gradients, from those that it reads.

    The backward step recomputes the forward one. Each write has a name of its own here, so that
    both steps have the same nodes, which draw the same random numbers.
    """

    def __init__(self, graph: Graph, linked: Collection[str]) -> None:
        require_known_operators(graph.ops)
        versions = Versions(with_captures(graph.ops, graph.inputs))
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
            for op, reads, writes in zip(versions.ops, versions.reads, versions.writes)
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


class Subnet:
    """A net of an If, While or Do. It works on blobs by name, and can trace its runs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        versions = Versions(graph.ops)
        #: The blobs that it reads from outside.
        self.reads = tuple(versions.external)
        self._writes = dict.fromkeys(filter(versions.is_written, versions.final))
        self._forward: dict[object, Plan] = {}
        self._backward: dict[object, tuple[Plan, dict[str, str]]] = {}

    def types_after(self, types: Mapping[str, TensorType]) -> dict[str, TensorType]:
        """The blobs' types after a run. Types that do not fit are an error only if it does run."""
        return infer_blobs(self._graph.ops, types, strict=False)

    def run(
        self,
        blobs: dict[str, Any],
        wanted: Collection[str] | None,
        environment: Environment,
        trace: list[Any] | None,
    ) -> None:
        """Update `blobs`, or just the `wanted` ones. `trace` gets what `backward` will need."""
        kept = tuple(name for name in self._writes if wanted is None or name in wanted)
        if (plan := self._forward.get(key := (kept, trace is None))) is None:
            graph, keep = self._graph, list(kept)
            if trace is not None:  # Every value, under the name that the gradient pass gives it.
                labels = Labels(graph.ops, set())
                graph, keep = graph.holding(tuple(labels.keeping(labels.all))), labels.all
            plan = self._forward[key] = Plan(graph, keep, ())
        values = plan.run(Store(), {name: blobs[name] for name in plan.inputs}, environment)
        blobs.update({name: value for name, value in values.items() if name in self._writes})
        if trace is not None:
            trace.append((self, values))

    def reached(self, heads: Collection[str], wrt: Collection[str]) -> set[str]:
        """The blobs that have a gradient before a run, if `heads` have one after it."""
        return {*(n for n in heads if n not in self._writes), *self._differentiated(heads, wrt)[1]}

    def backward(
        self,
        values: Mapping[str, Any],
        grads: dict[str, Array],
        wrt: Collection[str],
        environment: Environment,
    ) -> None:
        """Turn `grads` from the gradients after a traced run into those before it."""
        plan, found = self._differentiated(grads, wrt)
        heads = {f"{name}:head": grads.pop(name) for name in self._writes if name in grads}
        results = plan.run(Store(), {**values, **heads}, environment)
        for name, blob in found.items():
            grads[name] = grads[name] + results[blob] if name in grads else results[blob]

    def _differentiated(
        self, heads: Collection[str], wrt: Collection[str]
    ) -> tuple[Plan, dict[str, str]]:
        losses = tuple((name, f"{name}:head") for name in self._writes if name in heads)
        wrt = tuple(name for name in self.reads if name in wrt)
        if (losses, wrt) not in self._backward:
            result = differentiate(self._graph.ops, Request(losses, wrt, infer=False, dense=wrt))
            found = {name: str(blob) for name, blob in result.gradients.items()}
            graph = Graph("backward", tuple(result.backward))
            self._backward[losses, wrt] = Plan(graph, found.values(), ()), found
        return self._backward[losses, wrt]
