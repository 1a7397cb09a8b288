"""Standardizing each example by itself: over a layer, a group of channels or one channel."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.arguments import Ints
from paramreg.ops.base import KeepsDtype, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.math.linear import as_matrix
from paramreg.ops.nn.standardize import (
    PerChannel,
    center,
    refuse_gradient_of_statistics,
    standardized_gradient,
    sum_over,
    widened,
)
from paramreg.ops.shapes import (
    Tensor,
    canonical_axis,
    count,
    require,
    require_float,
    same_dim,
    same_shape,
)


def _statistics(g: Backward, kind: str) -> Sequence[str]:
    """The node's second and third outputs, computed again if it did not keep them."""
    refuse_gradient_of_statistics(g)
    outputs: Sequence[str] = g.outputs
    if len(outputs) < 3:
        outputs = g.add(kind, g.inputs, 3, **g.args)
    return outputs[1:]


def _require_epsilon(epsilon: float) -> None:
    if not epsilon >= 0:
        raise ParamregError(f"epsilon must be 0 or more, not {epsilon}")


@register_op
class LayerNorm(KeepsDtype):
    """Standardizes X over the axes from `axis` on; `elementwise_affine` adds a scale and a bias."""

    inputs = "X scale:weight? bias:bias?"
    outputs = "Y mean:computed~ std:computed~"
    axis: int = 1
    epsilon: float = 1e-5
    elementwise_affine: bool = False

    def setup(self) -> None:
        _require_epsilon(self.epsilon)
        if self.n_inputs != (3 if self.elementwise_affine else 1):
            raise ParamregError("takes X alone, or X, scale and bias with elementwise_affine=1")

    def infer(self, x: Tensor, *affine: Tensor) -> tuple[Tensor, ...]:
        axis, dtype = canonical_axis(self.axis, x.rank), require_float(x, *affine)
        if affine:
            size = count(same_shape(*[parameter.shape for parameter in affine]))
            same_dim("the features of X and the size of scale", count(x.shape[axis:]), size)
        statistic = Tensor((*x.shape[:axis], 1), dtype)
        return x, statistic, statistic

    @widened
    def run(self, x: Array, *affine: Array) -> tuple[Any, ...]:
        y, mean, var = center(as_matrix(x, self.axis), (1,))
        std = np.sqrt(var + self.epsilon)
        y *= 1 / std
        if affine:
            y *= affine[0].ravel()
            y += affine[1].ravel()
        shape = (*x.shape[: self.axis], 1)
        return y.reshape(x.shape), mean.reshape(shape), std.reshape(shape)

    def gradient(self, g: Backward) -> Gradients:
        inputs = [g.grad(), g.outputs[0], *_statistics(g, "LayerNorm"), *g.inputs[:2]]
        grads = g.LayerNormGradient(inputs, self.n_inputs, **g.args)
        return list(grads) if self.elementwise_affine else [grads]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, k, m = draw.shape(3)
        yield case(draw.floats(n, 5))
        yield case(draw.floats(n, k, m), axis=0, epsilon=0.1)
        yield case(draw.floats(n, k, 5), *draw.floats(2, 5), axis=-1, elementwise_affine=1)
        yield case(draw.floats(n, k, m), *draw.floats(2, k, m), elementwise_affine=1)


@register_op
class LayerNormGradient(KeepsDtype):
    """The gradients of LayerNorm."""

    inputs = "dY Y mean std X scale?"
    outputs = "dX dscale? dbias?"
    axis: int = 1

    def infer(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs[4], *inputs[5:], *inputs[5:]

    @widened
    def run(
        self, dy: Array, _: Array, mean: Array, std: Array, x: Array, scale: Array | None = None
    ) -> tuple[Any, ...]:
        dy, gain = as_matrix(dy, self.axis), 1 / std.reshape(-1, 1)
        standard = as_matrix(x, self.axis) - mean.reshape(-1, 1)
        standard *= gain
        affine = []
        if scale is not None:
            affine = [sum_over((0,), dy, standard), sum_over((0,), dy)]
            affine = [total.reshape(scale.shape) for total in affine]
            dy = dy * scale.ravel()
        if not self.wanted[0]:
            return None, *affine
        return standardized_gradient(dy, standard, gain, (1,)).reshape(x.shape), *affine


class _Grouped(PerChannel):
    """Works on views with the axes (example, group, channel in the group, *positions)."""

    epsilon: float = 1e-5

    def setup(self) -> None:
        _require_epsilon(self.epsilon)

    def groups(self, channels: Any) -> Any:
        """How many groups these channels form. By default each is its own."""
        return channels

    def split(self, x: Array) -> Array:
        x = np.moveaxis(x, self.channel_axis(x.ndim), 1)
        groups = self.groups(x.shape[1])
        return x.reshape(len(x), groups, x.shape[1] // (groups or 1), *x.shape[2:])

    def join(self, x: Array) -> Array:
        x = x.reshape(len(x), x.shape[1] * x.shape[2], *x.shape[3:])
        return np.moveaxis(x, 1, self.channel_axis(x.ndim))


def _leading(values: Array, shape: Ints, like: Array) -> Array:
    """`values` in `shape`, followed by axes of size 1 up to the rank of `like`."""
    return values.reshape(shape + (1,) * (like.ndim - len(shape)))


class _GroupedNorm(_Grouped):
    inputs = "X scale:weight bias:bias"
    outputs = "Y mean:computed~ inv_std:computed~"

    def infer(self, x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        y, ((channels,), dtype) = self.fit(x, scale=scale, bias=bias)
        groups = self.groups(channels)
        fits = not channels or channels % groups == 0
        require(fits, f"group={groups} must divide the {channels} channels of X")
        statistic = Tensor((x.shape[0], groups), dtype)
        return y, statistic, statistic

    @widened
    def run(self, x: Array, scale: Array, bias: Array) -> tuple[Any, ...]:
        x = self.split(x)
        y, mean, var = center(x, tuple(range(2, x.ndim)))
        inv_std, per_channel = 1 / np.sqrt(var + self.epsilon), (1, *x.shape[1:3])
        y *= inv_std * _leading(scale, per_channel, x)
        y += _leading(bias, per_channel, x)
        return self.join(y), mean.reshape(x.shape[:2]), inv_std.reshape(x.shape[:2])


class _GroupedGradient(_Grouped):
    outputs = "dX dscale dbias"

    def gradients(self, dy: Array, x: Array, scale: Array, *saved: Array) -> tuple[Any, ...]:
        """`saved` is the mean and the inverse deviation; without both they are computed again."""
        x, dy = self.split(x), self.split(dy)
        within, across = tuple(range(2, x.ndim)), (0, *range(3, x.ndim))
        if len(saved) == 2:
            mean, inv_std = (_leading(statistic, x.shape[:2], x) for statistic in saved)
            standard = x - mean
        else:
            standard, _, var = center(x, within)
            inv_std = 1 / np.sqrt(var + self.epsilon)
        standard *= inv_std
        dscale, dbias = sum_over(across, dy, standard).ravel(), sum_over(across, dy).ravel()
        if not self.wanted[0]:
            return None, dscale, dbias
        dy = dy * _leading(scale, (1, *x.shape[1:3]), x)
        return self.join(standardized_gradient(dy, standard, inv_std, within)), dscale, dbias


class _FixedGroups(_Grouped):
    group: int = 32

    def setup(self) -> None:
        super().setup()
        if self.group < 1:
            raise ParamregError(f"group must be 1 or more, not {self.group}")

    def groups(self, channels: Any) -> int:
        return self.group


@register_op
class GroupNorm(_FixedGroups, _GroupedNorm):
    """Standardizes each of an example's `group` groups of channels, then scales and shifts."""

    def gradient(self, g: Backward) -> Gradients:
        inputs = [g.grad(), *g.inputs, *_statistics(g, "GroupNorm")]
        return list(g.GroupNormGradient(inputs, 3, **g.args))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, h, w = draw.shape(3)
        yield case(draw.floats(n, 64, 3), *draw.floats(2, 64))
        yield case(draw.floats(n, 6, h, w), *draw.floats(2, 6), group=3, epsilon=0.1)
        yield case(draw.floats(n, h, w, 6), *draw.floats(2, 6), group=2, order="NHWC")
        yield case(draw.floats(n, 8), *draw.floats(2, 8), group=2)


@register_op
class GroupNormGradient(_FixedGroups, _GroupedGradient):
    """The gradients of GroupNorm."""

    inputs = "dY X scale bias mean inv_std"

    def infer(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs[1:4]

    @widened
    def run(self, dy: Array, x: Array, scale: Array, _: Array, *saved: Array) -> tuple[Any, ...]:
        return self.gradients(dy, x, scale, *saved)


@register_op
class InstanceNorm(_GroupedNorm):
    """Standardizes each channel of each example, then scales and shifts it."""

    def gradient(self, g: Backward) -> Gradients:
        refuse_gradient_of_statistics(g)
        return list(g.InstanceNormGradient([*g.inputs, g.grad(), *g.outputs[1:]], 3, **g.args))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        n, c, h, w = draw.shape(4)
        yield case(draw.floats(n, c, h, w), *draw.floats(2, c))
        yield case(draw.floats(n, c, 5), *draw.floats(2, c), epsilon=0.1)
        yield case(draw.floats(n, h, w, c), *draw.floats(2, c), order="NHWC")


@register_op
class InstanceNormGradient(_GroupedGradient):
    """The gradients of InstanceNorm."""

    inputs = "X scale bias dY mean? inv_std?"

    def infer(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs[:3]

    @widened
    def run(self, x: Array, scale: Array, _: Array, dy: Array, *saved: Array) -> tuple[Any, ...]:
        return self.gradients(dy, x, scale, *saved)
