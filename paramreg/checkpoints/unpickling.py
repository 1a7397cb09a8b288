"""A reader of pickles that imports and runs nothing: it builds arrays and plain containers only.

A restricted `pickle.Unpickler` would not do. A few bytes can make it take gigabytes for its memo
or hash a tuple without end, and numpy's own unpickling trusts the dtype that it is given.
"""

import io
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from paramreg.arrays import Array, as_shape
from paramreg.errors import FormatError

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_PLAIN_DTYPE = re.compile(r"[biufcSU]\d{1,6}")
_UNKNOWN_ESCAPE = re.compile(rb"""\\[^xnrt'"]""")
#: Copies of a file's data that reading it may make. References could ask for any number.
_MOST_COPIES = 4


@dataclass
class Unfinished:
    """An array or dtype, which a pickle first names and then fills in."""

    is_array: bool
    value: Any = None


def as_text(value: Any) -> str:
    """Text from a string of Python 2 or 3."""
    return value.decode(errors="replace") if isinstance(value, bytes) else "" + value


def unpickle(file: IO[bytes]) -> Any:
    """The value of a pickle. Arrays come as `Unfinished`, Python 2's strings as bytes."""
    machine = _Machine(_MOST_COPIES * file.seek(0, io.SEEK_END))
    file.seek(0)
    try:
        return machine.run(file)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, MemoryError):
        raise FormatError(f"The pickle is damaged or cut short near byte {file.tell()}.") from None


class _Machine:
    """The stack machine that a pickle is a program for."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def run(self, file: IO[bytes]) -> Any:
        while (opcode := _OPCODES[file.read(1)]).name != "STOP":
            self._step(opcode.name, _argument(opcode, file))
        return self._stack.pop()

    def _step(self, name: str, argument: Any) -> None:
        match name:
            case "PROTO" | "FRAME":
                pass
            case "MARK":
                self._marked.append(self._stack)
                self._stack = []
            case "POP" | "POP_MARK":
                self._pop(1 if name == "POP" else None)
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self._stack[-1]
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1 if name == "APPEND" else None)
                list.extend(self._stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if name == "SETITEM" else None)
                dict.update(self._stack[-1], _dictionary(items))
            case "BUILD":
                self._finish(self._stack[-2], self._stack.pop())
            case _:
                value = self._value(name, argument)
                self._stack.append(value)

    def _value(self, name: str, argument: Any) -> Any:
        match name:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "LIST" | "FROZENSET":
                return self._pop()
            case "DICT":
                return _dictionary(self._pop())
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(None if name == "TUPLE" else int(name[-1])))
            case "GLOBAL":
                return self._builder(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._builder(*map(as_text, self._pop(2)))
            case "REDUCE":
                builder, arguments = self._pop(2)
                return builder(*arguments[:6])
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if _LITERAL.fullmatch(name):
            return argument
        raise FormatError(f"The pickle uses the instruction {name}, which no array needs.")

    def _pop(self, count: int | None = None) -> list[Any]:
        """The top `count` items, or all since the last mark."""
        if count is not None:
            return [self._stack.pop() for _ in range(count)][::-1]
        items, self._stack = self._stack, self._marked.pop()
        return items

    def _builder(self, module: str, name: str) -> Callable[..., Any] | None:
        """What stands in for a function or class that the pickle names."""
        match module.replace("._core", ".core").replace("__builtin__", "builtins"), name:
            case "numpy", "ndarray":
                return None
            case "numpy", "dtype":
                return _dtype
            case "numpy.core.multiarray", "_reconstruct":
                return lambda *_: Unfinished(True)
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, data: self._from_buffer(data, dtype, (), "C")
            case "numpy.core.numeric", "_frombuffer":
                return self._from_buffer
            case "_codecs", "encode":
                return lambda text, _: self._charge(text).encode("latin-1")
            case "builtins", "bytes":
                return lambda: b""
            case "builtins", "set" | "frozenset":
                return lambda items: items
            case "collections", "OrderedDict":
                return lambda pairs=(): _dictionary(
                    [item for key, value in self._charge(pairs) for item in (key, value)]
                )
        wanted = f"{module[:60]}.{name[:60]}"
        raise FormatError(
            f"The pickle asks for {wanted!r}. Only arrays and plain containers are read, and "
            "nothing was run."
        )

    def _charge(self, data: Any) -> Any:
        self._budget -= len(data)
        if self._budget < 0:
            raise FormatError(f"The pickle expands to over {_MOST_COPIES} times its size.")
        return data

    def _finish(self, target: Unfinished, state: Any) -> None:
        if target.is_array:
            shape, dtype, is_fortran, data = state[-4:]
            target.value = self._array(data, dtype, shape, "F" if is_fortran else "C")
        else:
            target.value = target.value.newbyteorder(as_text(state[1]))

    def _from_buffer(
        self, data: Any, dtype: Unfinished, shape: Any, order: Any, axes: Any = None
    ) -> Unfinished:
        array = self._array(data, dtype, shape, "F" if order == "F" else "C")
        return Unfinished(True, array if axes is None else array.transpose(axes))

    def _array(self, data: Any, dtype: Unfinished, shape: Any, order: Any) -> Array:
        if dtype.is_array or len(shape) > 32 or not all(_is_dimension(dim) for dim in shape):
            raise ValueError
        flat = np.frombuffer(self._charge(data), dtype.value)
        try:
            array: Array = flat.reshape(as_shape(shape), order=order)
        except ValueError:
            raise FormatError(f"An array of shape {shape} has {flat.size} values.") from None
        return array.astype(array.dtype.newbyteorder("="), copy=False)


def _is_dimension(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 2**64


def _argument(opcode: pickletools.OpcodeInfo, file: IO[bytes]) -> Any:
    if opcode.name == "STRING":  # Its reader in pickletools takes only ASCII.
        escaped = file.readline().rstrip(b"\r\n")[1:-1]
        if _UNKNOWN_ESCAPE.search(escaped.replace(b"\\\\", b"")):
            raise ValueError
        return escaped.decode("unicode_escape").encode("latin-1")
    value = opcode.arg.reader(file) if opcode.arg else None
    return as_text(value).encode("latin-1") if opcode.name.endswith("BINSTRING") else value


def _dictionary(items: list[Any]) -> dict[Any, Any]:
    """Of alternating keys and values. Only strings name arrays, so other keys are left out."""
    pairs = zip(items[::2], items[1::2], strict=True)
    return {key: value for key, value in pairs if isinstance(key, str | bytes)}


def _dtype(code: Any, *_: Any) -> Unfinished:
    code = as_text(code[:20])
    if not _PLAIN_DTYPE.fullmatch(code):
        raise FormatError(f"The pickle has an array of dtype {code!r}, which is not plain data.")
    return Unfinished(False, np.dtype(code))
