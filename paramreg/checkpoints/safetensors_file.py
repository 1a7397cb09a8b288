"""safetensors files.

The library validates a file, but copies what it reads and, in most of its versions, all that it
writes. So tensors are mapped at the header's offsets, and written one by one after the header.
"""

import functools
import json
import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from paramreg.arrays import as_shape, raw_bytes
from paramreg.checkpoints import files, storage
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.storage import Unreadable
from paramreg.checkpoints.stored import TABLE_KEY, Stored, Table
from paramreg.errors import FormatError

#: The library reads no longer header.
LONGEST_HEADER = 100_000_000
#: The dtypes that every version of the library knows.
_COMMON = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = _COMMON | {
    "C64": "complex64",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPES.items()}


def holds(stored: Stored) -> bool:
    """Whether a tensor can be written as it is."""
    if isinstance(stored.load, Unreadable):
        return stored.load.raw is not None
    return storage.dtype_name(stored) in _CODES


def read(path: PathLike) -> tuple[dict[str, Stored], Table]:
    """The tensors and the table of one file."""
    data = files.mapped(path)
    with files.reading(path):
        try:
            header, start = _header(data)
            metadata = dict(header.pop("__metadata__", None) or {})
            if all(entry["dtype"] in _COMMON for entry in header.values()):
                _validate(path)
            tensors = {name: _stored(path, name, header[name], data, start) for name in header}
            # This is how safetensors.torch.save_model notes the names that it dropped.
            dropped = {n: kept for n, kept in metadata.items() if kept in tensors and n != "format"}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            _validate(path)
            raise FormatError("Its safetensors header is damaged.") from None
        if TABLE_KEY in metadata:
            return tensors, Table.from_json(metadata[TABLE_KEY])
    return tensors, Table(dropped)


def notes(path: PathLike) -> dict[str, str]:
    """The metadata of a sound file, without what `read` makes its table from."""
    with files.mapped(path) as data:
        header = _header(data)[0]
    metadata = header.pop("__metadata__", None) or {}
    return {key: text for key, text in metadata.items() if key != TABLE_KEY and text not in header}


def _header(data: mmap.mmap) -> tuple[Any, int]:
    length = int.from_bytes(data[:8], "little")
    if length > LONGEST_HEADER:
        raise ValueError
    return json.loads(data[8 : 8 + length]), 8 + length


def _validate(path: PathLike) -> None:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy"):  # type: ignore[no-untyped-call,unused-ignore]
            pass
    except safetensors.SafetensorError as error:
        raise FormatError(f"It is not a whole safetensors file: {error}.") from None


def _stored(path: PathLike, name: str, entry: Any, data: mmap.mmap, start: int) -> Stored:
    code, shape, (begin, end) = "" + entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    as_shape(shape)
    if not (type(begin) is type(end) is int and 0 <= begin <= end <= len(data) - start):
        raise FormatError(f"It is not a whole safetensors file: {name!r} lies beyond its end.")
    view = functools.partial(storage.view, data, start + begin)
    dtype = storage.kind_of(_DTYPES[code]) if code in _DTYPES else None
    if dtype is None:
        size, byte = (end - begin,), np.dtype(np.uint8)
        why = f"{name!r} has the dtype {code}, which numpy cannot hold."
        raw = Stored(size, byte, functools.partial(view, size, byte))
        return Unreadable(path, why, code, raw).stored(shape)
    stored = storage.Viewer(dtype, functools.partial(view, shape)).stored(shape)
    if storage.nbytes(stored) != end - begin:
        raise FormatError(f"The values of {name!r} do not fit its shape, {shape}.")
    return stored


def write(
    path: PathLike,
    tensors: Mapping[str, Stored],
    table: Table | None,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Write a file atomically, with one tensor in memory at a time. `notes` are more metadata."""
    # Transformers refuses metadata without a format that it knows.
    metadata = {"format": "pt", **(notes or {}), **({TABLE_KEY: table.to_json()} if table else {})}
    header: dict[str, Any] = {"__metadata__": metadata}
    sources, offset = [], 0
    # The widest dtypes go first, which aligns every tensor.
    for name, stored in sorted(tensors.items(), key=lambda item: -storage.itemsize(item[1].kind)):
        kind, end = storage.dtype_name(stored), offset + storage.nbytes(stored)
        if not holds(stored):
            raise FormatError(f"safetensors cannot hold {name!r}, of the dtype {kind}.")
        if name in header or not files.is_unicode(name):
            raise FormatError(f"safetensors cannot hold the name {name!r}.")
        code, shape = _CODES.get(kind, kind), as_shape(stored.shape)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, end)}
        sources.append(getattr(stored.load, "raw", stored))
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LONGEST_HEADER:
        raise FormatError(
            f"Cannot write {path}: its names, aliases and tags need a header of {len(text):,} "
            f"bytes, and safetensors reads at most {LONGEST_HEADER:,}. Save it as .npz."
        )
    with files.replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for stored in sources:
            for block in storage.blocks(storage.bits(stored)):
                file.write(raw_bytes(block if block.dtype.isnative else block.byteswap()).data)
