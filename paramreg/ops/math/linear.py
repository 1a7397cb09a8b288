"""Matrix products."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg import kernels
from paramreg.arrays import FLOAT32
from paramreg.graph import Array, TensorType
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import (
    Tensor,
    broadcast,
    canonical_axis,
    count,
    matrix_shape,
    require,
    require_float,
    same_dim,
)

_LARGE, _FEW_ROWS = 1 << 18, 64


def as_matrix(x: Array, axis: int) -> Array:
    """`x` flattened before and from `axis`."""
    if x.ndim == 2 and axis in (1, -1):
        return x
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def product(a: Array, b: Array, bias: Array | None = None) -> Array:
    """`a @ b`, plus `bias` in each row. Half precision, which BLAS lacks, goes through float32."""
    if a.itemsize == 2:
        y = product(a.astype(FLOAT32), b.astype(FLOAT32)).astype(a.dtype)
    elif a.ndim > 1 < b.ndim and (compiled := kernels.matmul(a, b, bias)) is not None:
        return compiled
    else:
        y = _through_blas(_for_blas(a), _for_blas(b))
    if bias is not None:
        y += bias
    return y


def _through_blas(a: Array, b: Array) -> Any:
    """`a @ b`. With few rows and a large `b`, most of the time goes into packing `b`."""
    if b.ndim != 2 or a.ndim < 2 or b.size < _LARGE:
        return a @ b
    rows = as_matrix(a, -1)
    if len(rows) <= 2:  # Products with a vector pack nothing.
        y = rows[:, None] @ b
    elif len(rows) <= _FEW_ROWS:  # OpenBLAS packs its left operand more quickly.
        y = np.ascontiguousarray((b.T @ rows.T).T)
    else:
        y = rows @ b
    return y.reshape(*a.shape[:-1], b.shape[1])


def _for_blas(x: Array) -> Array:
    """`x`, copied if neither matrix axis is contiguous: matmul would fall back to a slow loop."""
    return x if x.itemsize in x.strides[-2:] else np.ascontiguousarray(x)


class _FullyConnected(Operator):
    axis: int = 1
    axis_w: int = 1


@register_op
class FC(_FullyConnected):
    """X·Wᵀ + b, with X flattened from `axis` on and W from `axis_w` on."""

    inputs = "X W:weight b:bias"

    def infer(self, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        axis = canonical_axis(self.axis, x.rank)
        rows, columns = matrix_shape(w.shape, canonical_axis(self.axis_w, w.rank, "axis_w"))
        same_dim("the input sizes of X and W", count(x.shape[axis:]), columns)
        size = same_dim("the output sizes of W and b", rows, count(b.shape))
        return Tensor((*x.shape[:axis], size), require_float(x, w, b))

    def stand_in(self, w: Tensor, b: Tensor) -> Tensor | None:
        return Tensor((None,) * (self.axis + 1), w.dtype) if 0 <= self.axis < 32 else None

    def run(self, x: Array, w: Array, b: Array) -> Array:
        y = product(as_matrix(x, self.axis), as_matrix(w, self.axis_w).T, b.ravel())
        return y if self.axis == 1 else y.reshape(*x.shape[: self.axis], b.size)

    def record(self, tape: "kernels.Tape", x: Array, w: Array, b: Array) -> Any:
        y = tape.product(as_matrix(x, self.axis), as_matrix(w, self.axis_w).T, b)
        return y.reshape(*x.shape[: self.axis], b.size)

    def gradient(self, g: Backward) -> Gradients:
        x, w, _ = g.inputs
        dw, db, *dx = g.FCGradient([x, w, g.grad()], 3 if g.needs[0] else 2, **g.args)
        bias_shape = g.type_of(g.inputs[2]).shape
        if bias_shape is not None and len(bias_shape) != 1:
            db = g.ResizeLike([db, g.inputs[2]])
        return [dx[0] if dx else None, dw, db]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, k, m = draw.shape(3)
        yield case(draw.floats(n, k), draw.floats(m, k), draw.floats(m))
        yield case(draw.floats(k, k), draw.floats(k, k), draw.floats(k))
        yield case(draw.floats(n, k, 2), draw.floats(m, 2 * k), draw.floats(m))
        yield case(draw.floats(2, n, k), draw.floats(m, k), draw.floats(m), axis=2)
        yield case(draw.floats(n, k), draw.floats(1, 1, m, k), draw.floats(m), axis_w=3)


@register_op
class FCGradient(_FullyConnected):
    """The gradients of FC."""

    inputs = "X W dY"
    outputs = "dW db dX?"

    def infer(self, x: Tensor, w: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
        return w, Tensor((count(w.shape[: self.axis_w]),), require_float(x, w, dy)), x

    def run(self, x: Array, w: Array, dy: Array) -> tuple[Any, ...]:
        return self._gradients(product, lambda rows: rows.sum(0), x, w, dy)

    def record(self, tape: "kernels.Tape", x: Array, w: Array, dy: Array) -> tuple[Any, ...]:
        return self._gradients(tape.product, tape.column_sums, x, w, dy)

    def _gradients(self, times: Any, total: Any, x: Array, w: Array, dy: Array) -> tuple[Any, ...]:
        rows, weights = as_matrix(x, self.axis), as_matrix(w, self.axis_w)
        dy = dy.reshape(len(rows), len(weights))
        return (
            times(dy.T, rows).reshape(w.shape) if self.wanted[0] else None,
            total(dy) if self.wanted[1] else None,
            times(dy, weights).reshape(x.shape) if any(self.wanted[2:]) else None,
        )

    def gradient(self, g: Backward) -> Gradients:
        # Each output is linear in dY and in one of X and W, so FC's own rules serve again.
        x, w, dy = g.inputs
        ddw, ddx = g.grads[0], g.grads[2] if self.n_outputs > 2 else None
        for_x = for_w = None
        for_dy = g.FC([x, g.grad(0), g.grad(1)], **g.args)
        if ddw:
            for_x = g.FCGradient([x, ddw, dy], 3, **g.args)[2]
        if ddx:
            for_w = g.FCGradient([ddx, w, dy], 2, **g.args)[0]
            for_dy = g.Add([for_dy, g.FC([ddx, w, g.filled(g.outputs[1], 0)], **g.args)])
        return [for_x, for_w, for_dy]


@register_op
class FCTransposed(_FullyConnected):
    """X·W + b: FC with a weight whose input axes come first, before `axis_w`."""

    inputs = "X W:weight b:bias"

    def setup(self) -> None:
        self.plain = FC({"axis": self.axis}, 3, 1)

    def infer(self, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        shape = matrix_shape(w.shape, canonical_axis(self.axis_w, w.rank, "axis_w"))
        return self.plain.infer(x, Tensor(shape[::-1], w.dtype), b)

    def run(self, x: Array, w: Array, b: Array) -> Array:
        return self.plain.run(x, as_matrix(w, self.axis_w).T, b)

    def gradient(self, g: Backward) -> Gradients:
        x, w, b = g.inputs
        dw, db, dx = g.FCTransposedGradient([x, w, g.grad()], 3, **g.args)
        return [dx, dw, g.ResizeLike([db, b])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, k, m = draw.shape(3)
        yield case(draw.floats(k, k), draw.floats(k, k), draw.floats(k))
        yield case(draw.floats(2, n, k), draw.floats(k, m), draw.floats(m), axis=2)
        yield case(draw.floats(n, k, 2), draw.floats(k, 2, m), draw.floats(m), axis_w=2)


@register_op
class FCTransposedGradient(_FullyConnected):
    """The gradients of FCTransposed."""

    inputs = "X W dY"
    outputs = "dW db dX?"

    def setup(self) -> None:
        self.plain = FCGradient({"axis": self.axis}, 3, self.n_outputs, (False, *self.wanted[1:]))

    def infer(self, x: Tensor, w: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
        return w, Tensor((count(w.shape[self.axis_w :]),), require_float(x, w, dy)), x

    def run(self, x: Array, w: Array, dy: Array) -> tuple[Any, ...]:
        rows, weights = as_matrix(x, self.axis), as_matrix(w, self.axis_w)
        dy = dy.reshape(len(rows), weights.shape[1])
        dw = product(rows.T, dy).reshape(w.shape) if self.wanted[0] else None
        return dw, *self.plain.run(x, weights.T, dy)[1:]

    def gradient(self, g: Backward) -> Gradients:
        x, w, dy = g.inputs
        for_x, for_w = g.FCTransposedGradient([x, g.grad(0), dy], 3, **g.args)[2], None
        for_dy = g.FCTransposed([x, g.grad(0), g.grad(1)], **g.args)
        if any(g.grads[2:]):
            for_w = g.FCTransposedGradient([g.grad(2), w, dy], 2, **g.args)[0]
            through_x = g.FCTransposed([g.grad(2), w, g.filled(g.outputs[1], 0)], **g.args)
            for_dy = g.Add([for_dy, through_x])
        return [for_x, for_w, for_dy]


@register_op
class MatMul(Operator):
    """The product of two matrices, each flattened at its axis and transposed if asked.

    The gradient operators that Caffe2 writes have a third input, whose shape the product takes.
    """

    inputs = "A B like?"
    axis_a: int = 1
    axis_b: int = 1
    trans_a: bool = False
    trans_b: bool = False

    def infer(self, a: Tensor, b: Tensor, *like: Tensor) -> Tensor:
        left = matrix_shape(a.shape, canonical_axis(self.axis_a, a.rank, "axis_a"))
        right = matrix_shape(b.shape, canonical_axis(self.axis_b, b.rank, "axis_b"))
        rows, inner_a = left[::-1] if self.trans_a else left
        inner_b, columns = right[::-1] if self.trans_b else right
        same_dim("the inner sizes of A and B", inner_a, inner_b)
        shape = like[0].shape if like else (rows, columns)
        same_dim("the sizes of the product and of `like`", count((rows, columns)), count(shape))
        return Tensor(shape, require_float(a, b))

    def _matrices(self, a: Array, b: Array) -> tuple[Array, Array]:
        a, b = as_matrix(a, self.axis_a), as_matrix(b, self.axis_b)
        return a.T if self.trans_a else a, b.T if self.trans_b else b

    def run(self, a: Array, b: Array, *like: Array) -> Array:
        result = product(*self._matrices(a, b))
        return result.reshape(like[0].shape) if like else result

    def records(self, *inputs: TensorType) -> bool:
        return len(inputs) == 2

    def record(self, tape: "kernels.Tape", a: Array, b: Array) -> Any:
        return tape.product(*self._matrices(a, b))

    def gradient(self, g: Backward) -> Gradients:
        require(self.n_inputs == 2, "has no gradient when it has a third input")
        a, b = ((g.inputs[0], self.axis_a), (g.inputs[1], self.axis_b))

        def multiply(left: Any, right: Any, trans_a: bool, trans_b: bool) -> Any:
            flags = {"trans_a": trans_a, "trans_b": trans_b}
            return g.MatMul([left[0], right[0]], axis_a=left[1], axis_b=right[1], **flags)

        grads = _product_gradients(multiply, a, b, (g.grad(), 1), self.trans_a, self.trans_b)
        return [
            grad if len(g.type_of(blob).shape or ()) == 2 else g.ResizeLike([grad, blob])
            for grad, blob in zip(grads, g.inputs)
        ]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, k, m = draw.shape(3)
        yield case(draw.floats(n, k), draw.floats(k, m))
        yield case(draw.floats(k, k), draw.floats(k, k), trans_b=1)
        yield case(draw.floats(k, n), draw.floats(k, m), trans_a=1)
        yield case(draw.floats(k, n), draw.floats(m, k), trans_a=1, trans_b=1)
        yield case(draw.floats(2, n, k), draw.floats(k, m, 2), axis_a=2, caffe2="values")


def _product_gradients(
    multiply: Any, a: Any, b: Any, dy: Any, trans_a: bool, trans_b: bool
) -> list[str]:
    """The gradients of op(A)·op(B), given `multiply(left, right, trans_left, trans_right)`."""
    return [
        multiply(b, dy, trans_b, True) if trans_a else multiply(dy, b, False, not trans_b),
        multiply(dy, a, True, trans_a) if trans_b else multiply(a, dy, not trans_a, False),
    ]


@register_op
class BatchMatMul(Operator):
    """Matrix products over leading batch axes, which broadcast if `broadcast` is set."""

    inputs = "A B"
    trans_a: bool = False
    trans_b: bool = False
    broadcast: bool = False

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        require(a.rank and b.rank, "A and B must have at least one axis")
        left = (*a.shape[:-2], *a.shape[:-3:-1]) if self.trans_a else a.shape
        right = (*b.shape[:-2], *b.shape[:-3:-1]) if self.trans_b else b.shape
        same_dim("the inner sizes of A and B", left[-1], right[-2 if b.rank > 1 else 0])
        batch = broadcast(left[:-2], right[:-2])
        if not self.broadcast and min(a.rank, b.rank) > 1:
            fits = a.rank == b.rank and all(
                None in pair or pair[0] == pair[1] for pair in zip(left[:-2], right[:-2])
            )
            require(fits, "the batch axes of A and B differ; pass broadcast=1")
        shape = (*batch, *left[-2:-1], *(right[-1:] if b.rank > 1 else ()))
        return Tensor(shape or (1,), require_float(a, b))

    def run(self, a: Array, b: Array) -> Array:
        a = a.swapaxes(-1, -2) if self.trans_a and a.ndim > 1 else a
        b = b.swapaxes(-1, -2) if self.trans_b and b.ndim > 1 else b
        return np.atleast_1d(product(a, b))

    def gradient(self, g: Backward) -> Gradients:
        (a, b), dy = g.inputs, g.grad()
        vector_a, vector_b = (len(g.type_of(blob).shape or ()) == 1 for blob in g.inputs)
        if vector_a and vector_b:
            return [g.Mul([b, dy]), g.Mul([a, dy])]
        rank = len(g.type_of(g.outputs[0]).shape or ())
        if vector_a:
            a, dy = g.ExpandDims([a], dims=(0,)), g.ExpandDims([dy], dims=(rank - 1,))
        if vector_b:
            b, dy = g.ExpandDims([b], dims=(1,)), g.ExpandDims([dy], dims=(rank,))
        spread = self.broadcast or vector_a or vector_b

        def multiply(left: str, right: str, trans_a: bool, trans_b: bool) -> Any:
            return g.BatchMatMul([left, right], trans_a=trans_a, trans_b=trans_b, broadcast=spread)

        trans_a, trans_b = self.trans_a and not vector_a, self.trans_b and not vector_b
        grads = _product_gradients(multiply, a, b, dy, trans_a, trans_b)
        if spread:  # AddGradient sums over the axes that were broadcast.
            grads = [g.AddGradient([d, x, d], 2)[0] for d, x in zip(grads, (a, b))]
        if vector_a or vector_b:
            grads = [g.ResizeLike([d, x]) for d, x in zip(grads, g.inputs)]
        return grads

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        c, n, k, m = draw.shape(4)
        yield case(draw.floats(c, n, k), draw.floats(c, k, m))
        yield case(draw.floats(2, c, k, k), draw.floats(2, c, k, k), trans_b=1)
        yield case(draw.floats(c, k, n), draw.floats(c, k, m), trans_a=1)
        yield case(draw.floats(c, k, n), draw.floats(c, m, k), trans_a=1, trans_b=1)
        yield case(draw.floats(2, c, n, k), draw.floats(k, m), broadcast=1)
        yield case(draw.floats(2, 1, n, k), draw.floats(c, m, k), broadcast=1, trans_b=1)
        yield case(draw.floats(k), draw.floats(c, k, m), broadcast=1, caffe2="values")
        yield case(draw.floats(c, n, k), draw.floats(k), broadcast=1, caffe2="values")
        yield case(draw.floats(k), draw.floats(k), broadcast=1, caffe2="values")
