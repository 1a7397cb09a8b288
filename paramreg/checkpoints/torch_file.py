"""The files of `torch.save`, without torch. No code in them runs, and their tensors are mapped.

A file is a zip of `data.pkl` and a member `data/<key>` for each storage. Before PyTorch 1.6 it was
five pickles (a magic number, a version, the system, the object and the keys), and then a count and
the bytes of each storage. In the pickle, a tensor is an offset, a shape and strides into a storage.
"""

import functools
import io
import math
import mmap
import pickle
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from paramreg.arrays import Array, DType, as_shape, raw_bytes, require_memory
from paramreg.checkpoints import files, pickles, storage
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.storage import Unreadable
from paramreg.checkpoints.stored import Stored, Table
from paramreg.checkpoints.unpickling import Source, Unfinished, Unpickler, as_text
from paramreg.errors import FormatError, listing
from paramreg.registry import derived

_LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_CLASSES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "Untyped": "uint8",
}
_DTYPE = re.compile(r"(b?float|u?int|complex)(16|32|64|128)|u?int8|bool|float8_\w+")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
#: Strides of 0 let a few bytes stand for any number of values. Real files do that for masks.
_MOST_REPEATED = 1 << 30
#: One state dict may be saved under several keys, but references can also go round.
_MOST_VISITS = 8
_ALIGNMENT = 64


class _Storage(NamedTuple):
    key: str
    dtype: str
    length: int


class _Tensor(NamedTuple):
    storage: _Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unusual(NamedTuple):
    """A tensor that is no plain array, such as a sparse one."""

    kind: str


class _TensorUnpickler(Unpickler):
    def __init__(self, file: Source, size: int) -> None:
        super().__init__(file, size)
        self.storages: dict[str, _Storage] = {}

    def persistent(self, key: Any) -> Any:
        if as_text(key[0]) == "module":  # A legacy file has the source of each class.
            return key[1]
        _, kind, name, _, length, *part = key
        if any(part) or type(length) is not int or len(name) > 100:
            raise ValueError
        dtype = _CLASSES.get(kind.name.rpartition(".")[2].removesuffix("Storage"), "uint8")
        return self.storages.setdefault(as_text(name), _Storage(as_text(name), dtype, length))

    def dictionary(self, items: list[Any]) -> dict[Any, Any]:
        items[::2] = [str(k) if type(k) is int and abs(k) < 2**63 else k for k in items[::2]]
        return super().dictionary(items)

    def builder(self, module: str, name: str) -> Any:
        match module, name:
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return _tensor
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda *a: _tensor(*a[:6], *a[7:], dtype=a[6].name.removeprefix("torch."))
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda data, *_: data
            case "torch.nn.parameter", "Parameter":
                return lambda data, *_: data
            case "torch._tensor", "_rebuild_from_type_v2":
                return _of_subclass
            case "torch._utils", _ if name.startswith("_rebuild_"):
                kind = name.removeprefix("_rebuild_").replace("qtensor", "quantized").split("_")[0]
                return lambda *_: _Unusual(kind)
        return super().builder(module, name)


def _tensor(source: Any, offset: Any, shape: Any, strides: Any, *more: Any, dtype: str = "") -> Any:
    if not isinstance(source, _Storage) or not len(shape) == len(strides) <= 32:
        raise ValueError
    if not all(type(n) is int and abs(n) < 2**63 for n in (offset, *shape, *strides)):
        raise ValueError
    if any(more[2:]):
        return _Unusual("conjugated or negated")
    # The stride of an axis of length 1 says nothing.
    strides = tuple([0 if dim == 1 else step for dim, step in zip(shape, strides)])
    return _Tensor(source, dtype or source.dtype, offset, tuple(shape), strides)


def _of_subclass(make: Any, cls: Any, arguments: Any, *_: Any) -> Any:
    return _tensor(*arguments[:8]) if make is _tensor else _Unusual("subclass")


def is_legacy(data: mmap.mmap) -> bool:
    """Whether the data starts like a file from before PyTorch 1.6."""
    return data[:1] == b"\x80" and _LEGACY_MAGIC in data[:32]


def pickle_of(archive: zipfile.ZipFile) -> str | None:
    """The member that holds the pickle, if `torch.save` wrote the archive."""
    return next((n for n in archive.namelist() if n.partition("/")[2] == "data.pkl"), None)


class File:
    """An opened file. `archive` is None for a legacy one."""

    def __init__(self, path: PathLike, archive: zipfile.ZipFile | None) -> None:
        self._path, self._data, self._archive = path, files.mapped(path), archive
        #: Per storage, its size in bytes, and its first byte or its member.
        self._places: dict[str, tuple[int, int | zipfile.ZipInfo]] = {}
        self._is_big_endian = False
        with files.unzipping(path, "This file of torch.save"):
            self._top = self._open_zip(archive) if archive else self._open_legacy()
        self._weights = pickles.section(self._top, _has_tensors)
        self.is_nested = self._weights is not self._top

    def _open_zip(self, archive: zipfile.ZipFile) -> Any:
        root = (pickle_of(archive) or "").removesuffix("data.pkl")
        members = {member.filename.removeprefix(root): member for member in archive.infolist()}
        if "constants.pkl" in members:
            raise FormatError("It is a TorchScript program. Save its state_dict() instead.")
        packed = (m.file_size for m in members.values() if m.compress_type)
        require_memory("Unpacking it", sum(packed))
        if "byteorder" in members:
            self._is_big_endian = archive.read(members["byteorder"]) == b"big"
        for name, member in members.items():
            self._places[name.removeprefix("data/")] = member.file_size, member
        text = archive.read(members["data.pkl"])
        self._unpickler = _TensorUnpickler(io.BytesIO(text), len(text))
        return self._unpickler.load()

    def _open_legacy(self) -> Any:
        self._unpickler = _TensorUnpickler(self._data, len(self._data))
        *_, top, keys = (self._unpickler.load() for _ in range(5))
        start = self._data.tell()
        if not isinstance(keys, list) or not all(isinstance(key, str | bytes) for key in keys):
            raise FormatError("Its list of storages is damaged.")
        for key in map(as_text, keys):
            found = self._unpickler.storages.get(key)
            count = int.from_bytes(self._data[start : start + 8], "little")
            size = count * storage.itemsize(storage.kind_of(found.dtype) or "") if found else 0
            if not found or found.length != count or start + 8 + size > len(self._data):
                raise FormatError(f"It is damaged or cut short in the storage at byte {start}.")
            self._places[key] = size, start + 8
            start += 8 + size
        return top

    def contents(self) -> tuple[dict[str, Stored], Table]:
        """The weights. Names of the very same view of one storage are tied to the first."""
        tensors: dict[str, Stored] = {}
        table, first, repeated = Table(), dict[_Tensor, str](), 0
        with files.reading(self._path):
            for name, entry in _flattened(self._weights):
                if name in tensors or name in table.aliases:
                    raise FormatError(f"Two of its tensors have the name {name!r}.")
                if isinstance(entry, Unfinished):
                    tensors[name] = pickles.as_stored(self._path, name, entry)
                elif isinstance(entry, _Unusual):
                    why = f"{name!r} is a {entry.kind} tensor, which is no plain array."
                    tensors[name] = Unreadable(self._path, why, entry.kind).stored()
                elif 0 not in entry.shape and first.setdefault(entry, name) != name:
                    table.aliases[name] = first[entry]
                else:
                    tensors[name] = self._stored(name, entry)
                    size = self._places[entry.storage.key][0]
                    repeated += max(storage.nbytes(tensors[name]) - size, 0)
            if repeated > _MOST_REPEATED + len(self._data):
                raise FormatError("The sizes of its tensors go far beyond their storages.")
            named = listing(self._unpickler.unknown, 2)
            if not tensors or (named and not any(t.shape for t in tensors.values())):  # A loss.
                raise FormatError(
                    f"It holds objects of {named}, whose code is never run. Save the state_dict()."
                    if named
                    else "It is a file of torch.save, but holds no tensors."
                )
        pickles.report_unknown(self._path, self._unpickler)
        return tensors, table

    def beside(self) -> list[str]:
        """The keys of what the file holds beside the weights, such as an optimizer."""
        top = self._top if isinstance(self._top, dict) else {}
        if self.is_nested:
            return [as_text(key) for key, value in top.items() if value is not self._weights]
        return [as_text(key) for key, value in top.items() if not _has_tensors({key: value})]

    def other_weights(self) -> list[str]:
        """The keys beside the weights that hold further matrices, such as an average."""
        top = self._top if self.is_nested else {}
        others = {key: value for key, value in top.items() if value is not self._weights}
        ours = {id(entry) for _, entry in _flattened(self._weights)} if others else set()
        keys = (
            name.partition(".")[0]
            for name, entry in _flattened(others)
            if isinstance(entry, _Tensor) and len(entry.shape) > 1 and id(entry) not in ours
        )
        return list(dict.fromkeys(keys))

    def _stored(self, name: str, tensor: _Tensor) -> Stored:
        source, dtype_name, offset, shape, strides = tensor
        as_shape(shape)
        if source.key not in self._places:
            raise FormatError(f"The storage of {name!r} is missing.")
        dtype = storage.kind_of(dtype_name) if _DTYPE.fullmatch(dtype_name) else None
        if dtype is None:
            why = f"{name!r} has the dtype {dtype_name}, which numpy cannot hold."
            return Unreadable(self._path, why, dtype_name).stored(shape)
        if 0 in shape:
            require_memory(repr(name), math.prod(filter(None, shape)), 2**56)
            return storage.Viewer(dtype, functools.partial(np.empty, shape)).stored(shape)
        last = offset + sum([(dim - 1) * step for dim, step in zip(shape, strides)])
        size = self._places[source.key][0]
        if min((offset, *strides)) < 0 or (last + 1) * storage.itemsize(dtype) > size:
            raise FormatError(
                f"{name!r} has the shape {shape}, the strides {strides} and the offset {offset}, "
                f"which reach beyond its storage of {size} bytes."
            )
        view_as = functools.partial(self._load, tensor)
        return storage.Viewer(dtype, view_as, (self._path, source.key)).stored(shape)

    def _load(self, tensor: _Tensor, dtype: DType) -> Array:
        with files.unzipping(self._path, f"The storage {tensor.storage.key!r}", TypeError):
            data, start = self._bytes(*self._places[tensor.storage.key])
            start += tensor.offset * dtype.itemsize
            strides = [step * dtype.itemsize for step in tensor.strides]
            array = storage.view(data, start, tensor.shape, dtype, strides)
        return array.byteswap() if self._is_big_endian else array

    def _bytes(self, size: int, place: int | zipfile.ZipInfo) -> tuple[bytes | mmap.mmap, int]:
        if isinstance(place, int):
            return self._data, place
        if place.compress_type and self._archive:  # The file was zipped again by another tool.
            return self._archive.read(place), 0
        start = place.header_offset + _LOCAL_HEADER.size
        header = self._data[max(place.header_offset, 0) : start].ljust(_LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(header[: _LOCAL_HEADER.size])
        if magic != b"PK\x03\x04" or start + sum(lengths) + size > len(self._data):
            raise ValueError("its place in the file is wrong")
        return self._data, start + sum(lengths)


def _has_tensors(value: object) -> bool:
    return next(_flattened(value), None) is not None


def _flattened(top: object) -> Iterator[tuple[str, _Tensor | _Unusual | Unfinished]]:
    """The tensors in nested dicts and lists, with dotted names. Optimizers are left out."""
    pending: list[tuple[str, Any]] = [("", top)]
    seen: Counter[int] = Counter()
    while pending:
        name, value = pending.pop()
        if isinstance(value, _Tensor | _Unusual | Unfinished):
            yield name[1:] or "tensor", value
        elif type(value) in (dict, list, tuple) and len(name) < 1000:
            seen[id(value)] += 1
            if seen[id(value)] > _MOST_VISITS:
                continue
            items = value.items() if isinstance(value, dict) else enumerate(value)
            named = {as_text(k[:1000]) if isinstance(k, str | bytes) else k: v for k, v in items}
            if "param_groups" not in named:
                pending += [(f"{name}.{key}", item) for key, item in reversed(named.items())]


def holds(stored: Stored) -> bool:
    """Whether a tensor can be written as it is."""
    return _DTYPE.fullmatch(stored.dtype.name) is not None and stored.dtype.name != "float128"


def write(path: PathLike, tensors: Mapping[str, Stored], table: Table) -> None:
    """Write a dict of tensors for `torch.load`, atomically. Tied names get one storage."""
    keys = {name: str(key) for key, name in enumerate(tensors)}
    targets: dict[str, str | derived.View] = {name: name for name in tensors}
    for ties in (table.aliases, table.views):
        targets.update((alias, ties[alias]) for alias in ties if alias not in tensors)
    for name, stored in tensors.items():
        if not holds(stored):
            kind = storage.dtype_name(stored)
            raise FormatError(f"PyTorch cannot hold {name!r}, of the dtype {kind}.")
    entries = [
        _literal(name)
        + _pickled(tensors[derived.root_of(target)], keys[derived.root_of(target)], target)
        for name, target in targets.items()
    ]
    text = b"\x80\x02}" + pickle.MARK + b"".join(entries) + pickle.SETITEMS + pickle.STOP
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in (("data.pkl", text), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
        for name, stored in tensors.items():
            member = zipfile.ZipInfo(f"archive/data/{keys[name]}")
            # An extra field aligns the values, for readers that map them. Zip64's takes 20 bytes.
            padding = -(file.tell() + _LOCAL_HEADER.size + len(member.filename) + 24) % _ALIGNMENT
            member.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as entry:
                for block in storage.blocks(stored.load()):
                    entry.write(raw_bytes(block).data)


def _literal(value: object) -> bytes:
    """The instructions for a string, a number or a tuple of them."""
    return pickle.dumps(value, 2)[2:-1]


def _pickled(stored: Stored, key: str, target: str | derived.View) -> bytes:
    """The call that makes a tensor or a view of it. The newer dtypes have no storage class."""
    shape, dtype = tuple(map(int, stored.shape)), stored.dtype.name
    kind = next((kind for kind, name in _CLASSES.items() if name == dtype), None)
    length = math.prod(shape) if kind else storage.nbytes(stored)
    named = f"ctorch\n{kind}Storage\n" if kind else "ctorch.storage\nUntypedStorage\n"
    source = [_literal("storage"), named.encode(), *map(_literal, (key, "cpu", length))]
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    offset = 0
    for step in target.chain() if isinstance(target, derived.View) else ():
        if isinstance(step, derived.Rows):
            offset, shape = offset + step.start * strides[0], (step.stop - step.start, *shape[1:])
        else:
            shape, strides = shape[::-1], strides[::-1]
    arguments = [
        pickle.MARK + b"".join(source) + pickle.TUPLE + pickle.BINPERSID,
        *map(_literal, (offset, shape, strides, False)),
        b"ccollections\nOrderedDict\n" + pickle.EMPTY_TUPLE + pickle.REDUCE,
        b"" if kind else f"ctorch\n{dtype}\n".encode(),
    ]
    function = f"ctorch._utils\n_rebuild_tensor_v{2 if kind else 3}\n".encode()
    return function + pickle.MARK + b"".join(arguments) + pickle.TUPLE + pickle.REDUCE
