"""Where the windows of convolution and pooling lie, from Caffe2's many ways to say so."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, TypeVar

import numpy as np

from paramreg.errors import ParamregError, ShapeError
from paramreg.graph import Array, Dim, Shape
from paramreg.ops.arguments import Ints
from paramreg.ops.base import Operator, define
from paramreg.ops.shapes import Tensor, require

#: The values of `legacy_pad`.
EXPLICIT, VALID, SAME, ROUND_UP = range(4)

_T = TypeVar("_T")


class Axis(NamedTuple):
    """How a window slides along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    #: The padding before and after the input. Under SAME, `head` is negative, and crops, if
    #: the stride exceeds the kernel by enough.
    head: int
    tail: int

    @property
    def span(self) -> int:
        """The length of input that one window covers."""
        return self.dilation * (self.kernel - 1) + 1

    def steps(self, size: int) -> int:
        """How many windows fit an input of this size."""
        return (size + self.head + self.tail - self.span) // self.stride + 1

    def same(self, size: int) -> "Axis":
        """The axis padded as SAME does, so that a window starts at every stride of the input."""
        total = (size - 1) // self.stride * self.stride + self.span - size
        head = max(total, 0) // 2 - max(-total, 0) // 2
        return self._replace(head=head, tail=max(total - head, 0))

    def rounded_up(self) -> "Axis":
        """The axis with a tail that gives an input of any size as many windows as ROUND_UP does."""
        # A tail that is longer by stride - 1 rounds up. With a head, Caffe2 then drops one window
        # if it starts after the input, which a tail shorter than the window never allows.
        tail = self.head + self.stride - 1
        if self.head:
            tail = max(min(tail, self.span - 1), tail - self.stride)
        return self._replace(tail=tail)


class Spatial(Operator):
    """An operator on a batch of channels, each with some spatial axes."""

    order: Literal["NCHW", "NHWC"] = "NCHW"

    def split(self, shape: Sequence[_T]) -> tuple[_T, _T, tuple[_T, ...]]:
        """The batch size, the channels and the spatial sizes."""
        if self.order == "NCHW":
            return shape[0], shape[1], tuple(shape[2:])
        return shape[0], shape[-1], tuple(shape[1:-1])

    def join(self, batch: _T, channels: _T, sizes: Sequence[_T]) -> tuple[_T, ...]:
        """The inverse of `split`."""
        return (batch, channels, *sizes) if self.order == "NCHW" else (batch, *sizes, channels)

    def channels_first(self, x: Array) -> Array:
        """A view of `x` in the order NCHW."""
        return x if self.order == "NCHW" else np.moveaxis(x, -1, 1)

    def in_order(self, x: Array) -> Array:
        """The inverse of `channels_first`."""
        return x if self.order == "NCHW" else np.moveaxis(x, 1, -1)


class Padded(Spatial):
    """An operator with padding. `pads` lists every axis's head, then every axis's tail."""

    pad: int | None = None
    pad_t: int | None = None
    pad_l: int | None = None
    pad_b: int | None = None
    pad_r: int | None = None
    pads: Ints = ()

    def setup(self) -> None:
        self.pads = self.spelled("pad", "tlbr", default=0)

    def spelled(self, name: str, sides: str, default: int | None) -> Ints:
        """One setting, given as a list (`strides`), a number (`stride`) or by side (`stride_h`).

        It is empty if not given. It must be positive, unless its default is zero.
        """
        listed, single = getattr(self, f"{name}s"), getattr(self, name)
        parts = {f"{name}_{side}": getattr(self, f"{name}_{side}") for side in sides}
        given = tuple(value for value in parts.values() if value is not None)
        values: Ints = listed or (() if single is None else (single,) * len(sides))
        if not values and len(given) == len(sides):
            values = given
        elif not values and set(given) - {default}:  # Caffe2 would ignore them in silence.
            raise ParamregError(f"needs all of {', '.join(parts)}, or none")
        least = 0 if default == 0 else 1
        if min(values, default=least) < least:
            raise ParamregError(f"every {name} must be at least {least}, but they are {values}")
        return values


class Strided(Padded):
    """An operator with a window that moves in strides."""

    #: The number of spatial axes, where the operator's name tells it.
    spatial_rank: ClassVar[int | None] = None

    kernel: int | None = None
    kernel_h: int | None = None
    kernel_w: int | None = None
    kernels: Ints = ()
    stride: int | None = None
    stride_h: int | None = None
    stride_w: int | None = None
    strides: Ints = ()
    legacy_pad: Literal[0, 1, 2, 3] = 0

    def setup(self) -> None:
        super().setup()
        self.kernels = self.spelled("kernel", "hw", default=None)
        self.strides = self.spelled("stride", "hw", default=1)
        if self.legacy_pad in (VALID, SAME) and any(self.pads):
            raise ParamregError(f"legacy_pad={self.legacy_pad} sets the pads, so give none")

    def settings(self) -> dict[str, tuple[Ints, int]]:
        """Each list of settings, and how many entries it has per spatial axis."""
        return {"kernels": (self.kernels, 1), "strides": (self.strides, 1), "pads": (self.pads, 2)}

    def check_rank(self, x: Tensor) -> None:
        """Demand that X and all settings agree on the number of spatial axes."""
        rank = x.rank - 2
        require(rank > 0, f"X must have batch, channel and spatial axes, but has {x.rank} in all")
        require(
            self.spatial_rank in (None, rank),
            f"X must have {self.spatial_rank} spatial axes, not {rank}",
        )
        for name, (values, each) in self.settings().items():
            require(
                len(values) in (0, each * rank),
                f"{name} must list {each * rank} for X's {rank} spatial axes, not {values}",
            )

    def stated_axis(self, i: int, kernel: int, dilation: int = 1) -> Axis:
        """Spatial axis `i`, with the pads that the arguments state."""
        head, tail = self.pads[i :: len(self.pads) // 2] if self.pads else (0, 0)
        return Axis(kernel, self.strides[i] if self.strides else 1, dilation, head, tail)

    def axis(self, i: int, size: Dim, kernel: int) -> Axis:
        """Spatial axis `i`, for an input of this size."""
        return self.stated_axis(i, kernel)

    def axes(self, x_shape: Shape, w_shape: Shape | None = None) -> tuple[Axis, ...]:
        """Every spatial axis's kernel, stride, dilation and explicit pads.

        Dimensions may be free, unless the answer depends on them.
        """
        sizes = self.split(x_shape)[2]
        kernels = self.kernels if w_shape is None else self.kernels or self.split(w_shape)[2]
        return tuple(
            self.axis(i, size, _fixed(kernel, "the kernel"))
            for i, (size, kernel) in enumerate(zip(sizes, kernels))
        )


class Sliding(Strided):
    """An operator that gives one output for each place where its window fits the padded input."""

    dilation: int | None = None
    dilation_h: int | None = None
    dilation_w: int | None = None
    dilations: Ints = ()

    def setup(self) -> None:
        super().setup()
        self.dilations = self.spelled("dilation", "hw", default=1)

    def settings(self) -> dict[str, tuple[Ints, int]]:
        return {**super().settings(), "dilations": (self.dilations, 1)}

    def axis(self, i: int, size: Dim, kernel: int) -> Axis:
        axis = self.stated_axis(i, kernel, self.dilations[i] if self.dilations else 1)
        if self.legacy_pad in (EXPLICIT, VALID):
            return axis
        size = _fixed(size, f"the padding of legacy_pad={self.legacy_pad}")
        if self.legacy_pad == SAME:
            return axis.same(size)
        last = (axis.rounded_up().steps(size) - 1) * axis.stride
        return axis._replace(tail=max(max(last, -1) + axis.span - size - axis.head, 0))

    def output_size(self, i: int, size: Dim, kernel: Dim) -> Dim:
        """The output's size along spatial axis `i`."""
        if size is None or kernel is None:
            return None
        axis = self.axis(i, size, kernel)
        require(
            axis.steps(size) > 0,
            f"the window spans {axis.span}, more than the {size + axis.head + axis.tail} "
            f"of X's spatial axis {i} with its padding",
        )
        return axis.steps(size)


def _fixed(size: Dim, what: str) -> int:
    if size is None:
        raise ShapeError(f"{what} depends on a dimension that is free")
    return size


def register_ranks(forward: type[Strided], backward: type[Strided]) -> None:
    """Register the variants for one rank, such as Conv2D and Conv2DGradient."""
    for rank in (1, 2, 3):
        name = f"{forward.__name__}{rank}D"
        for base, alias in ((forward, name), (backward, f"{name}Gradient")):
            define(alias, f"{base.__name__} in {rank}-D.", base, spatial_rank=rank)
