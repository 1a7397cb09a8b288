"""Checkpoints that several ranks write, a part each.

The checkpoint's own path holds a small JSON index, which is replaced last. It names a folder,
`<name>.parts/<token>`, with the files `0.safetensors`, `1.safetensors` and so on. A split tensor
is the rows of all of them in order. Everything else is in the first.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from paramreg.arrays import Array
from paramreg.checkpoints import files, safetensors_file
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError, ParamregError
from paramreg.registry.values import ProcessGroup

#: The key of the format version in an index.
INDEX_KEY = "paramreg_sharded"
VERSION = 1
_TOKEN = re.compile("[0-9a-f]{16}")


class Part(Stored):
    """One rank's rows of a tensor."""


class _Joined:
    """Loads a split tensor, or some of its rows."""

    def __init__(self, parts: Sequence[Stored]) -> None:
        self.parts = parts

    def __call__(self, rows: range | None = None) -> Array:
        pieces, first = [], 0
        for part in self.parts:
            piece = part.load()
            if rows is not None:
                piece = piece[max(rows.start - first, 0) : max(rows.stop - first, 0)]
            pieces.append(piece)
            first += part.shape[0]
        filled = [piece for piece in pieces if len(piece)] or pieces[:1]
        return filled[0] if len(filled) == 1 else np.concatenate(filled)


def rows_of(stored: Stored, rows: range) -> Array:
    """Consecutive rows of a tensor. If its files are mapped, no others are read."""
    load = stored.load
    return load(rows) if isinstance(load, _Joined) else load()[rows.start : rows.stop]


def read(path: PathLike, index: Mapping[str, Any]) -> tuple[dict[str, Stored], Table]:
    """The whole tensors and the table of the checkpoint whose index is at `path`."""
    keys = (INDEX_KEY, "folder", "token", "ranks", "split")
    version, folder, token, ranks, split = fields = [index.get(key) for key in keys]
    if isinstance(version, int) and version > VERSION:
        raise FormatError(
            f"It has format version {version}, but this paramreg reads up to {VERSION}. "
            "Upgrade paramreg."
        )
    if not (
        list(map(type, fields)) == [int, str, str, int, list]
        and re.fullmatch(r"[^/\\\0]+\.parts", str(folder))
        and _TOKEN.fullmatch(str(token))
        and index["ranks"] > 0
        and all(isinstance(name, str) for name in index["split"])
    ):
        raise FormatError("Its index of parts is damaged.")
    beside = Path(os.path.realpath(path)).parent
    return _read_parts(beside / f"{folder}/{token}", ranks or 0, split or ())


def _read_parts(folder: Path, ranks: int, split: Sequence[str]) -> tuple[dict[str, Stored], Table]:
    found = [safetensors_file.read(folder / f"{rank}.safetensors") for rank in range(ranks)]
    tensors, table = found[0]
    for name in split:
        parts = [held[name] for held, _ in found if name in held and held[name].shape]
        if len(parts) < ranks or len({(part.shape[1:], part.dtype) for part in parts}) > 1:
            raise FormatError(f"The parts in {folder} do not add up to {name!r}.")
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        tensors[name] = Stored(shape, parts[0].dtype, _Joined(parts))
    return tensors, table


def write(path: PathLike, tensors: Mapping[str, Stored], table: Table, group: ProcessGroup) -> None:
    """Write this rank's part. Once every rank has, the checkpoint takes the place of `path`."""
    activity = f"saving {path}"
    token = group.together(activity, lambda: secrets.token_hex(8))[0]
    folder = _parts_folder(path) / token
    split = {name: stored for name, stored in tensors.items() if isinstance(stored, Part)}

    def write_part() -> None:
        mine = (split, Table()) if group.rank else (tensors, table)
        safetensors_file.write(folder / f"{group.rank}.safetensors", *mine)

    def publish() -> None:
        if group.rank:
            return
        _read_parts(folder, group.size, list(split))  # Fails if the ranks do not share the folder.
        index = {
            "folder": folder.parent.name,
            "token": token,
            "ranks": group.size,
            "split": [*split],
        }
        with files.replacing(path) as file:
            file.write(json.dumps({INDEX_KEY: VERSION, **index}, indent=1).encode() + b"\n")
        remove_parts(path, keep=token)

    try:
        group.together(activity, write_part)
    except ParamregError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    group.together(activity, publish)


def remove_parts(path: PathLike, keep: str = "") -> None:
    """Remove what earlier or unfinished saves to `path` left. The next save retries any failure."""
    folder = _parts_folder(path)
    with suppress(OSError):
        for save in list(folder.iterdir()):
            if _TOKEN.fullmatch(save.name) and save.name != keep:
                shutil.rmtree(save, ignore_errors=True)
        folder.rmdir()


def _parts_folder(path: PathLike) -> Path:
    return Path(os.path.realpath(path) + ".parts")
