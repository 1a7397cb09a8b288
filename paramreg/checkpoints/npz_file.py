"""numpy's `.npz` files. Each member's zip comment, which numpy ignores, holds its aliases."""

import copy
import dataclasses
import functools
import math
import tokenize
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from paramreg.arrays import Array, as_shape, require_memory
from paramreg.checkpoints import files, storage
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.storage import Unreadable
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError

_NPY: Any = np.lib.format
_COMMENT_MARK = b"paramreg"
#: Of a name or a comment in a zip file.
_LONGEST = 0xFFFF
#: The member for what no comment has room for, with a table on each line.
_OVERFLOW = "paramreg.jsonl"
_BAD_HEADER = (TypeError, SyntaxError, tokenize.TokenError)


def holds(stored: Stored) -> bool:
    """Whether a tensor can be written as it is."""
    return stored.dtype.kind in "biufcSU" and stored.dtype.type.__module__ == "numpy"


def read(path: PathLike, archive: zipfile.ZipFile) -> tuple[dict[str, Stored], Table]:
    """The tensors and the table of a file. Only the members' headers are read now."""
    tensors, parts = {}, []
    unpacked = sum(member.file_size for member in archive.infolist())
    with files.unzipping(path, "This zip file", *_BAD_HEADER):
        for member in archive.infolist():
            if member.filename == _OVERFLOW:
                require_memory("Unpacking it", unpacked)
                parts += archive.read(member).splitlines()
            elif not (member.filename.endswith("/") or member.filename.startswith("__MACOSX/")):
                name = member.filename.removesuffix(".npy")
                tensors[name] = _stored(path, archive, member, unpacked)
            if member.comment.startswith(_COMMENT_MARK):
                parts.append(member.comment.removeprefix(_COMMENT_MARK))
        if tensors and not any(map(storage.is_readable, tensors.values())):
            next(iter(tensors.values())).load()
        return tensors, merged(map(Table.from_json, parts))


def merged(parts: Iterable[Table]) -> Table:
    """One table with the entries of all."""
    table = Table()
    for part in parts:
        for key, entries in vars(part).items():
            if isinstance(entries, dict):
                getattr(table, key).update(entries)
        table.random = part.random or table.random
    return table


def _stored(
    path: PathLike, archive: zipfile.ZipFile, member: zipfile.ZipInfo, unpacked: int
) -> Stored:
    name = member.filename.removesuffix(".npy")
    if name == member.filename:
        why = f"It is a zip file, but {name!r} in it is not an array."
        return Unreadable(path, why, "file").stored()
    with archive.open(member) as file:
        is_old = _NPY.read_magic(file) == (1, 0)
        header = _NPY.read_array_header_1_0 if is_old else _NPY.read_array_header_2_0
        shape, _, dtype = header(file)
        size = member.file_size - file.tell()
    as_shape(shape)
    if dtype.hasobject:
        why = f"{name!r} holds pickled objects, which are never loaded."
        return Unreadable(path, why, "object").stored(shape)
    if math.prod(shape) * dtype.itemsize != size:
        raise FormatError(f"The values of {name!r} do not fit its shape, {shape}.")
    if dtype.kind not in "biufcSU":
        why = f"{name!r} has the dtype {dtype}, which is neither numbers nor text."
        return Unreadable(path, why, dtype.name).stored(shape)
    load = functools.partial(_load, path, archive, member, unpacked)
    return Stored(shape, dtype if dtype.isnative else np.dtype(dtype.str[1:]), load)


def _load(
    path: PathLike, archive: zipfile.ZipFile, member: zipfile.ZipInfo, unpacked: int
) -> Array:
    with files.unzipping(path, repr(member.filename), *_BAD_HEADER):
        require_memory("Unpacking it", unpacked)
        with archive.open(member) as file:
            array: Array = _NPY.read_array(file, allow_pickle=False)
            file.read()  # Reaching the end checks the checksum.
    return array if array.dtype.isnative else array.astype(array.dtype.str[1:])


def write(path: PathLike, tensors: Mapping[str, Stored], table: Table) -> None:
    """Write a file atomically, with one tensor in memory at a time."""
    overflow = []
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for (name, stored), part in zip(tensors.items(), _parts(table, tensors)):
            member = zipfile.ZipInfo(f"{name}.npy")
            if not holds(stored):
                kind = storage.dtype_name(stored)
                raise FormatError(f"npz cannot hold {name!r}, of the dtype {kind}.")
            is_kept = member.filename == f"{name}.npy" and files.is_unicode(name)
            if not is_kept or len(member.filename.encode()) > _LONGEST:
                raise FormatError(f"npz cannot hold the name {name[:200]!r}.")
            as_shape(stored.shape)
            if len(_COMMENT_MARK + part) > _LONGEST:
                overflow.append(part)
            else:
                member.comment = _COMMENT_MARK + part
            with archive.open(member, "w", force_zip64=True) as entry:
                _NPY.write_array(entry, stored.load(), allow_pickle=False)
        if overflow:
            archive.writestr(zipfile.ZipInfo(_OVERFLOW), b"\n".join(overflow))


def _parts(table: Table, names: Mapping[str, Stored]) -> Iterator[bytes]:
    """What the table tells of each tensor. No tensor searches the ties of the others."""
    aliases: dict[str, dict[str, Any]] = defaultdict(dict)
    views = copy.copy(aliases)
    for alias, name in table.aliases.items():
        aliases[name][alias] = name
    for alias, view in table.views.items():
        views[view.root][alias] = view
    for name in names:
        own = dataclasses.replace(table, aliases=aliases[name], views=views[name])
        yield own.part(name).to_json().encode()
