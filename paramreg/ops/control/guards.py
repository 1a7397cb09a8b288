"""Operators that stop a run, at a bad value or early, and one that only marks a blob as spent."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import Halt
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require, require_float, require_integer


def _require_all(good: Any, x: Array, problem: str) -> None:
    if not good.all():
        place = int(np.argmin(good))
        raise ParamregError(f"element {place} is {x.flat[place]}{problem}")


class _Check(Operator):
    outputs = ""
    has_effects = checks_values = stops_gradient = True


@register_op
class EnforceFinite(_Check):
    """Stops the run if X holds NaN or infinity."""

    def infer(self, x: Tensor) -> tuple[()]:
        require_float(x)
        return ()

    def run(self, x: Array) -> tuple[()]:
        _require_all(np.isfinite(x), x, ", not a finite number")
        return ()


@register_op
class Assert(_Check):
    """Stops the run, with `error_msg`, if any element of X is false or zero."""

    error_msg: str = ""

    def infer(self, x: Tensor) -> tuple[()]:
        require(x.dtype.kind in "biu", f"needs booleans or integers, not {x.dtype}")
        return ()

    def run(self, x: Array) -> tuple[()]:
        _require_all(x != 0, x, self.error_msg and f": {self.error_msg}")
        return ()


@register_op
class NanCheck(Operator):
    """X itself, but the run stops if it or its gradient holds NaN or infinity."""

    inputs = "X others*"
    has_effects = checks_values = True

    def infer(self, x: Tensor, *others: Tensor) -> Tensor:
        return Tensor(x.shape, require_float(x))

    def run(self, x: Array, *others: Array) -> Array:
        _require_all(np.isfinite(x), x, ", not a finite number")
        return x

    def gradient(self, g: Backward) -> Gradients:
        return [g.NanCheck([g.grad()]), *[None] * (self.n_inputs - 1)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))


@register_op
class HaltUnlessMultiple(Operator):
    """Skips the rest of the net unless the counter is a multiple of `period`."""

    inputs = "counter"
    outputs = ""
    has_effects = stops_gradient = True
    in_caffe2 = False
    period: int

    def setup(self) -> None:
        require(self.period > 0, f"period={self.period} must be positive")

    def infer(self, counter: Tensor) -> tuple[()]:
        require_integer(counter, "the counter")
        return ()

    def run(self, counter: Array) -> tuple[()]:
        if counter.item() % self.period:
            raise Halt
        return ()


@register_op
class Free(Operator):
    """Its inputs, unchanged. Caffe2 releases their memory here; a plan does that by itself."""

    inputs = "X+"
    outputs = "Y+"
    stops_gradient = True

    def setup(self) -> None:
        require(self.n_inputs == self.n_outputs, "needs one output for each input")

    def infer(self, *inputs: Tensor) -> list[Tensor]:
        return list(inputs)

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        return inputs
