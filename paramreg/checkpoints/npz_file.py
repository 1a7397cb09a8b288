"""numpy's `.npz` files. Each member's zip comment, which numpy ignores, holds its aliases."""

import functools
import lzma
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from paramreg.arrays import Array, as_dtype, as_shape, require_memory
from paramreg.checkpoints import files
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError

_NPY: Any = np.lib.format
_COMMENT_MARK = b"paramreg"
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError),
    *(ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError),
)


@contextmanager
def _reading(path: PathLike, what: str) -> Iterator[None]:
    with files.reading(path):
        try:
            yield
        except _DAMAGE as error:
            raise FormatError(f"{what} is damaged or cut short: {str(error)[:120]}") from None


def read(path: PathLike) -> tuple[dict[str, Stored], Table]:
    """The tensors and the table of a file. Only the members' headers are read now."""
    tensors, table = {}, Table()
    with _reading(path, "This zip file"):
        archive = zipfile.ZipFile(path)
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if member.filename.endswith("/data.pkl"):
                raise FormatError("It is a pickle from torch.save. Save it as safetensors.")
            if name == member.filename:
                raise FormatError(f"It is a zip file, but {name!r} in it is not an array.")
            with archive.open(member) as file:
                is_old = _NPY.read_magic(file) == (1, 0)
                header = _NPY.read_array_header_1_0 if is_old else _NPY.read_array_header_2_0
                shape, _, dtype = header(file)
                as_shape(shape)
                if dtype.hasobject:
                    raise FormatError(f"{name!r} holds pickled objects, which are never loaded.")
                if math.prod(shape) * dtype.itemsize != member.file_size - file.tell():
                    raise FormatError(f"The values of {name!r} do not fit its shape, {shape}.")
            tensors[name] = Stored(
                shape, as_dtype(dtype), functools.partial(_load, path, archive, member)
            )
            if member.comment.startswith(_COMMENT_MARK):
                part = Table.from_json(member.comment.removeprefix(_COMMENT_MARK))
                for key in ("aliases", "tags", "state"):
                    getattr(table, key).update(getattr(part, key))
                table.random, table.optimizers = part.random, part.optimizers
    return tensors, table


def _load(path: PathLike, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with _reading(path, repr(member.filename)):
        require_memory("Unpacking it", sum(other.file_size for other in archive.infolist()))
        with archive.open(member) as file:
            array: Array = _NPY.read_array(file, allow_pickle=False)
            file.read()  # Reaching the end checks the checksum.
    return array.astype(as_dtype(array.dtype), copy=False)


def write(path: PathLike, tensors: Mapping[str, Stored], table: Table) -> None:
    """Write a file atomically, with one tensor in memory at a time."""
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, stored in tensors.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            member.comment = _COMMENT_MARK + table.part(name).to_json().encode()
            if stored.dtype.kind not in "biufc" or stored.dtype.isbuiltin != 1:
                raise FormatError(f"npz cannot hold {name!r}, of the dtype {stored.dtype}.")
            if member.filename != f"{name}.npy" or len(member.comment) > 0xFFFF:
                raise FormatError(f"npz cannot hold the name or the aliases of {name!r}.")
            with archive.open(member, "w", force_zip64=True) as entry:
                _NPY.write_array(entry, stored.load(), allow_pickle=False)
