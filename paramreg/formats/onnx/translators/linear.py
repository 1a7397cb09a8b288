"""Matrix products. A transposed use is an attribute or a node, never a second initializer."""

from typing import Any

from paramreg.arrays import is_float
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.table import Results, family, translates


@family({"FC": 1, "FCTransposed": 0})
def _fully_connected(transposes: int, g: Builder, op: Any, x: Value, w: Value, b: Value) -> Results:
    y = x.matrix(op.axis).Gemm(w.matrix(op.axis_w), b.flat(), transB=transposes)
    return y if len(x.shape[: op.axis]) == 1 else y.reshape(x.dims(0, op.axis), b.flat().dims())


@translates("MatMul")
def _matmul(g: Builder, op: Any, a: Value, b: Value, *like: Value) -> Results:
    a, b = a.matrix(op.axis_a), b.matrix(op.axis_b)
    if is_float(a.dtype):
        y = a.Gemm(b, transA=int(op.trans_a), transB=int(op.trans_b))
    else:
        y = (a.Transpose() if op.trans_a else a).MatMul(b.Transpose() if op.trans_b else b)
    return y.reshape(like[0].dims()) if like else y


def _swapped(x: Value) -> Value:
    return x.Transpose(perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]) if x.rank > 1 else x


@translates("BatchMatMul")
def _batch_matmul(g: Builder, op: Any, a: Value, b: Value) -> Results:
    y = (_swapped(a) if op.trans_a else a).MatMul(_swapped(b) if op.trans_b else b)
    return y.reshape(1) if a.rank == b.rank == 1 else y


@translates("ElementwiseLinear")
def _elementwise_linear(g: Builder, op: Any, x: Value, w: Value, b: Value) -> Results:
    return x * w.reshape(x.dims(op.axis)) + b.reshape(x.dims(op.axis))
