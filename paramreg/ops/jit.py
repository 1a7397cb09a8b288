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


def prefetch(address: int) -> None:
    """In a compiled loop, start loading the cache line at `address`. Any address is safe."""


@functools.cache
def _teach_prefetch() -> None:
    from llvmlite import ir
    from numba import extending, types

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(hint, [builder.inttoptr(args[0], pointer), flag(0), flag(3), flag(1)])
        return context.get_dummy_value()

    extensions: Any = extending
    extensions.type_callable(prefetch)(lambda context: lambda address: types.none)
    extensions.lower_builtin(prefetch, types.Integer)(emit)


def loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with numba on its first call, and cache the result on disk.

    Call it only if `worthwhile`. Every such loop has a numpy twin that it is tested against.
    It does not check bounds, so the caller checks ids first.
    """

    @functools.cache
    def compiled() -> Any:
        import numba

        _teach_prefetch()
        flags = {"contract", "reassoc", "nsz", "arcp"}  # Vectorizes, but keeps NaN and infinity.
        return numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=flags)(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return compiled()(*args)

    return call
