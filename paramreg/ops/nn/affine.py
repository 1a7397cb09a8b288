"""A scale and a bias for each channel or feature."""

from collections.abc import Iterator
from typing import Any

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.linear import as_matrix
from paramreg.ops.nn.standardize import PerChannel, sum_over, widened
from paramreg.ops.shapes import Tensor, canonical_axis, count, require_float, require_rank, same_dim


@register_op
class AffineChannel(PerChannel):
    """X·scale + bias per channel. The scale and bias get gradients only if `is_learnable`."""

    inputs = "X scale:weight bias:bias"
    is_learnable: bool = False

    def infer(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return self.fit(x, scale=scale, bias=bias)[0]

    @widened
    def run(self, x: Array, scale: Array, bias: Array) -> Array:
        y: Array = x * self.along_channels(scale, x)
        y += self.along_channels(bias, x)
        return y

    def gradient(self, g: Backward) -> Gradients:
        return affine_gradients(g, g.inputs[1], self.order, learnable=self.is_learnable)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for rank in (2, 3, 4):
            x = draw.floats(*draw.shape(rank))
            yield case(x, *draw.floats(2, x.shape[1]), is_learnable=1)
            yield case(x, *draw.floats(2, x.shape[-1]), is_learnable=1, order="NHWC")


def affine_gradients(g: Backward, scale: str, order: str, *, learnable: bool) -> list[str | None]:
    """The gradients of X·scale + bias per channel, where X is the node's first input."""
    if learnable and any(g.needs[1:3]):
        inputs = [g.grad(), g.inputs[0], scale]
        return list(g.AffineChannelGradient(inputs, 3, order=order, is_learnable=True))
    return [g.AffineChannelGradient([g.grad(), scale], order=order), None, None]


@register_op
class AffineChannelGradient(PerChannel):
    """The gradients of AffineChannel."""

    inputs = "dY X? scale"
    outputs = "dX dscale? dbias?"
    is_learnable: bool = False

    def setup(self) -> None:
        if (self.n_inputs, self.n_outputs) != ((3, 3) if self.is_learnable else (2, 1)):
            raise ParamregError("has 3 inputs and 3 outputs if is_learnable, else 2 and 1")

    def infer(self, dy: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        dx, vector = self.fit(dy, scale=others[-1])
        return dx, vector, vector

    @widened
    def run(self, dy: Array, *others: Array) -> tuple[Any, ...]:
        dx = dy * self.along_channels(others[-1], dy) if self.wanted[0] else None
        if not self.is_learnable:
            return (dx,)
        axes = self.other_axes(dy)
        return dx, sum_over(axes, dy, others[0]).ravel(), sum_over(axes, dy).ravel()


@register_op
class ElementwiseLinear(KeepsDtype):
    """X·w + b, with one w and one b for each feature of X flattened from `axis` on."""

    inputs = "X w:weight b:bias"
    axis: int = 1

    def infer(self, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        features = count(x.shape[canonical_axis(self.axis, x.rank) :])
        require_rank(w, "w", 1)
        require_rank(b, "b", 1)
        same_dim("the features of X and the sizes of w and b", features, *w.shape, *b.shape)
        return Tensor(x.shape, require_float(x, w, b))

    def run(self, x: Array, w: Array, b: Array) -> Array:
        y: Array = x * w.reshape(x.shape[self.axis :])
        y += b.reshape(x.shape[self.axis :])
        return y

    def gradient(self, g: Backward) -> Gradients:
        return list(g.ElementwiseLinearGradient([g.grad(), *g.inputs[:2]], 3, **g.args))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, k, m = draw.shape(3)
        yield case(draw.floats(n, k), *draw.floats(2, k))
        yield case(draw.floats(n, k, m), *draw.floats(2, k * m))
        yield case(draw.floats(n, k, m), *draw.floats(2, m), axis=-1)


@register_op
class ElementwiseLinearGradient(KeepsDtype):
    """The gradients of ElementwiseLinear."""

    inputs = "dY X w"
    outputs = "dX dw db"
    axis: int = 1

    def infer(self, dy: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        return x, w, w

    @widened
    def run(self, dy: Array, x: Array, w: Array) -> tuple[Any, ...]:
        dy = as_matrix(dy, self.axis)
        return (
            (dy * w).reshape(x.shape) if self.wanted[0] else None,
            sum_over((0,), dy, as_matrix(x, self.axis))[0] if self.wanted[1] else None,
            dy.sum(0) if self.wanted[2] else None,
        )
