"""Tensors that lie in a mapped file: viewing them, and passing over them in little memory."""

import functools
import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paramreg.arrays import Array, DType, as_dtype, name_of_dtype
from paramreg.checkpoints import files
from paramreg.checkpoints.stored import Stored
from paramreg.errors import ShapeError

#: Windows cannot replace a file that is mapped. There a tensor is copied as it is read, so that
#: a workspace can be saved over the file that it came from.
COPIES = os.name == "nt"
#: The bytes of the narrow floats that every version of ml_dtypes has. Listing and checking them
#: needs only their bits.
_NARROW = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
_BLOCK = 1 << 21


@dataclass(frozen=True)
class Unreadable:
    """Stands for the `load` of a tensor that cannot be an array. Only reading that one fails."""

    path: files.PathLike
    #: A sentence that names the tensor.
    why: str
    #: What a listing shows in place of a dtype.
    kind: str
    #: Its bytes, if it is a safetensors tensor, which can be copied without being understood.
    raw: Stored | None = None

    def __call__(self) -> Array:
        raise files.located(self.path, self.why)

    def stored(self, shape: Sequence[int] = ()) -> Stored:
        """The entry for a checkpoint's tensors."""
        return Stored(tuple(shape), np.dtype("V0"), self)


@dataclass(frozen=True)
class Viewer:
    """The `load` of a tensor whose bytes can be viewed as any dtype of one size."""

    kind: DType | str
    view_as: Callable[[DType], Array]
    #: Tells which tensors of a `torch.save` file lie in one storage.
    storage: object = None

    def __call__(self) -> Array:
        return self.view_as(as_dtype(self.kind))

    def stored(self, shape: tuple[int, ...]) -> Stored:
        """The entry for a checkpoint's tensors."""
        return Stored(shape, self.kind, self)


def is_readable(stored: Stored) -> bool:
    """Whether a tensor can be an array."""
    return not isinstance(stored.load, Unreadable)


def comparable(stored: Stored) -> Array | None:
    """A tensor's values, or else its bytes, if it has either."""
    if isinstance(stored.load, Unreadable):
        return stored.load.raw.load() if stored.load.raw else None
    return stored.load()


def bits(stored: Stored) -> Array:
    """A tensor's values, as unsigned integers where that spares the import of ml_dtypes."""
    if isinstance(stored.load, Viewer) and isinstance(stored.kind, str):
        return stored.load.view_as(np.dtype(f"u{itemsize(stored.kind)}"))
    return stored.load()


def dtype_name(stored: Stored) -> str:
    """numpy's name for a tensor's dtype, or the file's own where numpy has none."""
    kind = stored.load.kind if isinstance(stored.load, Unreadable) else stored.kind
    return kind if isinstance(kind, str) else name_of_dtype(kind)


def itemsize(kind: DType | str) -> int:
    """The bytes of one value."""
    return _NARROW[kind] if isinstance(kind, str) else kind.itemsize


def nbytes(stored: Stored) -> int:
    """A tensor's size in bytes, which is 0 if it is not known."""
    if isinstance(stored.load, Unreadable) and stored.load.raw:
        stored = stored.load.raw
    return math.prod(stored.shape) * itemsize(stored.kind)


@functools.lru_cache(64)
def kind_of(name: str) -> DType | str | None:
    """The `kind` of a tensor of the named dtype, if the installed numpy and ml_dtypes have that."""
    try:
        return name if name in _NARROW else as_dtype(name)
    except ShapeError:
        return None


def view(
    data: bytes | mmap.mmap,
    offset: int,
    shape: Sequence[int],
    dtype: DType,
    strides: Sequence[int] | None = None,
) -> Array:
    """The array that starts at a byte of a file. It keeps the file mapped."""
    # `frombuffer` holds the buffer, so the map cannot be closed under the array.
    array: Array = np.ndarray(shape, dtype, np.frombuffer(data, np.uint8), offset, strides)
    return array.copy() if COPIES else array


def blocks(array: Array) -> Iterator[Array]:
    """The values in C order, as vectors of a few megabytes. Each is released after its turn.

    Arrays of one shape are cut alike.
    """
    if array.size <= _BLOCK:
        yield array.ravel()
    elif rows := _BLOCK // array[:1].size:
        for start in range(0, len(array), rows):
            yield (block := array[start : start + rows].ravel())
            release(block)
    else:
        for row in array:
            yield from blocks(row)
    release(array)


def release(array: Array) -> None:
    """Let the system take back the pages of a mapped array. They return if it is read again."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    data = getattr(whole.base, "obj", None)
    is_ours = isinstance(data, files.Mapped) and whole.nbytes == len(data)
    if is_ours and array.size and hasattr(mmap, "MADV_DONTNEED"):
        start = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
        span = sum((dim - 1) * max(step, 0) for dim, step in zip(array.shape, array.strides))
        behind = start % mmap.PAGESIZE
        data.madvise(mmap.MADV_DONTNEED, start - behind, behind + span + 1)  # type: ignore[union-attr]
