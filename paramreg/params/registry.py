"""The registry: every parameter once, under its canonical name."""

import operator
import threading
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from paramreg.errors import ParamregError, SharingError, Site, UnknownNameError, did_you_mean
from paramreg.graph import fresh_name
from paramreg.graph.types import FLOAT32
from paramreg.naming import current_resolver
from paramreg.params import agreement
from paramreg.params.agreement import Precedent
from paramreg.params.history import History
from paramreg.params.job import Job
from paramreg.params.parameter import Parameter, Request, Role

_PARAMETER = Role.PARAMETER  # Enum members are slow to look up.


class Change(NamedTuple):
    """A change to a blob that may already be in use, for nets and workspaces to catch up with."""

    #: A blob that is gone, after a tie; or a new one, with the blob that gives it its value.
    name: str
    source: str | None = None
    #: If the blob stays, but is now split over ranks: the rows that this one keeps.
    rows: range | None = None
    #: If the blob stays, but now has another initializer.
    is_stale: bool = False


class OptimizerUse(NamedTuple):
    """One call of `minimize`."""

    #: Its kind, model, losses and parameters, which tell it from the others in a checkpoint.
    purpose: str
    stepped: frozenset[str]


class Registry(Mapping[str, Parameter]):
    """A mapping from canonical names to declarations. Every lookup also takes an alias.

    Masters and optimizer state can be looked up, but iteration leaves them out.
    """

    def __init__(self, seed: int = 0) -> None:
        try:
            self.seed = operator.index(seed)
        except TypeError:
            raise ParamregError(f"A seed is an integer, not {seed!r}.") from None
        if not -(2**63) <= self.seed < 2**63:
            raise ParamregError(f"The seed {seed} does not fit 64 bits.")
        #: Held by whoever changes the registry, so that threads can share it.
        self.lock = threading.RLock()
        #: Everything that has a value in a workspace, by canonical name.
        self.blobs: dict[str, Parameter] = {}
        self.changes: list[Change] = []
        #: Parameters that some net has a gradient for. Their ties can no longer change.
        self.differentiated: set[str] = set()
        #: Each optimizer, by the label that its state is named after.
        self.optimizers: dict[str, OptimizerUse] = {}
        #: Grows with every change of a declaration.
        self.revision = 0
        #: The processes that train it together.
        self.job = Job()
        #: Internal: every registered name, with its canonical one.
        self.names: dict[str, str] = {}
        self._ids: dict[str, int] = {}
        self._unnumbered: list[str] = []
        self._history = History()
        self._undo: list[tuple[str, Parameter | None, int | str]] = []
        self._open_transactions = 0

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Parameter:
        name = getattr(name, "name", name)
        try:
            return self.blobs[self.names[name]]
        except (KeyError, TypeError):
            hint = did_you_mean(str(name), list(self.names))
            raise UnknownNameError(f"There is no parameter {name!r}.{hint}") from None

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return (p.name for p in list(self.blobs.values()) if p.role is Role.PARAMETER)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self.blobs)

    def __repr__(self) -> str:
        return f"<Registry of {len(self)} parameters, seed {self.seed}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def canonical(self, name: str) -> str:
        """The canonical name for an alias; any other name as it is."""
        return self.names.get(name, name)

    def distinct(self, names: Iterable[str]) -> Iterable[str]:
        """Internal: the canonical names of registered `names`, in order, each once."""
        return dict.fromkeys(map(self.names.__getitem__, names))

    def id_of(self, name: str) -> int:
        """Internal: a parameter's number, in order of creation."""
        return self._numbered()[self.names[name]]

    def _numbered(self) -> dict[str, int]:
        with self.lock:
            for name in self._unnumbered:
                self._ids.setdefault(name, len(self._ids))
            self._unnumbered.clear()
        return self._ids

    def state(self, name: str) -> list[Parameter]:
        """The optimizer state and accumulators that are registered under a parameter."""
        owner = self[name].name
        return [p for p in self.blobs.values() if p.owner == owner and p.role is Role.STATE]

    def requests(self, name: str) -> tuple[Request, ...]:
        """Internal: every request that reached a parameter, in order."""
        with self.lock:
            return tuple(self._history.of(self[name].name))

    def explain(self, name: str) -> str:
        """Each request for a parameter, its source line, and the rules that led it here."""
        with self.lock:
            return self._history.explain(self[name])

    def request(self, request: Request, reuse: bool | None = None) -> Parameter:
        """Internal: the parameter that a request means, created if it is new."""
        with self.lock:
            asked = request.name
            name = self._destination(request) if request.steps else self.names.get(asked, asked)
            existing = self.blobs.get(name)
            if existing is None:
                if reuse:
                    hint = did_you_mean(name, self.names)
                    raise SharingError(f"reuse=True, but there is no parameter {name!r}.{hint}")
                parameter, earlier = agreement.first_declaration(name, request), 0
                self._history.of(name)[:] = [request]
            else:
                earlier = len(history := self._history.of(name))
                parameter = self._joined(existing, history, request, reuse)
            self._store(parameter, existing, earlier)
            if asked != name:
                self.names[asked] = name
            has_master = parameter.master or parameter.initializer.master
            return self.declare(parameter) if has_master else parameter

    def precedent(self, asked: str) -> Precedent | None:
        """Internal: the request that was just made for a name, if `repeat` can follow it."""
        parameter = self.blobs.get(self.canonical(asked))
        if parameter is None or parameter.master:
            return None
        with self.lock:
            request = self._history.of(parameter.name)[-1]
        like = agreement.first_declaration(request.name, request)
        is_plain = request.name == asked and not like.initializer.master
        return Precedent(request, like[1:]) if is_plain and like.type == parameter.type else None

    def repeat(
        self, asked: Sequence[str], precedents: Sequence[Precedent], taken: Container[str]
    ) -> list[str] | None:
        """Internal: `request` for new names, under the current rules. Gives the canonical ones.

        Each name must make a parameter, or in one step an alias of one that was requested alike,
        and none may be `taken`. Otherwise this changes nothing and gives None.
        """
        names, blobs, history, resolver = self.names, self.blobs, self._history, current_resolver()
        with self.lock:
            found = []
            for alias, (request, _) in zip(asked, precedents):
                name = resolver.shortcut(alias) if resolver else alias
                if alias in names or alias in taken or name is None:
                    return None
                if name != alias:
                    first = name in blobs and history.first(name)
                    if name in taken or not (first and agreement.repeats(request, first)):
                        return None
                found.append(name)
            for alias, name, (request, fields) in zip(asked, found, precedents):
                if name == alias:
                    self._store(tuple.__new__(Parameter, (name, *fields)), None, 0)
                else:
                    self._store(blobs[name].with_alias(alias), blobs[name], alias)
                    names[alias] = name
                history.repeat(name, alias, resolver, request)
            return found

    def _joined(
        self, existing: Parameter, history: list[Request], request: Request, reuse: bool | None
    ) -> Parameter:
        """Note one more request for a parameter, and give its declaration."""
        name, asked = existing.name, request.name
        if existing.role is not _PARAMETER:
            raise SharingError(f"{name!r} is taken by a master or by training state.")
        if reuse is False:
            via = "" if name == asked else f", which {asked!r} is tied to,"
            raise SharingError(f"reuse=False, but {name!r}{via} was created at {history[0].site}.")
        if reuse and request.dtype is None and request.initializer is None:
            request = request._replace(dtype=existing.dtype, default_initializer=None)
        parameter = agreement.combined(existing, history, request, asked not in self.names)
        if parameter.initializer is not existing.initializer:
            self.changes += [Change(b, is_stale=True) for b in (name, existing.master) if b]
        history.append(request)
        return parameter

    def _destination(self, request: Request) -> str:
        """Where the rules lead, provided that no name on the way already means something else."""
        source, name = request.name, request.steps[-1].result
        name = self.names.get(name, name)
        for rule, result in request.steps:
            taken = self.names.get(source, name)
            if taken != name:
                what = "a parameter" if taken == source else f"an alias of {taken!r}"
                site = next((r.site for r in self.requests(taken) if r.name == source), "a file")
                raise SharingError(
                    f"The rule {rule} at {rule.site} would send {source!r} (requested at "
                    f"{request.site}) to {name!r}, but it already is {what}, created at {site}. "
                    "Enter the rule before that line, or use model.tie()."
                )
            source = result
        return name

    def declare(self, parameter: Parameter, requests: Iterable[Request] = ()) -> Parameter:
        """Internal: add or replace a declaration, and the master that its initializer asks for."""
        name, initializer = parameter.name, parameter.initializer
        inner = initializer.master or (initializer if parameter.master else None)
        with self.lock:
            if inner is not None:
                master = parameter.master or fresh_name(f"{name}_fp32", self.names)
                parameter = parameter._replace(master=master)
            before = self.blobs.get(name)
            self._store(parameter, before, len(self._history.of(name)) if before else 0)
            for request in requests:
                self._history.of(name).append(request)
            for known in (name, *parameter.aliases[len(before.aliases) if before else 0 :]):
                self.names[known] = name
            if inner is not None:
                stream = parameter.stream_name or name
                copy = Parameter(master, parameter.shape, FLOAT32, inner, role=Role.MASTER)
                self.declare(copy._replace(owner=name, stream_name=stream, shard=parameter.shard))
        return parameter

    def _store(self, parameter: Parameter, before: Parameter | None, since: int | str) -> None:
        name = parameter.name
        if self._open_transactions:
            self._undo += [(name, before, since)]
        self.blobs[name] = parameter
        self.revision += 1
        if before is None:
            self.names[name] = name
            if parameter.role is _PARAMETER:
                self._unnumbered.append(name)

    def begin(self) -> int:
        """Internal: open a transaction, which locks other threads out until `end`."""
        self.lock.acquire()
        self._open_transactions += 1
        return len(self._undo)

    def end(self, mark: int, *, keep: bool) -> None:
        """Internal: close the transaction that `begin` gave `mark` for; undo it unless `keep`."""
        while not keep and len(self._undo) > mark:
            name, before, since = self._undo.pop()
            self._forget(name, keep_id=before is not None)
            self._history.take_back(name, since)
            if before is not None:
                self._restore(before)
            else:
                del self.blobs[name]
        self._open_transactions -= 1
        if not self._open_transactions:
            self._undo.clear()
        self.lock.release()

    def _forget(self, name: str, *, keep_id: bool = True) -> None:
        for known in self.blobs[name].names:
            del self.names[known]
        self.revision += 1
        if not keep_id:
            self._numbered().pop(name, None)

    def _restore(self, parameter: Parameter) -> None:
        self.blobs[parameter.name] = parameter
        self.names.update(dict.fromkeys(parameter.names, parameter.name))

    def tie(self, name: str, to: str, site: Site) -> None:
        """Internal: make the parameter `name`, with all its aliases, a name of `to`."""
        with self.lock:
            gone, kept = self._changeable(name), self._changeable(to)
            if gone is kept:
                return
            request = Request(gone.name, (), site, gone.shape, gone.dtype, gone.tags, event="tied")
            request = request._replace(param_type=gone.param_type)
            kept = agreement.combined(kept, self._history.of(kept.name), request, True)
            for blob in filter(None, (gone.name, gone.master)):
                self._forget(blob)
                del self.blobs[blob]
                self.changes.append(Change(blob))
            history = [*self._history.of(gone.name), request]
            self._history.of(gone.name).clear()
            self.declare(kept._replace(aliases=(*kept.aliases, *gone.aliases)), history)

    def untie(self, alias: str, site: Site) -> None:
        """Internal: make an alias a parameter of its own, with the shared one's first value."""
        with self.lock:
            shared = self._changeable(alias)
            if alias == shared.name:
                others = (
                    f"; untie one of its aliases, such as {shared.aliases[0]!r}"
                    if shared.aliases
                    else " and has no aliases"
                )
                raise SharingError(f"{alias!r} is a canonical name{others}.")
            history = self.requests(shared.name)
            staying = [r for r in history if r.name != alias]
            self._history.of(shared.name)[:] = staying or history[:1]
            self._restore(shared._replace(aliases=tuple(a for a in shared.aliases if a != alias)))
            stream = shared.stream_name or shared.name
            own = shared._replace(
                name=alias, aliases=(), master=None, stream_name=stream, only_aliased=False
            )
            untied = Request(alias, (), site, shared.shape, event="untied")
            own = self.declare(own, [*(r for r in history if r.name == alias), untied])
            self.changes.append(Change(alias, shared.name))
            if shared.master:
                master = own.master or fresh_name(f"{alias}_fp32", self.names)
                self.declare(self.blobs[shared.master]._replace(name=master, owner=alias))
                self.declare(own._replace(master=master))
                self.changes.append(Change(master, shared.master))

    def _changeable(self, name: str) -> Parameter:
        parameter = self[name]
        if parameter.role is not Role.PARAMETER:
            raise SharingError(f"{name!r} is a master or training state, which has no ties.")
        if parameter.name in self.differentiated:
            raise SharingError(
                f"{name!r} already has a gradient. Change ties before add_gradients or minimize."
            )
        return parameter
