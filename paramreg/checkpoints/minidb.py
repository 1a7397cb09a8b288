"""Caffe2's checkpoints: named blobs in a minidb, large tensors in several records."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from paramreg.arrays import CAFFE2_CODES, Array
from paramreg.checkpoints import files
from paramreg.checkpoints.records import Bytes, first_key, scan, write_record
from paramreg.checkpoints.storage import Unreadable
from paramreg.checkpoints.stored import Stored, Table
from paramreg.checkpoints.tensors import (
    CHUNK_SIZE,
    UnknownType,
    decode_chunks,
    encode_chunks,
    message_class,
)
from paramreg.errors import FormatError, ParamregError

VERSION = 1
_BLOB = "paramreg.PackedBlob"
_CHUNK_SEPARATOR = "#%"
_STRING_TYPE = b"std::string"


class Opaque(NamedTuple):
    """A blob that is neither a tensor nor a string, such as a mutex."""

    type: str
    content: bytes = b""


Blob: TypeAlias = Array | bytes | Opaque


def is_minidb(data: Bytes) -> bool:
    """Whether the data starts like a minidb."""
    return first_key(data) is not None


class Blobs(Mapping[str, Blob]):
    """The blobs of a minidb by name, each decoded when it is asked for."""

    def __init__(self, path: files.PathLike) -> None:
        self._path, self._data = path, files.mapped(path)
        self._places: dict[str, list[slice]] = {}
        with files.reading(path):
            records = list(scan(self._data))
            _check_mark(_parse(self._data[records[0][1]]).mark, len(records))
            for key, place in records:
                self._places.setdefault(_blob_name(key), []).append(place)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Blob:
        places = self._places[name]
        with files.reading(self._path):
            try:
                return _decode(_parse(self._data[place]) for place in places)
            except ParamregError as error:
                error.args = (f"The blob {name!r}: {str(error).rstrip('.')}.",)
                raise


def _parse(record: bytes) -> Any:
    return message_class(_BLOB).FromString(record)


def _check_mark(mark: Any, found: int) -> None:
    if mark.version > VERSION:
        raise FormatError(
            f"It has format version {mark.version}, but this paramreg reads up to {VERSION}. "
            "Upgrade paramreg."
        )
    if found < mark.records:
        raise FormatError(f"It is cut short: {found} of its {mark.records} records are left.")


def _blob_name(key: bytes) -> str:
    try:
        return key.decode().partition(_CHUNK_SEPARATOR)[0]
    except UnicodeDecodeError:
        raise FormatError(f"The name {key[:40]!r} is not UTF-8 text.") from None


def _decode(records: Iterator[Any]) -> Blob:
    first = next(records)
    if first.HasField("tensor"):
        return decode_chunks(record.tensor for record in itertools.chain([first], records))
    kind = first.type.decode(errors="replace")
    if not kind.isprintable() or kind in ("", "Tensor"):
        raise FormatError("its record holds no saved blob")
    if first.type != _STRING_TYPE:
        return Opaque(kind, first.content)
    if next(records, None) is not None:
        raise FormatError("it is stored twice")
    return bytes(first.content)


def holds(stored: Stored) -> bool:
    """Whether a tensor can be written as it is."""
    dtype = stored.dtype
    return dtype in CAFFE2_CODES or dtype.kind in "SU" or dtype.name == "bfloat16"


def read(path: files.PathLike) -> tuple[dict[str, Stored], Table]:
    """The tensors of a minidb, as a checkpoint's. Blobs that are no tensors are left out."""
    blobs, tensors = Blobs(path), {}
    for name in blobs:
        try:
            if isinstance(blob := blobs[name], np.ndarray):
                tensors[name] = Stored.of(blob)
        except FormatError as error:
            if not isinstance(error.__cause__, UnknownType):
                raise
            tensors[name] = Unreadable(path, str(error.__cause__), "unknown").stored()
    return tensors, Table()


def write_tensors(
    path: files.PathLike, items: Iterable[tuple[str, Blob]], chunk_size: int = CHUNK_SIZE
) -> None:
    """Write a minidb atomically, a chunk at a time.

    The first record ends with the count of all records, in a field that Caffe2 ignores.
    """
    with files.replacing(path) as file:
        records = _records(path, items, chunk_size)
        key, value = next(records)
        write_record(file, key, value + _mark(0))
        mark_at, count = file.tell() - len(_mark(0)), 1
        for key, value in records:
            write_record(file, key, value)
            count += 1
        file.seek(mark_at)
        file.write(_mark(count))


def _mark(records: int) -> bytes:
    return bytes(
        message_class(_BLOB)(mark={"version": VERSION, "records": records}).SerializeToString()
    )


def _records(
    path: files.PathLike, items: Iterable[tuple[str, Blob]], chunk_size: int
) -> Iterator[tuple[bytes, bytes]]:
    seen: set[str] = set()
    for name, blob in items:
        try:
            if name in seen:
                raise FormatError("two blobs have this name")
            seen.add(name)
            yield from _encode(name, blob, chunk_size)
        except (FormatError, UnicodeEncodeError) as error:
            raise FormatError(f"Cannot write {name!r} to {path}: {error}.") from None
    if not seen:
        raise FormatError(f"Cannot write {path}: a minidb needs at least one blob.")


def _encode(name: str, blob: Blob, chunk_size: int) -> Iterator[tuple[bytes, bytes]]:
    if not name or _CHUNK_SEPARATOR in name:
        raise FormatError(f"a name in a minidb is not empty and has no {_CHUNK_SEPARATOR!r}")
    key = name.encode()
    if isinstance(blob, bytes):
        blob = Opaque(_STRING_TYPE.decode(), blob)
    if isinstance(blob, Opaque):
        record = message_class(_BLOB)(name=key, type=blob.type.encode(), content=blob.content)
        yield key, record.SerializeToString()
        return
    for number, tensor in enumerate(encode_chunks(np.asarray(blob), chunk_size)):
        tensor.name = key
        record = message_class(_BLOB)(name=key, type=b"Tensor", tensor=tensor)
        yield f"{name}{_CHUNK_SEPARATOR}{number}".encode(), record.SerializeToString()
