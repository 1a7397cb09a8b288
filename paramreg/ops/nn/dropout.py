"""Dropout."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import BOOL, FLOAT32
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType, Op
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import Context
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.fills.random_blocks import FRACTION, fractions
from paramreg.ops.shapes import Tensor, require_float


class _Dropout(Operator):
    ratio: float = 0.5
    is_test: bool = False

    def setup(self) -> None:
        if not 0 <= self.ratio < 1:
            raise ParamregError(f"ratio must be at least 0 and below 1, not {self.ratio}")
        self.args["is_test"] = self.is_test  # Caffe2 refuses a node without it.

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return dtypes[0], BOOL

    def masked(self, x: Array, mask: Array) -> Any:
        y = np.multiply(x, mask, out=np.empty_like(x))
        y *= 1 / (1 - self.ratio)
        return y

    def masked_gradient(self, g: Backward, masks: Sequence[str]) -> str:
        if self.is_test:
            return g.grad()
        if not masks:
            raise ParamregError("needs its mask for a gradient, unless is_test=1")
        return str(g.DropoutGrad([g.grad(), *masks], **g.args))


@register_op
class Dropout(_Dropout):
    """Zeroes each element with probability `ratio` and scales up the rest, unless `is_test`."""

    outputs = "Y mask:computed~"
    takes_context = is_random = True

    def for_testing(self, op: Op) -> Op:
        return op._replace(args={**op.args, "is_test": True})

    def infer(self, x: Tensor) -> tuple[Tensor, ...]:
        require_float(x)
        return x, Tensor(x.shape, BOOL)

    def run(self, context: Context, x: Array) -> tuple[Any, ...]:
        if self.is_test:
            return x, np.ones(x.shape, BOOL) if any(self.wanted[1:]) else None
        drawn = fractions(context.generator(), x.size).astype(FLOAT32).reshape(x.shape)
        mask = np.greater_equal(drawn * FRACTION, self.ratio)
        return self.masked(x, mask), mask

    def gradient(self, g: Backward) -> Gradients:
        return [self.masked_gradient(g, g.outputs[1:])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()), is_test=1)
        yield case(draw.floats(*draw.shape()), ratio=0)
        yield case(draw.floats(*draw.shape()), caffe2="nothing")
        yield case(draw.floats(*draw.shape()), ratio=0.2, caffe2="nothing")


@register_op
class DropoutGrad(_Dropout):
    """The gradient of Dropout."""

    inputs = "dY mask?"
    outputs = "dX"

    def setup(self) -> None:
        super().setup()
        if self.n_inputs < 2 and not self.is_test:
            raise ParamregError("needs the mask, unless is_test=1")

    def run(self, dy: Array, *mask: Array) -> Any:
        return dy if self.is_test else self.masked(dy, *mask)

    def gradient(self, g: Backward) -> Gradients:
        return [self.masked_gradient(g, g.inputs[1:]), None]
