"""Operators that measure tensors, and arithmetic on their results in Python.

Nets compute shapes with ordinary operators. Beside its tensor, each such blob gets a list, which
Reshape and its like read. So the shape needs no copy from the device, and the tensor is left out
unless something else reads it.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from paramreg.arrays import INT32, INT64
from paramreg.formats.translation import CONSTANT_FILLS, COPIES, GIVEN_FILLS
from paramreg.torch.source import NUMBERS, Node, Numbers, Writer, callable_in_source, writes
from paramreg.torch.translators.shapes import subscript

#: A constant with more elements is data, not a shape.
_LONGEST = 32


def _lists(names: str, output: int = 0) -> Callable[[Writer], Writer]:
    """Register the writer of an output's list."""

    def register(writer: Writer) -> Writer:
        for name in names.split():
            NUMBERS[name].append((output, writer))
        return writer

    return register


@_lists("Reshape", 1)
@_lists("Shape")
def _shape(node: Node) -> str:
    x, axes = node.inputs[0].tensor, getattr(node.op, "axes", ())
    return f"[{', '.join(f'{x}.shape[{axis}]' for axis in axes)}]" if axes else f"list({x}.shape)"


@_lists("Concat DepthConcat", 1)
def _split_info(node: Node) -> str:
    op = node.op
    sizes = ["1" if op.add_axis else f"{x.tensor}.shape[{op.axis}]" for x in node.inputs]
    return f"[{', '.join(sizes)}]"


@_lists("Size")
def _size(node: Node) -> str:
    return f"[{node.inputs[0].tensor}.numel()]"


def _tensor(numbers: str, dtype: str) -> str:
    return f"torch.tensor({numbers}, dtype={dtype}, device=device)"


def _old_shape(node: Node) -> str:
    given = node.inputs[1:]
    return _tensor(_shape(node), f"{given[0].tensor}.dtype" if given else "torch.int64")


writes("Shape")(lambda node: _tensor(_shape(node), "torch.int64"))
writes("Size")(lambda node: _tensor(_size(node), "torch.int64") + "[0]")
writes("Concat DepthConcat", 1)(lambda node: _tensor(_split_info(node), "torch.int32"))
writes("Reshape", 1)(_old_shape)


@_lists(f"{GIVEN_FILLS} {CONSTANT_FILLS}")
def _constant(node: Node) -> str:
    op = node.op
    if node.inputs or math.prod(op.shape) > _LONGEST or op.result_dtype().kind not in "if":
        return ""
    values = op.flat if hasattr(op, "flat") else np.full(op.shape, op.value, op.result_dtype())
    return repr(values.ravel().tolist())


def _integers(node: Node) -> list[str]:
    """The lists of all the inputs, if each has one and is an integer or a vector of them."""
    for x in node.inputs:
        if not x.known or x.type.dtype not in (INT32, INT64) or len(x.type.shape or ()) > 1:
            return []
    return [x.known for x in node.inputs]


@_lists(f"{COPIES} StopGradient Cast Reshape FlattenToVec Squeeze ExpandDims")
def _same(node: Node) -> str:
    x = node.inputs[0]
    if node.source.type == "Cast" and not (_integers(node) and node.op.dtype in (INT32, INT64)):
        return ""
    return x.known


@_lists("Concat")
def _joined(node: Node) -> str:
    return " + ".join(_integers(node)) if node.op.axis == 0 else ""


@_lists("Slice")
def _sliced(node: Node) -> str:
    lists = _integers(node)
    if len(lists) != 1 or len(node.op.starts) != 1:
        return ""
    return f"{lists[0]}[{subscript(node.op.starts, node.op.ends)}]"


@callable_in_source
def pick(numbers: Numbers, places: Numbers) -> Numbers:
    return [numbers[place] for place in places]


@_lists("Gather")
def _picked(node: Node) -> str:
    return node.call(pick) if _integers(node) else ""


@callable_in_source
def calculate(a: Numbers, b: Numbers, *, kind: str) -> Numbers:
    if len(a) != len(b):
        a, b = (list(a) * len(b), b) if len(a) == 1 else (a, list(b) * len(a))
    if kind == "div":  # Towards zero, as in C.
        return [x // y if x * y >= 0 else -(-x // y) for x, y in zip(a, b)]
    return [getattr(operator, kind)(x, y) for x, y in zip(a, b)]


@_lists("Add Sub Mul Div")
def _calculated(node: Node) -> str:
    return node.call(calculate, kind=node.source.type.lower()) if _integers(node) else ""
