"""A parameter's first value, whole or by rows."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from paramreg.arrays import require_memory
from paramreg.errors import ParamregError
from paramreg.graph import Array, Graph, Op
from paramreg.ops import OPERATORS, Operator, bind
from paramreg.ops.context import Context, Environment
from paramreg.ops.fills.constant import ElementwiseFill
from paramreg.ops.fills.random_blocks import BLOCK, follows_caffe2
from paramreg.registry import Parameter
from paramreg.runtime.cells import Store
from paramreg.runtime.plan import Plan

#: Operators that compute each element from that element alone.
_POINTWISE = frozenset({"Abs", "Cast", "Clip", "Copy", "FloatToHalf", "HalfToFloat", "Scale"})


def initial_value(parameter: Parameter, ops: Sequence[Op], environment: Environment) -> Array:
    """What `ops` make for the parameter, or for this process's rows of it."""
    if parameter.shard is not None:
        return initial_rows(parameter, ops, parameter.shard, environment)
    return _whole(parameter, ops, environment)


def _whole(parameter: Parameter, ops: Sequence[Op], environment: Environment) -> Array:
    if not ops:
        raise ParamregError(
            f"{parameter.name!r} is External and has no value yet. Load a checkpoint, or set "
            f"ws[{parameter.name!r}] = array."
        )
    require_memory(repr(parameter.name), parameter.nbytes, environment.max_memory)
    if len(ops) == 1 and OPERATORS.get(ops[0].type, Operator).takes_context:
        with np.errstate(all="ignore"):  # The usual case needs no plan.
            value: Array = bind(ops[0]).run(Context(ops[0], parameter.name, environment))
    else:
        plan = Plan(Graph("init", tuple(ops)), [parameter.name], (), rewrite=False)
        value = plan.run(Store(), {}, environment)[parameter.name]
    return value if parameter.is_opaque else np.asarray(value)


def is_elementwise(ops: Sequence[Op]) -> bool:
    """Whether any rows of what `ops` make can be made without the others."""
    return (
        bool(ops)
        and issubclass(OPERATORS.get(ops[0].type, Operator), ElementwiseFill)
        and not follows_caffe2(Context(ops[0], "", Environment()))
        and all(
            op.type in _POINTWISE and op.inputs == last.outputs
            for last, op in itertools.pairwise(ops)
        )
    )


def initial_rows(
    parameter: Parameter, ops: Sequence[Op], rows: Array | range, environment: Environment
) -> Array:
    """The distinct, ascending `rows` of the first value, bit-equal to those of the whole."""
    if not is_elementwise(ops):
        return _whole(parameter, ops, environment)[np.asarray(rows, np.int64)]
    shape = tuple(dim or 0 for dim in parameter.shape)
    width = math.prod(shape[1:])
    needed = len(rows) * width * parameter.dtype.itemsize
    require_memory(f"{len(rows)} rows of {parameter.name!r}", needed, environment.max_memory)
    fill, context = bind(ops[0]), Context(ops[0], parameter.name, environment)

    def make(run: Array | range) -> Array:
        first, last = (int(run[0]), int(run[-1]) + 1) if len(run) else (0, 0)
        values: Array = fill.elements(context, shape, first * width, last * width)  # type: ignore[attr-defined]
        values = values.reshape(last - first, *shape[1:])
        if len(run) < last - first:
            values = values[np.subtract(run, first)]
        for op in ops[1:]:
            values = bind(op).run(values)
        return values

    if isinstance(rows, range):
        return make(rows)
    # A run of consecutive rows is made in one go, and so are the rows of one block.
    blocks = rows // max(1, BLOCK // max(1, width))
    breaks = np.flatnonzero((np.diff(rows) > 1) & (np.diff(blocks) > 0)) + 1
    parts = [make(run) for run in np.split(rows, breaks)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
