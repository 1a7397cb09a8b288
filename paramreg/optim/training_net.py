"""A training net, which is made again from the model's operators when parameters change."""

from collections.abc import Callable, Container, Sequence

from paramreg.errors import ParamregError
from paramreg.graph import Op
from paramreg.graph.versions import written_by
from paramreg.model.builder import NetBuilder
from paramreg.passes.partial import for_testing, hold_still, without


class TrainingNetBuilder(NetBuilder):
    """The net of one call of `minimize`. `rebuild` is that call, on the parameters of the day."""

    def __init__(self, name: str, model: NetBuilder) -> None:
        super().__init__(name, model.registry)
        self.root = model.root
        self.rebuild: Callable[[], Callable[[], None]] | None = None
        #: Whether none of the parameters that it selected is left to step.
        self.is_idle = False
        self._made = 0  # How many operators come from `minimize`. The user may add more.

    def hold(self, forward: NetBuilder, ops: list[Op]) -> None:
        """Take the operators of a step in the place of the earlier step's."""
        if forward.is_derived():
            ops = [op._replace(reads_stored=True) for op in ops]
        added, inputs = self.ops[self._made :], self.input_types
        self.refill(forward, [*ops, *added])
        for name in inputs.keys() - forward.input_types.keys():
            self.declare_input(name, inputs[name])
        self._made = len(ops)

    def follow(self) -> Callable[[], None] | None:
        return self.rebuild() if self.rebuild else None

    def require_runnable(self) -> None:
        if self.is_idle:
            raise ParamregError(
                f"{self.title} has nothing left to step: the parameters that it selected were "
                "merged or frozen by a reparameterization. Call minimize again."
            )


def for_training(builder: NetBuilder, losses: Sequence[str], stepped: Container[str]) -> list[Op]:
    """The forward operators of a step on the parameters `stepped`."""
    ops = list(builder.ops)
    if written := set(builder.registered()).intersection(written_by(ops)):
        ops = _with_idle_statistics(builder, ops, losses, written)
    return [
        _without_wrapping(op) if op.type == "Gather" and op.inputs[0] in stepped else op
        for op in builder.lowered(ops)
    ]


def _without_wrapping(lookup: Op) -> Op:
    """A lookup that refuses negative ids, which its update would do too late."""
    if "wrap_indices" in lookup.args:
        return lookup
    return lookup._replace(args={**lookup.args, "wrap_indices": False})


def _with_idle_statistics(
    builder: NetBuilder, ops: list[Op], losses: Sequence[str], written: set[str]
) -> list[Op]:
    """Batch norm goes into test mode if it is frozen, or if the losses do not need it.

    The inputs of such a branch then need not be fed. Earlier gradients that relied on its batch
    statistics are left out, unless the losses need them.
    """
    versions, frozen = builder.versions(lowered=False), builder.frozen_parameters()
    needed = set(versions.ancestors(versions.final[n] for n in losses if n in versions.final))
    read = {name for index in needed for name in ops[index].inputs}
    gone: set[str] = set()
    for index, op in enumerate(ops):
        if not (frozen if index in needed else written).isdisjoint(op.outputs):
            tested = for_testing(op)
            dropped = set(op.outputs) - set(tested.outputs) - written
            if read.isdisjoint(dropped):
                ops[index] = tested
                gone |= dropped
    return hold_still(without(ops, gone=gone), frozen, builder.types)
