"""Parts of nets: partial clones, and what a net needs outside training."""

import functools
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

from paramreg.errors import UnknownNameError, did_you_mean
from paramreg.graph import Op, Versions, fresh_name
from paramreg.ops import OPERATORS, Operator, bind
from paramreg.ops.control.captures import CONTROL_FLOW, LISTED, READS, WRITES, subnets
from paramreg.ops.control.subnets import rewritten


def final_value(versions: Versions, name: str) -> int:
    """The last value of a blob that the net must know."""
    if name not in versions.final:
        raise UnknownNameError(f"The net has no blob {name!r}.{did_you_mean(name, versions.final)}")
    return versions.final[name]


def clone_partial(
    versions: Versions,
    prefix: str,
    inputs: Mapping[str, str],
    outputs: Sequence[str],
    reserved: Container[str] = (),
) -> tuple[list[Op], list[str]]:
    """The operators between `inputs` and `outputs`, and the outputs' new names.

    `inputs` maps blobs to those that replace them. An input that the net overwrites stands for
    the value that came from outside, if any did, else for the last one that the outputs need.
    Every blob that the clone produces gets `prefix`, so running it leaves the net's own blobs and
    those of `reserved` alone. The time taken depends on the size of the clone, not of the net.
    """
    wanted = [final_value(versions, name) for name in outputs]
    cuts = {name: versions.external.get(name, final_value(versions, name)) for name in inputs}
    if cuts:
        places = versions.ancestors(wanted, set(cuts.values()))
        needed = {*wanted, *(value for place in places for value in versions.reads[place])}
        last = {versions.names[value]: value for value in sorted(needed)}
        cuts = {n: cut if cut in needed else last.get(n, cut) for n, cut in cuts.items()}
    given = {value: inputs[name] for name, value in cuts.items()}
    replacements = set(inputs.values())

    def read(value: int) -> str:
        if value in given:
            return given[value]
        return versions.names[value] if versions.producers[value] < 0 else written(value)

    def written(value: int) -> str:
        name = f"{prefix}/{versions.names[value]}"
        return fresh_name(name, versions.final, replacements, reserved)

    ops = []
    for index in versions.ancestors(wanted, given):
        op, reads = versions.ops[index], tuple(map(read, versions.reads[index]))
        writes = tuple(map(written, versions.writes[index]))
        ops.append(op._replace(inputs=reads, outputs=writes, via=()))
    return ops, list(map(read, wanted))


def needed_for(ops: Iterable[Op], outputs: Iterable[str]) -> list[Op]:
    """The operators that the last values of `outputs` depend on."""
    versions = Versions(ops)
    wanted = [versions.final[name] for name in outputs if name in versions.final]
    return [versions.ops[index] for index in versions.ancestors(wanted)]


def results_of(ops: Iterable[Op]) -> list[str]:
    """The blobs that a net is there for: those that nothing reads, bookkeeping aside."""
    versions = Versions(ops)
    read = {value for reads in versions.reads for value in reads}
    return [
        name
        for op, writes in zip(versions.ops, versions.writes)
        for name, value, is_result in zip(op.outputs, writes, _are_results(op))
        if is_result and value not in read and versions.final[name] == value
    ]


def _are_results(op: Op) -> list[bool]:
    if READS not in op.args:
        marks = [slot.mark for slot in OPERATORS.get(op.type, Operator).signature()[1]]
        return [mark in ("", "+", "*") for mark in marks] + [True] * len(op.outputs)
    if op.type not in CONTROL_FLOW:
        return [True] * op.args[LISTED][1]
    bodies = [net for name, net in subnets(op).items() if name != "cond_net"]
    inner = {name for net in bodies for name in results_of(net.ops)}
    return [name in inner for name in op.args[WRITES]]


def for_testing(op: Op) -> Op:
    """A node as it runs outside training: no dropout, and running statistics."""
    definition = OPERATORS.get(op.type, Operator)
    return op if definition.for_testing is Operator.for_testing else bind(op).for_testing(op)


def hold_still(ops: Sequence[Op], frozen: Container[str], taken: Collection[str]) -> list[Op]:
    """`ops` with no write to a `frozen` blob: batch norm on frozen statistics is in test mode."""
    read = {name for op in ops for name in op.inputs}
    kept = []
    for op in ops:
        if READS in op.args and any(name in frozen for name in op.outputs):
            inner = {name for name, blob in zip(op.args[WRITES], op.outputs) if blob in frozen}
            op = rewritten(op, functools.partial(hold_still, frozen=inner, taken=taken))
        elif any(name in frozen for name in op.outputs):
            tested = for_testing(op)
            dropped = set(op.outputs) - set(tested.outputs)
            if not any(name in read and name not in frozen for name in dropped):
                op = tested
            unused = [fresh_name(f"{n}_unused", taken) if n in frozen else n for n in op.outputs]
            op = op._replace(outputs=tuple(unused))
        kept.append(op)
    return kept


def without(ops: Iterable[Op], *, gone: Iterable[str] = (), gradients: bool = False) -> list[Op]:
    """`ops` less readers of the blobs `gone`, `gradients` if asked, and all that need those."""
    missing, kept = set(gone), []
    for op in ops:
        if (gradients and op.is_gradient) or not missing.isdisjoint(op.inputs):
            missing.update(name for name in op.outputs if name not in op.inputs)
        else:
            missing.difference_update(op.outputs)
            kept.append(op)
    return kept
