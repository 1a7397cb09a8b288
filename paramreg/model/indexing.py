"""`blob[...]`: numpy's indexing, in Caffe2's operators."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from paramreg.arrays import INT64
from paramreg.errors import ShapeError

if TYPE_CHECKING:
    from paramreg.model.blob import BlobReference
    from paramreg.model.net import Net


def indexed(net: "Net", blob: "BlobReference", index: tuple[Any, ...]) -> "BlobReference":
    """`blob[index]`, for integers, slices, `None`, `...` and at most one array or blob of ids."""
    with net.builder.transaction():
        x, axis = blob, 0
        for item in _spelled_out(blob, index):
            size = x.shape[axis] if x.shape and item is not None else None
            if item is None:
                x, axis = net.ExpandDims(x, dims=(axis,)), axis + 1
            elif isinstance(item, slice):
                x, axis = _stepped(net, x, axis, item), axis + 1
            elif _is_integer(item):
                if size is not None and not -size <= item < size:
                    raise ShapeError(
                        f"The index {item} is outside {blob!r}, of shape {blob.shape}."
                    )
                x = net.Squeeze(_window(net, x, axis, item, item + 1 or None), dims=(axis,))
            else:
                ids = item if isinstance(item, str) else net.constant(item, INT64)
                x = net.Gather([x, ids], axis=axis, wrap_indices=True)
                axis += len(net.type_of(getattr(ids, "name", ids)).shape or ())
        return x


def _is_integer(item: object) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool)


def _spelled_out(blob: "BlobReference", index: tuple[Any, ...]) -> list[Any]:
    """The checked items, with whole slices in place of `...`."""
    items = [int(item) if _is_integer(item) else item for item in index]
    ids = [
        i for i in items if not (i is None or i is ... or isinstance(i, slice) or _is_integer(i))
    ]
    for item in items:
        bounds = (item.start, item.stop, item.step) if isinstance(item, slice) else ()
        if not all(at is None or _is_integer(at) for at in bounds) or bounds[2:] == (0,):
            raise ShapeError(f"A slice of {blob!r} takes integers and no step of 0, not {item}.")
    for item in ids:
        is_blob = isinstance(item, str) and hasattr(item, "shape")
        given: Any = item if is_blob else np.asarray(item)
        if given.dtype is not None and given.dtype.kind not in "iu" and (is_blob or given.size):
            raise ShapeError(
                f"Cannot index {blob!r} by {repr(item)[:60]}: an index is an integer, a slice, "
                "None, ..., or an array or blob of integers. For a mask, use net.Where."
            )
        if given.shape is None and item is not items[-1]:
            raise ShapeError(f"The rank of the index {item!r} is unknown, so it must come last.")
    places = [place for place, item in enumerate(items) if item is ...]
    if len(ids) > 1 or len(places) > 1:
        raise ShapeError(f"An index of {blob!r} may hold one array or blob, and one '...'.")
    used = sum(item is not None and item is not ... for item in items)
    if blob.shape is None and places not in ([], [len(items) - 1]):
        raise ShapeError(f"The rank of {blob!r} is unknown, so '...' can only end its index.")
    rank = used if blob.shape is None else len(blob.shape)
    if used > rank:
        raise ShapeError(f"{used} indices are too many for {blob!r}, of shape {blob.shape}.")
    for place in places:
        items[place : place + 1] = [slice(None)] * (rank - used)
    return items


def _window(net: "Net", x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    """Python's `start:stop` of one axis, which is all that Caffe2 slices at a time."""
    if not start and stop is None:
        return x
    first, last = (at - (at < 0) for at in (start or 0, stop or 0))
    size = x.shape[axis] if x.shape else None
    if size is not None and not range(size)[start:stop]:
        first, last, stop = 0, 0, 0
    elif size is not None and first < -size - 1:
        first = 0
    starts, ends = (*(0,) * axis, first), (*(-1,) * axis, -1 if stop is None else last)
    return net.add("Slice", x, starts=starts, ends=ends, paramreg_clamps=size is None or None)


def _stepped(net: "Net", x: Any, axis: int, item: slice) -> Any:
    start, stop, step = (
        None if at is None else int(at) for at in (item.start, item.stop, item.step)
    )
    step = step or 1
    if step < 0 and stop == -1:
        start, stop = 0, 0
    elif step < 0:  # The same elements, in rising order.
        start, stop = (None if at is None else at + 1 or None for at in (stop, start))
    x = _window(net, x, axis, start, stop)
    size = x.shape[axis] if x.shape else None
    if step == 1 or size == 0:
        return x
    length = net.Squeeze(net.Shape(x, axes=(axis,)), dims=(0,))
    ids = net.Range([net.constant(0, INT64), length, net.constant(abs(step), INT64)])
    if size is not None:
        ids = net.Reshape(ids, shape=(len(range(size)[::step]),))
    # Real Caffe2's Range miscounts with a negative step.
    return net.Gather([x, ids if step > 0 else length - 1 - ids], axis=axis, dense_gradient=True)
