"""The values behind a workspace: made on first use, and kept in step with the registry."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, Array, TensorType, convert, is_float, widened
from paramreg.errors import ShapeError
from paramreg.init import Initializer
from paramreg.init.base import init_ops
from paramreg.model.usage import OptimizerUse, Usage
from paramreg.ops.context import Environment
from paramreg.registry import Parameter, Registry, Role
from paramreg.registry.derived import WeightNorm, row_norms
from paramreg.registry.registry import Change, Formula, attached
from paramreg.registry.values import (
    Entry,
    Loaded,
    Move,
    PendingState,
    Snapshot,
    fits,
    following,
    has_rows_of,
)
from paramreg.runtime import initial
from paramreg.runtime.cells import Cell, Store


class Storage:
    """The inside of a `Workspace`, which holds its lock around every call."""

    def __init__(self, registry: Registry, environment: Environment) -> None:
        self.registry, self.environment = registry, environment
        self.usage = attached(registry, Usage)
        self.store = Store()
        self.pending = PendingState()
        #: The seed of dropout and the like.
        self.random_seed = registry.seed
        self._optimizers: Mapping[str, OptimizerUse] = {}
        with registry.lock:
            self._followed = len(registry.history)

    def cells(self) -> dict[str, Cell]:
        """The cells that exist, after catching up with the registry's changes."""
        history = self.registry.history
        if self._followed < len(history) or self._optimizers is not self.usage.optimizers:
            with self.registry.lock:
                self._optimizers = self.usage.optimizers
                self.pending.relabel(self.usage.purposes())
                if not (self.store.cells or self.pending.entries):
                    self._followed = len(history)
                while self._followed < len(history):
                    self._followed += 1
                    self._follow(history[self._followed - 1])
        return self.store.cells

    def _follow(self, change: Change) -> None:
        cells, (name, before, after, formula) = self.store.cells, change
        if after is None:
            cells.pop(name, None)
            self._drop_pending(lambda own, owner: name in (own, owner))
        elif formula is not None:
            if after.role is Role.PARAMETER and self.pending.entries:
                self._follow_pending(after, before, formula)
            is_late_master = before is None and formula.sources[0].name == after.owner
            if not (is_late_master and after.role is Role.MASTER and self._is_true_master(name)):
                self._evaluate(after, formula)
            if before and after.shape != before.shape:
                self._extend_average(before)
        elif before is not None and name in cells:
            if cells[name].is_initial and before.initializer is not after.initializer:
                del cells[name]
            elif (rows := after.shard) is not None and before.shard is None:
                cells[name] = _owning(cells[name].read()[rows.start : rows.stop].copy())

    def _evaluate(self, blob: Parameter, formula: Formula) -> None:
        """From first values alone, the blob's own initializer makes the same."""
        cells, (sources, compute) = self.store.cells, formula
        held = [self._held(source) for source in sources]
        if all(cell is None or cell.is_initial for cell in held):
            cells.pop(blob.name, None)
            return
        if compute is None and held[0] is not None:
            cells[blob.name] = held[0].fork(blob.dtype)
        elif compute is not None:
            values = [(cell or self._first_cell(p)).read() for cell, p in zip(held, sources)]
            cells[blob.name] = _owning(np.require(compute(*values), blob.dtype, ("C", "W", "O")))
        self.pending.entries.pop(blob.name, None)

    def _held(self, blob: Parameter) -> Cell | None:
        """A blob's cell, or one of the value that a checkpoint left for it."""
        cell, entry = self.store.cells.get(blob.name), self.pending.entries.get(blob.name)
        if cell is None and entry is not None:
            value = self._own_rows(blob, entry.value, lambda name: self.pending.entries[name].value)
            if blob.local().type.admits(TensorType.of(value)):
                return Cell(value)
        return cell

    def _follow_pending(self, after: Parameter, before: Parameter | None, formula: Formula) -> None:
        """State that no optimizer has claimed yet goes through an untie or a resize too."""
        source = formula.sources[0]
        owner = before or (self.registry.blobs.get(source.owner or "") or source)
        if before is None and after.owner:
            return
        view = getattr(formula.compute, "__self__", None)
        for name, (own, value) in list(self.pending.entries.items()):
            by_row = has_rows_of(name, value.shape, owner)
            if own != owner.name:
                continue
            if before is None and not (view and by_row and not fits(view, value.shape, owner)):
                part = view.of(value) if view and by_row else value
                self.pending.entries[following(name, own, after.name)] = Entry(after.name, part)
            elif before and by_row and before.shape != after.shape:
                grown = np.zeros((after.shape[0] or 0, *value.shape[1:]), value.dtype)
                grown[: len(value)] = value[: len(grown)]
                self.pending.entries[name] = Entry(own, grown)

    def _extend_average(self, before: Parameter) -> None:
        """Give the float32 average of a resized parameter the new rows of its value."""
        entry, cell = (
            self.pending.entries.get(f"{before.name}_fp32"),
            self.store.cells.get(before.name),
        )
        if entry and cell and entry.owner == before.name:
            old, new = entry.value[: before.shape[0]], cell.read()[before.shape[0] :]
            value = np.concatenate([old, widened(new)])
            self.pending.entries[f"{before.name}_fp32"] = Entry(before.name, value)

    def _drop_pending(self, is_gone: Callable[[str, str | None], bool]) -> None:
        entries = self.pending.entries
        self.pending.entries = {n: e for n, e in entries.items() if not is_gone(n, e.owner)}

    def _is_true_master(self, name: str) -> bool:
        """Whether this is a pending master that still rounds to the value of its parameter."""
        owner, master = self.pending.entries.get(name, (None, None))
        if master is None or owner not in self.store.cells:
            return False
        value = self.store.cells[owner].read()
        return bool(master.astype(value.dtype).tobytes() == value.tobytes())

    def cell(self, parameter: Parameter) -> Cell:
        """A blob's cell, made now if it is new."""
        cells = self.cells()
        if parameter.name not in cells:
            cells[parameter.name] = self._held(parameter) or self._first_cell(parameter)
        return cells[parameter.name]

    def _first_cell(self, parameter: Parameter) -> Cell:
        ops = init_ops(parameter, self.registry.seed)
        if not ops and (weight := self._normed_weight(parameter)):  # It had no first value.
            return _owning(self._norms(weight).astype(parameter.dtype))
        cell = _owning(initial.initial_value(parameter, ops, self.environment))
        cell.is_initial = True
        return cell

    def _normed_weight(self, blob: Parameter) -> Parameter | None:
        """The weight whose `g`, or master of `g`, this is."""
        blobs = self.registry.blobs
        g = blobs.get(blob.owner or "") if blob.role is Role.MASTER else blob
        weight = blobs.get(g.owner or "") if g and g.role is Role.PARAMETER else None
        return weight if weight and isinstance(weight.reparameterization, WeightNorm) else None

    def snapshot(self) -> Snapshot:
        """The present values. One that is not materialized stays so when it is read."""
        with self.registry.lock:
            cells, blobs = self.cells(), dict(self.registry.blobs)
        held = {name: cell for name, blob in blobs.items() if (cell := self._held(blob))}
        held = {name: cell.fork() for name, cell in held.items()}
        entries = {
            name: entry
            for name, entry in self.pending.entries.items()
            if name not in cells
            and (not name.startswith(f"{entry.owner}_fp32") or self._is_true_master(name))
        }

        def read(name: str) -> Array:
            value: Array = (
                held[name].fork() if name in held else self._first_cell(blobs[name])
            ).read()
            return value

        def read_precise(name: str) -> Array:
            master = entries.get(f"{name}_fp32")
            if master and master.owner == name and not blobs[name].master:
                return master.value
            return read(blobs[name].master or name)

        pending = PendingState(entries, dict(self.pending.purposes))
        random = self.random_seed, self.store.random_runs
        return Snapshot(blobs, read, read_precise, pending, random, self.usage.group)

    def rows(self, parameter: Parameter, index: Any) -> Array:
        """Some rows of a value, making or reading no others."""
        choose = functools.partial(row_ids, parameter.name, index)
        is_made = parameter.name in self.cells() or parameter.name in self.pending.entries
        ops = [] if is_made else init_ops(parameter, self.registry.seed)
        if not initial.is_elementwise(ops):
            return self.cell(parameter).rows(choose)
        ids = choose(parameter.local().shape)
        wanted, places = np.unique(ids, return_inverse=True)
        wanted += parameter.shard.start if parameter.shard else 0
        made = initial.initial_rows(parameter, ops, wanted, self.environment)
        return np.asarray(made[places.reshape(ids.shape)])

    def set(self, parameter: Parameter, value: Array) -> None:
        """Take over a checked array, keeping a float16 parameter and its master in step."""
        cells = {parameter.name: _owning(value)}
        if parameter.role is Role.MASTER and parameter.owner:
            cells[parameter.owner] = _owning(value.astype(self.registry[parameter.owner].dtype))
        elif parameter.master:
            cells[parameter.master] = _owning(value.astype(FLOAT32))
        self.cells().update(cells)
        self.pending.entries.pop(f"{parameter.name}_fp32", None)

    def blend(self, read: Callable[[str], Array], moves: Sequence[Move]) -> None:
        """See `Values.blend`. An average of narrow floats goes on in a float32 master."""
        parameters = [self.registry[move.name] for move in moves]
        # Views may overlap, and each moves from the values before any did.
        viewed = {
            p.name: self._precise(p) for p, move in zip(parameters, moves) if move.name in p.views
        }
        for parameter, (name, source, decay) in zip(parameters, moves):
            value, view = read(source), parameter.views.get(name)
            if decay:
                old = widened(view.of(viewed[parameter.name]) if view else self._precise(parameter))
                value = np.where(old == value, old, decay * old + (1 - decay) * widened(value))
            if view:
                value, part = np.array(widened(self._precise(parameter))), value
                view.of(value)[...] = part
            target = self.registry.blobs[parameter.master or parameter.name]
            master = f"{parameter.name}_fp32"
            is_narrow = is_float(target.dtype) and target.dtype.itemsize < 4
            if keeps_master := bool(decay and is_narrow and master not in self.registry):
                value = np.asarray(value, FLOAT32)
            self.set(target, np.array(convert(value, target.local().type, name), order="C"))
            if keeps_master:
                self.pending.entries[master] = Entry(parameter.name, value)

    def _precise(self, parameter: Parameter) -> Any:
        value = self.cell(self.registry.blobs[parameter.master or parameter.name]).read()
        master = f"{parameter.name}_fp32"
        is_pending = not parameter.master and self._is_true_master(master)
        return self.pending.entries[master].value if is_pending else value

    def refresh_master(self, parameter: Parameter) -> None:
        """Start a float16 parameter's master from the value that a net wrote to the parameter."""
        self.store.cells[str(parameter.master)] = self.store.cells[parameter.name].fork(FLOAT32)

    def reinitialize(self, parameters: Iterable[Parameter], chosen: Initializer | None) -> None:
        """Forget values and their state. `chosen` draws new ones, on each name's own stream."""
        registry, cells, drawn = self.registry, self.cells(), []
        names, adapters = set[str](), list[str]()
        for parameter in parameters:
            if parameter.role is Role.MASTER:
                parameter = registry[parameter.owner or ""]
            names.update([parameter.name, *parameter.adapters])
            adapters += parameter.adapters
            initializer = chosen or parameter.original
            if initializer is not None:
                target = parameter
                if parameter.master and (chosen or initializer.master):
                    target = registry[parameter.master]
                if chosen is not None:
                    target = target._replace(stream_name=parameter.name)
                ops = init_ops(target, registry.seed, initializer.master or initializer)
                drawn.append((target, initial.initial_value(target, ops, self.environment)))
        # An optimizer whose parameters all start again does so too.
        restarted = tuple(
            f"{k}/" for k, use in self.usage.optimizers.items() if use.stepped <= names
        )

        def is_gone(name: str, owner: str | None) -> bool:
            is_counter = name not in registry.blobs or registry.blobs[name].role is Role.STATE
            is_restarted = is_counter and not owner and name.startswith(restarted)
            return name in names or owner in names or is_restarted

        for name in [name for name in cells if is_gone(name, registry.blobs[name].owner)]:
            del cells[name]
        self._drop_pending(is_gone)
        for target, value in drawn:
            self.set(target, value)
        self._restart(name for name in adapters if drawn or registry[name].original)

    def _restart(self, names: Iterable[str]) -> None:
        """Start state and adapters afresh, and the `g` of a weight norm from its present weight."""
        blobs = self.registry.blobs
        for blob in map(blobs.__getitem__, names):
            target = blobs[blob.master or blob.name]
            for name in (blob.name, target.name):
                self.store.cells.pop(name, None)
            if weight := self._normed_weight(blob):
                self.set(target, self._norms(weight).astype(target.dtype))
            elif blob.original:  # Its initializer holds the values of a file.
                ops = init_ops(target, self.registry.seed, blob.original.master or blob.original)
                self.set(target, initial.initial_value(target, ops, self.environment))

    def _norms(self, weight: Parameter) -> Array:
        return row_norms(widened(self._precise(weight)))

    def restore(self, loaded: Loaded) -> None:
        """See `Values.restore`. No array is read yet. A whole model ends being torn."""
        blobs, store, values = self.registry.blobs, self.store, loaded.arrays
        masters = {copy: value for name, value in values.items() if (copy := blobs[name].master)}
        own = {
            n: self._own_rows(blobs[n], value, values.__getitem__) for n, value in values.items()
        }
        cells = self.cells()
        was_torn, store.torn = store.torn, True
        cells.update({n: Cell.deferred(x, blobs[n].dtype) for n, x in (masters | own).items()})
        self._drop_pending(lambda _, owner: loaded.is_whole or owner in values)
        self._restart(loaded.fresh)
        purposes = {} if loaded.is_whole else self.pending.purposes
        entries = self.pending.entries | loaded.pending.entries
        self.pending = PendingState(entries, purposes | loaded.pending.purposes)
        if loaded.random:
            self.random_seed, store.random_runs = loaded.random
        store.torn = was_torn and not loaded.is_whole

    def _own_rows(self, blob: Parameter, value: Array, sibling: Callable[[str], Array]) -> Array:
        """A loaded value, without the rows of a sharded table that other ranks own."""
        rows = self.registry.blobs.get(blob.owner or blob.name, blob).shard
        if rows is None:
            return value
        if None in blob.shape:  # Sparse gradients that wait for a step.
            try:
                ids = sibling(f"{blob.name.rpartition('/')[0]}/accumulated_indices")
            except KeyError:
                return value
            is_sound = ids.shape == value.shape[:1]
            return value[(rows.start <= ids) & (ids < rows.stop)] if is_sound else value
        is_whole = blob.shard is not None and value.shape == blob.shape != blob.local().shape
        return value[rows.start : rows.stop] if is_whole else value


def _owning(value: Any) -> Cell:
    return Cell(value, owned=isinstance(value, np.ndarray) and value.flags.writeable)


def row_ids(name: str, index: Any, shape: tuple[int | None, ...]) -> Array:
    """The rows that an integer, a slice or an array of ids chooses, each counted from the first."""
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
