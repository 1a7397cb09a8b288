"""The values of one registry, and running nets on them."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.errors import ParamregError, UnknownNameError, did_you_mean, expect
from paramreg.graph import UNKNOWN, Array, Graph
from paramreg.graph.types import FLOAT32, convert
from paramreg.init import External
from paramreg.model import ModelHelper, Net
from paramreg.model.blob import as_name, as_names
from paramreg.ops.context import Environment
from paramreg.params import Initializer, Parameter, ParameterTags, Registry
from paramreg.runtime.calls import Call
from paramreg.runtime.values import Values


class Workspace:
    """The values of one registry, given as itself or as any of its models.

    A value is made when it is first used. Without a source, a workspace takes on the registry of
    the first model's net that it runs, or else holds whatever it is given and init nets make.

    `allow_files` lets operators such as Save open files. `max_memory` is the most bytes that one
    operator may ask for, by default the physical memory. `plan_memory` and `rewrite` turn off the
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
        expect(source, ModelHelper | Registry | None, "A workspace is for a model or a registry")
        expect(max_memory, int | float | None, "max_memory is a number of bytes")
        registry = source.registry if isinstance(source, ModelHelper) else source
        environment = Environment(allow_files=allow_files, max_memory=max_memory)
        #: Internal: what the library's other parts work on.
        self.held = Values(Registry() if registry is None else registry, environment)
        self._is_loose = registry is None
        self._options = {"plan_memory": plan_memory, "rewrite": rewrite}
        self._calls: weakref.WeakKeyDictionary[Graph, dict[Any, Call]] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_calls": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _calls=weakref.WeakKeyDictionary())

    @property
    def registry(self) -> Registry:
        """The registry whose values these are."""
        return self.held.registry

    @property
    def torn(self) -> bool:
        """Whether a run was interrupted amid its updates. Loading a checkpoint mends that."""
        return self.held.store.torn

    @property
    def nbytes(self) -> int:
        """The size of the values that are materialized."""
        return sum(cell.nbytes for cell in self.held.cells().values())

    def __repr__(self) -> str:
        return f"<Workspace of {len(self)} parameters{', torn' * self.torn}>"

    def __contains__(self, name: object) -> bool:
        return getattr(name, "name", name) in self.registry

    def __iter__(self) -> Iterator[str]:
        return iter(self.registry)

    def __len__(self) -> int:
        return len(self.registry)

    def __bool__(self) -> bool:
        return True

    def keys(self) -> list[str]:
        """The canonical names of the parameters, so that `dict(ws)` is a snapshot of all."""
        return list(self)

    def items(self) -> Iterator[tuple[str, Array]]:
        """Each parameter's canonical name with a snapshot of it."""
        return ((name, self[name]) for name in self)

    def __getitem__(self, name: str) -> Array:
        """A read-only snapshot of a parameter, a master or a piece of state."""
        self.held.store.require_whole()
        value: Array = self.held.cell(self._declared(name)).read()
        return value.view() if isinstance(value, np.ndarray) else value

    def __setitem__(self, name: str, value: Any) -> None:
        """Copy a value in, checked against the declaration."""
        name = as_name(name)
        if self._is_loose and name not in self.registry:
            array, tags = convert(value, UNKNOWN, name), frozenset({ParameterTags.COMPUTED})
            self.registry.declare(Parameter(name, array.shape, array.dtype, External(), tags))
        parameter = self._declared(name)
        declared = parameter.held().type
        if parameter.master:  # The master keeps the precision that float16 drops.
            parameter, declared = self.registry[parameter.master], declared._replace(dtype=FLOAT32)
        self.held.set(parameter, np.array(convert(value, declared, name), order="C"))

    def _declared(self, name: str) -> Parameter:
        try:
            return self.registry[name]
        except UnknownNameError as error:
            raise UnknownNameError(f"{error} Other blobs come from run(fetch=...).") from None

    def rows(self, name: str, index: Any) -> Array:
        """`ws[name][index]` for an integer, a slice or an array of ids, making no other rows."""
        self.held.store.require_whole()
        return self.held.rows(self._declared(name), index)

    def scope(self, prefix: str) -> "ScopeView":
        """The parameters that have a name under `prefix`, by the rest of that name."""
        return ScopeView(self, prefix)

    def reinitialize(self, name: Any, initializer: Initializer | None = None) -> None:
        """Give one blob or several their first values again, and reset their optimizer state.

        A parameter that `load_nets` read is drawn by the initializer that it was built with. For
        other people's files, which do not tell that, pass an `initializer`.
        """
        expect(initializer, Initializer | None, "initializer is one from paramreg.init")
        self.held.reinitialize([self._declared(one) for one in as_names(name)], initializer)

    def run(
        self, net: Net, feeds: Mapping[str, Any] | None = None, fetch: Any = ()
    ) -> dict[str, Array]:
        """Do every update in `net`, and return the blobs of `fetch` by name.

        Only what those need is computed, so other inputs need not be fed. Later runs do not
        change the results. While gradients accumulate, a blob of the step itself is left out.
        """
        expect(net, Net, "run() takes a net, such as model.net")
        expect(feeds, Mapping | None, "feeds maps each input's name to its array")
        self._adopt_registry_of(net)
        try:
            return self._run(net, {} if feeds is None else feeds, as_names(fetch))
        except ParamregError as error:
            self.registry.job.withdraw(net.draft.graph(), self.registry.blobs, error)
            raise

    def _adopt_registry_of(self, net: Net) -> None:
        registry = net.draft.registry
        if registry is not None and registry is not self.registry:
            if not self._is_loose or self.registry.blobs:
                raise ParamregError(
                    f"{net.draft.title} is on another registry than this workspace. Build both "
                    "models with one registry=, or use a workspace for each."
                )
            self.held, self._is_loose = Values(registry, self.held.environment), False

    def _run(self, net: Net, feeds: Mapping[str, Any], fetch: list[str]) -> dict[str, Array]:
        held, registry = self.held, self.registry
        held.store.require_whole()
        calls = self._calls.setdefault(net.draft.graph(), {})
        key = (tuple(fetch), tuple(feeds), len(registry.blobs))
        if key not in calls:
            options = {"is_loose": self._is_loose, **self._options}
            calls[key] = Call(net.draft, registry, list(feeds), fetch, **options)
        call, cells = calls[key], held.cells()
        fed = call.checked(feeds)
        for name in call.stored:
            if name not in cells:
                held.cell(registry.blobs[name])

        seed, runs = held.random_state
        environment = replace(held.environment, entropy=(seed, registry.job.rank, runs))
        results = call.plan.run(held.store, fed, environment)
        for parameter in call.bypassed:
            held.refresh_master(parameter)
        if call.keeps_all:
            for name, value in results.items():
                self[name] = value
        results = {**fed, **results}
        return {
            asked: np.require(results[name] if name in results else self[name], None, ("C", "W"))
            for asked, name in zip(fetch, call.blobs)
            if name in results or name in registry
        }


class ScopeView(Mapping[str, Array]):
    """The parameters of a workspace that have a name under one scope, by the rest of that name."""

    def __init__(self, workspace: Workspace, prefix: str) -> None:
        expect(prefix, str, "A scope is a string")
        self.workspace = workspace
        self.prefix = f"{prefix.strip('/')}/".lstrip("/")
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
        return self.workspace[self.prefix + as_name(name)]

    def __setitem__(self, name: str, value: Any) -> None:
        self.workspace[self.prefix + as_name(name)] = value

    def __iter__(self) -> Iterator[str]:
        return (relative[0] for relative in self.names().values())

    def __len__(self) -> int:
        return len(self.names())
