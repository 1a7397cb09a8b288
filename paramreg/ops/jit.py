"""Optional compiled loops, from the `fast` extra."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

#: Below this many elements numpy is quick enough, and not worth importing numba for.
WORTH_COMPILING = 1 << 15


@functools.cache
def available() -> bool:
    """Whether numba is installed, and not turned off with PARAMREG_FAST=0."""
    return os.environ.get("PARAMREG_FAST") != "0" and importlib.util.find_spec("numba") is not None


def worthwhile(*arrays: Any) -> bool:
    """Whether to use a compiled loop: all arrays are float32, and the first one is large."""
    return (
        arrays[0].size >= WORTH_COMPILING
        and all(array.dtype == "float32" for array in arrays)
        and available()
    )


def loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with numba on its first call, and cache the result on disk.

    Call it only if `worthwhile`. Every such loop has a numpy twin that it is tested against.
    It does not check bounds, so the caller checks ids first.
    """

    @functools.cache
    def compiled() -> Any:
        import numba

        flags = {"contract", "reassoc", "nsz", "arcp"}  # Vectorizes, but keeps NaN and infinity.
        return numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=flags)(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return compiled()(*args)

    return call
