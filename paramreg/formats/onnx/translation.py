"""From a predict net to named ONNX nodes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paramreg.errors import ShapeError, listing, warn
from paramreg.formats.inputs import input_types
from paramreg.formats.onnx.builder import Builder, Node, needed
from paramreg.formats.onnx.translators import TRANSLATORS
from paramreg.formats.onnx.translators.table import translate_ops
from paramreg.formats.translation import require_translators
from paramreg.graph import DType, TensorType, fresh_name
from paramreg.model import Net

#: The operators that ONNX Runtime has for bfloat16 on the CPU: those that only move values.
_MOVES = {"Cast", "Concat", "Flatten", "Gather", "GatherElements", "Identity", "Reshape", "Scan"}
_MOVES |= {"Shape", "Size", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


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
    require_translators(net.ops, TRANSLATORS, "ONNX")
    inputs, parameters = input_types(net, input_shapes), net.stored_types()
    g = Builder()
    blobs = {
        name: g.value(dtype, name).shaped(shape)
        for name, (shape, dtype) in (inputs | parameters).items()
        if dtype is not None
    }
    names = {value.number: name for name, value in blobs.items()}
    translate_ops(g, net.ops, blobs)

    outputs: dict[str, TensorType] = {}
    for name in dict.fromkeys(net.graph().outputs):
        value = blobs[name]
        if value.known_shape is None:
            raise ShapeError(f"ONNX needs the rank of {name!r}, which is known only at run time.")
        if names.get(value.number) != name:
            # ONNX gives a name to one value only, and an input that was overwritten keeps its own.
            if name in inputs or name in parameters:
                name = fresh_name(f"{name}_out", blobs, outputs)
            names[(value.Identity() if value.number in names else value).number] = name
        outputs[name] = TensorType(value.shape, value.dtype)

    nodes = needed(g.made, {number for number, name in names.items() if name in outputs})
    _name_the_rest(nodes, g.labels, names)
    _warn_of_bfloat16(nodes, g.dtypes)
    return Program(net.name, nodes, names, inputs, list(parameters), outputs)


def _warn_of_bfloat16(nodes: Sequence[Node], dtypes: Sequence[DType]) -> None:
    kinds = dict.fromkeys(
        node.kind
        for outer in nodes
        for node in outer.with_nested()
        if node.kind not in _MOVES
        and any(dtypes[number].name == "bfloat16" for number in node.inputs if number is not None)
    )
    if kinds:
        warn(
            f"The export computes {listing(kinds, 4)} in bfloat16. It is valid ONNX, but ONNX "
            "Runtime lacks such kernels on the CPU, and will not load it. For that, compute in "
            "float32 or float16."
        )


def _name_the_rest(nodes: Sequence[Node], labels: Sequence[str], names: dict[int, str]) -> None:
    taken, uses = set(names.values()), Counter[str]()
    numbers: list[int] = []
    for node in [inner for outer in nodes for inner in outer.with_nested()]:
        numbers += node.outputs
        numbers += [value.number for body in node.bodies().values() for value in body.inputs]
    for number in [number for number in numbers if number not in names]:
        name = label = labels[number]
        while name in taken:
            uses[label] += 1
            name = f"{label}_{uses[label] + 1}"
        names[number] = name
        taken.add(name)
