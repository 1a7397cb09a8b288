"""The values of one registry."""

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from paramreg.errors import ParamregError, ShapeError, UnknownNameError, did_you_mean, listing
from paramreg.graph import Array, Graph, TensorType, Versions
from paramreg.graph.types import FLOAT16, FLOAT32, FLOAT64, convert
from paramreg.init import External
from paramreg.model import ModelHelper, Net
from paramreg.model.net import as_names
from paramreg.ops.context import Environment
from paramreg.params import Initializer, Parameter, ParameterTags, Registry, Role
from paramreg.runtime import initial
from paramreg.runtime.cells import Cell, Store, read_only
from paramreg.runtime.plan import Plan, require_known_operators


class Workspace:
    """The values of one registry, given as itself or as any of its models.

    A value is made when it is first used. Without a source, a workspace takes on the registry of
    the first model's net that it runs, or else holds whatever it is given and init nets make.

    `allow_files` lets operators such as Save open files. `max_memory` is the most bytes that one
    fill may ask for, by default the physical memory. `plan_memory` and `rewrite` turn off the
    memory plan and the rewrites for speed, to compare with.
    """

    def __init__(
        self,
        source: ModelHelper | Registry | None = None,
        *,
        allow_files: bool = False,
        max_memory: int | None = None,
        plan_memory: bool = True,
        rewrite: bool = True,
    ) -> None:
        registry = source.registry if isinstance(source, ModelHelper) else source
        if registry is not None and not isinstance(registry, Registry):
            raise ParamregError(f"A workspace is for a model or a registry, not {source!r}.")
        self._registry = Registry() if registry is None else registry
        self._is_loose = registry is None
        self.allow_files, self.max_memory = allow_files, max_memory
        self._random_seed = self._registry.seed
        self._spare: dict[str, Array] = {}
        self._options = {"plan_memory": plan_memory, "rewrite": rewrite}
        self._store = Store()
        self._ties_seen = len(self._registry.tie_changes)
        self._plans: weakref.WeakKeyDictionary[Graph, dict[Any, Any]] = weakref.WeakKeyDictionary()

    @property
    def registry(self) -> Registry:
        """The registry whose values these are."""
        return self._registry

    @property
    def torn(self) -> bool:
        """Whether a run was interrupted amid its updates. Loading a checkpoint mends that."""
        return self._store.torn

    @property
    def random_state(self) -> tuple[int, int]:
        """The seed of dropout and the like, and how many runs have drawn from it."""
        return self._random_seed, self._store.random_runs

    @random_state.setter
    def random_state(self, state: tuple[int, int]) -> None:
        self._random_seed, self._store.random_runs = state

    @property
    def nbytes(self) -> int:
        """The size of the values that are materialized."""
        return sum(cell.nbytes for cell in self._cells().values())

    def __repr__(self) -> str:
        return f"<Workspace of {len(self._registry)} parameters{', torn' * self.torn}>"

    def __contains__(self, name: object) -> bool:
        return getattr(name, "name", name) in self._registry

    def __iter__(self) -> Iterator[str]:
        return iter(self._registry)

    def __getitem__(self, name: str) -> Array:
        """A read-only snapshot of a parameter, a master or a piece of state."""
        self._store.require_whole()
        value: Array = self._cell(self._declared(name)).read()
        return value.view()

    def __setitem__(self, name: str, value: Any) -> None:
        """Copy a value in, checked against the declaration."""
        (name,) = as_names(name)
        if self._is_loose and name not in self._registry:
            self._declare_loose(name, convert(value, TensorType(None, None), name))
        parameter = self._declared(name)
        declared = parameter.held().type
        if parameter.master:  # The master keeps the precision that float16 drops.
            parameter, declared = self._registry[parameter.master], declared._replace(dtype=FLOAT32)
        self._set(parameter, np.array(convert(value, declared, name), order="C"))

    def _set(self, parameter: Parameter, value: Array) -> None:
        """Take over an array, keeping a float16 parameter in step with its master."""
        cells = {parameter.name: _owning(value)}
        if parameter.role is Role.MASTER and parameter.owner:
            cells[parameter.owner] = _owning(value.astype(FLOAT16))
        self._cells().update(cells)

    def restore(
        self,
        values: Mapping[str, Array],
        reset: Iterable[str],
        *,
        spare: Mapping[str, Array],
        mends: bool,
    ) -> None:
        """Take checked values from a file, by canonical name, without reading them yet.

        `reset` names state that starts afresh. `spare` holds the state of optimizers that may yet
        be made. `mends` tells that the values are a whole model, which ends being torn.
        """
        blobs = self._registry.blobs
        masters = {copy: value for name, value in values.items() if (copy := blobs[name].master)}
        sources = {**masters, **{name: self._own_rows(name, values) for name in values}}
        cells = self._cells()
        was_torn, self._store.torn = self._store.torn, True
        cells.update({n: Cell.deferred(value, blobs[n].dtype) for n, value in sources.items()})
        for name in reset:
            cells.pop(name, None)
        self._spare = dict(spare)
        self._store.torn = was_torn and not mends

    def require_whole(self) -> None:
        """Raise if the workspace is torn."""
        self._store.require_whole()

    def peek(self, name: str, *, own_rows: bool = False) -> Array:
        """Like `ws[name]`, but a value that was not materialized stays so.

        A table that is split over ranks is refused, unless this rank's `own_rows` will do.
        """
        self._store.require_whole()
        parameter = self._declared(name)
        if parameter.shard is not None and not own_rows:
            raise ParamregError(
                f"{parameter.name!r} is split over ranks, but all of it is needed. Save a "
                "checkpoint, and load that in one process."
            )
        cell = self._cells().get(parameter.name)
        value: Array = (self._first_cell(parameter) if cell is None else cell.fork()).read()
        return value

    def rows(self, name: str, index: Any) -> Array:
        """`ws[name][index]` for an integer, a slice or an array of ids, making no other rows."""
        self._store.require_whole()
        parameter = self._declared(name)
        choose = functools.partial(_row_ids, parameter.name, index)
        is_made = parameter.name in self._cells() or parameter.name in self._spare
        ops = [] if is_made else parameter.init_ops(self._registry.seed)
        if not initial.is_elementwise(ops):
            return self._cell(parameter).rows(choose)
        ids = choose(parameter.held().shape)
        wanted, places = np.unique(ids, return_inverse=True)
        wanted += parameter.shard.start if parameter.shard else 0
        made = initial.initial_rows(parameter, ops, wanted, self._environment())
        return np.asarray(made[places.reshape(ids.shape)])

    def scope(self, prefix: str) -> "ScopeView":
        """The parameters that have a name under `prefix`, by the rest of that name."""
        return ScopeView(self, prefix)

    def reinitialize(self, name: Any, initializer: Initializer | None = None) -> None:
        """Give parameters their first values again, and reset their optimizer state.

        A parameter that `load_nets` read is drawn by the initializer that it was built with. For
        other people's files, which do not tell that, pass an `initializer`.
        """
        registry, cells = self._registry, self._cells()
        parameters = [self._declared(one) for one in as_names(name)]
        drawn = []
        for parameter in parameters:
            chosen = initializer or parameter.original
            if chosen is not None:
                target = registry.blobs[parameter.master or parameter.name]
                ops = target.init_ops(registry.seed, chosen.master or chosen)
                drawn.append((target, initial.initial_value(target, ops, self._environment())))
        names = {(p.owner if p.role is Role.MASTER else p.name) for p in parameters}
        for blob in registry.blobs.values():
            if blob.name in names or blob.owner in names:
                cells.pop(blob.name, None)
                self._spare.pop(blob.name, None)
        for target, value in drawn:
            self._set(target, value)

    def run(
        self, net: Net, feeds: Mapping[str, Any] | None = None, fetch: Any = ()
    ) -> dict[str, Array]:
        """Do every update in `net`, and return the blobs of `fetch` by name.

        Only what those need is computed, so other inputs need not be fed. Later runs do not
        change the results.
        """
        self._accept(net)
        try:
            return self._run(net, feeds, fetch)
        except ParamregError as error:
            self._registry.job.withdraw(net.graph(), self._registry.blobs, error)
            raise

    def _run(self, net: Net, feeds: Mapping[str, Any] | None, fetch: Any) -> dict[str, Array]:
        self._store.require_whole()
        asked = as_names(fetch)
        plan, names, stored = self._plan(net, tuple(asked), tuple(feeds or ()))
        fed = {name: self._fed(net, name, value) for name, value in (feeds or {}).items()}
        cells = self._cells()
        for name in stored:
            if name not in cells:
                self._cell(self._registry.blobs[name])

        seed, runs = self.random_state
        entropy = (seed, self._registry.job.rank, runs)
        results = plan.run(self._store, fed, self._environment(entropy))
        if self._is_loose and not plan.inputs:
            for name, value in results.items():
                self[name] = value
        fetched = {}
        for key, name in zip(asked, names):
            if name in results or name in fed:
                value = results[name] if name in results else fed[name]
            elif name in self._registry:
                value = self[name]
            else:
                raise ParamregError(f"{name!r} is computed only in the runs that take a step.")
            fetched[key] = np.require(value, requirements=("C", "W"))
        return fetched

    def _accept(self, net: Net) -> None:
        if not isinstance(net, Net):
            hint = " Pass model.net." if isinstance(net, ModelHelper) else ""
            raise ParamregError(f"run() takes a net, not a {type(net).__name__}.{hint}")
        if net.registry is not None and net.registry is not self._registry:
            if not self._is_loose or self._registry.blobs:
                raise ParamregError(
                    f"The net {net.name!r} is on another registry than this workspace. Build "
                    "both models with one registry=, or use a workspace for each."
                )
            self._registry, self._is_loose = net.registry, False
            self._ties_seen = len(net.registry.tie_changes)
            self._random_seed = net.registry.seed

    def _plan(
        self, net: Net, fetch: tuple[str, ...], fed: tuple[str, ...]
    ) -> tuple[Plan, list[str], list[str]]:
        """The plan for a run, the blobs behind `fetch`, and the registered blobs that it reads."""
        graph = net.graph()
        plans = self._plans.setdefault(graph, {})
        key = (fetch, fed, len(self._registry.blobs))
        if key not in plans:
            versions, registry = net.versions(), self._registry
            if (local := registry.job.localize(graph, registry.blobs)) is not graph:
                graph, versions = local, Versions(local.ops)
            own = net.persistent() if net.registry is not None else registry.blobs
            for name in fed:
                self._check_feed_name(net, name, own)
            names = [n if n in versions.final or n in fed else registry.canonical(n) for n in fetch]
            for name in names:
                if name not in versions.final and name not in fed and name not in registry:
                    hint = did_you_mean(name, [*versions.final, *fed])
                    raise UnknownNameError(f"{net.name!r} has no blob {name!r} to fetch.{hint}")
            keep = [name for name in names if name in versions.final and name not in own]
            if self._is_loose and not versions.external:
                keep, own = list(versions.final), {}
            opaque = (registry.blobs[name] for name in own if registry.blobs[name].is_opaque)
            require_known_operators([*(op for p in opaque for op in p.init_ops(0)), *graph.ops])
            plan = Plan(graph, keep, set(own), versions=versions, **self._options)
            missing = [name for name in plan.inputs if name not in fed and name not in own]
            if missing:
                raise ParamregError(f"{net.name!r} needs a feed for {listing(missing)}.")
            plans[key] = plan, names, [name for name in plan.inputs if name not in fed]
        found: tuple[Plan, list[str], list[str]] = plans[key]
        return found

    def _check_feed_name(self, net: Net, name: str, own: Mapping[str, Any]) -> None:
        if self._registry.canonical(name) in own and not self._is_loose:
            raise ParamregError(
                f"{name!r} is a parameter, not an input. Set it with ws[{str(name)!r}] = array."
            )
        if name not in net.input_types:
            hint = (
                did_you_mean(str(name), net.input_types)
                or f" Its inputs are {listing(net.input_types) or 'none'}."
            )
            raise UnknownNameError(f"{net.name!r} has no input {str(name)!r}.{hint}")

    def _fed(self, net: Net, name: str, value: Any) -> Array:
        array = convert(value, net.input_types[name], name)
        if array.dtype == FLOAT64 and net.input_types[name].dtype is None:
            # numpy's default is not Caffe2's. Where nothing is declared, the weights decide.
            dtypes = {parameter.dtype for parameter in self._registry.blobs.values()}
            if dtypes and FLOAT64 not in dtypes:
                array = array.astype(FLOAT32)
        return read_only(array)

    def _environment(self, entropy: tuple[int, ...] = (0,)) -> Environment:
        return Environment(entropy, self.allow_files, self.max_memory)

    def _declared(self, name: str) -> Parameter:
        try:
            return self._registry[name]
        except UnknownNameError as error:
            raise UnknownNameError(f"{error} Other blobs come from run(fetch=...).") from None

    def _declare_loose(self, name: str, value: Array) -> None:
        tags = frozenset({ParameterTags.COMPUTED})
        self._registry.declare(Parameter(name, value.shape, value.dtype, External(), tags))

    def _cells(self) -> dict[str, Cell]:
        """The cells, after catching up with the registry's ties."""
        cells, changes = self._store.cells, self._registry.tie_changes
        while self._ties_seen < len(changes):
            name, split_from, rows = changes[self._ties_seen]
            whole = cells.pop(name, None)
            if whole is not None and rows is not None:
                cells[name] = _owning(whole.read()[rows.start : rows.stop].copy())
            if split_from in cells:
                cells[name] = cells[split_from].fork()
            self._ties_seen += 1
        return cells

    def _cell(self, parameter: Parameter) -> Cell:
        cells = self._cells()
        if parameter.name not in cells:
            cells.setdefault(parameter.name, self._first_cell(parameter))
        return cells[parameter.name]

    def _own_rows(self, name: str, loaded: Mapping[str, Array]) -> Array:
        """A loaded value, without the rows of a sharded table that other ranks own."""
        blob, value = self._registry.blobs[name], loaded[name]
        rows = self._registry.blobs.get(blob.owner or name, blob).shard
        if rows is None:
            return value
        if None in blob.shape:  # Sparse gradients that wait for a step.
            ids = loaded.get(f"{name.rpartition('/')[0]}/accumulated_indices", value)
            is_sound = ids.shape == value.shape[:1]
            return value[(rows.start <= ids) & (ids < rows.stop)] if is_sound else value
        is_whole = blob.shard is not None and value.shape == blob.shape != blob.held().shape
        return value[rows.start : rows.stop] if is_whole else value

    def _first_cell(self, parameter: Parameter) -> Cell:
        name = parameter.name
        spare = self._own_rows(name, self._spare) if name in self._spare else None
        if spare is not None and parameter.held().type.admits(TensorType.of(spare)):
            return Cell(spare)
        ops = parameter.init_ops(self._registry.seed)
        return _owning(initial.initial_value(parameter, ops, self._environment()))


def _owning(value: Any) -> Cell:
    return Cell(value, owned=isinstance(value, np.ndarray) and value.flags.writeable)


def _row_ids(name: str, index: Any, shape: tuple[int | None, ...]) -> Array:
    if not shape:
        raise ShapeError(f"{name!r} is a scalar, which has no rows.")
    count = shape[0] or 0
    ids = np.arange(*index.indices(count)) if isinstance(index, slice) else np.asarray(index)
    if ids.size and ids.dtype.kind not in "iu":
        raise ShapeError(f"Rows are chosen by integers or a slice, not by {ids.dtype} values.")
    ids = ids.astype(np.int64)
    outside = ids[(ids < -count) | (ids >= count)]
    if outside.size:
        raise ShapeError(f"Row {outside[0]} is out of range for {name!r}, which has {count}.")
    return np.where(ids < 0, ids + count, ids)


class ScopeView(Mapping[str, Array]):
    """The parameters of a workspace that have a name under one scope, by the rest of that name."""

    def __init__(self, workspace: Workspace, prefix: str) -> None:
        self.workspace, self.prefix = (
            workspace,
            prefix.strip("/") + "/" if prefix.strip("/") else "",
        )
        if self.prefix and not len(self):
            names = (name for p in workspace.registry.values() for name in p.names)
            hint = did_you_mean(prefix, (name.rpartition("/")[0] for name in names))
            raise UnknownNameError(f"No parameter is under the scope {prefix!r}.{hint}")

    def names(self) -> dict[str, tuple[str, ...]]:
        """Per canonical name, the parameter's names within the scope."""
        within = {
            p.name: tuple(n.removeprefix(self.prefix) for n in p.names if n.startswith(self.prefix))
            for p in self.workspace.registry.values()
        }
        return {name: relative for name, relative in within.items() if relative}

    def scope(self, prefix: str) -> "ScopeView":
        """A scope within this one."""
        return ScopeView(self.workspace, self.prefix + prefix)

    def __getitem__(self, name: str) -> Array:
        return self.workspace[self.prefix + str(name)]

    def __setitem__(self, name: str, value: Any) -> None:
        self.workspace[self.prefix + str(name)] = value

    def __iter__(self) -> Iterator[str]:
        return (relative[0] for relative in self.names().values())

    def __len__(self) -> int:
        return len(self.names())
