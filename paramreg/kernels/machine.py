"""Compiling with numba, and the instructions that it lacks. Addresses are plain integers.

Only this file uses numba's private interfaces, so it is the one to check against a new release.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, ccallback, cgutils, codegen, serialize
from numba.core.typing import templates

from paramreg.graph.interrupts import interrupt_deferred
from paramreg.kernels import loader

WORD, INT32, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_numba: Any = numba
#: The type of a function of `(arguments, start, stop)`, which does one part of a loop.
PART = ir.FunctionType(ir.VoidType(), [WORD] * 3)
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


def processor_features() -> list[str]:
    """What the code that numba makes may use, such as "+avx2"."""
    chosen = numba.config.CPU_FEATURES
    return str(codegen.get_host_cpu_features() if chosen is None else chosen).split(",")


def named(function: Callable[..., Any], source: Callable[..., Any]) -> Callable[..., Any]:
    """A closure, renamed after the function `source` that tells it from others of its code.

    The cache goes by names, and the linker takes functions of one name for the same.
    """
    function.__qualname__ += f".{source.__qualname__}"
    return function


def cached(function: Callable[..., Any]) -> Any:
    """A function for Python to call. It is compiled on its first call, and kept on disk."""
    compiled = _numba.njit(**_OPTIONS)(function)
    compiled._cache, compiled.compile = _DiskCache(function), _compiling()(compiled.compile)
    return compiled


def kernel(function: Callable[..., None]) -> Callable[[], int]:
    """For `function(words, start, stop)`, what compiles it and gives the address of its code."""
    integer = _numba.types.int64

    @functools.cache
    @_compiling()
    def compiled() -> Any:
        signature = (integer,) * 3, _numba.types.void
        callback = ccallback.CFunc(function, signature, {}, _OPTIONS)
        callback._cache = _DiskCache(function)
        callback.compile()
        return callback

    return lambda: int(compiled().address)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Let numba finish before Ctrl-C, which would corrupt its state, and report its failures."""
    try:
        with interrupt_deferred():
            yield
    except Exception as error:
        raise loader.CompileError from error
    if _DiskCache.failure:
        loader.warn_once(
            f"paramreg cannot cache its compiled loops ({_DiskCache.failure}), so each process "
            "compiles them anew. Set NUMBA_CACHE_DIR to a folder that can be written."
        )


class _DiskCache(caching.NullCache):  # type: ignore[misc]
    """Machine code, in a file per signature in the folder that numba chooses.

    numba's own cache raises if the disk is full or read-only, runs damaged code, and notices
    changes only to the function's own file.
    """

    failure = ""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def _codec(self) -> Any:
        return caching.CompileResultCacheImpl(self._function)

    def _path(self, signature: Any, generator: Any) -> Path:
        key = f"{self._function.__qualname__} {signature} {generator.magic_tuple()} {_versions()}"
        name = f"{self._function.__name__}-{_digest(key.encode()).hex()}.nbc"
        return Path(self._codec.locator.get_cache_path(), name)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with contextlib.suppress(OSError, RuntimeError):  # The latter: there is no folder.
            content = self._path(signature, context.codegen()).read_bytes()
            if content[:16] == _digest(content[16:]):
                return self._codec.rebuild(context, pickle.loads(content[16:]))
        _announce()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            path = self._path(signature, result.codegen)
            data = serialize.dumps(self._codec.reduce(result))
            partial = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                partial.write_bytes(_digest(data) + data)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            _DiskCache.failure = str(error.strerror)
        except RuntimeError:
            _DiskCache.failure = "no folder can be written"


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


@functools.cache
def _versions() -> str:
    """All that machine code depends on, apart from its function, types and processor."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    settings = [
        (name, value)
        for name, value in sorted(os.environ.items())
        if name.startswith("NUMBA_") and "CACHE" not in name and "THREAD" not in name
    ]
    versions = numba.__version__, np.__version__, sys.version
    return f"{_digest(b''.join(sources)).hex()} {versions} {settings}"


@functools.cache
def _announce() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("paramreg: compiling loops for this machine; later runs reuse them.", file=sys.stderr)


def instruction(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: compiled code calls the function on integers, without its first parameter.

    That one is the IR builder on which it emits the code of the call.
    """
    integer = _numba.types.int64

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = [context.cast(builder, *pair, integer) for pair in zip(args, signature.args)]
        return emit(builder, *words) or WORD(0)

    members = {"key": staticmethod(emit), "generic": lambda self, args, keywords: integer(*args)}
    rule = type(emit.__name__, (templates.AbstractTemplate,), members)
    templates.infer_global(emit, _numba.types.Function(rule))
    _numba.extending.lower_builtin(emit, _numba.types.VarArg(_numba.types.Any))(lower)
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
def floats(typing: Any, address: Any) -> Any:
    """A pointer to float32, which can be indexed. It compiles much faster than an array."""
    kind = _numba.types.CPointer(_numba.types.float32)(_numba.types.int64)
    return kind, lambda context, builder, _, args: at(builder, args[0], FLOAT)


@_numba.extending.intrinsic  # type: ignore[untyped-decorator]
def words(typing: Any, address: Any, count: Any) -> Any:
    """A tuple of the int64 at an address. `count` is a constant."""
    if not isinstance(count, _numba.types.IntegerLiteral):
        return None  # numba then asks again, with the constant's value.
    kind = _numba.types.UniTuple(_numba.types.int64, count.literal_value)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(at(builder, args[0], ir.ArrayType(WORD, kind.count)))

    return kind(_numba.types.int64, count), emit


@instruction
def word(builder: Any, address: Any, place: Any) -> Any:
    """An element of the array of int64 at an address."""
    return builder.load(builder.gep(at(builder, address), [place]))


@instruction
def integer(builder: Any, address: Any, place: Any, size: Any) -> Any:
    """An element of the array at an address, whose integers have a `size` of 4 or 8 bytes."""
    start = builder.add(address, builder.mul(place, size))
    low = builder.load(at(builder, start, INT32), align=1)
    high = builder.load(at(builder, builder.add(start, builder.sub(size, WORD(4))), INT32), align=1)
    wide = builder.or_(builder.zext(low, WORD), builder.shl(builder.zext(high, WORD), WORD(32)))
    return builder.select(builder.icmp_signed("==", size, WORD(4)), builder.sext(low, WORD), wide)


@instruction
def store(builder: Any, address: Any, place: Any, value: Any) -> None:
    """Set an element of the array of int64 at an address."""
    builder.store(value, builder.gep(at(builder, address), [place]))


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
