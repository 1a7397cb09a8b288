"""From a predict net to named ONNX nodes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paramreg.errors import ParamregError, ShapeError
from paramreg.formats.onnx.builder import Builder, Node, Value
from paramreg.formats.onnx.inputs import input_types
from paramreg.formats.onnx.translators import TRANSLATORS
from paramreg.graph import Op, TensorType, fresh_name
from paramreg.model import Net
from paramreg.ops import bind
from paramreg.ops.base import in_operator
from paramreg.passes.shapes import infer_op


class Program(NamedTuple):
    """An ONNX graph without its parameters' values."""

    name: str
    nodes: list[Node]
    #: The name of each value that the nodes refer to.
    names: dict[int, str]
    inputs: dict[str, TensorType]
    parameters: list[str]
    outputs: dict[str, TensorType]


def translate(net: Net, input_shapes: Mapping[str, Any]) -> Program:
    """The ONNX graph that computes the net's outputs."""
    _require_translators(net.ops)
    inputs, parameters = input_types(net, input_shapes), net.persistent()
    g = Builder()
    blobs = {
        name: g.value(dtype, name).shaped(shape)
        for name, (shape, dtype) in (inputs | parameters).items()
        if dtype is not None
    }
    names = {value.number: name for name, value in blobs.items()}
    for op in net.ops:
        blobs.update(zip(op.outputs, _translated(g, op, [blobs[name] for name in op.inputs])))

    outputs: dict[str, TensorType] = {}
    for name in dict.fromkeys(net.header.outputs):
        value = blobs[name]
        if value.known_shape is None:
            raise ShapeError(f"ONNX needs the rank of {name!r}, which is known only at run time.")
        if names.get(value.number) != name:
            # ONNX gives a name to one value only, and an input that was overwritten keeps its own.
            if name in inputs or name in parameters:
                name = fresh_name(f"{name}_out", blobs, outputs)
            names[(value.Identity() if value.number in names else value).number] = name
        outputs[name] = TensorType(value.shape, value.dtype)

    nodes = _needed(g.made, {number for number, name in names.items() if name in outputs})
    _name_the_rest(nodes, g.labels, names)
    return Program(net.name, nodes, names, inputs, list(parameters), outputs)


def _require_translators(ops: Sequence[Op]) -> None:
    missing: dict[str, list[Op]] = {}
    for op in ops:
        if op.type not in TRANSLATORS:
            missing.setdefault(op.type, []).append(op)
    if missing:
        lines = [
            f"\n  {first}" + (f", and {len(others)} more" if others else "")
            for first, *others in missing.values()
        ]
        raise ParamregError(
            f"These operators have no ONNX translation:{''.join(lines)}"
            "\nExport outputs that do not need them."
        )


def _translated(g: Builder, op: Op, inputs: Sequence[Value]) -> list[Value]:
    """The node's outputs, each with the type that its shape rule gives."""
    g.label = op.outputs[0]
    g.result_types = infer_op(op, tuple([TensorType(x.known_shape, x.dtype) for x in inputs]))
    operator, first_new = bind(op), len(g.labels)
    try:
        made = TRANSLATORS[op.type](g, operator, *inputs)
    except ParamregError as error:
        raise in_operator(op, error) from None
    results = []
    listed = [made] if isinstance(made, Value) else made
    for name, value, (shape, dtype) in zip(op.outputs, listed, g.result_types):
        results.append((value if dtype is None else value.cast(dtype)).shaped(shape))
        if results[-1].number >= first_new:
            g.labels[results[-1].number] = name
    return results


def _needed(nodes: Sequence[Node], outputs: set[int]) -> list[Node]:
    """The nodes that `outputs` depend on. Translators make every output, read or not."""
    read: set[int | None] = {*outputs}
    kept = []
    for node in reversed(nodes):
        if read.intersection(node.outputs):
            read.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def _name_the_rest(nodes: Sequence[Node], labels: Sequence[str], names: dict[int, str]) -> None:
    taken, uses = set(names.values()), Counter[str]()
    for number in [number for node in nodes for number in node.outputs if number not in names]:
        name = label = labels[number]
        while name in taken:
            uses[label] += 1
            name = f"{label}_{uses[label] + 1}"
        names[number] = name
        taken.add(name)
