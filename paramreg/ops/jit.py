"""Optional compiled loops, from the `fast` extra.

Each is compiled on its first call and cached on disk, and has a numpy twin that it is tested
against. Call one only if it is `worthwhile`. None checks bounds, so the caller checks ids first.
"""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from paramreg.graph import Array, DType
from paramreg.graph.types import FLOAT32, read_only

#: Below this many elements numpy is quick enough, and not worth importing numba for.
WORTH_COMPILING = 1 << 15
_PART_SIZE, _MOST_PARTS = 1 << 14, 64
#: Whether the current run leaves its products, and the plain arithmetic around them, to numpy.
is_left_to_blas: ContextVar[bool] = ContextVar("is_left_to_blas", default=False)


@functools.cache
def available() -> bool:
    """Whether numba is installed, and not turned off with PARAMREG_FAST=0."""
    return os.environ.get("PARAMREG_FAST") != "0" and importlib.util.find_spec("numba") is not None


def worthwhile(*arrays: Any, work: int | None = None) -> bool:
    """Whether all arrays are float32, and `work`, by default the first one's size, is large."""
    if (arrays[0].size if work is None else work) < WORTH_COMPILING:
        return False
    return all([array.dtype == FLOAT32 for array in arrays]) and available()  # noqa: C419 (quicker)


@functools.cache
def module(name: str) -> Any:
    """A module of `paramreg.compiled`, which needs numba."""
    return importlib.import_module(f"paramreg.compiled.{name}")


def operand(array: Array, dtype: DType | None = None) -> Array:
    """An input as a contiguous read-only array, so that one compiled version serves all."""
    return read_only(np.ascontiguousarray(array, dtype))


def parts(work: int) -> int:
    """Into how many parts to cut a `shared` loop over this many elements."""
    return min(work // _PART_SIZE + 1, _MOST_PARTS)


def prefetch_row(address: int, size: int) -> None:
    """In a compiled loop, start loading `size` bytes into the cache. Any address is safe."""


def count_bits(word: int) -> int:
    """`int.bit_count` for compiled loops, of a word of 64 bits."""
    return (word % 2**64).bit_count()


@functools.cache
def _teach_instructions() -> None:
    machine = module("machine")
    machine.teach(prefetch_row, machine.prefetch_row)
    machine.teach(count_bits, machine.count_bits)


def _on_first_call(source: str, compiler: str, function: Any) -> Callable[..., Any]:
    @functools.cache
    def compiled() -> Any:
        _teach_instructions()
        return getattr(module(source), compiler)(function)

    return lambda *args: compiled()(*args)


def loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator for a loop that runs on one thread."""
    return _on_first_call("machine", "cached", function)


def shared(body: Callable[..., None]) -> Callable[..., None]:
    """Decorator for a loop that threads share; see `team.shared`."""
    return _on_first_call("team", "shared", body)


def update(rule: Callable[..., None]) -> Callable[..., None]:
    """Decorator for an optimizer's rule on one row; see `updates.over_rows`."""
    return _on_first_call("updates", "over_rows", rule)
