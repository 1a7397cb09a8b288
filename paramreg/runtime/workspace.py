"""The values of one registry, and running nets on them."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, UNKNOWN, Array, convert
from paramreg.errors import ParamregError, UnknownNameError, expect
from paramreg.graph import Graph
from paramreg.init import External, Given, Initializer
from paramreg.model import ModelHelper, Net
from paramreg.model.blob import as_names
from paramreg.ops.context import Environment
from paramreg.registry import Parameter, ParameterTags, Registry
from paramreg.registry.derived import Rows, View
from paramreg.registry.values import Loaded, Move, ScopeView, Snapshot, as_name
from paramreg.runtime.calls import Call
from paramreg.runtime.cells import Store
from paramreg.runtime.storage import Storage, row_ids


class _Turns:
    """A reentrant lock for which threads queue, so that a training loop cannot starve a reader."""

    def __init__(self) -> None:
        self._queue = threading.Lock()
        self._lock: Any = threading.RLock()

    def __call__(self) -> AbstractContextManager[Any]:
        if not self._lock._is_owned():
            with self._queue, self._lock:
                pass
        lock: AbstractContextManager[Any] = self._lock
        return lock


class Workspace:
    """The values of one registry, given as itself or as any of its models.

    A value is made when it is first used. Without a source, a workspace takes on the registry of
    the first model's net that it runs, or else holds whatever it is given and init nets make.

    `allow_files` lets operators such as Save open files. `max_memory` is the most bytes that one
    operator may ask for, by default the physical memory. `plan_memory` and `rewrite` turn off the
    memory plan and the rewrites for speed, to compare with.

    Threads may share a workspace. Runs that update it take turns, a reader gets the state between
    two of those, and runs that update nothing go side by side.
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
        expect(source, ModelHelper | Registry | None, "A workspace is for a model or a registry")
        expect(max_memory, int | float | None, "max_memory is a number of bytes")
        registry = source.registry if isinstance(source, ModelHelper) else source
        environment = Environment(allow_files=allow_files, max_memory=max_memory)
        self._turn = _Turns()
        self._storage = Storage(Registry() if registry is None else registry, environment)
        self._is_loose = registry is None
        self._options = {"plan_memory": plan_memory, "rewrite": rewrite}
        self._calls: weakref.WeakKeyDictionary[Graph, dict[Any, Call]] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        with self._turn():
            cells, storage = self._storage.cells(), copy.copy(self._storage)
            storage.store, storage.pending = copy.copy(storage.store), copy.copy(storage.pending)
            storage.store.cells = {name: copy.copy(cell) for name, cell in cells.items()}
        return {**vars(self), "_calls": None, "_turn": None, "_storage": storage}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _calls=weakref.WeakKeyDictionary(), _turn=_Turns())

    @property
    def registry(self) -> Registry:
        """The registry whose values these are."""
        return self._storage.registry

    @property
    def torn(self) -> bool:
        """Whether a run was interrupted amid its updates. Loading a checkpoint mends that."""
        with self._turn():
            return self._storage.store.torn

    @property
    def nbytes(self) -> int:
        """The size of the values that are materialized."""
        with self._turn():
            return sum(cell.nbytes for cell in self._storage.cells().values())

    def __repr__(self) -> str:
        return f"<Workspace of {len(self)} parameters{', torn' * self.torn}>"

    def __contains__(self, name: object) -> bool:
        return name in self.registry

    def __iter__(self) -> Iterator[str]:
        return iter(self.registry)

    def __len__(self) -> int:
        return len(self.registry)

    def __bool__(self) -> bool:
        return True

    def keys(self) -> list[str]:
        """The canonical names of the parameters, so that `dict(ws)` holds them all."""
        return list(self)

    def items(self) -> Iterator[tuple[str, Array]]:
        """Each parameter's canonical name with a snapshot of it, all from between two steps."""
        with self._turn():
            return iter([(name, self[name]) for name in self])

    def __getitem__(self, name: str) -> Array:
        """A read-only snapshot of a parameter, a view, a master or a piece of state."""
        with self._turn():
            self._storage.store.require_whole()
            parameter = self._declared(name)
            value: Array = self._storage.cell(parameter).read()
        if view := parameter.views.get(as_name(name)):
            value = view.of(value)
        return value.view() if isinstance(value, np.ndarray) else value

    def __setitem__(self, name: str, value: Any) -> None:
        """Copy a value in, checked against the declaration."""
        name = as_name(name)
        with self._turn():
            if self._is_loose and name not in self.registry:
                array, tags = convert(value, UNKNOWN, name), frozenset({ParameterTags.COMPUTED})
                self.registry.declare(Parameter(name, array.shape, array.dtype, External(), tags))
            parameter = self._declared(name)
            declared, view = parameter.local().type_as(name), parameter.views.get(name)
            if parameter.master:  # The master keeps the precision that float16 drops.
                parameter = self.registry[parameter.master]
                declared = declared._replace(dtype=FLOAT32)
            array = convert(value, declared, name)
            if view is None:
                whole = np.array(array, order="C")
            else:
                dims = [dim or 0 for dim in parameter.shape]
                whole = (
                    np.empty(dims, array.dtype) if view.is_whole else self[parameter.name].copy()
                )
                view.of(whole)[...] = array
            self._storage.set(parameter, whole)

    def _declared(self, name: str) -> Parameter:
        try:
            return self.registry[name]
        except UnknownNameError as error:
            raise UnknownNameError(f"{error} Other blobs come from run(fetch=...).") from None

    def rows(self, name: str, index: Any) -> Array:
        """`ws[name][index]` for an integer, a slice or an array of ids, making no other rows."""
        with self._turn():
            self._storage.store.require_whole()
            parameter = self._declared(name)
            view: str | View | None = parameter.views.get(as_name(name))
            if isinstance(view, View):
                index = row_ids(name, index, view.shape_of(parameter.shape))
                while isinstance(view, Rows):
                    index, view = index + view.start, view.source
                if isinstance(view, View):
                    return np.array(view.of(self[parameter.name])[index])
            return self._storage.rows(parameter, index)

    def scope(self, prefix: str) -> "ScopeView":
        """The parameters that have a name under `prefix`, by the rest of that name."""
        return ScopeView(self, prefix)

    def reinitialize(self, name: Any, initializer: Initializer | None = None) -> None:
        """Give one blob or several their first values again, and reset their optimizer state.

        A parameter that `load_nets` read is drawn by the initializer that it was built with. For
        other people's files, which do not tell that, pass an `initializer`.
        """
        expect(initializer, Initializer | None, "initializer is one from paramreg.init")
        for one in as_names(name):
            if (view := self._declared(one).views.get(one)) and not view.is_whole:
                raise ParamregError(f"{one!r} is {view}. Only a whole parameter can start again.")
            if view and isinstance(initializer, Given):
                raise ParamregError(f"{one!r} is {view}. Assign its values: ws[{one!r}] = array.")
        with self._turn():
            self._storage.reinitialize([self._declared(one) for one in as_names(name)], initializer)

    def max_memory(self) -> float | None:
        """Internal: the limit that it was given."""
        return self._storage.environment.max_memory

    def snapshot(self) -> Snapshot:
        """Internal: see `Values`."""
        with self._turn():
            self._storage.store.require_whole()
            return self._storage.snapshot()

    def restore(self, loaded: Loaded) -> None:
        """Internal: see `Values`."""
        with self._turn():
            self._storage.restore(loaded)

    def blend(self, read: Callable[[str], Array], moves: Sequence[Move]) -> None:
        """Internal: see `Values`."""
        with self._turn():
            self._storage.blend(read, moves)

    def optimizers(self) -> Mapping[str, str]:
        """Internal: see `Values`."""
        return self._storage.usage.purposes()

    def run(
        self,
        net: Net,
        feeds: Mapping[str, Any] | None = None,
        fetch: Any = (),
        *,
        check_finite: bool = False,
    ) -> dict[str, Array]:
        """Do every update in `net`, and return the blobs of `fetch` by name.

        Only what those need is computed, so other inputs need not be fed. Later runs do not
        change the results. While gradients accumulate, a blob of the step itself is left out.

        `check_finite` runs each operator by itself, and raises at the first that makes a NaN or an
        infinity, with its source line and the ranges of its inputs. Then nothing is updated.
        """
        expect(net, Net, "run() takes a net, such as model.net")
        expect(feeds, Mapping | None, "feeds maps each input's name to its array")
        self._adopt_registry_of(net)
        try:
            return self._run(
                net, {} if feeds is None else feeds, as_names(fetch), bool(check_finite)
            )
        except ParamregError as error:
            self._storage.usage.group.withdraw(net.graph(), self.registry.blobs, error)
            raise

    def _adopt_registry_of(self, net: Net) -> None:
        registry = net.builder.registry
        if registry is None or registry is self.registry:
            return
        with self._turn():
            if registry is self.registry:
                return
            if not self._is_loose or self.registry.blobs:
                raise ParamregError(
                    f"{net.builder.title} is on another registry than this workspace. Build both "
                    "models with one registry=, or use a workspace for each. A deepcopy of a "
                    "workspace has a registry of its own; copy.copy keeps the model's."
                )
            self._storage, self._is_loose = Storage(registry, self._storage.environment), False

    def _run(
        self, net: Net, feeds: Mapping[str, Any], fetch: list[str], check_finite: bool
    ) -> dict[str, Array]:
        with self._turn():
            storage, registry = self._storage, self.registry
            storage.store.require_whole()
            call, cells = self._call(net, feeds, fetch), storage.cells()
            fed = call.checked(feeds)
            for name in call.stored:
                if name not in cells:
                    storage.cell(registry.blobs[name])
            entropy = (storage.random_seed, storage.usage.group.rank, storage.store.random_runs)
            environment = replace(storage.environment, entropy=entropy, check_finite=check_finite)
            results = {}
            if call.updates:
                run = call.run_on_copies if check_finite else call.plan.run
                results = run(storage.store, fed, environment)
                for parameter in call.bypassed:
                    storage.refresh_master(parameter)
                for name, value in results.items() if call.keeps_all else ():
                    self[name] = value
            else:
                stored = {name: cells[name].read() for name in call.stored}
            results |= {
                n: self[n]
                for n in call.blobs
                if n in registry and n not in results and n not in fed
            }
        if not call.updates:
            results |= call.plan.run(Store(), fed | stored, environment)
        results = fed | results
        return _separate(
            {a: results[name] for a, name in zip(fetch, call.blobs) if name in results}
        )

    def _call(self, net: Net, feeds: Mapping[str, Any], fetch: list[str]) -> Call:
        net.builder.require_runnable()
        calls = self._calls.setdefault(net.graph(), {})
        key = (tuple(fetch), tuple(feeds), len(self.registry.blobs))
        if key not in calls:
            options = {"is_loose": self._is_loose, **self._options}
            calls[key] = Call(net.builder, self.registry, list(feeds), fetch, **options)
        return calls[key]


def _separate(results: dict[str, Any]) -> dict[str, Array]:
    """The results as writable arrays, no two of which share memory."""
    owners = set()
    for name, result in results.items():
        array = owner = np.require(result, None, ("C", "W"))
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        results[name] = array.copy() if id(owner) in owners else array
        owners.add(id(owner))
    return results
