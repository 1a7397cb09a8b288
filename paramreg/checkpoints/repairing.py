"""Writing a sound copy of a checkpoint or a Hugging Face folder."""

import dataclasses
import functools
import json
import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from paramreg.arrays import Array
from paramreg.checkpoints import (
    files,
    onnx_file,
    safetensors_file,
    storage,
    ties,
    torch_file,
    writer,
)
from paramreg.checkpoints.checking import Duplicate, Examination, Progress
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.findings import Finding
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.shard_index import Contents
from paramreg.checkpoints.stored import Stored, Table
from paramreg.checkpoints.ties import Tie
from paramreg.errors import (
    FormatError,
    ParamregError,
    SharingError,
    UnknownNameError,
    did_you_mean,
    expect,
    itemized,
    listing,
    warn,
)
from paramreg.registry.derived import Transposed, View

#: A clone's history and a download's records describe the old files.
_NOT_COPIED = (".git", ".cache")
_WEIGHTS = (".safetensors", ".h5", ".msgpack", ".onnx", ".ot", ".gguf", "model.bin")


class _Refused(SharingError, FormatError):
    """A broken tie cannot be mended as asked."""


def repair_checkpoint(
    source: PathLike, target: PathLike, *, keep: Iterable[str] = (), untie: bool = False
) -> list[Finding]:
    """Write a sound copy of a file or a folder, atomically, and return the findings it mended.

    A broken tie needs a choice: `keep` names the side that wins, and `untie` keeps both sides of
    all others. Duplicates are stored once, and an index is made to agree with its shards. A folder
    keeps its other files. What cannot be mended, such as a NaN, gets a warning.
    """
    repair = Repair(source, target, keep, untie)
    repair.write()
    for finding in repair.remaining:
        warn(f"Not mended in {target}: {finding.message}")
    return repair.mended


class Repair:
    """The plan of a repair, which is made whole before anything is written."""

    def __init__(
        self,
        source: PathLike,
        target: PathLike,
        keep: Iterable[str],
        untie: bool,
        progress: Progress | None = None,
    ) -> None:
        expect(keep, Iterable, "keep is a list of names")
        keep = [keep] if isinstance(keep, str) else [str(name) for name in keep]
        self._file = file = Checkpoint(source, mending=True).unwrapped()
        self._target, self._progress = files.as_path(target), progress
        self._choose_output(files.as_path(source))
        #: Whether the copy is for transformers, which knows only the ties of the config.
        self._has_config = bool(self._folder and file.architecture.name)
        self._tensors, self._aliases = dict(file.tensors), dict(file.table.aliases)
        self._views = dict(file.table.views)
        self._config: object = None

        self._found = found = Examination(file, progress)
        self.mended = [*map(found.of_broken_tie, found.broken), *found.stale_index()]
        self.mended += found.wrapped()
        self.remaining: list[Finding] = []
        self._mend_ties(keep, untie)
        kept = set(map(id, self._tensors.values()))
        for finding in found.non_finite:
            is_kept = id(file.tensors[finding.names[0]]) in kept
            (self.remaining if is_kept else self.mended).append(finding)
        for name in found.lost():
            is_alias = name in self._aliases and self._folder is not None
            (self.mended if is_alias else self.remaining).append(found.of_lost(name))
            if is_alias:
                self._separate([[name]], self._tensors[self._aliases[name]])
        for duplicate in found.duplicates:
            if self._config is not None and found.is_declared(duplicate):
                continue  # Untying has left the copies that the new config needs.
            findings = self.mended if self._mend_duplicate(duplicate) else self.remaining
            findings.append(found.of_duplicate(duplicate))
        self._require_values()

    def _choose_output(self, source: Path) -> None:
        """Set the folder that is copied, or else the container of the one file that is written."""
        file, target = self._file, self._target
        self._container = writer.SUFFIXES.get(target.suffix.lower(), "")
        is_file = self._container or target.suffix.lower() in (".onnx", ".pkl", ".pickle")
        folder = source if source.is_dir() else file.path.parent if file.index else None
        self._folder = None if is_file else folder
        if not is_file or target.suffix.lower() == ".onnx" == f".{file.container}":
            self._container = file.container
        if not self._folder and self._container not in (*writer.SUFFIXES.values(), "onnx"):
            raise ParamregError(f"Cannot write {target}. Use .safetensors, .pt, .npz or .minidb.")
        real = Path(os.path.realpath(target))
        if self._folder and real.is_relative_to(self._folder.resolve()):
            raise ParamregError(f"{target} is in {self._folder}, which a repair never changes.")
        self._sources, written = set(file.paths()), [target]
        if self._container == "onnx":
            self._sources |= onnx_file.data_files(file.path)
            written.append(Path(f"{target}.data"))
        for path in filter(Path.exists, written):
            if any(old.exists() and path.samefile(old) for old in self._sources):
                raise ParamregError(f"{path} is the source, which a repair never changes.")
        if self._folder:
            files.require_vacant(target)

    def _mend_ties(self, keep: Sequence[str], untie: bool) -> None:
        found, file = self._found, self._file
        for name in (name for name in keep if name not in found.tie_of):
            hint = did_you_mean(name, [name for tie in found.broken for name in tie.names])
            raise UnknownNameError(f"{name!r} is no side of a tie in {file.path}.{hint}")
        apart = [tie for tie in found.broken if not tie.names.keys() & set(keep)]
        if apart and not untie:
            lines = [line for tie in apart for line in self._choices(tie, keep)]
            raise _Refused(itemized("Nothing was written. Choose how to mend each tie:", lines))
        for tie in apart:
            if not found.can_untie(tie):
                raise _Refused(
                    f"No config.json of {file.architecture.name} can keep {tie.canonical!r} and "
                    f"{tie.differing[0]!r} apart, with the same outputs. Choose a side with --keep."
                )
        changes_config = any(len({t.names[name] for name in t.configured}) > 1 for t in apart)
        if changes_config and not self._folder:
            raise _Refused("Untying changes config.json, so SOURCE and TARGET must be folders.")
        self._config = file.architecture.untied if changes_config else None
        for tie in file.groups:
            holders = tie.names
            if tie.differing and tie not in apart:
                holders = dict.fromkeys(tie.names, self._winner(tie, keep))
            if tie.view and tie.differing:
                self._mend_view(tie.differing[0], tie.view, holders)
            elif tie.differing or (changes_config and tie.configured):
                self._regroup(tie, holders)
            elif not self._folder:  # A file on its own has no config to tell the tie.
                absent = {n: held for n, held in holders.items() if n not in self._tensors}
                self._aliases.update(absent)

    def _mend_view(self, alias: str, view: View, holders: dict[str, str]) -> None:
        if holders[alias] != holders[view.root]:
            del self._views[alias]
            return
        part, whole = self._tensors.pop(alias), self._tensors[view.root]
        if holders[alias] == alias:
            if part.shape != view.shape_of(whole.shape):
                raise _Refused(
                    f"{alias!r} does not have the shape of {view}, so it cannot be kept."
                )
            array = whole.load().copy()
            view.of(array)[...] = part.load()
            self._tensors[view.root] = Stored.of(array)

    def _choices(self, tie: Tie, keep: Sequence[str]) -> list[str]:
        found, sides = self._found, [tie.canonical, *tie.differing]
        given = [word for name in keep for word in ("--keep", name)]
        command = functools.partial(found.command, *given, target=self._target)
        lines = [f"To keep one side: {command('--keep', name)}" for name in sides[:3]]
        both = f"To keep both: {command('--untie')}"
        cannot = "--untie is no choice here: no config.json can keep them apart."
        what = found.of_broken_tie(tie).message.partition(" One loader")[0]
        return [what, *(f"  {line}" for line in [*lines, both if found.can_untie(tie) else cannot])]

    def _winner(self, tie: Tie, keep: Sequence[str]) -> str:
        winner, *rivals = dict.fromkeys(tie.names[name] for name in keep if name in tie.names)
        if rivals:
            raise _Refused(f"Only one of {listing([winner, *rivals])} can be kept.")
        if self._folder and winner in (resized := self._found.resized(tie)):
            raise _Refused(
                f"{winner!r} has the shape {self._tensors[winner].shape}, but config.json has a "
                f"vocab_size of {resized[winner]}, so the copy would not load. Correct that first."
            )
        return winner

    def _regroup(self, tie: Tie, holders: dict[str, str]) -> None:
        """Store each value of a tie once, or once for each tensor that the new config has."""
        for holder in dict.fromkeys(holders.values()):
            names = [name for name in holders if holders[name] == holder]
            groups = [names]
            if self._config is not None and tie.configured:
                still = [
                    [n for n in group if n in names] for group in self._found.untied_groups or ()
                ]
                pairs = [(group[0], name) for group in still for name in group]
                groups = ties.grouped([*pairs, *zip(names, names)])
            self._separate(groups, self._file.tensors[holder], tie.configured)

    def _separate(
        self, groups: Iterable[Sequence[str]], value: Stored, configured: Collection[str] = ()
    ) -> None:
        """Store `value` under the first name of each group, with the others as its aliases."""
        for first, *others in groups:
            self._tensors[first] = value
            self._aliases.pop(first, None)
            for name in others:
                self._tensors.pop(name, None)
                for alias in [a for a, view in self._views.items() if view.root == name]:
                    self._views[alias] = View.from_data(first, self._views[alias].to_data())
                self._aliases[name] = first
                if self._has_config and name in configured and not self._file.is_of_torch:
                    del self._aliases[name]

    def _mend_duplicate(self, duplicate: Duplicate) -> bool:
        file, names = self._file, duplicate.names
        if self._container == "onnx":
            return True
        if self._container == "minidb":
            return False
        if self._found.is_declared(duplicate):
            declared = [self._found.tie_of[name] for name in names]
            for tie in {id(tie): tie for tie in declared}.values():
                if tie.view and not tie.differing:
                    self._tensors.pop(list(tie.names)[1], None)
                elif not tie.differing:
                    self._regroup(tie, tie.names)
            return True
        is_changed = any(self._tensors.get(name) is not file.tensors[name] for name in names)
        # With optimizer state or adapters of their own, they would not stay equal.
        are_apart = set(names[1:]) & {*file.table.state.values(), *file.table.adapters}
        targets = {*self._aliases.values(), *(view.root for view in self._views.values())}
        cannot_turn = duplicate.transposed and (file.index or targets & set(duplicate.transposed))
        if (
            self._has_config
            or is_changed
            or are_apart
            or cannot_turn
            or self._views.keys() & set(names)
        ):
            return False
        same = [name for name in names if name not in duplicate.transposed]
        same += [alias for alias, name in self._aliases.items() if name in same]
        self._separate([list(dict.fromkeys(same))], file.tensors[names[0]])
        for name in duplicate.transposed:
            del self._tensors[name]
            self._views[name] = Transposed(names[0])
        return True

    def _require_values(self) -> None:
        """Refuse a copy that would hide a missing shard, or be no better than its source."""
        if index := self._file.index:
            for name in index.dangling():
                if (shard := index.listed[name]) in index.absent and name not in self._found.tie_of:
                    raise FormatError(f"Nothing was written: {shard} is missing, with {name!r}.")
        if not self.mended and any(finding.kind != "duplicate" for finding in self.remaining):
            lines = [finding.message for finding in self.remaining]
            raise FormatError(itemized("Nothing was written, since nothing can be mended:", lines))

    def write(self) -> None:
        """Write the copy."""
        self._done, self._total = 0, sum(map(storage.nbytes, self._tensors.values()))
        if self._folder is None:
            self._write_file(self._target)
            return
        file, source = self._file, self._folder
        replaced = {*self._sources, *([source / "config.json"] if self._config else [])}
        with files.new_folder(self._target) as folder:
            copied = _copy_folder(source, folder, replaced)
            path = folder / file.path.relative_to(source)
            if file.index:
                shards = self._shards()
                for name, contents in shards.items():
                    self._write_shard(path.with_name(name), file.index.shards[name], contents)
                file.index.write(path, shards)
            elif file.container in ("safetensors", "torch"):
                table = self._table()
                self._write_shard(path, (file.tensors, file.table), (self._tensors, table))
            else:
                self._write_file(path)
            if self._config:
                with files.replacing(path.with_name("config.json")) as config:
                    config.write(json.dumps(self._config, indent=2).encode() + b"\n")
        others = [name for name in copied if name.endswith(_WEIGHTS)]
        if others and self._found.broken:
            warn(f"{listing(others)} in {self._target} were copied as they are, and not repaired.")

    def _write_file(self, path: Path) -> None:
        file = self._file
        if self._container == "onnx":
            groups = [(found.names, found.transposed) for found in self._found.duplicates]
            onnx_file.write_without_copies(file.path, path, groups)
            return
        writer.write(path, self._container, file, self._watched(self._tensors), self._table())

    def _table(self) -> Table:
        table = self._file.table
        tags = {name: tags for name, tags in table.tags.items() if name in self._tensors}
        return dataclasses.replace(table, aliases=self._aliases, views=self._views, tags=tags)

    def _shards(self) -> dict[str, Contents]:
        """A tensor stays in its shard. One with a new name goes where its values were."""
        holders = self._file.index.holders if self._file.index else {}
        homes = {id(stored): holders[name][0] for name, stored in self._file.tensors.items()}
        places = {
            n: holders[n][0] if n in holders else homes[id(t)] for n, t in self._tensors.items()
        }
        shards: dict[str, Contents] = {shard: ({}, Table()) for shard in places.values()}
        for name, shard in places.items():
            shards[shard][0][name] = self._tensors[name]
        for alias, name in self._aliases.items():
            shards[places[name]][1].aliases[alias] = name
        return shards

    def _write_shard(self, path: Path, old: Contents, new: Contents) -> None:
        source, (tensors, table) = self._file.path.with_name(path.name), new
        is_same = tensors.keys() == old[0].keys() and all(tensors[n] is old[0][n] for n in tensors)
        is_same &= not (self._file.is_nested or self._file.prefix)
        if is_same and (table.aliases, table.views) == (old[1].aliases, old[1].views):
            _copy(source, path)
            self._advance(sum(map(storage.nbytes, tensors.values())))
        elif not self._file.index and self._file.is_of_torch:
            self._write_file(path)
        elif self._file.is_of_torch:
            torch_file.write(path, self._watched(tensors), table)
        else:
            noted = None if table == Table() else table
            safetensors_file.write(
                path, self._watched(tensors), noted, safetensors_file.notes(source)
            )

    def _watched(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """The tensors, which move the progress bar as they are read."""

        def load(stored: Stored) -> Array:
            self._advance(storage.nbytes(stored))
            return stored.load()

        return {
            name: t._replace(load=functools.partial(load, t)) if storage.is_readable(t) else t
            for name, t in tensors.items()
        }

    def _advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress:
            self._progress("Writing", self._done, self._total)


def _copy(source: Path, target: Path) -> None:
    with files.reading(source):
        file = open(source, "rb")  # noqa: SIM115 (only opening it is reading's to blame)
    with file, files.replacing(target) as copy:
        shutil.copyfileobj(file, copy, 1 << 20)


def _copy_folder(source: Path, target: Path, left_out: Collection[Path]) -> list[str]:
    """Copy files and return their names. Links are followed: a cache's snapshot is only links."""
    copied = []
    for path in sorted(source.iterdir()):
        if path.name in _NOT_COPIED or path in left_out:
            continue
        if path.is_dir():
            (target / path.name).mkdir()
            copied += [f"{path.name}/{n}" for n in _copy_folder(path, target / path.name, left_out)]
        elif path.is_file():
            _copy(path, target / path.name)
            copied.append(path.name)
    return copied
