"""A read-only view of a checkpoint of any kind."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from paramreg.arrays import Array
from paramreg.checkpoints import files, minidb, npz_file, pickles, safetensors_file, sharded
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError, UnknownNameError, did_you_mean


class Checkpoint(Mapping[str, Array]):
    """The parameters in a file, each once. A lookup also takes an alias, or the name of state.

    `path` is a safetensors, npz or minidb file, a Detectron-style pickle, the index of a sharded
    model, or a folder that holds one. A safetensors file is mapped, and read only when it is used.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = _locate(files.as_path(path))
        #: Every stored tensor, state and expanded aliases included.
        self.tensors: dict[str, Stored]
        self.table: Table
        self.tensors, self.table = _read(self.path)
        for alias, name in self.table.aliases.items():
            if name not in self.tensors or name in self.table.aliases:
                raise FormatError(
                    f"{self.path}: The alias {alias!r} points to {name!r}, which it does not hold."
                )

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Array:
        stored = self.tensors.get(name) or self.tensors.get(self.table.aliases.get(name, name))
        if stored is None:
            hint = did_you_mean(name, [*self.tensors, *self.table.aliases])
            raise UnknownNameError(f"{self.path} has no tensor {name!r}.{hint}")
        return stored.load()

    def __contains__(self, name: object) -> bool:
        return name in self.tensors or name in self.table.aliases

    def __iter__(self) -> Iterator[str]:
        return (
            n for n in self.tensors if n not in self.table.state and n not in self.table.aliases
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<Checkpoint {str(self.path)!r} of {len(self)} parameters>"

    def names(self) -> dict[str, tuple[str, ...]]:
        """Per parameter, its stored name and then its aliases."""
        groups = {name: [name] for name in self}
        for alias, name in self.table.aliases.items():
            groups.get(name, []).append(alias)
        return {name: tuple(group) for name, group in groups.items()}


def _locate(path: Path) -> Path:
    if not path.is_dir():
        return path
    patterns = ("model.safetensors", "*.safetensors.index.json", "*.safetensors")
    found = files.find(path, *patterns, advice="Name one.")
    if found is None:
        raise FormatError(f"{path} holds no safetensors file.")
    return found


def _read(path: Path) -> tuple[dict[str, Stored], Table]:
    """Extensions say nothing, so the content decides."""
    with files.mapped(path) as data, files.reading(path):
        if data[8:9] == b"{" and not any(data[5:8]):
            return safetensors_file.read(path)
        if data[:4] in (b"PK\x03\x04", b"PK\x05\x06"):
            return npz_file.read(path)
        if (
            data[:64].removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
            and b"\0" not in data[:8]
        ):
            try:
                index = json.loads(data[:])
            except (ValueError, RecursionError) as error:
                raise FormatError(f"It is not valid JSON: {error}.") from None
            if sharded.INDEX_KEY in index:
                return sharded.read(path, index)
            return safetensors_file.read_shards(path, index.get("weight_map"))
        for module, fits in ((minidb, minidb.is_minidb), (pickles, pickles.is_pickle)):
            if fits(data):
                return {n: Stored.of(x) for n, x in module.read_tensors(path).items()}, Table()
        raise FormatError(
            "It is not a safetensors, npz, minidb or pickle file, or it is cut short. For a "
            "Caffe2 net, use load_nets."
        )
