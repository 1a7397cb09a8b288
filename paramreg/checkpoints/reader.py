"""A read-only view of a checkpoint of any kind."""

import copy
import dataclasses
import functools
import json
import operator
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from paramreg.arrays import Array
from paramreg.checkpoints import (
    architectures,
    files,
    minidb,
    npz_file,
    onnx_file,
    pickles,
    safetensors_file,
    sharded,
    ties,
    torch_file,
)
from paramreg.checkpoints.architectures import Architecture
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.shard_index import Contents, Index
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError, ShapeError, UnknownNameError, did_you_mean, warn

#: The file that a folder stands for: the first that transformers would load, or else its only one.
_IN_FOLDERS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("*.safetensors.index.json", "*.safetensors"),
    *("pytorch_model.bin", "*.bin.index.json", "*model*.bin", "*.pt", "*.pth", "*.ckpt"),
    *("model.onnx", "*.onnx", "onnx/model.onnx"),
)
#: What `torch.compile` and `DistributedDataParallel` put before every name.
_WRAPPER = re.compile(r"(?:_orig_mod\.|module\.)*")


class Checkpoint(Mapping[str, Array]):
    """The parameters in a file, each once. A lookup also takes an alias, or the name of state.

    `path` is a safetensors, npz, minidb, ONNX or `torch.save` file, a Detectron-style pickle, the
    index of a sharded model, or a folder that holds one. Most are mapped, and read only when they
    are used. With `mending`, an index may disagree with its shards.
    """

    #: The kind of file: safetensors, torch, npz, minidb, pickle, onnx, index or parts.
    container = ""
    index: Index | None = None
    #: The keys of what a `torch.save` file holds beside the weights.
    beside: tuple[str, ...] = ()
    #: Those of them that hold further weights.
    other_weights: tuple[str, ...] = ()
    #: Whether its weights are under a key such as `model`.
    is_nested = False
    #: What was taken off the front of every name.
    prefix = ""

    def __init__(self, path: PathLike, *, mending: bool = False) -> None:
        self.path = locate(given := files.as_path(path))
        is_other = mending and not self.path.name.startswith(("model.safetensors", "pytorch_model"))
        for other in given.glob("pytorch_model.bin*") if is_other and given != self.path else ():
            warn(f"{given} stands for {self.path.name}, but transformers loads {other}. Name one.")
        #: Every stored tensor, state and expanded aliases included.
        self.tensors: dict[str, Stored]
        self.table: Table
        self.tensors, self.table = self._read(mending)
        for alias, name in self.table.aliases.items():
            if name not in self.tensors or name in self.table.aliases:
                raise FormatError(
                    f"{self.path}: The alias {alias!r} points to {name!r}, which it does not hold."
                )
        for alias, view in self.table.views.items():
            try:
                view.shape_of(self.tensors[view.root].shape)
            except (KeyError, ShapeError):
                raise FormatError(
                    f"{self.path}: {alias!r} is {view}, which it does not hold."
                ) from None
        if self.index and not mending:
            self._require_agreement(self.index)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Array:
        return self.stored(name).load()

    def stored(self, name: str) -> Stored:
        """The tensor of any name. One that is stored under an alias or a view has its own."""
        if name not in self:
            hint = did_you_mean(name, [*self.tensors, *self.table.aliases, *self.table.views])
            raise UnknownNameError(f"{self.path} has no tensor {name!r}.{hint}")
        return self.table.tensor_of(name, self.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors or name in self.table.aliases or name in self.table.views

    def __iter__(self) -> Iterator[str]:
        others = {*self.table.state, *self.table.aliases, *self.table.views}
        return (name for name in self.tensors if name not in others)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<Checkpoint {str(self.path)!r} of {len(self)} parameters>"

    def names(self, *, views: bool = False) -> dict[str, tuple[str, ...]]:
        """Per parameter, its stored name, its aliases and, if asked for, its views."""
        groups = {name: [name] for name in self}
        for alias, name in self.table.aliases.items():
            groups.get(name, []).append(alias)
        for alias, view in self.table.views.items() if views else ():
            groups.get(self.table.aliases.get(view.root, view.root), []).append(alias)
        return {name: tuple(group) for name, group in groups.items()}

    def paths(self) -> list[Path]:
        """The file, and the shards that it is the index of."""
        return [self.path, *map(self.path.with_name, self.index.shards if self.index else ())]

    @property
    def is_folders_model(self) -> bool:
        """Whether transformers would load it for its folder."""
        is_named = self.index or self.path.name in ("model.safetensors", "pytorch_model.bin")
        return bool(is_named and self.architecture.name)

    @property
    def is_of_torch(self) -> bool:
        """Whether `torch.save` wrote it. Every reader then sees its aliases."""
        is_index = self.index is not None and self.paths()[-1].suffix != ".safetensors"
        return is_index or self.container == "torch"

    @functools.cached_property
    def architecture(self) -> Architecture:
        """What a `config.json` beside the file tells. A load into a model does not ask."""
        if self.container in ("", "onnx"):  # An export has other names than its model.
            return Architecture()
        return architectures.beside(self.path, dict.fromkeys([*self.tensors, *self.table.aliases]))

    @functools.cached_property
    def groups(self) -> list[ties.Tie]:
        """The ties that the file or its config declare. Names that are both stored are compared."""
        return ties.declared(self.tensors, self.table, self.architecture)

    def with_true_ties(self) -> "Checkpoint":
        """This checkpoint with the ties of its config as aliases, and without the broken ones."""
        aliases = {alias: name for tie in self.groups for alias, name in tie.aliases().items()}
        broken = {name for tie in self.groups for name in tie.differing}
        views = {alias: view for alias, view in self.table.views.items() if alias not in broken}
        tied = copy.copy(self)
        tied.table = dataclasses.replace(self.table, aliases=aliases, views=views)
        return tied

    def unwrapped(self) -> "Checkpoint":
        """A folder's model without the prefix that a wrapper has given all its names, if any."""
        if not (self.is_folders_model and (prefix := self._wrappers_prefix())):
            return self

        def renamed(tensors: dict[str, Stored], table: Table) -> Contents:
            return {cut(name): stored for name, stored in tensors.items()}, table.renamed(cut)

        cut, bare = operator.methodcaller("removeprefix", prefix), copy.copy(self)
        del bare.architecture
        bare.prefix, (bare.tensors, bare.table) = prefix, renamed(self.tensors, self.table)
        if self.index:
            listed = {cut(name): shard for name, shard in self.index.listed.items()}
            document = self.index.document | {"weight_map": listed}
            bare.index = Index(self.path, document, lambda p: renamed(*_read_shard(p)), True)
            bare.tensors, bare.table = bare.index.contents()
        return bare

    def _wrappers_prefix(self) -> str:
        """Beside the usual ones, any that hides the names of the class, as Lightning's does."""
        names = [*self.tensors, *self.table.aliases]
        common = os.path.commonprefix(names)  # noqa: RUF071 (they are no paths)
        if not self.architecture.knows_any(set(names)):
            for end in (at + 1 for at, mark in enumerate(common) if mark == "."):
                bare = {name[end:] for name in names}
                if architectures.beside(self.path, bare).knows_any(bare):
                    return common[:end]
        return str(_WRAPPER.findall(common)[0])

    def _read(self, mending: bool) -> Contents:
        """Extensions say nothing, so the content decides."""
        path = self.path
        with files.mapped(path) as data, files.reading(path):
            if files.is_safetensors(data):
                self.container = "safetensors"
                return safetensors_file.read(path)
            if data[:4] in (b"PK\x03\x04", b"PK\x05\x06"):
                with files.unzipping(path, "This zip file"):
                    archive = zipfile.ZipFile(path)
                if torch_file.pickle_of(archive):
                    return self._read_torch(archive)
                self.container = "npz"
                return npz_file.read(path, archive)
            if torch_file.is_legacy(data):
                return self._read_torch(None)
            start = data[:64].removeprefix(b"\xef\xbb\xbf").lstrip()
            if start.startswith(b"{") and b"\0" not in data[:8]:
                return self._read_index(data[:], mending)
            for self.container, fits, read in (
                ("minidb", minidb.is_minidb, minidb.read),
                ("pickle", pickles.is_pickle, pickles.read),
                ("onnx", onnx_file.is_onnx, onnx_file.read),
            ):
                if fits(data):
                    return read(path)
            if path.suffix == ".json":
                raise FormatError("It is not valid JSON, or no object: it must start with '{'.")
            if data[:6] == b"\x93NUMPY":
                raise FormatError("This is an .npy file: one array, without a name.")
            raise FormatError(
                "It is not a safetensors, torch.save, ONNX, npz, minidb or pickle file, or it is "
                "cut short. For a Caffe2 net, use load_nets."
            )

    def _read_torch(self, archive: zipfile.ZipFile | None) -> Contents:
        file = torch_file.File(self.path, archive)
        self.container, self.beside, self.is_nested = "torch", tuple(file.beside()), file.is_nested
        self.other_weights = tuple(file.other_weights())
        return file.contents()

    def _read_index(self, text: bytes, mending: bool) -> Contents:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"It is not valid JSON: {error}.") from None
        if sharded.INDEX_KEY in document:
            self.container = "parts"
            return sharded.read(self.path, document)
        self.container, self.index = "index", Index(self.path, document, _read_shard, mending)
        return self.index.contents()

    def _require_agreement(self, index: Index) -> None:
        advice = "'paramreg repair' mends an index."
        for name, holders in index.holders.items():
            if len(holders) > 1:
                raise FormatError(f"{self.path}: Two of its files hold {name!r}. {advice}")
        for name in index.dangling():
            if not any(name in tie.names for tie in self.groups):
                raise FormatError(
                    f"{self.path}: It lists {name!r}, but {index.listed[name]} does not hold that. "
                    + advice
                )


def _read_shard(path: Path) -> Contents:
    with files.mapped(path) as data:
        is_torch = data[:4] == b"PK\x03\x04" or torch_file.is_legacy(data)
        if files.is_safetensors(data) or not is_torch:
            return safetensors_file.read(path)
    shard = Checkpoint(path)
    return shard.tensors, shard.table


def holds_checkpoint(folder: Path) -> bool:
    """Whether a folder has a file that `locate` would take."""
    return any(any(folder.glob(pattern)) for pattern in _IN_FOLDERS)


def locate(path: Path) -> Path:
    """The file that a path stands for."""
    if not path.is_dir():
        return path
    has_shards = any(path.glob("*-of-*.*")) and not any(path.glob("*.index.json"))
    advice = "They are shards whose index is missing. Fetch it too, or name one."
    found = files.find(path, *_IN_FOLDERS, advice=advice if has_shards else "Name one.")
    if found is None:
        raise FormatError(f"{path} holds no safetensors file, and none of torch.save or ONNX.")
    return found
