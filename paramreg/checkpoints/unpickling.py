"""A reader of pickles that imports and runs nothing: it builds arrays and plain containers only.

A restricted `pickle.Unpickler` would not do. A few bytes can make it take gigabytes for its memo
or hash a tuple without end, and numpy's own unpickling trusts the dtype that it is given.
"""

import io
import mmap
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from paramreg.arrays import Array, as_shape
from paramreg.errors import FormatError

Source: TypeAlias = io.BytesIO | mmap.mmap

_PLAIN_DTYPE = re.compile(r"[biufcSU]\d{1,6}")
_UNKNOWN_ESCAPE = re.compile(rb"""\\[^xnrt'"]""")
#: Copies of a file's data that reading it may make. References could ask for any number.
_MOST_COPIES = 4
#: What pickles of settings name. They hold no weights, and are passed over without a word.
_HARMLESS = re.compile(
    r"argparse\.Namespace|types\.SimpleNamespace|collections\.(Counter|deque)|pathlib\..*Path"
    r"|datetime\.\w+|decimal\.Decimal|typing\.Any|torch\.(device|Size|torch_version\.TorchVersion)"
    r"|builtins\.(bool|int|long|float|complex|str|unicode|bytearray|tuple|list|dict|range|xrange"
    r"|slice|object)|functools\.partial|numpy\.random\.[\w.]+|torch\.serialization\._get_layout"
)


@dataclass
class Unfinished:
    """An array or dtype, which a pickle first names and then fills in."""

    is_array: bool
    #: It stays None for arrays and dtypes of objects or records.
    value: Any = None
    is_plain: bool = True


@dataclass(frozen=True)
class Named:
    """A class or function that a pickle names, or an object of that class. It does nothing."""

    name: str


def as_text(value: Any) -> str:
    """Text from a string of Python 2 or 3."""
    return value.decode(errors="replace") if isinstance(value, bytes) else "" + value


def _escaped_string(file: Source) -> bytes:
    """The reader in pickletools takes only ASCII."""
    escaped = file.readline().rstrip(b"\r\n")[1:-1]
    if _UNKNOWN_ESCAPE.search(escaped.replace(b"\\\\", b"")):
        raise ValueError
    return escaped.decode("unicode_escape").encode("latin-1")


def _instruction(opcode: pickletools.OpcodeInfo) -> tuple[str, Callable[[Any], Any] | None]:
    """The family of an opcode, and the reader of its argument."""
    name, read = opcode.name, opcode.arg.reader if opcode.arg else None
    constants = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
    if name in constants:
        return "LITERAL", lambda _: constants[name]
    if name == "STRING":
        return "LITERAL", _escaped_string
    if read and name.endswith("BINSTRING"):
        return "LITERAL", lambda file: as_text(read(file)).encode("latin-1")
    if name in ("TUPLE1", "TUPLE2", "TUPLE3"):
        return "TUPLE", lambda _: int(name[-1])
    family = re.sub(r"^(SHORT_|LONG_)?(BIN)?|\d$", "", name).replace("MEMOIZE", "PUT")
    is_literal = family in ("INT", "LONG", "FLOAT", "UNICODE", "BYTES", "BYTEARRAY")
    return "LITERAL" if is_literal else family, read


_INSTRUCTIONS = {op.code.encode("latin-1"): _instruction(op) for op in pickletools.opcodes}


class Unpickler:
    """The stack machine that a pickle is a program for.

    Arrays come as `Unfinished`, Python 2's strings as bytes, and other objects as `Named`.
    """

    def __init__(self, file: Source, size: int) -> None:
        self._file, self._budget = file, _MOST_COPIES * size
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        #: The classes that it has objects of, unless they are known to be harmless.
        self.unknown: dict[str, None] = {}

    def load(self) -> Any:
        """The value of the next pickle in the file."""
        try:
            return self._run(self._file)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, MemoryError):
            near = self._file.tell()
            raise FormatError(f"The pickle is damaged or cut short near byte {near}.") from None

    def persistent(self, key: Any) -> Any:
        """The object that a pickle refers to outside itself."""
        raise FormatError("The pickle refers to data outside itself.")

    def _run(self, file: Source) -> Any:
        memo: dict[int, Any] = {}
        while True:
            family, read = _INSTRUCTIONS[file.read(1)]
            argument: Any = read(file) if read else None
            match family:
                case "PUT":
                    memo[len(memo) if argument is None else argument] = self._stack[-1]
                case "LITERAL":
                    self._stack.append(argument)
                case "GET":
                    self._stack.append(memo[argument])
                case "MARK":
                    self._marked.append(self._stack)
                    self._stack = []
                case "STOP":
                    return self._stack.pop()
                case "PROTO" | "FRAME":
                    pass
                case "POP" | "POP_MARK":
                    self._pop(1 if family == "POP" else None)
                case "APPEND" | "SETITEM" | "BUILD":
                    self._fill(family, self._pop(2 if family == "SETITEM" else 1))
                case "APPENDS" | "ADDITEMS" | "SETITEMS":
                    self._fill(family, self._pop())
                case _:
                    value = self._value(family, argument)
                    self._stack.append(value)

    def _fill(self, family: str, items: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, Named):
            if family.startswith("SETITEM"):  # An object of some subclass of dict.
                self._stack[-1] = self.dictionary(items)
                self.unknown.pop(target.name, None)
        elif family.startswith("SETITEM"):
            dict.update(target, self.dictionary(items))
        elif family != "BUILD":
            list.extend(target, items)
        elif not isinstance(target, dict):  # A state dict has attributes, which tell versions.
            self._finish(target, *items)

    def _value(self, family: str, argument: Any) -> Any:
        match family:
            case "TUPLE":
                return tuple(self._pop(argument))
            case "REDUCE":
                return self._call(*self._pop(2))
            case "PERSID":
                return self.persistent(self._stack.pop())
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "LIST" | "FROZENSET":
                return self._pop()
            case "DICT":
                return self.dictionary(self._pop())
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = argument.split(" ", 1) if argument else self._pop(2)
                module = as_text(module[:100]).replace("._core", ".core")
                module = module.replace("__builtin__", "builtins").replace("copy_reg", "copyreg")
                return self.builder(module, as_text(name[:100]))
            case "NEWOBJ" | "NEWOBJ_EX":
                return self._instance(self._pop(2 if family == "NEWOBJ" else 3)[0])
        raise FormatError(f"The pickle uses the instruction {family}, which no array needs.")

    def _call(self, callee: Any, arguments: Any) -> Any:
        if not isinstance(callee, Named):
            return callee(*arguments[:8])
        is_class = callee.name.rpartition(".")[2][:1].isupper()
        if not is_class and not _HARMLESS.fullmatch(callee.name):
            raise FormatError(
                f"The pickle asks for {callee.name!r}. Only arrays and plain containers are read, "
                "and nothing was run."
            )
        return self._instance(callee)

    def _instance(self, cls: Named) -> Named:
        if not _HARMLESS.fullmatch(cls.name):
            self.unknown[cls.name] = None
        return cls

    def _pop(self, count: int | None = None) -> list[Any]:
        """The top `count` items, or all since the last mark."""
        if count is None:
            items, self._stack = self._stack, self._marked.pop()
        elif len(items := self._stack[-count:]) == count:
            del self._stack[-count:]
        else:
            raise IndexError
        return items

    def builder(self, module: str, name: str) -> Any:
        """What stands in for a function or class that the pickle names."""
        match module, name:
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
                return lambda pairs=(): self.dictionary(
                    [item for key, value in self._charge(pairs) for item in (key, value)]
                )
            case "collections", "defaultdict":
                return lambda *_: {}
            case "builtins", "getattr":  # As some versions of Python pickle an enum's members.
                return lambda cls, member: Named(f"{cls.name[:200]}.{as_text(member[:100])}")
            case "copyreg", "_reconstructor":
                return lambda cls, *_: self._instance(cls)
        return Named(f"{module}.{name}")

    def dictionary(self, items: list[Any]) -> dict[Any, Any]:
        """Of alternating keys and values. Only strings name arrays, so other keys are left out."""
        pairs = zip(items[::2], items[1::2], strict=True)
        return {key: value for key, value in pairs if isinstance(key, str | bytes)}

    def _charge(self, data: Any) -> Any:
        self._budget -= len(data)
        if self._budget < 0:
            raise FormatError(f"The pickle expands to over {_MOST_COPIES} times its size.")
        return data

    def _finish(self, target: Unfinished, state: Any) -> None:
        if target.is_array:
            shape, dtype, is_fortran, data = state[-4:]
            target.value = self._array(data, dtype, shape, "F" if is_fortran else "C")
            target.is_plain = dtype.is_plain
        elif target.is_plain:
            target.value = target.value.newbyteorder(as_text(state[1][:1]))

    def _from_buffer(
        self, data: Any, dtype: Unfinished, shape: Any, order: Any, axes: Any = None
    ) -> Unfinished:
        array = self._array(data, dtype, shape, "F" if order == "F" else "C")
        return Unfinished(True, array.transpose(axes) if axes else array, dtype.is_plain)

    def _array(self, data: Any, dtype: Unfinished, shape: Any, order: Any) -> Any:
        if not dtype.is_plain:
            return None
        if dtype.is_array or len(shape) > 32 or not all(_is_dimension(dim) for dim in shape):
            raise ValueError
        flat = np.frombuffer(self._charge(data), dtype.value)
        try:
            array: Array = flat.reshape(as_shape(shape), order=order)
        except ValueError:
            raise FormatError(f"An array of shape {shape} has {flat.size} values.") from None
        return array.astype(array.dtype.str[1:], copy=False)


def _is_dimension(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 2**64


def _dtype(code: Any, *_: Any) -> Unfinished:
    code = as_text(code[:20])
    if not _PLAIN_DTYPE.fullmatch(code):
        return Unfinished(False, is_plain=False)
    return Unfinished(False, np.dtype(code))
