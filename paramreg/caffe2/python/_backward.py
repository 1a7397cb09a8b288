"""Caffe2's ways to ask for gradients, translated for the gradient pass."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paramreg import graph
from paramreg.caffe2.errors import Caffe2RuntimeError, as_runtime_error
from paramreg.caffe2.python._absent import absent
from paramreg.caffe2.python._blobs import ONE_BLOB, BlobReference, GradientSlice, blob_name
from paramreg.errors import did_you_mean
from paramreg.graph import Op, TensorType
from paramreg.ops.control.captures import with_captures
from paramreg.ops.emit import Gradient
from paramreg.passes.gradients import Request, Result, differentiate
from paramreg.proto.convert import op_from_proto, op_to_proto

_ONES = {"value": 1.0}


def backward_pass(
    ops: Sequence[Op], ys: Any, types: Mapping[str, TensorType] | None = None
) -> Result:
    """The gradients of `ys`: blobs, or a mapping from blobs to their own gradients or None."""
    if not isinstance(ys, Mapping):
        ys = dict.fromkeys([ys] if isinstance(ys, ONE_BLOB) else ys)
    captured = with_captures(ops)
    losses: list[tuple[str, Gradient | None]] = []
    fills = []
    for y, head in ys.items():
        loss = blob_name(y)
        if not any(loss in op.outputs or loss in op.inputs for op in reversed(captured)):
            hint = did_you_mean(loss, [name for op in ops for name in op.outputs])
            raise Caffe2RuntimeError(f"The net has no blob {loss!r} to differentiate.{hint}")
        if head is None:
            head = f"{loss}_autogen_grad"
            fills.append(Op("ConstantFill", (loss,), (head,), _ONES))
        is_sparse = isinstance(head, tuple)
        losses.append((loss, graph.GradientSlice(*map(str, head)) if is_sparse else str(head)))
    request = Request(
        losses,
        types=types or {},
        infer=False,
        merge_rows=False,
        reuse_names=True,
        weights_on_request=True,
    )
    with as_runtime_error():
        result = differentiate(captured, request)
    forward = ops
    if result.forward is not captured:
        as_given = dict(zip(map(id, captured), ops))
        forward = [as_given.get(id(op), op) for op in result.forward]
    return Result(forward, fills + result.backward, result.gradients)


def gradient_map(result: Result) -> dict[BlobReference, Any]:
    """Each blob's gradient, as references."""
    return {
        BlobReference(name): BlobReference(gradient)
        if isinstance(gradient, str)
        else GradientSlice(*map(BlobReference, gradient))
        for name, gradient in result.gradients.items()
    }


class GradientRegistry:
    """Gradients of operators that are in no net."""

    RegisterGradient = absent("RegisterGradient", "gradient makers; use paramreg.register_op")

    @classmethod
    def GetBackwardPass(
        cls, operators: Iterable[Any], ys: Any, ys_generate_gradient: bool = False
    ) -> tuple[list[Any], dict[BlobReference, Any]]:
        """The gradient operators for a list of `OperatorDef`, and each blob's gradient."""
        ops = [op_from_proto(op) for op in operators]
        result = backward_pass(ops, ys)
        if result.forward is not ops:
            lost = next(new for new, old in zip(result.forward, ops) if new is not old).inputs[0]
            raise Caffe2RuntimeError(
                f"A gradient needs a value of {lost!r} that a later operator overwrites. "
                "Rename that output, or use Net.AddGradientOperators, which keeps a copy."
            )
        return list(map(op_to_proto, result.backward)), gradient_map(result)

    @classmethod
    def GetGradientForOp(cls, op: Any, g_output: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """One operator's gradient operators, and its inputs' gradients."""
        heads = {name: head for name, head in zip(op.output, g_output) if head}
        ops, gradients = cls.GetBackwardPass([op], heads)
        return ops, [gradients.get(name) for name in op.input]
