"""Reductions and ranking."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from paramreg.formats.translation import REDUCTIONS
from paramreg.ops.arguments import Ints
from paramreg.ops.math.broadcasting import placed
from paramreg.torch.source import Node, Numbers, formulas, translates
from paramreg.torch.translators.layout import trailed, widened

formulas(
    {
        "ArgMax": "{0}.argmax({op.axis}, {op.keepdims})",
        "ArgMin": "{0}.argmin({op.axis}, {op.keepdims})",
    }
)
_STATISTICS = {
    name: "squares" if statistic == "SumSquare" else statistic.lower()
    for statistic, names in REDUCTIONS.items()
    for name in names.split()
}
#: More axes than a tensor has.
_ANY_RANK = 64


def _axes(node: Node) -> Ints | None:
    """The reduced axes, counted from the nearer end so that they suit every rank; None for all."""
    axes = sorted(node.op.reduced_axes(_ANY_RANK))
    if len(axes) == _ANY_RANK:
        return None
    return tuple([axis if 2 * axis < _ANY_RANK else axis - _ANY_RANK for axis in axes])


@translates(
    " ".join(_STATISTICS),
    statistic=lambda node: _STATISTICS[node.source.type],
    axes=_axes,
    keep=lambda node: node.op.keeps_axes(),
)
def reduce(
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    statistic: str,
    axes: Ints | None = None,
    averages: bool = False,
    keep: bool = False,
) -> Tensor:
    """With `lengths`, only so many entries along the one axis count. The mean of nothing is 0."""
    dims = list(range(x.ndim)) if axes is None else sorted({axis % x.ndim for axis in axes})
    dtype, size = x.dtype, max(math.prod([x.shape[dim] for dim in dims]), 1)
    if not dims:  # To PyTorch, no axes would mean all.
        x, dims, keep = x[None], [0], False
    if lengths is not None:
        (dim,) = dims
        lengths = lengths.reshape((*x.shape[:dim], *x.shape[dim + 1 :]))
        positions = trailed(torch.arange(x.shape[dim], device=x.device), x.ndim - dim)
        x = x.where(
            positions < lengths.unsqueeze(dim), x.narrow(dim, 0, 1) if statistic == "max" else 0
        )
    if statistic in ("max", "min"):
        return x.amax(dims, keep) if statistic == "max" else x.amin(dims, keep)
    x = widened(x)
    if statistic == "l2":
        y: Tensor = torch.linalg.vector_norm(x, 2, dims, keep)
    else:
        terms = x.abs() if statistic == "l1" else x * x if statistic == "squares" else x
        y = terms.sum(dims, keep)
    if averages:
        y = y / (size if lengths is None else lengths.clamp(min=1))
    return y.to(dtype)


@translates("SumReduceLike")
def sum_like(a: Tensor, b: Tensor, *, axis: int = -1) -> Tensor:
    return a.sum_to_size(placed(tuple(b.shape), a.ndim, axis)).reshape_as(b).to(a.dtype)


@translates("LpNorm")
def lp_norm(x: Tensor, *, p: int, average: bool = False) -> Tensor:
    return reduce(x, statistic="l1" if p == 1 else "squares", averages=average)[None]


@translates("TopK", slice(None))
def top_k(
    x: Tensor, given: Numbers | None = None, *, k: int = -1, axis: int = -1, n_outputs: int = 2
) -> Sequence[Tensor]:
    """Among equals the first wins. Where k exceeds the axis, values of 0 at position -1 follow."""
    k = given[0] if given else k
    values, positions = x.movedim(axis, -1).sort(descending=True, stable=True)
    results = [values, positions]
    if n_outputs > 2:
        offsets = torch.arange(x.numel(), device=x.device).reshape_as(x)
        results.append(offsets.movedim(axis, -1).gather(-1, positions))
    margin = (0, k - x.shape[axis])
    results = [F.pad(y, margin, value=n).movedim(-1, axis) for y, n in zip(results, (0, -1, -1))]
    return [*results[:2], *[y.flatten() for y in results[2:]]]
