"""safetensors files, single or in Hugging Face's shards.

The library validates a file, but copies what it reads and, in most of its versions, all that it
writes. So tensors are mapped at the header's offsets, and written one by one after the header.
"""

import functools
import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paramreg.arrays import Array, DType, as_dtype, as_shape, raw_bytes
from paramreg.checkpoints import files
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.stored import TABLE_KEY, Stored, Table
from paramreg.errors import FormatError

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}


def read(path: PathLike) -> tuple[dict[str, Stored], Table]:
    """The tensors and the table of one file."""
    import safetensors

    data = files.mapped(path)
    with files.reading(path):
        try:
            with safetensors.safe_open(path, "numpy"):  # type: ignore[no-untyped-call,unused-ignore]
                pass
        except safetensors.SafetensorError as error:
            raise FormatError(f"It is not a whole safetensors file: {error}.") from None
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        metadata = header.pop("__metadata__", None) or {}
        tensors = {name: _stored(name, entry, data, start) for name, entry in header.items()}
        if TABLE_KEY in metadata:
            return tensors, Table.from_json(metadata[TABLE_KEY])
    # This is how safetensors.torch.save_model notes the names that it dropped.
    dropped = {
        name: kept for name, kept in metadata.items() if kept in tensors and name != "format"
    }
    return tensors, Table(dropped)


def _stored(name: str, entry: Any, data: mmap.mmap, start: int) -> Stored:
    if entry["dtype"] not in _DTYPES:
        raise FormatError(f"{name!r} has the dtype {entry['dtype']}, which numpy cannot hold.")
    shape, dtype = tuple(entry["shape"]), as_dtype(_DTYPES[entry["dtype"]])
    as_shape(shape)
    offset = start + entry["data_offsets"][0]
    return Stored(shape, dtype, functools.partial(_view, data, offset, shape, dtype))


def _view(data: mmap.mmap, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
    return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)


def read_shards(index: PathLike, weight_map: Any) -> tuple[dict[str, Stored], Table]:
    """The tensors of the files that a `*.safetensors.index.json` lists."""
    tensors: dict[str, Stored] = {}
    table = Table()
    with files.reading(index):
        if not isinstance(weight_map, dict) or not all(
            isinstance(f, str) for f in weight_map.values()
        ):
            raise FormatError("It is JSON, but not an index of safetensors files.")
        for shard in dict.fromkeys(weight_map.values()):
            if Path(shard).name != shard or "\0" in shard:
                raise FormatError(f"It lists {shard!r}, which is not a file beside it.")
            found, noted = read(Path(index).with_name(shard))
            for name in found.keys() & tensors.keys():
                raise FormatError(f"Two of its files hold {name!r}.")
            tensors.update(found)
            table.aliases.update(noted.aliases)
        for name in weight_map.keys() - tensors.keys() - table.aliases.keys():
            raise FormatError(f"It lists {name!r}, but {weight_map[name]} does not hold that.")
    return tensors, table


def write(path: PathLike, tensors: Mapping[str, Stored], table: Table) -> None:
    """Write a file atomically, with one tensor in memory at a time."""
    # Transformers refuses metadata without a format that it knows.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", TABLE_KEY: table.to_json()}}
    # The widest dtypes go first, which aligns every tensor.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    offset = 0
    for name in names:
        shape, dtype, _ = tensors[name]
        if dtype.name not in _CODES or name in header:
            raise FormatError(f"safetensors cannot hold {name!r}, of the dtype {dtype}.")
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with files.replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(raw_bytes(tensors[name].load()).data)
