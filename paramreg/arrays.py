"""Tensor types, and the dtypes' names and numbers."""

import functools
import math
import operator
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from paramreg.errors import ParamregError, ShapeError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Dim: TypeAlias = int | None
Shape: TypeAlias = tuple[Dim, ...]

FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
BOOL: DType = np.dtype("bool")
STRING: DType = np.dtype(object)

# Caffe2's TensorProto.DataType: name, number, dtype.
_CAFFE2_TYPES = (
    ("BYTE", 3, "uint8"),
    ("FLOAT", 1, "float32"),
    ("INT32", 2, "int32"),
    ("STRING", 4, "object"),
    ("BOOL", 5, "bool"),
    ("UINT8", 6, "uint8"),
    ("INT8", 7, "int8"),
    ("UINT16", 8, "uint16"),
    ("INT16", 9, "int16"),
    ("INT64", 10, "int64"),
    ("FLOAT16", 12, "float16"),
    ("DOUBLE", 13, "float64"),
)
CAFFE2_CODES: dict[DType, int] = {np.dtype(dtype): code for _, code, dtype in _CAFFE2_TYPES}
_BY_CAFFE2_KEY: dict[int | str, DType] = {
    key: np.dtype(dtype) for name, code, dtype in _CAFFE2_TYPES for key in (name, code)
}


class TensorType(NamedTuple):
    """What is known of a blob. `None` is a free dimension, an unknown rank or an unknown dtype."""

    shape: Shape | None
    dtype: DType | None

    @classmethod
    def of(cls, value: object) -> "TensorType":
        """The type of an array; unknown for a blob that is no tensor."""
        if isinstance(value, np.ndarray | np.generic):
            return cls(value.shape, value.dtype)
        return UNKNOWN

    def admits(self, other: "TensorType") -> bool:
        """Whether one array could have both types."""
        if self.dtype is not None and other.dtype is not None and self.dtype != other.dtype:
            return False
        if self.shape is None or other.shape is None:
            return True
        return len(self.shape) == len(other.shape) and all(
            a is None or b is None or a == b for a, b in zip(self.shape, other.shape)
        )

    def __str__(self) -> str:
        dtype = "" if self.dtype is None else f"{self.dtype} "
        return dtype + ("of any shape" if self.shape is None else str(self.shape))


UNKNOWN = TensorType(None, None)


def as_dtype(value: Any) -> DType:
    """A dtype from numpy's spellings, or from Caffe2's number or name for it."""
    if isinstance(value, (str, int, np.integer)):
        known = _BY_CAFFE2_KEY.get(value.upper() if isinstance(value, str) else int(value))
        if known is not None:
            return known
    if isinstance(value, str) and value.startswith(("bfloat16", "float8")):
        import ml_dtypes  # noqa: F401 (teaches numpy these names)
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise ShapeError(f"{value!r} is not a dtype. Try 'float32' or 'int64'.") from None
    if dtype.kind in "fiub" and dtype.isnative and not dtype.fields:
        return dtype
    if dtype.kind in "USMm" or dtype.fields or dtype.shape or dtype.name.startswith("void"):
        raise ShapeError(f"{value!r} is not a numeric dtype.")
    return dtype.newbyteorder("=") if not dtype.isnative else dtype


def as_shape(value: Any, *, free: bool = False) -> Shape:
    """A shape from a user's integer or sequence. `free` allows `None` for a dimension."""
    try:
        dims = (value,) if isinstance(value, int | np.integer) else value
        shape = tuple([None if free and dim is None else operator.index(dim) for dim in dims])
    except TypeError:
        kinds = "integers or None" if free else "integers"
        raise ShapeError(f"A shape is a sequence of {kinds}, not {value!r}.") from None
    size = 1
    for dim in shape:
        if dim is not None and dim < 0:
            hint = " Use None for a free dimension." if free else ""
            raise ShapeError(f"The shape {shape} has a negative dimension.{hint}")
        size *= dim or 1
    if size >= 2**63 or len(shape) > 32:
        raise ShapeError(f"The shape {shape} overflows: the limits are 2^63 elements and 32 axes.")
    return shape


@functools.lru_cache(64)
def name_of_dtype(dtype: DType) -> str:
    """`dtype.name`, which numpy takes microseconds to spell."""
    return dtype.name


def is_float(dtype: DType | None) -> bool:
    """Whether `dtype` is known to be floating point, bfloat16 included."""
    return dtype is not None and (dtype.kind == "f" or "float" in name_of_dtype(dtype))


def widened(array: Array) -> Array:
    """Floats narrower than float32 as float32; any other array as it is."""
    return array.astype(FLOAT32) if is_float(array.dtype) and array.itemsize < 4 else array


def count(dims: Iterable[Dim]) -> Dim:
    """The product of dimensions, or `None` if one is free."""
    sizes: tuple[Any, ...] = tuple(dims)
    return None if None in sizes else math.prod(sizes)


def convert(value: Any, declared: TensorType, name: str) -> Array:
    """`value` as an array of the declared type, refusing what would change its meaning."""
    try:
        given = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"The value for {name!r} is not an array: {error}") from None
    array, dtype = given, declared.dtype
    if dtype is not None and given.dtype != dtype:
        numeric = given.dtype.kind in "biu" or is_float(given.dtype)
        if numeric and (is_float(dtype) or not is_float(given.dtype) or not given.size):
            array = given.astype(dtype)
            if not is_float(dtype) and not np.array_equal(array, given):
                raise ShapeError(f"The values for {name!r} do not fit its dtype, {dtype}.")
        elif dtype == STRING:
            array = given.astype(object)
    if not declared.admits(TensorType.of(array)):
        raise ShapeError(f"{name!r} is declared as {declared}, but got {TensorType.of(given)}.")
    return array


def raw_bytes(array: Array) -> Array:
    """An array's memory in C order, as uint8. Unlike a buffer, it works for bfloat16 too."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def byte_string(text: str | bytes) -> bytes:
    """A string as nets hold it. Bytes that were read as text, though not UTF-8, come back."""
    return text.encode(errors="surrogateescape") if isinstance(text, str) else b"" + text


@functools.cache
def physical_memory() -> int:
    """The bytes of memory that the machine has, or that its container may use."""
    if not hasattr(os, "sysconf"):
        return 2**63
    return min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *cgroup_limits(Path("/")))


def cgroup_limits(root: Path) -> Iterator[int]:
    """The limits on memory of this process's control group, and of each one above it."""
    yield 2**63
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):  # Version 2, or version 1.
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                    with suppress(OSError, ValueError):  # It is not mounted here, or says "max".
                        yield int(
                            (root / "sys/fs/cgroup" / controllers / folder / name).read_text()
                        )


def human_bytes(size: float) -> str:
    """A byte count in binary units, such as '1.5 MiB'."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if size < 1024 or unit == "PiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def require_memory(what: str, nbytes: int, limit: float | None = None) -> None:
    """Refuse an allocation beyond `limit`, by default the machine's physical memory."""
    allowed = physical_memory() if limit is None else limit
    if nbytes > allowed:
        raise ParamregError(
            f"{what} needs {human_bytes(nbytes)}, over the memory limit of "
            f"{human_bytes(allowed)}. The limit is the machine's physical memory, or its "
            "container's, unless `max_memory` raises it."
        )


def read_only(array: Array) -> Array:
    """A view through which `array` cannot be written."""
    view = array.view()
    view.flags.writeable = False
    return view
