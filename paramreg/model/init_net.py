"""A model's init net, which is a view of its registry, and that of one parameter."""

from collections.abc import Iterable

from paramreg.errors import ParamregError, Site
from paramreg.graph import Graph, Op, TensorType
from paramreg.model.draft import Draft, Transaction
from paramreg.params import Parameter, ParameterTags, Registry, Request
from paramreg.params.initializer import Recorded, with_stream
from paramreg.params.registry import Change
from paramreg.passes.partial import needed_for
from paramreg.passes.shapes import infer_op


def init_ops(registry: Registry, parameter: Parameter) -> list[Op]:
    """The operators that make a parameter, by way of its master if it has one."""
    if parameter.master is None or parameter.initializer.master is None:
        return parameter.init_ops(registry.seed)
    ops = registry.blobs[parameter.master].init_ops(registry.seed)
    return [*ops, Op("FloatToHalf", (parameter.master,), (parameter.name,))] if ops else []


def all_init_ops(registry: Registry, parameters: Iterable[Parameter]) -> list[Op]:
    """The operators that make each of `parameters` once."""
    parameters = list(parameters)
    made_with_owner = {p.master for p in parameters if p.initializer.master is not None}
    ops: list[Op] = []
    for p in parameters:
        if p.name not in made_with_owner:
            ops += init_ops(registry, p) if p.master else p.init_ops(registry.seed)
    return ops


class CloneDraft(Draft):
    """The initializer of one parameter alone, which makes a blob of another name."""

    def __init__(self, name: str, parameter: Parameter, seed: int) -> None:
        blob = f"{name}/{parameter.name}"
        super().__init__(name, None, (blob,))
        self.added.extend(
            parameter.recipe().expand(blob, seed, parameter.stream_name or parameter.name)
        )


class InitDraft(Draft):
    """The initializers of what a model created. What it only shares is in its creator's net.

    An operator that is added here joins the initializer of the parameter that it writes, or
    makes a new COMPUTED parameter.
    """

    registry: Registry

    def __init__(self, name: str, registry: Registry, user: Draft) -> None:
        super().__init__(name, registry)
        self._user = user
        self.root = user

    def graph(self) -> Graph:
        state = (self.registry.revision, len(self.requested))
        if self._snapshot is None or self._snapshot[0] != state:
            parameters = map(self.registry.blobs.__getitem__, self.registered())
            ops = tuple(all_init_ops(self.registry, parameters))
            self._snapshot = state, self.header.holding(ops)
        return self._snapshot[1]

    def registered(self) -> Iterable[str]:
        blobs, names = self.registry.blobs, dict[str, None]()
        for name in filter(blobs.__contains__, self.requested):
            names[name] = None
            if master := blobs[name].master:
                names[master] = None
        return names

    def declare_input(self, name: str, kind: TensorType) -> None:
        raise ParamregError(f"An init net is never fed. Declare {name!r} with model.input().")

    def append(self, op: Op) -> None:
        registry = self.registry
        sources = [registry[name] for name in op.inputs]
        results = infer_op(op, tuple(source.type for source in sources))
        ops = [made for source in sources for made in source.init_ops(registry.seed)]
        if not set(op.inputs) <= {name for made in ops for name in made.outputs}:
            raise ParamregError(f"{op}: an External parameter has no value to compute with.")
        ops.append(with_stream(op, registry.seed, op.outputs[0], len(ops)))
        with Transaction(self), Transaction(self._user):
            for name, result in zip(op.outputs, results):
                initializer = Recorded(needed_for(ops, [name]), name)
                if name in registry.blobs:
                    parameter = registry.blobs[name]
                    if parameter.master or not parameter.type.admits(result):
                        raise ParamregError(f"{op} cannot write {result} to {name!r}.")
                    registry.declare(parameter._replace(initializer=initializer))
                    registry.changes.append(Change(name, is_stale=True))
                elif result.shape is None or None in result.shape or name in self._user.types:
                    raise ParamregError(f"{op}: {name!r} needs a fixed shape and an unused name.")
                else:
                    tags, site = frozenset({ParameterTags.COMPUTED}), op.site or Site("", 0)
                    request = Request(name, (), site, result.shape, result.dtype, tags)
                    registry.request(request._replace(initializer=initializer))
                    self.requested[name] = self._user.requested[name] = None
