"""The operators that all ranks run together."""

from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, FLOAT64, INT64, is_float
from paramreg.graph import Array
from paramreg.mpi import JobError, owned_rows, world
from paramreg.ops.base import Operator, register_op
from paramreg.ops.shapes import Tensor, require, require_integer
from paramreg.ops.sparse.bags import scaled
from paramreg.ops.sparse.lookups import check_ids, take
from paramreg.ops.sparse.segments import unique


class Collective(Operator):
    """Exchanges values between the ranks."""

    has_effects = stops_gradient = True
    in_caffe2 = False
    #: What it works on, which all ranks must agree in.
    subject: str = ""


@register_op
class RankShare(Collective):
    """This rank's fraction of all ranks' rows of `batch`. Without it, the ranks count the same."""

    inputs = "batch?"

    def infer(self, *batch: Tensor) -> Tensor:
        require(all(tensor.rank for tensor in batch), "the batch must have at least one axis")
        return Tensor((), FLOAT64)

    def run(self, *batch: Array) -> Array:
        mine = len(batch[0]) if batch else 1
        total = sum(world().meet(f"taking a step of {self.subject}", mine))
        return np.array(mine / total if total else 1 / world().size)


@register_op
class RankMean(Collective):
    """The mean over the ranks of each input, weighted by `share`, in one message.

    Integers are taken from rank 0.
    """

    inputs = "share X+"
    outputs = "Y+"

    def infer(self, share: Tensor, *tensors: Tensor) -> list[Tensor]:
        return list(tensors)

    def run(self, share: Array, *arrays: Array) -> tuple[Any, ...]:
        ranks = world()
        ranks.meet(f"averaging {self.subject}")
        if is_float(arrays[0].dtype):
            dtype, factor = FLOAT64 if arrays[0].dtype == FLOAT64 else FLOAT32, share.item()
        else:
            dtype, factor = INT64, int(ranks.rank == 0)
        ends = np.cumsum([array.size for array in arrays])
        flat = np.empty(ends[-1], dtype)
        parts = [part.reshape(x.shape) for part, x in zip(np.split(flat, ends), arrays)]
        for part, array in zip(parts, arrays):
            # The mean loss of an empty batch may be NaN, which no factor would cancel.
            np.multiply(array if factor else 0, factor, out=part, dtype=dtype, casting="unsafe")
        ranks.add_up(flat)
        return tuple(part.astype(x.dtype, copy=False) for part, x in zip(parts, arrays))


@register_op
class RankSum(Collective):
    """The sum of one number over the ranks."""

    def run(self, number: Array) -> Array:
        numbers = world().meet(f"adding up {self.subject}", number.item())
        return np.full_like(number, sum(numbers))


@register_op
class RankAgreement(Collective):
    """One number, which stops the run unless it is the same on all ranks."""

    checks_values = True

    def run(self, number: Array) -> Array:
        first, *others = numbers = world().meet(f"comparing {self.subject}", number.item())
        for rank, other in enumerate(others, 1):
            if other != first and not np.isnan(numbers).all():
                raise JobError(
                    f"{self.subject} is {first:.8g} on rank 0, but {other:.8g} on rank {rank}"
                )
        return number


class _MovingRows(Collective):
    """Takes a sparse gradient with ascending ids, and weighs it by `share`."""

    inputs = "share indices:index values"
    outputs = "indices values"

    def infer(self, share: Tensor, ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return Tensor((None,), ids.dtype), Tensor((None, *values.shape[1:]), values.dtype)


@register_op
class RowsToAll(_MovingRows):
    """The rows of all ranks' sparse gradients, each weighted by its rank's `share`."""

    def run(self, share: Array, ids: Array, values: Array) -> tuple[Array, Array]:
        ranks = world()
        counts = ranks.meet(f"sharing the gradient of {self.subject!r}", len(ids))
        return ranks.gather(ids, counts), ranks.gather(scaled(values, share), counts)


@register_op
class RowsToOwners(_MovingRows):
    """Of all ranks' weighted sparse gradients, the rows that this rank owns."""

    rows: int

    def run(self, share: Array, ids: Array, values: Array) -> tuple[Array, Array]:
        route = _route(f"sending the gradient of {self.subject!r}", ids, self.rows)
        return world().exchange(ids, *route), world().exchange(scaled(values, share), *route)


@register_op
class RowsFromOwners(Collective):
    """The distinct rows that `indices` name of a sharded table, and each id's place in them."""

    inputs = "shard indices:index"
    outputs = "rows places"
    has_effects = False  # A lookup that nothing needs is dropped, and its ids need no feed.
    checks_values = True
    rows: int
    wrap_indices: bool = False

    def infer(self, shard: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        require_integer(ids, "indices")
        return Tensor((None, *shard.shape[1:]), shard.dtype), Tensor(ids.shape, INT64)

    def run(self, shard: Array, ids: Array) -> tuple[Array, Array]:
        ranks = world()
        wanted, places = unique(check_ids(ids, self.rows, wrap=self.wrap_indices).ravel())
        asking, asked = _route(f"looking up rows of {self.subject!r}", wanted, self.rows)
        mine = ranks.exchange(wanted, asking, asked) - owned_rows(self.rows, ranks.rank).start
        rows = ranks.exchange(take(shard, mine), asked, asking)
        return rows, places.astype(INT64).reshape(ids.shape)


def _route(activity: str, ids: Array, rows: int) -> tuple[list[int], list[int]]:
    """How many of the ascending `ids` go to each owner, and how many come from each rank."""
    ranks = world()
    stops = [owned_rows(rows, owner).stop for owner in range(ranks.size)]
    sent: list[int] = np.diff(np.searchsorted(ids, stops), prepend=0).tolist()
    return sent, [counts[ranks.rank] for counts in ranks.meet(activity, sent)]
