"""The table of translators.

A translator takes the builder, the bound operator and a `Value` per input. It returns a `Value`
for each output that the operator can have. Its caller casts them to the dtypes of the shape rule
and drops the nodes that nothing reads.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from paramreg.errors import ParamregError
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.graph import Op, TensorType
from paramreg.ops import bind
from paramreg.ops.base import in_operator
from paramreg.passes.shapes import infer_op

Results: TypeAlias = Value | Sequence[Value]
Translator: TypeAlias = Callable[..., Results]

TRANSLATORS: dict[str, Translator] = {}


def translates(names: str, *, widen: bool = False) -> Callable[[Translator], Translator]:
    """Register a translator for the operators in `names`. With `widen` it gets no half floats."""

    def register(translator: Translator) -> Translator:
        def widened(g: Builder, op: Any, *inputs: Value) -> Results:
            return translator(g, op, *[x.widened() for x in inputs])

        TRANSLATORS.update(dict.fromkeys(names.split(), widened if widen else translator))
        return translator

    return register


def family(members: Mapping[str, Any], *, widen: bool = False) -> Callable[[Translator], None]:
    """Register a translator for several operators. It first takes their entry in `members`."""

    def register(translator: Translator) -> None:
        for name, entry in members.items():
            translates(name, widen=widen)(functools.partial(translator, entry))

    return register


def formulas(table: Mapping[str, Translator]) -> None:
    """Register translators of one expression, which take only the operator and its inputs."""
    family(table)(lambda formula, g, op, *inputs: formula(op, *inputs))


def translate_ops(g: Builder, ops: Sequence[Op], blobs: dict[str, Value]) -> None:
    """Add the nodes of `ops`, which read from `blobs` and write to it."""
    for op in ops:
        blobs.update(zip(op.outputs, _translated(g, op, [blobs[name] for name in op.inputs])))


def _translated(g: Builder, op: Op, inputs: Sequence[Value]) -> list[Value]:
    """The node's outputs, each with the type that its shape rule gives."""
    types = infer_op(op, tuple([TensorType(x.known_shape, x.dtype) for x in inputs]))
    g.source, g.result_types = op, types
    operator, first_new = bind(op), len(g.labels)
    try:
        made = TRANSLATORS[op.type](g, operator, *inputs)
    except ParamregError as error:
        raise in_operator(op, error) from None
    results = []
    listed = [made] if isinstance(made, Value) else made
    for name, value, (shape, dtype) in zip(op.outputs, listed, types):
        results.append((value if dtype is None else value.cast(dtype)).shaped(shape))
        if results[-1].number >= first_new:
            g.labels[results[-1].number] = name
    return results
