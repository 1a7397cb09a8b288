"""Shape and dtype inference."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paramreg.errors import ParamregError, ShapeError
from paramreg.graph import UNKNOWN, Op, TensorType, Versions
from paramreg.graph.caches import BoundedCache
from paramreg.ops import OPERATORS, Operator, bind
from paramreg.ops.base import in_operator
from paramreg.ops.shapes import Tensor

_known = BoundedCache[tuple[TensorType, ...]](1 << 14)


def args_key(args: Mapping[str, Any]) -> Hashable:
    """Equal only for the same arguments. Hashing it fails if they hold an array."""
    return (*args, *map(_exact, args.values()))


def _exact(value: Any) -> Any:
    """Unlike the value itself, this tells 1 from 1.0 and True, and 0.0 from -0.0."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if kind is tuple:
        return tuple(map(_exact, value))
    return kind, float(value).hex() if isinstance(value, float | np.floating) else value


def infer_op(op: Op, inputs: tuple[TensorType, ...]) -> tuple[TensorType, ...]:
    """The types of a node's outputs. Those of an unknown operator are unknown.

    Nets repeat a few kinds of node many times, so results are remembered.
    """
    definition = OPERATORS.get(op.type)
    if definition is None:
        return (UNKNOWN,) * len(op.outputs)
    key = (definition, args_key(op.args) if op.args else (), inputs, len(op.outputs))
    try:
        outputs = _known.get(key)
    except TypeError:
        return _infer(op, bind(op), inputs)
    if outputs is None:
        outputs = _known.keep(key, _infer(op, bind(op), inputs))
    return outputs


def _infer(op: Op, operator: Operator, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
    known = [
        Tensor(t.shape, t.dtype) for t in inputs if t.shape is not None and t.dtype is not None
    ]
    if len(known) == len(inputs) - 1 and inputs[0].shape is None:
        known[:0] = filter(None, [operator.stand_in(*known)])
    if len(known) < len(inputs):
        outputs = [TensorType(None, d) for d in operator.infer_dtypes(*[t.dtype for t in inputs])]
    else:
        try:
            result = operator.infer(*known)
        except (ParamregError, IndexError, ValueError, ArithmeticError) as error:
            # Rules of gradient operators trust their inputs, which a damaged file can belie.
            cause = error if isinstance(error, ParamregError) else ShapeError("inputs do not fit")
            told = in_operator(op, cause)
            lines = [f"\n  {name}: {kind}" for name, kind in zip(op.inputs[:8], inputs)]
            raise type(told)(str(told) + "".join(lines)) from None
        is_one = isinstance(result, tuple) and len(result) == 2 and not isinstance(result[1], tuple)
        listed = [result] if is_one else result
        outputs = [
            TensorType(
                None if shape is None else tuple(shape), None if dtype is None else np.dtype(dtype)
            )
            for shape, dtype in listed
        ]
    missing = len(op.outputs) - len(outputs)
    return (*outputs[: len(op.outputs)], *[UNKNOWN] * missing)


def infer_values(versions: Versions, external: Mapping[str, TensorType]) -> list[TensorType]:
    """The type of every value, given those of the blobs that come from outside."""
    types = [UNKNOWN] * len(versions.names)
    for name, value in versions.external.items():
        types[value] = external.get(name, UNKNOWN)
    for op, reads, writes in zip(versions.ops, versions.reads, versions.writes):
        for value, kind in zip(writes, infer_op(op, tuple([types[read] for read in reads]))):
            types[value] = kind
    return types


def with_types(
    ops: Iterable[Op], types: dict[str, TensorType], *, strict: bool = True
) -> Iterator[tuple[Op, tuple[TensorType, ...]]]:
    """Each operator with its inputs' types, while `types` follows the blobs.

    Unless `strict`, a node that breaks its shape rule gives unknown types, and fails when run.
    """
    for op in ops:
        inputs = tuple([types.get(name, UNKNOWN) for name in op.inputs])
        try:
            outputs = infer_op(op, inputs)
        except ParamregError:
            if strict:
                raise
            outputs = (UNKNOWN,) * len(op.outputs)
        types.update(zip(op.outputs, outputs))
        yield op, inputs


def infer_blobs(
    ops: Iterable[Op], external: Mapping[str, TensorType], *, strict: bool = True
) -> dict[str, TensorType]:
    """The type that each blob has after `ops`, those of `external` included."""
    types = dict(external)
    for _ in with_types(ops, types, strict=strict):
        pass
    return types


def memory_estimate(ops: Iterable[Op], known: Mapping[str, TensorType]) -> int:
    """By how much the operators' results outgrow their largest inputs, temporaries included.

    A fill counts in full, and a reshape or an update not at all. Nor do results of unknown size,
    which their operators check when they run.
    """
    types, total = dict(known), 0
    for op, inputs in with_types(ops, types, strict=False):
        largest = max(map(_nbytes, inputs), default=0)
        total += sum(max(0, _nbytes(types[name]) - largest) for name in op.outputs)
    return total


def _nbytes(kind: TensorType) -> int:
    if kind.shape is None or kind.dtype is None:
        return 0
    return math.prod(dim or 0 for dim in kind.shape) * kind.dtype.itemsize
