"""Convolution and transposed convolution."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array, Dim, DType
from paramreg.ops.arguments import Ints
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require, require_float, require_rank, same_dim, same_shape
from paramreg.ops.vision import patches
from paramreg.ops.vision.geometry import ROUND_UP, Axis, Sliding, Strided, register_ranks


class _Filter(Strided):
    """What both convolutions share with their gradient operators. Methods on arrays take NCHW."""

    #: The name of the forward operator.
    family: ClassVar[str]

    group: int = 1
    no_bias: bool = False
    no_gradient_to_input: bool = False

    def setup(self) -> None:
        super().setup()
        if self.group < 1:
            raise ParamregError(f"group must be at least 1, not {self.group}")

    def output_channels(self, channels: Dim, w_rows: Dim, w_columns: Dim) -> Dim:
        """The channels of Y, from those of X and the two channel axes of W."""
        raise NotImplementedError

    def output_size(self, i: int, size: Dim, kernel: Dim) -> Dim:
        """The size of Y along spatial axis `i`."""
        raise NotImplementedError

    def output(self, x: Tensor, w: Tensor) -> Tensor:
        """The type of Y."""
        self.check_rank(x)
        require_rank(w, "W", x.rank)
        batch, channels, sizes = self.split(x.shape)
        rows, columns, kernels = self.split(w.shape)
        require(0 not in w.shape, "W must not be empty")
        require(
            rows is None or rows % self.group == 0,
            f"group={self.group} must divide the first axis of W, {rows}",
        )
        if self.kernels:
            pairs = zip(self.kernels, kernels)
            kernels = tuple(same_dim("the kernel and the window of W", *pair) for pair in pairs)
        shape = self.join(
            batch,
            self.output_channels(channels, rows, columns),
            [self.output_size(i, *pair) for i, pair in enumerate(zip(sizes, kernels))],
        )
        return Tensor(shape, require_float(x, w))

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [dtypes[0]] * self.n_outputs

    def operand(self, x: Array) -> Array:
        """`x` in the order NCHW, and in a dtype that BLAS has."""
        return self.channels_first(x.astype(np.float32) if x.itemsize < 4 else x)

    def result(self, y: Array, like: Array) -> Array:
        """The inverse of `operand`."""
        return self.in_order(y).astype(like.dtype, copy=False)

    def emit_gradients(
        self, g: Backward, x: str, w: str, dy: str, *, bias: bool, dx: bool
    ) -> list[str]:
        """Add the gradient operator, and return dW, then db and dX if they are asked for."""
        args = {**g.args, "no_bias": not bias}
        outputs = [g.fresh() for _ in range(1 + bias + dx)]
        g.add(f"{self.family}Gradient", [x, w, dy], outputs, **args)
        return outputs


class _Forward(_Filter):
    inputs = "X W:weight b:bias?"

    def stand_in(self, w: Tensor, b: Tensor | None = None) -> Tensor:
        return Tensor((None,) * w.rank, w.dtype)

    def infer(self, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        y = self.output(x, w)
        if b is None:
            return y
        require_rank(b, "b", 1)
        batch, channels, sizes = self.split(y.shape)
        channels = same_dim("the output channels of W and b", channels, b.shape[0])
        return Tensor(self.join(batch, channels, sizes), require_float(x, b))

    def gradient(self, g: Backward) -> Gradients:
        x, w, *b = g.inputs
        needs_dx = g.needs[0] and not self.no_gradient_to_input
        grads = self.emit_gradients(g, x, w, g.grad(), bias=bool(b), dx=needs_dx)
        return [grads[-1] if needs_dx else None, *grads[: 1 + len(b)]]


class _Backward(_Filter):
    inputs = "X W dY"
    outputs = "dW db? dX?"

    def setup(self) -> None:
        super().setup()
        if self.no_bias and self.n_outputs == 3:
            raise ParamregError("gives only dW and dX when no_bias is set")

    def weight_gradient(self, x: Array, dy: Array, axes: Sequence[Axis]) -> Array:
        """dW."""
        raise NotImplementedError

    def input_gradient(self, dy: Array, w: Array, axes: Sequence[Axis], sizes: Ints) -> Array:
        """dX, of the spatial `sizes`."""
        raise NotImplementedError

    def infer(self, x: Tensor, w: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
        channels = self.split(same_shape(self.output(x, w).shape, dy.shape))[1]
        db = Tensor((channels,), require_float(x, dy))
        return (w, x) if self.no_bias else (w, db, x)

    def run(self, x: Array, w: Array, dy: Array) -> tuple[Any, ...]:
        axes = self.axes(x.shape, w.shape)
        dy = patches.arranged(self.operand(dy))
        dw = db = dx = None
        if self.wanted[0]:
            dw = self.result(self.weight_gradient(self.operand(x), dy, axes), x)
        if not self.no_bias and any(self.wanted[1:2]):
            db = patches.channel_sums(dy).astype(x.dtype, copy=False)
        if any(self.wanted[2 - self.no_bias :]):
            sizes = self.split(x.shape)[2]
            dx = self.result(self.input_gradient(dy, self.operand(w), axes, sizes), x)
        return (dw, dx) if self.no_bias else (dw, db, dx)

    def gradient(self, g: Backward) -> Gradients:
        # Each output is linear in dY and in one of X and W, so the same two operators serve again.
        x, w, dy = g.inputs
        grads = dict(zip(("w", "x") if self.no_bias else ("w", "b", "x"), g.grads))
        ddw, ddb, ddx = grads["w"], grads.get("b"), grads.get("x")
        for_x = for_w = None
        terms = []
        if ddw or ddb:
            terms.append(g.add(self.family, [x, g.grad(0), *([ddb] if ddb else [])], **g.args))
        if ddw:
            for_x = self.emit_gradients(g, x, ddw, dy, bias=False, dx=True)[1]
        if ddx:
            for_w = self.emit_gradients(g, ddx, w, dy, bias=False, dx=False)[0]
            terms.append(g.add(self.family, [ddx, w], **g.args))
        return [for_x, for_w, terms[0] if len(terms) == 1 else g.Add(terms)]


class _Direct(Sliding, _Filter):
    family = "Conv"

    def output_channels(self, channels: Dim, w_rows: Dim, w_columns: Dim) -> Dim:
        what = "the channels of X and the input channels of W"
        if self.group > 1:
            what += f" times group={self.group}"
        same_dim(what, channels, w_columns and w_columns * self.group)
        return w_rows


@register_op
class Conv(_Direct, _Forward):
    """Convolution over any number of spatial axes. W is (out, in / group, *kernel) under NCHW."""

    def run(self, x: Array, w: Array, b: Array | None = None) -> Array:
        axes = self.axes(x.shape, w.shape)
        sizes = [axis.steps(size) for axis, size in zip(axes, self.split(x.shape)[2])]
        y = patches.convolve(self.operand(x), self.operand(w), b, axes, self.group, sizes)
        return self.result(y, x)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        def example(window: Ints, group: int = 1, bias: bool = True, **args: Any) -> Case:
            m, c = group * draw.dim(1, 3), draw.dim(1, 3)
            x = draw.floats(draw.choice([1, 2, 8]), c * group, *(draw.dim(5, 7) for _ in window))
            w = draw.floats(m, c, *window)
            if args.get("order") == "NHWC":
                x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1)
            return case(x, w, *[draw.floats(m)] * bias, group=group, **args)

        for order in ("NCHW", "NHWC"):
            for rank in [cls.spatial_rank] if cls.spatial_rank else [1, 2, 3]:
                kernels, strides = ([draw.dim(1, 3) for _ in range(rank)] for _ in range(2))
                yield example(
                    tuple(kernels),
                    group=draw.dim(1, 2),
                    order=order,
                    # Caffe2's dX is wrong for three spatial axes under NHWC.
                    caffe2="values" if (rank, order) == (3, "NHWC") else "all",
                    kernels=kernels,
                    strides=strides,
                    dilations=[draw.dim(1, 2) for _ in range(rank)],
                    pads=[draw.dim(0, 2) for _ in range(2 * rank)],
                )
            if cls.spatial_rank is None:
                yield example((1, 1), group=draw.dim(1, 2), kernel=1, order=order)
                yield example((3, 3), bias=False, kernel=3, stride=2, pad=1, order=order)
                yield example((3, 3), kernel=3, stride=2, legacy_pad=draw.dim(1, 3), order=order)
        if cls.spatial_rank is None:
            yield example((2, 3), kernel_h=2, kernel_w=3, stride_h=2, stride_w=1, dilation=2)
            yield example((2, 2), kernel=2, pad_t=1, pad_l=0, pad_b=2, pad_r=1)
            yield example((2, 2), kernel=2, dilation_h=1, dilation_w=2)
            yield example((1, 1), kernel=1, stride=4, legacy_pad=2)
            yield example((3, 2), caffe2="nothing")
            yield case(draw.floats(2, 3, 5, 4), draw.floats(3, 1, 3, 3), kernel=3, pad=1, group=3)
            yield case(draw.floats(2, 2, 3, 3), draw.floats(2, 2, 3, 3), kernel=3, pad=1)


@register_op
class ConvGradient(_Direct, _Backward):
    """The gradients of Conv. With `no_bias`, the second output is dX."""

    def weight_gradient(self, x: Array, dy: Array, axes: Sequence[Axis]) -> Array:
        return patches.weight_gradient(x, dy, axes, self.group)

    def input_gradient(self, dy: Array, w: Array, axes: Sequence[Axis], sizes: Ints) -> Array:
        return patches.input_gradient(dy, w, axes, self.group, sizes)


register_ranks(Conv, ConvGradient)


class _Transposed(_Filter):
    """Conv with the roles of X and Y exchanged. `adj` lengthens Y at the end of each axis."""

    family = "ConvTranspose"

    adj: int | None = None
    adj_h: int | None = None
    adj_w: int | None = None
    adjs: Ints = ()

    def setup(self) -> None:
        super().setup()
        self.adjs = self.spelled("adj", "hw", default=0)
        if self.legacy_pad == ROUND_UP:
            raise ParamregError("legacy_pad=3 has no meaning for a transposed convolution")

    def settings(self) -> dict[str, tuple[Ints, int]]:
        return {**super().settings(), "adjs": (self.adjs, 1)}

    def output_channels(self, channels: Dim, w_rows: Dim, w_columns: Dim) -> Dim:
        same_dim("the channels of X and the first axis of W", channels, w_rows)
        return w_columns and w_columns * self.group

    def output_size(self, i: int, size: Dim, kernel: Dim) -> Dim:
        return None if size is None or kernel is None else self.grown(i, size, kernel)

    def grown(self, i: int, size: int, kernel: int) -> int:
        """`output_size`, where all is known."""
        axis, adj = self.stated_axis(i, kernel), self.adjs[i] if self.adjs else 0
        require(adj <= axis.stride, f"adj={adj} must not exceed the stride, {axis.stride}")
        grown = (size - 1) * axis.stride + kernel + adj - axis.head - axis.tail
        require(grown > 0, f"the pads {self.pads} leave nothing of spatial axis {i}")
        return grown


@register_op
class ConvTranspose(_Transposed, _Forward):
    """Transposed convolution. W is (in, out / group, *kernel) under NCHW."""

    def run(self, x: Array, w: Array, b: Array | None = None) -> Array:
        axes = self.axes(x.shape, w.shape)
        sizes = [self.grown(i, n, axes[i].kernel) for i, n in enumerate(self.split(x.shape)[2])]
        y = patches.input_gradient(self.operand(x), self.operand(w), axes, self.group, sizes)
        if b is not None:
            y += b.reshape(-1, *[1] * len(axes))
        return self.result(y, x)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        def example(window: Ints, group: int = 1, bias: bool = True, **args: Any) -> Case:
            m, c = draw.dim(1, 3), group * draw.dim(1, 3)
            x = draw.floats(draw.choice([1, 2, 8]), c, *(draw.dim(3, 4) for _ in window))
            w = draw.floats(c, m, *window)
            if args.get("order") == "NHWC":
                x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1)
            return case(x, w, *[draw.floats(m * group)] * bias, group=group, **args)

        for order in ("NCHW", "NHWC"):
            yield example((3, 3), kernel=3, stride=2, pad=1, adj=1, order=order)
            yield example((1, 1), bias=False, kernel=1, order=order)
            yield example((2, 3), 2, kernels=[2, 3], strides=[3, 2], pads=[1, 0, 0, 2], order=order)
        yield example((2, 2), kernel=2, stride=2, adj_h=0, adj_w=1)
        yield example((3, 3), kernel=3, stride=2, legacy_pad=draw.dim(1, 2))
        yield example((1, 1), kernel=1, adjs=[1, 0], caffe2="nothing")
        yield example((3,), strides=[2], adjs=[1], caffe2="nothing")
        yield case(draw.floats(2, 2, 3, 3), draw.floats(2, 2, 3, 3), kernel=3)


@register_op
class ConvTransposeGradient(_Transposed, _Backward):
    """The gradients of ConvTranspose. With `no_bias`, the second output is dX."""

    def weight_gradient(self, x: Array, dy: Array, axes: Sequence[Axis]) -> Array:
        return patches.weight_gradient(dy, x, axes, self.group)

    def input_gradient(self, dy: Array, w: Array, axes: Sequence[Axis], sizes: Ints) -> Array:
        return patches.convolve(dy, w, None, axes, self.group, sizes)
