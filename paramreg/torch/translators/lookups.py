"""Lookups, scatters, and sums over segments and bags."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from paramreg.formats.translation import BAGS
from paramreg.torch.source import Node, Numbers, formulas, translates
from paramreg.torch.translators.layout import trailed, widened

formulas({"BatchPermutation": "{0}.index_select(0, {1}.long())"})


def _sparse_grad(node: Node) -> bool:
    return node.inputs[0].is_sparse and not getattr(node.op, "dense_gradient", False)


@translates("Gather BatchGather", wraps=lambda node: node.op.wraps(), sparse_grad=_sparse_grad)
def gather(
    table: Tensor, ids: Tensor, *, axis: int = 0, wraps: bool = True, sparse_grad: bool = False
) -> Tensor:
    """With `wraps`, negative ids count from the end."""
    axis, ids = axis % table.ndim, ids.long()
    if wraps:
        ids = ids.add(ids < 0, alpha=table.shape[axis])
    if axis == 0 and table.ndim == 2:
        return F.embedding(ids, table, sparse=sparse_grad)
    if axis == 0 and sparse_grad:
        places = trailed(ids.flatten(), table.ndim).expand(-1, *table.shape[1:])
        rows = table.gather(0, places, sparse_grad=True)
    else:
        rows = table.index_select(axis, ids.flatten())
    return rows.reshape((*table.shape[:axis], *ids.shape, *table.shape[axis + 1 :]))


@translates("OneHot")
def one_hot(ids: Tensor, size: Numbers, *, dtype: torch.dtype) -> Tensor:
    zeros = ids.new_zeros((ids.shape[0], size[0]), dtype=dtype)
    return zeros.scatter(1, ids.long()[:, None], 1)


@translates("ReversePackedSegs")
def reverse_sequences(data: Tensor, lengths: Tensor) -> Tensor:
    steps = torch.arange(data.shape[0], device=data.device)[:, None]
    mirrored = lengths - 1 - steps
    return data.gather(0, trailed(mirrored.where(mirrored >= 0, steps), data.ndim).expand_as(data))


@translates("Unique", slice(None))
def unique(ids: Tensor, *, n_outputs: int = 1) -> Sequence[Tensor]:
    distinct, places = torch.unique(ids, return_inverse=True)
    return (distinct, places.int())[:n_outputs]


def _segment_sums(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    wide, tail = widened(rows), rows.shape[ids.ndim :]
    zeros = wide.new_zeros((count, *tail))
    return zeros.index_add(0, ids.flatten().long(), wide.reshape((ids.numel(), *tail)))


@translates(BAGS, sparse_grad=_sparse_grad)
def bags(
    data: Tensor,
    *rest: Tensor,
    sparse: bool = False,
    weighted: bool = False,
    mean: bool = False,
    sparse_grad: bool = False,
    dtype: torch.dtype,
) -> Tensor:
    """After `data` come weights if `weighted`, ids if `sparse`, and lengths."""
    lengths, weights = rest[-1].long(), rest[0] if weighted else None
    if sparse and data.ndim == 2 and data.dtype == dtype:
        offsets, mode = lengths.cumsum(0) - lengths, "mean" if mean else "sum"
        return F.embedding_bag(
            rest[-2].long(),
            data,
            offsets,
            mode=mode,
            sparse=sparse_grad,
            per_sample_weights=weights,
        )
    rows = gather(data, rest[-2], wraps=False, sparse_grad=sparse_grad) if sparse else data
    rows = widened(rows) if weights is None else widened(rows) * trailed(weights, rows.ndim)
    numbers = torch.repeat_interleave(lengths, output_size=rows.shape[0])
    sums = _segment_sums(rows, numbers, lengths.shape[0])
    sums = sums / trailed(lengths.clamp(min=1), sums.ndim) if mean else sums
    return sums.to(dtype if sparse and data.dtype == torch.float16 else data.dtype)


@translates("LengthsToSegmentIds")
def segment_ids(lengths: Tensor) -> Tensor:
    return torch.repeat_interleave(lengths.long()).int()


@translates("LengthsRangeFill")
def positions_in_bags(lengths: Tensor) -> Tensor:
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths.long())
    return (torch.arange(starts.shape[0], device=starts.device) - starts).int()


@translates(
    "UnsortedSegmentSum UnsortedSegmentMean", mean=lambda node: node.source.type.endswith("Mean")
)
def segment_sum(
    data: Tensor, ids: Tensor, *, rows: int | None = None, mean: bool = False
) -> Tensor:
    """Without `rows`, the result has as many as the largest id needs."""
    count = rows if rows is not None else F.pad(ids.flatten() + 1, (0, 1)).max().item()
    sums = _segment_sums(data, ids, count)  # type: ignore[arg-type]
    if mean:
        sizes = _segment_sums(torch.ones_like(ids), ids, sums.shape[0])
        sums = sums / trailed(sizes.clamp(min=1), sums.ndim)
    return sums.to(data.dtype)


@translates("SparseToDense")
def to_dense(ids: Tensor, values: Tensor, *like: Tensor, rows: int | None = None) -> Tensor:
    return segment_sum(values, ids, rows=like[0].shape[0] if like and not rows else rows)


@translates("ScatterAssign")
def scatter_assign(data: Tensor, ids: Tensor, slices: Tensor) -> Tensor:
    """Of repeated ids the last wins, which PyTorch's own assignment does not promise."""
    ids = ids.flatten().long()
    order = torch.arange(ids.shape[0], device=ids.device)
    last = ids.new_zeros(data.shape[0]).scatter_reduce(0, ids, order, "amax")
    return data.index_copy(0, ids, slices.reshape((ids.shape[0], *data.shape[1:]))[last[ids]])


@translates("ScatterWeightedSum")
def scatter_weighted_sum(data: Tensor, weight: Tensor, ids: Tensor, *terms: Tensor) -> Tensor:
    """A row is scaled as often as it is named."""
    ids = ids.flatten().long()
    uses = _segment_sums(torch.ones_like(ids), ids, data.shape[0])
    y = data * trailed(weight.reshape(()) ** uses, data.ndim).to(data.dtype)
    for slices, factor in zip(terms[::2], terms[1::2]):
        y = y.index_add(0, ids, slices.reshape((ids.shape[0], *y.shape[1:])) * factor.reshape(()))
    return y
