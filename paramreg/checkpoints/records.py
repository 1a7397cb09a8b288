"""The framing of a minidb: records of a key and a value, each preceded by both lengths."""

import mmap
import struct
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

from paramreg.errors import FormatError, ParamregError

Bytes: TypeAlias = bytes | mmap.mmap

_LENGTHS = struct.Struct("<ii")
_LONGEST_KEY = 2**16 - 1


def require_minidb(db_type: str) -> None:
    """Refuse Caffe2's other kinds of database."""
    if db_type.lower() != "minidb":
        raise ParamregError(
            f"The database type {db_type!r} is out of scope here. Use 'minidb'; CreateDB also "
            "reads examples from an 'lmdb'."
        )


def first_key(data: Bytes) -> bytes | None:
    """The key that the data starts with, if it starts like a minidb."""
    if len(data) <= _LENGTHS.size:
        return None
    key_size, value_size = _LENGTHS.unpack_from(data)
    plausible = 0 < key_size <= _LONGEST_KEY and value_size > 0
    return data[_LENGTHS.size : _LENGTHS.size + key_size] if plausible else None


def scan(data: Bytes) -> Iterator[tuple[bytes, slice]]:
    """Each record's key, and where its value lies. A stray final newline is let through."""
    if len(data) > _LENGTHS.size and first_key(data) is None:
        raise FormatError("This is not a minidb file.")
    start = 0
    while start == 0 or data[start : start + 3] not in (b"", b"\n", b"\r\n"):
        key_at = start + _LENGTHS.size
        if key_at > len(data):
            raise FormatError(f"It is cut short in the record at byte {start}.")
        key_size, value_size = _LENGTHS.unpack_from(data, start)
        if key_size <= 0 or value_size < 0:
            raise FormatError(f"The record at byte {start} is damaged: its lengths are wrong.")
        value = slice(key_at + key_size, key_at + key_size + value_size)
        if value.stop > len(data):
            raise FormatError(f"It is cut short in the record at byte {start}.")
        yield data[key_at : value.start], value
        start = value.stop


def write_record(file: BinaryIO, key: bytes, value: bytes) -> None:
    """Append one record."""
    if not (0 < len(key) <= _LONGEST_KEY and 0 < len(value) < 2**31):
        raise FormatError(
            f"A minidb record takes a key of 1 to {_LONGEST_KEY} bytes and a value of 1 byte to "
            f"2 GiB, but {key[:40]!r} has {len(key)} and {len(value)} bytes."
        )
    file.write(_LENGTHS.pack(len(key), len(value)) + key)
    file.write(value)
