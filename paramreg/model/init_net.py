"""A model's init net, which is a view of its registry, and that of one parameter."""

from collections.abc import Iterable

from paramreg.errors import ParamregError, Site
from paramreg.graph import Graph, Op, TensorType
from paramreg.init.base import Recorded, init_ops, with_stream
from paramreg.model.builder import GraphSnapshot, NetBuilder
from paramreg.passes.partial import needed_for
from paramreg.passes.shapes import infer_op
from paramreg.registry import Parameter, ParameterTags, Registry, Request


def first_value_ops(registry: Registry, parameter: Parameter) -> list[Op]:
    """The operators that make a parameter, by way of its master if it has one."""
    if parameter.master is None or parameter.initializer.master is None:
        return init_ops(parameter, registry.seed)
    ops = init_ops(registry.blobs[parameter.master], registry.seed)
    return [*ops, Op("FloatToHalf", (parameter.master,), (parameter.name,))] if ops else []


class InitNetBuilder(NetBuilder):
    """The initializers of what a model created. What it only shares is in its creator's net.

    An operator that is added here joins the initializer of the parameter that it writes, or
    makes a new COMPUTED parameter.
    """

    registry: Registry

    def __init__(self, name: str, registry: Registry, user: NetBuilder) -> None:
        super().__init__(name, registry)
        self._user = user
        self.root = user

    def graph(self, *, lowered: bool = True) -> Graph:
        registry = self.registry
        state = (registry.revision, len(self.requested))
        if self._snapshot is None or self._snapshot.state != state:
            parameters = [registry.blobs[name] for name in self.registered()]
            with_owner = {p.master for p in parameters if p.initializer.master is not None}
            own = (p for p in parameters if p.name not in with_owner)
            graph = self.header.holding(
                tuple([op for p in own for op in first_value_ops(registry, p)])
            )
            self._snapshot = GraphSnapshot(state, graph, graph)
        return self._snapshot.lowered

    def registered(self) -> Iterable[str]:
        blobs = self.registry.blobs
        created = [blobs[name] for name in self.requested if name in blobs]
        if any(p.reparameterization for p in created):
            created = [blob for p in created for blob in (p, *map(blobs.__getitem__, p.adapters))]
        return {name: None for p in created for name in (p.name, p.master) if name}

    def declare_input(self, name: str, kind: TensorType) -> None:
        raise ParamregError(f"An init net is never fed. Declare {name!r} with model.input().")

    def append(self, op: Op) -> None:
        registry = self.registry
        for name in (*op.inputs, *op.outputs):
            if name in registry and name in registry[name].views:
                raise ParamregError(f"{op}: {name!r} is a view; use {registry[name].name!r} here.")
        sources = [registry[name] for name in op.inputs]
        results = infer_op(op, tuple(source.type for source in sources))
        ops = [made for source in sources for made in init_ops(source, registry.seed)]
        if not set(op.inputs) <= {name for made in ops for name in made.outputs}:
            raise ParamregError(f"{op}: an External parameter has no value to compute with.")
        ops.append(with_stream(op, registry.seed, op.outputs[0], len(ops)))
        with self.transaction(), self._user.transaction():
            for name, result in zip(op.outputs, results):
                initializer = Recorded(needed_for(ops, [name]), name)
                if name in registry.blobs:
                    parameter = registry.blobs[name]
                    if parameter.master or not parameter.type.admits(result):
                        raise ParamregError(f"{op} cannot write {result} to {name!r}.")
                    registry.declare(parameter._replace(initializer=initializer))
                elif result.shape is None or None in result.shape or name in self._user.types:
                    raise ParamregError(f"{op}: {name!r} needs a fixed shape and an unused name.")
                else:
                    tags, site = frozenset({ParameterTags.COMPUTED}), op.site or Site("", 0)
                    request = Request(name, (), site, result.shape, result.dtype, tags)
                    registry.request(request._replace(initializer=initializer))
                    self.requested[name] = self._user.requested[name] = None
