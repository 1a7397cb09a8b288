"""What normalizations and losses share: wide arithmetic, sums over axes and channel layouts."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import numpy as np

from paramreg.arrays import FLOAT32, is_float
from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.arguments import Ints
from paramreg.ops.base import KeepsDtype, Operator
from paramreg.ops.emit import Backward
from paramreg.ops.shapes import Tensor, require, require_float, require_rank, same_dim

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def widened(kernel: _Kernel) -> _Kernel:
    """Make a kernel compute in float32 if its first input has half precision.

    The outputs are then rounded to the dtypes that the shape rule gives.
    """

    @functools.wraps(kernel)
    def run(self: Operator, *inputs: Array) -> Any:
        if inputs[0].itemsize > 2:
            return kernel(self, *inputs)
        kinds = self.infer(*[Tensor(x.shape, x.dtype) for x in inputs])
        results = kernel(self, *[x.astype(FLOAT32) if is_float(x.dtype) else x for x in inputs])
        if isinstance(kinds, Tensor):
            return results.astype(kinds.dtype)
        return tuple(y if y is None else y.astype(kind.dtype) for y, kind in zip(results, kinds))

    return cast(_Kernel, run)


def sum_over(axes: Ints, *factors: Array) -> Array:
    """The product of `factors`, summed over `axes` without being stored. It keeps the rank."""
    every = list(range(factors[0].ndim))
    operands = [operand for factor in factors for operand in (factor, every)]
    total: Array = np.einsum(*operands, [axis for axis in every if axis not in axes])
    return total[tuple([None if axis in axes else slice(None) for axis in every])]


def sample_size(x: Array, axes: Ints) -> int:
    """The divisor of a mean over `axes`. It is at least 1, so the mean of nothing is 0."""
    return math.prod([x.shape[axis] for axis in axes]) or 1


def center(x: Array, axes: Ints) -> tuple[Array, Array, Array]:
    """A new array of `x` less its mean over `axes`, that mean, and the biased variance."""
    size = sample_size(x, axes)
    mean = sum_over(axes, x) / size
    centered = x - mean
    return centered, mean, sum_over(axes, centered, centered) / size


def standardized_gradient(dy: Array, standard: Array, gain: Array, axes: Ints) -> Array:
    """The gradient of x, given that of `standard` = (x − mean) · `gain`, which it overwrites."""
    size = sample_size(dy, axes)
    standard *= sum_over(axes, dy, standard) / -size
    standard -= sum_over(axes, dy) / size
    standard += dy
    standard *= gain
    return standard


def refuse_gradient_of_statistics(g: Backward) -> None:
    """Refuse a loss that depends on any output but the first."""
    if any(g.grads[1:]):
        raise ParamregError("has a gradient through its first output only; stop the others'")


def divisor(g: Backward, blob: str, like: str) -> str:
    """`blob` with ones for its zeros, broadcast to one of the node's inputs or outputs."""
    return str(g.Add([blob, g.Sub([g.filled(like, 1.0), g.Abs([g.Sign([blob])])])]))


class PerChannel(KeepsDtype):
    """An operator on a batch whose channels are its second axis (NCHW) or its last (NHWC)."""

    order: Literal["NCHW", "NHWC"] = "NCHW"

    def channel_axis(self, rank: int) -> int:
        """Where the channels are."""
        return 1 if self.order == "NCHW" else rank - 1

    def other_axes(self, x: Array) -> Ints:
        """Every axis but that of the channels."""
        return (0, *range(2, x.ndim)) if self.order == "NCHW" else tuple(range(x.ndim - 1))

    def along_channels(self, vector: Array, x: Array) -> Array:
        """One value per channel, shaped to broadcast against `x`."""
        after = x.ndim - 1 - self.channel_axis(x.ndim)
        return vector.reshape((vector.size,) + (1,) * after)

    def fit(self, x: Tensor, **vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The types of X and of `vectors`, which hold one value per channel.

        The vectors may be float32 beside an X of half precision.
        """
        require(x.rank >= 2, f"X must have 2 or more axes, not {x.rank}")
        axis = self.channel_axis(x.rank)
        size, dtype = x.shape[axis], require_float(*(vectors.values() or [x]))
        for label, vector in vectors.items():
            require_rank(vector, label, 1)
            what = f"the channels of X ({self.order}) and the size of {label}"
            size = same_dim(what, size, vector.shape[0])
            if not (is_float(x.dtype) and x.dtype.itemsize == 2 and dtype == FLOAT32):
                require_float(x, vector)
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        return Tensor(shape, x.dtype), Tensor((size,), dtype)
