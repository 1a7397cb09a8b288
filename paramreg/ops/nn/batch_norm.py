"""Batch normalization."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array, Op
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, Peer, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.nn.affine import affine_gradients
from paramreg.ops.nn.standardize import (
    PerChannel,
    center,
    refuse_gradient_of_statistics,
    sample_size,
    sum_over,
    widened,
)
from paramreg.ops.shapes import Tensor


class _BatchNorm(PerChannel):
    is_test: bool = False
    epsilon: float = 1e-5
    num_batches: int = 1

    def setup(self) -> None:
        if self.num_batches != 1:
            raise ParamregError(f"supports only num_batches=1, not {self.num_batches}")
        if not self.epsilon > 0:
            raise ParamregError(f"epsilon must be positive, not {self.epsilon}")
        self.args["is_test"] = self.is_test  # Caffe2 refuses a node without it.


@register_op
class SpatialBN(_BatchNorm):
    """Standardizes each channel, then scales and shifts it.

    In training it uses the batch's statistics, and moves the running mean and the running
    (unbiased) variance towards them by 1 − `momentum`. With `is_test` it uses the running ones.
    """

    inputs = "X scale:weight bias:bias mean:computed var:computed"
    outputs = "Y mean:computed~ var:computed~ saved_mean:computed~ saved_inv_std:computed~"
    momentum: float = 0.9

    def complete_outputs(self, inputs: Sequence[str], named: Sequence[str]) -> list[str | None]:
        needed = [None] if self.is_test else [None, *inputs[3:], None, None]
        return [*named, *needed[len(named) :]]

    def for_testing(self, op: Op) -> Op:
        return op._replace(outputs=op.outputs[:1], args={**op.args, "is_test": True})

    def infer(
        self, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor
    ) -> tuple[Tensor, ...]:
        self._require_outputs()
        y, vector = self.fit(x, scale=scale, bias=bias, mean=mean, var=var)
        return y, vector, vector, vector, vector

    def _require_outputs(self) -> None:
        if not self.is_test and self.n_outputs != 5:
            raise ParamregError(f"gives 5 outputs unless is_test=1, not {self.n_outputs}")

    @widened
    def run(self, x: Array, scale: Array, bias: Array, mean: Array, var: Array) -> tuple[Any, ...]:
        if not self.is_test:
            return self._train(x, scale, bias, mean, var)
        inv_std = 1 / np.sqrt(var + self.epsilon)
        gain = scale * inv_std
        y = x * self.along_channels(gain, x)
        y += self.along_channels(bias - mean * gain, x)
        return y, mean, var, mean, inv_std

    def _train(
        self, x: Array, scale: Array, bias: Array, mean: Array, var: Array
    ) -> tuple[Any, ...]:
        if not x.size:
            return x, mean, var, np.zeros_like(mean), np.zeros_like(mean)
        axes = self.other_axes(x)
        y, batch_mean, batch_var = center(x, axes)
        batch_mean, batch_var = batch_mean.ravel(), batch_var.ravel()
        inv_std = 1 / np.sqrt(batch_var + self.epsilon)
        y *= self.along_channels(scale * inv_std, x)
        y += self.along_channels(bias, x)
        size, step = sample_size(x, axes), 1 - self.momentum
        mean = self.momentum * mean + step * batch_mean
        var = self.momentum * var + step * size / max(size - 1, 1) * batch_var
        return y, mean, var, batch_mean, inv_std

    def gradient(self, g: Backward) -> Gradients:
        self._require_outputs()
        refuse_gradient_of_statistics(g)
        return [*(self._test_gradients(g) if self.is_test else _train_gradients(g)), None, None]

    def _test_gradients(self, g: Backward) -> Gradients:
        """Caffe2's SpatialBNGradient ignores is_test, so these go through the affine map."""
        _, scale, _, mean, var = g.inputs
        std = g.Sqrt([g.Add([var, g.filled(var, self.epsilon)])])
        dx, dscale, dbias = affine_gradients(g, g.Div([scale, std]), self.order, learnable=True)
        if dscale:
            dscale = g.Div([g.Sub([dscale, g.Mul([mean, dbias])]), std])
        return [dx, dscale, dbias]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        for rank, order in ((2, "NCHW"), (3, "NHWC"), (4, "NCHW"), (4, "NHWC"), (5, "NCHW")):
            x = draw.floats(5, *draw.shape(rank - 1))
            size = x.shape[1 if order == "NCHW" else -1]
            inputs = x, *draw.floats(3, size), draw.positive(size)
            peer: Peer = "all" if rank > 2 else "values"
            yield case(*inputs, order=order, caffe2=peer)
            yield case(*inputs, order=order, momentum=0.6, epsilon=0.1, caffe2=peer)
            yield case(*inputs, order=order, is_test=1, epsilon=0.1)


def _train_gradients(g: Backward) -> Gradients:
    (x, scale), dy, saved = g.inputs[:2], g.grad(), g.outputs[3:]
    if len(g.type_of(x).shape or ()) != 2:
        return list(g.SpatialBNGradient([x, scale, dy, *saved], 3, **g.args))
    # Caffe2 runs SpatialBN on a matrix, but not its gradient.
    x, dy = (g.ExpandDims([blob], dims=(2,)) for blob in (x, dy))
    dx, *others = g.SpatialBNGradient([x, scale, dy, *saved], 3, **{**g.args, "order": "NCHW"})
    return [g.Squeeze([dx], dims=(2,)), *others]


@register_op
class SpatialBNGradient(_BatchNorm):
    """The gradients of SpatialBN. With `is_test`, its last input is the running variance."""

    inputs = "X scale dY mean inv_std"
    outputs = "dX dscale dbias"

    def infer(self, x: Tensor, scale: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        return x, scale, scale

    @widened
    def run(self, x: Array, scale: Array, dy: Array, mean: Array, spread: Array) -> tuple[Any, ...]:
        axes = self.other_axes(x)
        inv_std = 1 / np.sqrt(spread + self.epsilon) if self.is_test else spread
        centered = x - self.along_channels(mean, x)
        dscale = sum_over(axes, dy, centered).ravel() * inv_std
        dbias = sum_over(axes, dy).ravel()
        gain = self.along_channels(scale * inv_std, x)
        if not self.wanted[0]:
            return None, dscale, dbias
        if self.is_test:
            return dy * gain, dscale, dbias
        dx, size = centered, sample_size(x, axes)
        dx *= self.along_channels(dscale * inv_std / -size, x)
        dx -= self.along_channels(dbias / size, x)
        dx += dy
        dx *= gain
        return dx, dscale, dbias
