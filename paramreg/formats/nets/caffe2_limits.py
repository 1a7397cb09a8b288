"""What real Caffe2 needs of a net, and what it cannot run."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from paramreg.graph import Op, TensorType
from paramreg.ops import OPERATORS, Operator
from paramreg.ops.control.captures import CONTROL_FLOW, READS, subnets
from paramreg.ops.control.subnets import rewritten
from paramreg.passes.shapes import with_types

_MOVES = {"Alias", "Concat", "ConstantFill", "Copy", "ExpandDims", "Flatten", "FlattenToVec"}
_MOVES |= {"Gather", "Reshape", "Shape", "Split", "Squeeze", "StopGradient"}
#: Per dtype that Caffe2's CPU operators mostly lack, the operators that do take it.
_TAKEN_BY = {
    "float16": _MOVES | {"HalfToFloat", "SparseLengthsMean", "SparseLengthsSum"},
    "float64": _MOVES | {"Add", "Cast", "Div", "Mul", "ReduceSum", "Sub", "Transpose"},
}
_IN_PLACE = {"Add", "AtomicIter", "Clip", "Div", "Dropout", "Elu", "ExpandDims", "Iter", "Mul"}
_IN_PLACE |= {"LeakyRelu", "PRelu", "RecurrentNetwork", "Relu", "Reshape", "Scale", "Sigmoid"}
_IN_PLACE |= {"SpatialBN", "Squeeze", "StopGradient", "Sub", "Sum", "Tanh"}
_NEED_INT32_LABELS = frozenset({"Accuracy", "LabelCrossEntropy", "SoftmaxWithLoss"})


def fitted(
    ops: Sequence[Op], types: Mapping[str, TensorType], unused_name: Callable[[str], str]
) -> Iterator[Op]:
    """`ops`, and their nested nets, in the form that Caffe2 needs."""
    for op, inputs in with_types(_out_of_place(ops, unused_name), dict(types), strict=False):
        inner = dict(zip(op.args.get(READS, ()), inputs))
        fit = functools.partial(fitted, types=inner, unused_name=unused_name)
        yield rewritten(_spelled_out(op, inputs), fit)


def obstacles(ops: Sequence[Op], types: Mapping[str, TensorType]) -> Iterator[str]:
    """Why real Caffe2 would refuse `ops`, or their nested nets."""
    for op, inputs in with_types(ops, dict(types), strict=False):
        if READS in op.args:
            for net in subnets(op).values():
                yield from obstacles(net.ops, dict(zip(op.args[READS], inputs)))
        else:
            yield from _obstacles(op, inputs)


def _out_of_place(ops: Iterable[Op], unused_name: Callable[[str], str]) -> Iterator[Op]:
    """`ops`, where one that overwrites its input reads a copy, unless Caffe2 allows that of it."""
    for index, op in enumerate(ops):
        definition = OPERATORS.get(op.type)
        if definition and not definition.updates and op.type not in _IN_PLACE | CONTROL_FLOW:
            for name in set(op.inputs) & set(op.outputs):
                copy = unused_name(f"{name}_before_{index}")
                yield Op("Copy", (name,), (copy,), site=op.site)
                op = op._replace(inputs=op.renamed({name: copy}).inputs, via=())
        yield op


def _spelled_out(op: Op, inputs: tuple[TensorType, ...]) -> Op:
    """A convolution with its kernel size, which Caffe2 does not take from the weight."""
    if op.type in ("Conv", "ConvTranspose") and not any(n.startswith("kernel") for n in op.args):
        shape = inputs[1].shape
        if shape is not None and None not in shape:
            kernels = shape[1:-1] if op.args.get("order") == "NHWC" else shape[2:]
            return op._replace(args={**op.args, "kernels": kernels})
    return op


def in_caffe2(op: Op) -> bool:
    """False for the operators that paramreg or its user added."""
    return OPERATORS.get(op.type, Operator).in_caffe2


def _obstacles(op: Op, inputs: tuple[TensorType, ...]) -> Iterator[str]:
    """Why real Caffe2 would refuse one node."""
    if not in_caffe2(op):
        yield f"it has no operator {op.type}"
    elif op.type in OPERATORS:
        dtypes = [t.dtype.name for t in inputs if t.dtype is not None]
        for dtype in dtypes:
            if dtype in _TAKEN_BY and op.type not in _TAKEN_BY[dtype]:
                yield f"its {op.type} does not take {dtype}"
        if op.type == "ConvTranspose" and inputs[1].shape and len(inputs[1].shape) != 4:
            yield "its ConvTranspose takes only images"
        if op.type in _NEED_INT32_LABELS and dtypes[1:2] == ["int64"]:
            yield f"its {op.type} takes only int32 labels"
