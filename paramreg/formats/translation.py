"""What translating a net needs, whether to ONNX or to PyTorch."""

from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

from paramreg.errors import ParamregError, listing
from paramreg.graph import Graph, Op, Versions
from paramreg.ops.control.subnets import with_nested

_Value = TypeVar("_Value")

# Families of operators that one translator serves.
COPIES = (
    "Alias AliasWithName Copy CopyCPUToGPU CopyFromCPUInput CopyGPUToCPU CopyOnDeviceLike "
    "EnsureCPUOutput EnsureDense"
)
CONSTANT_FILLS = "ConstantFill Float16ConstantFill"
GIVEN_FILLS = (
    "GivenBytesFill GivenTensorBoolFill GivenTensorByteStringToUInt8Fill GivenTensorDoubleFill "
    "GivenTensorFill GivenTensorInt16Fill GivenTensorInt64Fill GivenTensorIntFill"
)
BAGS = (
    "LengthsSum LengthsMean LengthsWeightedSum "
    "SparseLengthsSum SparseLengthsMean SparseLengthsWeightedSum"
)
#: The reductions by their statistic, as ONNX names it. A mean is a sum that `averages`.
REDUCTIONS = {
    "Sum": "ReduceSum ReduceFrontSum ReduceBackSum SumElements "
    "ReduceMean ReduceFrontMean ReduceBackMean",
    "Max": "ReduceMax ReduceFrontMax ReduceBackMax RowwiseMax ColwiseMax",
    "Min": "ReduceMin",
    "L1": "ReduceL1",
    "L2": "ReduceL2",
    "SumSquare": "SumSqrElements",
}


def with_ranks(name: str) -> str:
    """An operator, and its variants for one, two and three spatial axes."""
    return f"{name} {name}1D {name}2D {name}3D"


def require_translators(ops: Sequence[Op], translated: Container[str], target: str) -> None:
    """Refuse operators that are not `translated`, all in one error."""
    missing: dict[str, list[Op]] = {}
    for op in with_nested(ops):
        if op.type not in translated:
            missing.setdefault(op.type, []).append(op)
    if missing:
        lines = [
            f"\n  {first}" + (f", and {len(others)} more" if others else "")
            for first, *others in missing.values()
        ]
        raise ParamregError(
            f"These operators have no {target} translation:{''.join(lines)}"
            "\nChoose outputs that do not need them."
        )


def blobs_after(
    op: Any,
    net: Graph | None,
    inputs: Sequence[_Value],
    translate: Callable[[Sequence[Op], dict[str, _Value]], None],
) -> dict[str, _Value]:
    """Translate one net of an If or a Do on that operator's inputs, and give the net's blobs."""
    blobs, ops = dict(zip(op.paramreg_reads, inputs)), net.ops if net else ()
    if missing := [name for name in Versions(ops).external if name not in blobs]:
        raise ParamregError(f"its net reads {listing(missing)}, which an earlier Do left behind")
    translate(ops, blobs)
    return blobs


def step_links(op: Any, target: str) -> tuple[dict[str, str], dict[str, str]]:
    """A RecurrentNetwork's links, if a scan can follow them.

    They are the sequence behind each blob that a step reads, and the blob that it writes per state.
    """
    links = list(zip(op.link_internal, op.link_external, op.link_offset))
    read = {inner: outer for inner, outer, offset in links if offset == 0}
    written = {outer: inner for inner, outer, offset in links if offset == 1}
    step = Versions(op.step_net.ops)
    made = {name for node in step.ops for name in node.outputs}
    if (
        set(op.link_window) - {1}
        or set(written) != set(op.recurrent_states)
        or not made.issuperset(written.values())
        or made.intersection(read)
        or (set(op.link_internal) - set(read)).intersection(step.external)
    ):
        raise ParamregError(
            f"{target} needs each step to read one entry of {listing(op.recurrent_states)} "
            "and write the next"
        )
    return read, written
