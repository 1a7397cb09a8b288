"""Checkpoints without a model: a mapping of arrays to save, and a file as a mapping."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paramreg.arrays import UNKNOWN, Array, convert, is_float, read_only
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import ShapeError, SharingError, UnknownNameError, did_you_mean, expect
from paramreg.registry import Parameter, Registry
from paramreg.registry.derived import View, moved, root_of
from paramreg.registry.values import Snapshot


class OpenCheckpoint(Mapping[str, Array]):
    """What `open_checkpoint` gives."""

    def __init__(self, file: Checkpoint) -> None:
        self.file = file
        #: Each alias with the stored name that it means, or with a view of one.
        self.ties: dict[str, str | View] = {**file.table.aliases, **file.table.views}

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            hint = did_you_mean(str(name), [*self, *self.ties])
            raise UnknownNameError(f"{self.file.path} has no parameter {name!r}.{hint}")
        target = self.ties.get(name, name)
        array = read_only(self.file[root_of(target)])
        return target.of(array) if isinstance(target, View) else array

    def __contains__(self, name: object) -> bool:
        return name in self.ties or (
            name in self.file.tensors and name not in self.file.table.state
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.file)

    def __len__(self) -> int:
        return len(self.file)

    def __repr__(self) -> str:
        return repr(self.file)


def open_checkpoint(path: PathLike) -> OpenCheckpoint:
    """A file's parameters as a read-only mapping, each once, and read when it is asked for.

    Any alias looks up. `.ties` maps each alias to the name that the file stores, or to a view of
    it. Names whose tie is broken keep their own values. Optimizer state is left out.
    """
    return OpenCheckpoint(Checkpoint(path).with_true_ties())


class Tensors(Checkpoint):
    """A checkpoint that no file holds. Messages call it `path`."""

    def __init__(self, path: PathLike, tensors: dict[str, Stored], table: Table) -> None:
        self.path, self.tensors, self.table = Path(path), tensors, table


def as_checkpoint(source: Any) -> Checkpoint:
    """A path, an open checkpoint or a mapping of arrays. Arrays are copied when read."""
    if isinstance(source, OpenCheckpoint | Checkpoint):
        return source.file if isinstance(source, OpenCheckpoint) else source
    if not isinstance(source, Mapping):
        return Checkpoint(source)
    arrays = _stored(source).items()
    copies = {name: Stored(x.shape, x.dtype, x.load().copy) for name, x in arrays}
    return Tensors("The mapping", copies, Table())


def _stored(arrays: Mapping[str, Any]) -> dict[str, Stored]:
    if isinstance(arrays, OpenCheckpoint):
        return {name: arrays.file.tensors[name] for name in arrays}
    stored = {}
    for name, value in arrays.items():
        expect(name, str, "A tensor's name is a string")
        if isinstance(value, Mapping):
            raise ShapeError(f"{name!r} holds another mapping. Flatten it, to names like 'a.b'.")
        try:
            stored[str(name)] = Stored.of(convert(value, UNKNOWN, name))
        except (TypeError, RuntimeError) as error:  # A tensor that PyTorch does not hand to numpy.
            raise ShapeError(f"{name!r} is no array ({error}). Pass its module instead.") from None
    return stored


class ArrayValues:
    """A mapping of arrays and its ties, as the part of `Values` that saving needs."""

    def __init__(self, arrays: Mapping[str, Any], ties: Mapping[str, str | View] | None) -> None:
        expect(ties, Mapping | None, "ties maps each alias to a name or to a view")
        self._tensors = tensors = _stored(arrays)
        ties = dict(getattr(arrays, "ties", {}) if ties is None else ties)
        targets = {alias: _resolved(alias, ties, tensors) for alias in ties}
        aliases: dict[str, list[str]] = {name: [] for name in tensors if name not in ties}
        for alias, target in targets.items():
            aliases[root_of(target)].append(alias)
        self.registry = Registry()
        for name, others in aliases.items():
            views = {alias: view for alias in others if isinstance(view := targets[alias], View)}
            whole = tensors[name]
            shape, dtype = whole.shape, whole.dtype
            for alias in others:
                ours = whole.through(views[alias]) if alias in views else whole
                if alias in tensors and not _is_same(ours.load(), tensors[alias].load()):
                    raise SharingError(
                        f"ties makes {alias!r} a name of {targets[alias]!r}, but their arrays "
                        f"differ. Leave {alias!r} out of the arrays, or out of ties."
                    )
            self.registry.declare(Parameter(name, shape, dtype, aliases=tuple(others), views=views))

    def snapshot(self) -> Snapshot:
        """See `Values`."""

        def read(name: str) -> Array:
            return self._tensors[name].load()

        return Snapshot(self.registry.blobs, read, read)

    def optimizers(self) -> Mapping[str, str]:
        """See `Values`."""
        return {}


def _is_same(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=is_float(a.dtype))


def _resolved(alias: str, ties: Mapping[str, Any], arrays: Mapping[str, Stored]) -> str | View:
    """What an alias means, in terms of an array that is no alias itself."""
    expect(alias, str, "An alias is a string")
    target: str | View = alias
    passed: dict[str, None] = {}
    while (name := root_of(target)) in ties:
        expect(ties[name], str | View, f"ties maps {name!r} to a name or to a view")
        if name in passed:
            raise SharingError(f"These ties form a cycle: {' -> '.join([*passed, name])}.")
        passed[name], target = None, moved(target, ties[name])
    if name not in arrays:
        hint = did_you_mean(name, arrays)
        raise UnknownNameError(
            f"ties maps {alias!r} to {name!r}, but no array has that name.{hint}"
        )
    return target
