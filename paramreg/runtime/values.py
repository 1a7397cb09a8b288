"""The values behind a workspace: made on first use, and kept in step with the registry."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from paramreg.errors import ParamregError, ShapeError
from paramreg.graph import Array, TensorType
from paramreg.graph.types import FLOAT16, FLOAT32
from paramreg.ops.context import Environment
from paramreg.params import Initializer, Parameter, Registry, Role
from paramreg.params.registry import Change
from paramreg.runtime import initial
from paramreg.runtime.cells import Cell, Store
from paramreg.runtime.spare import Spare


class Values:
    """The inside of a `Workspace`, for the library's own use."""

    def __init__(self, registry: Registry, environment: Environment) -> None:
        self.registry, self.environment = registry, environment
        self.store = Store()
        self.spare = Spare()
        self._optimizers_seen = 0
        self._random_seed = registry.seed
        self._changes_seen = len(registry.changes)

    @property
    def random_state(self) -> tuple[int, int]:
        """The seed of dropout and the like, and how many runs have drawn from it."""
        return self._random_seed, self.store.random_runs

    @random_state.setter
    def random_state(self, state: tuple[int, int]) -> None:
        self._random_seed, self.store.random_runs = state

    def cells(self) -> dict[str, Cell]:
        """The cells that exist, after catching up with the registry's changes."""
        cells, changes = self.store.cells, self.registry.changes
        if self._optimizers_seen != len(self.registry.optimizers):
            self._optimizers_seen = len(self.registry.optimizers)
            self.spare.relabel(self.registry)
        while self._changes_seen < len(changes):
            self._changes_seen += 1
            self._follow(changes[self._changes_seen - 1])
        return cells

    def _follow(self, change: Change) -> None:
        cells, name, rows = self.store.cells, change.name, change.rows
        if change.is_stale and not (name in cells and cells[name].is_initial):
            return
        whole = cells.pop(name, None)
        if whole is not None and rows is not None:
            cells[name] = _owning(whole.read()[rows.start : rows.stop].copy())
        blob = self.registry.blobs.get(name)
        if change.source is None or blob is None:
            return
        if blob.role is Role.PARAMETER:
            self.spare.fork(change.source, name)
        if change.source in cells and not self._is_true_master(name):
            cells[name] = cells[change.source].fork(blob.dtype)

    def _is_true_master(self, name: str) -> bool:
        """Whether this is a spare master that still rounds to the value of its parameter."""
        owner, value = self.spare.entries.get(name, (None, None))
        if value is None or owner not in self.store.cells:
            return False
        return np.array_equal(value.astype(FLOAT16), self.store.cells[owner].read(), equal_nan=True)

    def current_spare(self) -> Spare:
        """The spare state, less the masters of parameters that have changed since."""
        self.cells()
        entries = self.spare.entries
        masters = [n for n, entry in entries.items() if n.startswith(f"{entry.owner}_fp32")]
        stale = {name for name in masters if not self._is_true_master(name)}
        return Spare({n: e for n, e in entries.items() if n not in stale}, self.spare.purposes)

    def cell(self, parameter: Parameter) -> Cell:
        """A blob's cell, made now if it is new."""
        cells = self.cells()
        if parameter.name not in cells:
            cells.setdefault(parameter.name, self._first_cell(parameter))
        return cells[parameter.name]

    def _first_cell(self, parameter: Parameter) -> Cell:
        if parameter.name in self.spare.entries:
            spares = {name: entry.value for name, entry in self.spare.entries.items()}
            value = self._own_rows(parameter.name, spares)
            if parameter.held().type.admits(TensorType.of(value)):
                return Cell(value)
        ops = parameter.init_ops(self.registry.seed)
        cell = _owning(initial.initial_value(parameter, ops, self.environment))
        cell.is_initial = True
        return cell

    def peek(self, name: str, *, own_rows: bool = False) -> Array:
        """A value, which stays unmaterialized if it was so.

        A table that is split over ranks is refused, unless this rank's `own_rows` will do.
        """
        self.store.require_whole()
        parameter = self.registry[name]
        if parameter.shard is not None and not own_rows:
            raise ParamregError(
                f"{parameter.name!r} is split over ranks, but all of it is needed. Save a "
                "checkpoint, and load that in one process."
            )
        cell = self.cells().get(parameter.name)
        value: Array = (self._first_cell(parameter) if cell is None else cell.fork()).read()
        return value

    def rows(self, parameter: Parameter, index: Any) -> Array:
        """Some rows of a value, making or reading no others."""
        choose = functools.partial(_row_ids, parameter.name, index)
        is_made = parameter.name in self.cells() or parameter.name in self.spare.entries
        ops = [] if is_made else parameter.init_ops(self.registry.seed)
        if not initial.is_elementwise(ops):
            return self.cell(parameter).rows(choose)
        ids = choose(parameter.held().shape)
        wanted, places = np.unique(ids, return_inverse=True)
        wanted += parameter.shard.start if parameter.shard else 0
        made = initial.initial_rows(parameter, ops, wanted, self.environment)
        return np.asarray(made[places.reshape(ids.shape)])

    def set(self, parameter: Parameter, value: Array) -> None:
        """Take over a checked array, keeping a float16 parameter and its master in step."""
        cells = {parameter.name: _owning(value)}
        if parameter.role is Role.MASTER and parameter.owner:
            cells[parameter.owner] = _owning(value.astype(FLOAT16))
        elif parameter.master:
            cells[parameter.master] = _owning(value.astype(FLOAT32))
        self.cells().update(cells)

    def refresh_master(self, parameter: Parameter) -> None:
        """Start a float16 parameter's master from the value that a net wrote to the parameter."""
        self.store.cells[str(parameter.master)] = self.store.cells[parameter.name].fork(FLOAT32)

    def reinitialize(self, parameters: Iterable[Parameter], chosen: Initializer | None) -> None:
        """Forget values and their state. `chosen` draws new ones, on each name's own stream."""
        registry, cells, drawn = self.registry, self.cells(), []
        names = set()
        for parameter in parameters:
            if parameter.role is Role.MASTER:
                parameter = registry[parameter.owner or ""]
            names.add(parameter.name)
            initializer = chosen or parameter.original
            if initializer is not None:
                target = parameter
                if parameter.master and (chosen or initializer.master):
                    target = registry[parameter.master]
                if chosen is not None:
                    target = target._replace(stream_name=parameter.name)
                ops = target.init_ops(registry.seed, initializer.master or initializer)
                drawn.append((target, initial.initial_value(target, ops, self.environment)))
        # An optimizer whose parameters all start again does so too.
        restarted = {
            f"{label}/" for label, use in registry.optimizers.items() if use.stepped <= names
        }
        owners = {name: blob.owner for name, blob in registry.blobs.items()}
        owners.update((name, entry.owner) for name, entry in self.spare.entries.items())
        for name, owner in owners.items():
            is_counter = name not in registry.blobs or registry.blobs[name].role is Role.STATE
            is_restarted = is_counter and not owner and name.startswith(tuple(restarted))
            if name in names or owner in names or is_restarted:
                cells.pop(name, None)
                self.spare.entries.pop(name, None)
        for target, value in drawn:
            self.set(target, value)

    def restore(
        self,
        values: Mapping[str, Array],
        reset: Iterable[str],
        spare: Spare,
        *,
        is_whole: bool,
    ) -> None:
        """Take checked values from a file, by canonical name, without reading them yet.

        `reset` names state that starts afresh. A whole model ends being torn.
        """
        blobs, store = self.registry.blobs, self.store
        masters = {copy: value for name, value in values.items() if (copy := blobs[name].master)}
        sources = {**masters, **{name: self._own_rows(name, values) for name in values}}
        cells = self.cells()
        was_torn, store.torn = store.torn, True
        cells.update({n: Cell.deferred(value, blobs[n].dtype) for n, value in sources.items()})
        for name in reset:
            cells.pop(name, None)
        earlier = Spare() if is_whole else self.spare
        kept = {n: entry for n, entry in earlier.entries.items() if entry.owner not in values}
        self.spare = Spare(kept | spare.entries, earlier.purposes | spare.purposes)
        store.torn = was_torn and not is_whole

    def _own_rows(self, name: str, loaded: Mapping[str, Array]) -> Array:
        """A loaded value, without the rows of a sharded table that other ranks own."""
        blob, value = self.registry.blobs[name], loaded[name]
        rows = self.registry.blobs.get(blob.owner or name, blob).shard
        if rows is None:
            return value
        if None in blob.shape:  # Sparse gradients that wait for a step.
            ids = loaded.get(f"{name.rpartition('/')[0]}/accumulated_indices", value)
            is_sound = ids.shape == value.shape[:1]
            return value[(rows.start <= ids) & (ids < rows.stop)] if is_sound else value
        is_whole = blob.shard is not None and value.shape == blob.shape != blob.held().shape
        return value[rows.start : rows.stop] if is_whole else value


def _owning(value: Any) -> Cell:
    return Cell(value, owned=isinstance(value, np.ndarray) and value.flags.writeable)


def _row_ids(name: str, index: Any, shape: tuple[int | None, ...]) -> Array:
    if not shape:
        raise ShapeError(f"{name!r} is a scalar, which has no rows.")
    count = shape[0] or 0
    try:
        ids = np.arange(*index.indices(count)) if isinstance(index, slice) else np.asarray(index)
    except (TypeError, ValueError) as error:
        raise ShapeError(f"{index!r} does not choose rows of {name!r}: {error}") from None
    if ids.size and ids.dtype.kind not in "iu":
        raise ShapeError(f"Rows are chosen by integers or a slice, not by {ids.dtype} values.")
    ids = ids.astype(np.int64)
    outside = ids[(ids < -count) | (ids >= count)]
    if outside.size:
        raise ShapeError(f"Row {outside[0]} is out of range for {name!r}, which has {count}.")
    return np.where(ids < 0, ids + count, ids)
