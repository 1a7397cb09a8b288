"""Ending a run early."""

from paramreg.graph import Array
from paramreg.ops.base import Operator, register_op
from paramreg.ops.context import Halt
from paramreg.ops.shapes import Tensor, require, require_integer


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
