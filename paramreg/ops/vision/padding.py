"""Padding images."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array, Dim
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require, require_float, require_rank
from paramreg.ops.vision.geometry import Padded


class _Pad(Padded):
    mode: Literal["constant", "reflect", "edge"] = "constant"
    value: float = 0.0
    legacy_pad: Literal[0] = 0

    def setup(self) -> None:
        super().setup()
        pads = self.pads or (0, 0, 0, 0)
        if len(pads) != 4:
            raise ParamregError(f"pads must list top, left, bottom and right, not {pads}")
        self.margins = (pads[0::2], pads[1::2])

    def grown(self, x: Tensor, sign: int) -> Tensor:
        """The type of `x` with the margins added or taken away."""
        require_rank(x, "the image", 4)
        batch, channels, sizes = self.split(x.shape)
        changed: list[Dim] = []
        for size, margin in zip(sizes, self.margins):
            changed.append(None if size is None else size + sign * sum(margin))
            if size is not None:
                inner = min(size, size + sign * sum(margin))
                least = {"constant": 0, "edge": 1, "reflect": max(margin) + 1}[self.mode]
                require(
                    inner >= least,
                    f"{self.mode} padding by {margin} needs a size of {least} or more, not {inner}",
                )
        return Tensor(self.join(batch, channels, changed), x.dtype)

    def borders(self, y: Array) -> Iterator[tuple[Array, Array]]:
        """Each margin of the padded NCHW array `y`, with the part of `y` that it repeats."""
        for position, (head, tail) in enumerate(self.margins, 2):
            lines = y.swapaxes(0, position)
            for side, width in ((lines, head), (lines[::-1], tail)):
                source = (
                    side[2 * width : width : -1] if self.mode == "reflect" else side[width:][:1]
                )
                yield side[:width], source

    def interior(self, y: Array) -> Array:
        """The padded NCHW array `y` without its margins."""
        (top, bottom), (left, right) = self.margins
        return y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right]


@register_op
class PadImage(_Pad):
    """Pads height and width with `value`, with a reflection, or with the edge."""

    def infer(self, x: Tensor) -> Tensor:
        return self.grown(x, 1)

    def run(self, x: Array) -> Array:
        x = self.channels_first(x)
        sizes = [size + sum(margin) for size, margin in zip(x.shape[2:], self.margins)]
        y = np.empty_like(x, shape=(*x.shape[:2], *sizes))
        self.interior(y)[...] = x
        for margin, source in self.borders(y):
            margin[...] = self.value if self.mode == "constant" else source
        return self.in_order(y)

    def gradient(self, g: Backward) -> Gradients:
        return [g.PadImageGradient([g.grad()], **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for order in ("NCHW", "NHWC"):
            for mode in ("constant", "reflect", "edge"):
                x = draw.floats(2, *(draw.dim(3, 5) for _ in range(3)))
                pads = [draw.dim(0, 2) for _ in range(4)]
                yield case(x, pads=pads, mode=mode, value=1.5, order=order)
        yield case(draw.floats(*draw.shape(4)), pad=1)
        yield case(draw.floats(*draw.shape(4)), pad_t=0, pad_l=5, pad_b=1, pad_r=2, mode="edge")


@register_op
class PadImageGradient(_Pad):
    """The gradient of PadImage."""

    inputs = "dY"
    outputs = "dX"

    def infer(self, dy: Tensor) -> Tensor:
        require_float(dy)
        return self.grown(dy, -1)

    def run(self, dy: Array) -> Array:
        dy = self.channels_first(dy)
        if self.mode != "constant":
            dy = dy.copy("K")
            for margin, source in self.borders(dy):
                source += margin if self.mode == "reflect" else margin.sum(0)
        return self.in_order(self.interior(dy))

    def gradient(self, g: Backward) -> Gradients:
        return [g.PadImage([g.grad()], **{**g.args, "value": 0.0})]
