"""Copy-on-write storage for values that outlive a run."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from paramreg.arrays import read_only
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType


class _Lease:
    """Lends a buffer read-only. It lives exactly as long as some view of the loan does."""

    def __init__(self, buffer: Array) -> None:
        self.buffer = buffer
        self.__array_interface__ = interface = buffer.__array_interface__
        interface["data"] = (interface["data"][0], True)


class Cell:
    """Holds one blob.

    Readers get a read-only view. An update takes the buffer itself if no view is left, and a copy
    if one is, so snapshots, results and mapped files never see a later change.
    """

    __slots__ = ("_buffer", "_lease", "_owned", "_pending_dtype", "_view", "is_initial")

    def __init__(self, value: Any, *, owned: bool = False) -> None:
        """`owned` promises that nothing else refers to the memory of `value`."""
        self._buffer, self._owned = value, owned
        self._view: Any = None
        self._lease: Callable[[], object] | None = None
        self._pending_dtype: DType | None = None
        #: Whether the value is still the one that its initializer gave.
        self.is_initial = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Cell, (self.read(),), (None, {"is_initial": self.is_initial})

    @classmethod
    def deferred(cls, source: Array, dtype: DType) -> "Cell":
        """A cell that leaves `source` untouched until its first use, and converts it if need be."""
        cell = cls(source)
        cell._pending_dtype = dtype
        return cell

    @property
    def nbytes(self) -> int:
        """The size of what is materialized."""
        return getattr(self._buffer, "nbytes", 0) if self._pending_dtype is None else 0

    def read(self) -> Any:
        """The value. An array is read-only, and no later update changes it."""
        view = self._view
        if view is None:
            source, dtype = self._buffer, self._pending_dtype
            if dtype is not None:
                self._buffer = np.require(source, dtype, "A")
                self._owned, self._pending_dtype = self._buffer is not source, None
            view = self._view = self._lend(self._buffer)
        return view

    def rows(self, choose: Callable[[tuple[int, ...]], Array]) -> Array:
        """A copy of the rows that `choose` picks, given the shape. No others are read."""
        source = self.read() if self._pending_dtype is None else self._buffer
        return np.array(source[choose(source.shape)], self._pending_dtype)

    def _lend(self, buffer: Any) -> Any:
        if not isinstance(buffer, np.ndarray):
            return np.asarray(buffer) if isinstance(buffer, np.generic) else buffer
        if self._owned and buffer.dtype.kind in "fiub" and buffer.dtype.isbuiltin == 1:
            lease = _Lease(buffer)
            self._lease = weakref.ref(lease)
            return np.asarray(lease)
        self._owned = False
        return read_only(buffer)

    def take(self) -> Array:
        """A writable buffer with the value, for a kernel to update; the caller then stores it."""
        if self._pending_dtype is not None:
            self.read()
        self._view = None
        lent = self._lease is not None and self._lease() is not None
        if not self._owned or lent:
            self._buffer, self._owned = np.array(self._buffer, order="C"), True
        self._lease = None
        buffer: Array = self._buffer
        return buffer

    def fork(self, dtype: DType | None = None) -> "Cell":
        """A cell with the same value, perhaps in another dtype, that goes its own way."""
        if dtype is not None and dtype != (self._pending_dtype or self._buffer.dtype):
            return Cell.deferred(self.read(), dtype)
        if self._pending_dtype is None:
            return Cell(self.read())
        return Cell.deferred(self._buffer, self._pending_dtype)


class Store:
    """Cells by name, and whether a run was interrupted amid changing them."""

    def __init__(self) -> None:
        _keep_freed_memory()
        self.cells: dict[str, Cell] = {}
        self.torn = False
        #: How many runs have drawn random numbers.
        self.random_runs = 0

    def require_whole(self) -> None:
        """Refuse to go on with half-updated values."""
        if self.torn:
            raise ParamregError(
                "This workspace is torn: a run was interrupted amid its updates, so some "
                "parameters have stepped and others have not. Load a checkpoint into it."
            )


@functools.cache
def _keep_freed_memory() -> None:
    """Make glibc reuse buffers of up to 32 MiB, where it would return them to the system.

    A training step frees and allocates the same sizes each time, and fresh pages cost it up to a
    third of its time. glibc raises its thresholds to the size of the largest block that was freed
    (see M_MMAP_THRESHOLD in mallopt(3)), so freeing one untouched block is enough. Other
    allocators are not affected.
    """
    np.empty(31 << 20, np.uint8)
