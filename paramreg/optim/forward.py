"""A model's operators, made fit for a training net."""

from collections.abc import Container, Sequence

from paramreg.graph import Op
from paramreg.graph.versions import written_by
from paramreg.model.draft import Draft
from paramreg.passes.partial import for_testing, hold_still, without


def for_training(draft: Draft, losses: Sequence[str], stepped: Container[str]) -> list[Op]:
    """The forward operators of a step on the parameters `stepped`."""
    draft.graph()  # Follows the latest ties.
    ops = [
        _without_wrapping(op) if op.type == "Gather" and op.inputs[0] in stepped else op
        for op in draft.ops
    ]
    written = set(draft.registered()).intersection(written_by(ops))
    return _with_idle_statistics(draft, ops, losses, written) if written else ops


def _without_wrapping(lookup: Op) -> Op:
    """A lookup that refuses negative ids, which its update would do too late."""
    if "wrap_indices" in lookup.args:
        return lookup
    return lookup._replace(args={**lookup.args, "wrap_indices": False})


def _with_idle_statistics(
    draft: Draft, ops: list[Op], losses: Sequence[str], written: set[str]
) -> list[Op]:
    """Batch norm goes into test mode if it is frozen, or if the losses do not need it.

    The inputs of such a branch then need not be fed. Earlier gradients that relied on its batch
    statistics are left out, unless the losses need them.
    """
    versions, frozen = draft.versions(), draft.frozen_parameters()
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
    return hold_still(without(ops, gone=gone), frozen, draft.types)
