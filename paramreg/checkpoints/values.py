"""Questions about the values of tensors, answered a block at a time."""

import hashlib
from typing import NamedTuple

import numpy as np

from paramreg.arrays import Array, DType, is_float, raw_bytes
from paramreg.checkpoints.storage import blocks

#: The bits of the largest finite value, for the floats that are a sign and a magnitude.
_LARGEST = {
    "float64": 0x7FEF_FFFF_FFFF_FFFF,
    "float32": 0x7F7F_FFFF,
    "bfloat16": 0x7F7F,
    "float16": 0x7BFF,
    "float8_e4m3fn": 0x7E,
    "float8_e5m2": 0x7B,
}
_CACHED_BYTES = 1 << 19


def may_be_non_finite(array: Array, dtype: str) -> bool:
    """Whether an array of the named floats, or of their bits, needs a closer look."""
    return dtype not in _LARGEST or not all(_is_finite(b, _LARGEST[dtype]) for b in blocks(array))


def _is_finite(block: Array, largest: int) -> bool:
    """Read as integers, the signed maximum is the most positive value and the unsigned one the
    most negative. That is many times as fast as `isfinite` on narrow floats.
    """
    size = block.itemsize
    signed, unsigned = block.view(f"i{size}"), block.view(f"u{size}")
    step, lowest = _CACHED_BYTES // size, largest | 1 << (8 * size - 1)
    return all(
        int(signed[at : at + step].max()) <= largest
        and int(unsigned[at : at + step].max()) <= lowest
        for at in range(0, block.size, step)
    )


def is_mask(array: Array) -> bool:
    """Whether an array holds one value at most beside zero, as masks and fresh parameters do."""
    seen = None
    for block in blocks(array):
        if (others := block[block != 0]).size:
            seen = others[0] if seen is None else seen
            if (others != seen).any():
                return False
    return True


def is_zero(array: Array) -> bool:
    """Whether every value is zero."""
    return not any((block != 0).any() for block in blocks(array))


def digest(array: Array) -> bytes:
    """A hash of the values in C order."""
    hashed = hashlib.sha256()
    for block in blocks(array):
        hashed.update(raw_bytes(block).data)
    return hashed.digest()


def is_identical(a: Array, b: Array) -> bool:
    """Whether two arrays have one type and the same bytes."""
    return (a.shape, a.dtype) == (b.shape, b.dtype) and all(
        np.array_equal(*((x, y) if a.dtype.hasobject else map(raw_bytes, (x, y))))
        for x, y in zip(blocks(a), blocks(b))
    )


def has_equal_bits(a: Array, b: Array) -> bool:
    """Whether the bits of two arrays of narrow floats are equal, but for the signs of zeros."""
    pairs = zip(*(blocks(x.view(f"u{x.itemsize}")) for x in (a, b)))
    return a.shape == b.shape and all(
        np.array_equal(x, y) or not ((x | y)[x != y] << 1).any() for x, y in pairs
    )


def is_same(a: Array, b: Array) -> bool:
    """Whether two arrays are one tensor: equal, or one is the other rounded to its own dtype."""
    if a.shape != b.shape or (a.dtype != b.dtype and not (is_float(a.dtype) and is_float(b.dtype))):
        return False
    if is_identical(a, b):
        return True
    return any(
        not any(_differing(_rounded(x, y.dtype), y).any() for x, y in zip(blocks(p), blocks(q)))
        for p, q in ((a, b), (b, a))
        if p.itemsize >= q.itemsize
    )


def _rounded(block: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):  # Not every narrow float casts to every other.
        return block if block.dtype == dtype else block.astype(np.float64).astype(dtype)


def _differing(x: Array, y: Array) -> Array:
    return np.asarray((x != y) & ((x == x) | (y == y)))


class Difference(NamedTuple):
    """In how many values two arrays differ, and by how much at most."""

    values: int
    largest: float


def difference(a: Array, b: Array) -> Difference:
    """The difference of two arrays of one shape. NaN equals NaN, and strings differ by NaN."""
    count, largest = 0, 0.0
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    for x, y in zip(blocks(a), blocks(b)):
        if x.dtype != y.dtype and (is_float(x.dtype) or is_float(y.dtype)):
            x, y = x.astype(wide), y.astype(wide)
        if (changed := _differing(x, y)).any():
            count += int(np.count_nonzero(changed))
            is_text = x.dtype.hasobject or y.dtype.hasobject
            gaps = np.nan if is_text else np.abs(x[changed].astype(wide) - y[changed].astype(wide))
            largest = float(np.max(gaps, initial=largest))
    return Difference(count, largest)
