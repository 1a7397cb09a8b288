"""Compiling with numba, and the instructions that it lacks. Addresses are plain integers."""

import functools
import hashlib
import os
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.typing import templates

WORD, INT32, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_numba: Any = numba
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},  # Vectorizes, but keeps NaN and infinity.
}


def helper(function: Callable[..., Any], **changes: Any) -> Callable[..., Any]:
    """A function for other compiled functions to call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    compiled: Callable[..., Any] = _numba.njit(**options | changes)(function)
    return compiled


def uncounted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `helper` that counts no references to arrays, since threads would fight over the count.

    It cannot make or return arrays.
    """
    return helper(function, _nrt=False)


def cached(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function for Python to call. Its machine code is kept on disk."""
    # numba notices changes to the function's own file only, so the name stands for this package.
    function.__qualname__ += f"_{_fingerprint()}"
    compiled: Callable[..., Any] = _numba.njit(cache=True, **_OPTIONS)(function)
    return compiled


def kernel(function: Callable[..., None]) -> Callable[[], int]:
    """For `function(words, start, stop)`, what gives the address of its machine code."""
    function.__qualname__ += f"_{_fingerprint()}"
    compile_it = _numba.cfunc("void(int64, int64, int64)", cache=True, **_OPTIONS)
    compiled = functools.cache(lambda: compile_it(function))
    return lambda: int(compiled().address)


def specialized(template: Callable[..., Any], source: Any, **names: Any) -> Callable[..., Any]:
    """A copy of `template` with more global `names`, for the function `source`.

    numba's cache knows a function by its file, line and name, so the copy has those of `source`.
    """
    file, line = source.__code__.co_filename, source.__code__.co_firstlineno
    code = template.__code__.replace(co_filename=file, co_firstlineno=line)
    known = {**template.__globals__, "__name__": source.__module__, **names}
    copy = types.FunctionType(code, known, source.__name__)
    copy.__qualname__ = source.__qualname__
    return copy


@functools.cache
def _fingerprint() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.blake2b(b"".join(sources), digest_size=4).hexdigest()


def teach(name: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Make compiled calls of `name`, on integers, the code of `emit(builder, *integers)`."""
    integer = _numba.types.int64

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = [context.cast(builder, *pair, integer) for pair in zip(args, signature.args)]
        return emit(builder, *words) or WORD(0)

    members = {"key": staticmethod(name), "generic": lambda self, args, keywords: integer(*args)}
    rule = type(name.__name__, (templates.AbstractTemplate,), members)
    templates.infer_global(name, _numba.types.Function(rule))
    _numba.extending.lower_builtin(name, _numba.types.VarArg(_numba.types.Any))(lower)


def instruction(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: compiled code calls the function without its first parameter, an IR builder."""
    teach(emit, emit)
    return emit


def at(builder: Any, address: Any, kind: Any = WORD) -> Any:
    """A pointer to the `kind` at an address."""
    return builder.inttoptr(address, kind.as_pointer())


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call a function of LLVM, of the C library or of Python's C API."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@instruction
def data(builder: Any, array_id: Any) -> Any:
    """The address of an array's first element, given `id(array)`, as `PyArray_DATA` reads it.

    One compiled function then serves arrays of every rank and layout.
    """
    return builder.load(at(builder, builder.add(array_id, WORD(object.__basicsize__))))


@_numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _pointer(typing: Any, address: Any) -> Any:
    kind = _numba.types.voidptr(_numba.types.int64)
    return kind, lambda context, builder, _, args: at(builder, args[0], ir.IntType(8))


@helper
def floats(address: int, count: int) -> Any:
    """The float32 array at an address."""
    return numba.carray(_pointer(address), (count,), np.float32)


@helper
def words(address: int, shape: Any) -> Any:
    """The int64 array at an address."""
    return numba.carray(_pointer(address), shape, np.int64)


@helper
def integer(address: int, place: int, size: int) -> Any:
    """An element of the array of int32 or int64 at an address."""
    if size == 4:
        return np.int64(numba.carray(_pointer(address), (place + 1,), np.int32)[place])
    return words(address, place + 1)[place]


def scratch(size: int) -> Callable[..., Any]:
    """An instruction that gives the address of `size` bytes on the calling function's stack."""

    @instruction
    def reserve(builder: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.IntType(8), size)
        space.align = 64
        return builder.ptrtoint(space, WORD)

    return reserve


def emit_prefetch(builder: Any, address: Any) -> None:
    """Start loading a line into the second-level cache. Any address is safe."""
    pointer = at(builder, address, ir.IntType(8))
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
    hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    builder.call(hint, [pointer, INT32(0), INT32(2), INT32(1)])


@instruction
def prefetch_row(builder: Any, address: Any, size: Any) -> None:
    """Start loading `size` bytes, or so many that the processor goes on by itself."""
    size = builder.select(builder.icmp_signed("<", size, WORD(512)), size, WORD(512))
    first, end = builder.and_(address, WORD(-64)), builder.add(address, size)
    with cgutils.for_range_slice(builder, first, end, WORD(64)) as (line, _):
        emit_prefetch(builder, line)


@instruction
def count_bits(builder: Any, word: Any) -> Any:
    """How many bits of a word are set."""
    return builder.ctpop(word)


@instruction
def load(builder: Any, address: Any) -> Any:
    """Read a word that other threads write."""
    return builder.load_atomic(at(builder, address), "seq_cst", 8)


@instruction
def exchange(builder: Any, address: Any, value: Any) -> Any:
    """Replace a word that threads share, and give what it was."""
    return builder.atomic_rmw("xchg", at(builder, address), value, "seq_cst")


@instruction
def add(builder: Any, address: Any, amount: Any) -> Any:
    """Add to a word that threads share, and give what it was."""
    return builder.atomic_rmw("add", at(builder, address), amount, "seq_cst")


@instruction
def pause(builder: Any) -> None:
    """Leave the core to its other hardware thread for a moment."""
    if builder.module.triple.startswith("x86_64"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction
def give_way(builder: Any) -> None:
    """Let another thread have this core, if one is waiting for it."""
    if os.name == "posix":
        call(builder, "sched_yield", INT32)


@instruction
def new_lock(builder: Any) -> Any:
    """One of Python's C locks, which need no GIL, and which any thread may release."""
    return call(builder, "PyThread_allocate_lock", WORD)


@instruction
def acquire(builder: Any, lock: Any) -> None:
    """Wait for a lock."""
    call(builder, "PyThread_acquire_lock", INT32, lock, INT32(1))


@instruction
def release(builder: Any, lock: Any) -> None:
    """Release a lock."""
    call(builder, "PyThread_release_lock", ir.VoidType(), lock)
