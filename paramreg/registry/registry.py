"""The registry: every parameter once, under its canonical name."""

import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from paramreg.arrays import FLOAT32, Array
from paramreg.errors import ParamregError, SharingError, UnknownNameError, did_you_mean
from paramreg.registry import table
from paramreg.registry.derived import View, root_of
from paramreg.registry.parameter import Appended, Parameter, Request, Role, created, joined, through
from paramreg.registry.rules import fresh_name, note_created

T = TypeVar("T")


class Formula(NamedTuple):
    """How a blob's value follows from those that a workspace held just before a change."""

    sources: tuple[Parameter, ...]
    #: Takes the sources' values. Without it, the value is that of the one source.
    compute: Callable[..., Array] | None = None


class Change(NamedTuple):
    """One declaration that was added, replaced or removed."""

    name: str
    before: Parameter | None
    after: Parameter | None
    value: Formula | None = None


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
        #: Every registered name, with its canonical one.
        self.names: dict[str, str] = {}
        #: Each parameter's number, in order of creation.
        self.numbers: dict[str, int] = {}
        #: Every change so far. Workspaces catch up with it, and a transaction takes its own back.
        self.history: list[Change] = []
        #: Grows with every change, and with every change that is taken back.
        self.revision = 0
        #: What the registry's users keep with it, by its class.
        self.attachments: dict[type, Any] = {}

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
        name = getattr(name, "name", name)
        return isinstance(name, str) and name in self.names

    def __iter__(self) -> Iterator[str]:
        return (p.name for p in list(self.blobs.values()) if p.role is Role.PARAMETER)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self.blobs)

    def __repr__(self) -> str:
        return f"<Registry of {len(self)} parameters, seed {self.seed}>"

    def __str__(self) -> str:
        return table.as_text("", list(self.values())).lstrip()

    def _repr_html_(self) -> str:
        return table.as_html("", list(self.values()))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def canonical(self, name: str) -> str:
        """The canonical name for an alias; any other name as it is."""
        return self.names.get(name, name)

    def state(self, name: str) -> list[Parameter]:
        """The optimizer state and accumulators that are registered under a parameter."""
        owner = self[name].name
        return [p for p in list(self.blobs.values()) if p.owner == owner and p.role is Role.STATE]

    def explain(self, name: str) -> str:
        """Each request for a parameter, its source line, and the rules that led it here."""
        return table.explanation(self[name])

    def meaning(self, name: str) -> str | View:
        """Internal: the canonical name for a name, or the view of it that the name is."""
        canonical = self.names.get(name, name)
        return name if canonical == name else self.blobs[canonical].views.get(name, canonical)

    def request(self, request: Request, reuse: bool | None = None) -> Parameter:
        """Internal: the parameter that a request means, created if it is new."""
        with self.lock:
            asked = request.name
            target = self._destination(request) if request.steps else self.meaning(asked)
            name = root_of(target)
            existing = self.blobs.get(name)
            _check_reuse(self, name, existing, request, reuse)
            if isinstance(target, View):
                if existing is not None and existing.shard is not None:
                    raise SharingError(f"{name!r} is split over ranks, so it can have no view.")
                request = through(target, request, existing)
            if existing is None:
                parameter = created(name, request)
                if request.steps:
                    note_created(request.steps[-1], self.blobs)
            else:
                if reuse and request.dtype is None and request.initializer is None:
                    request = request._replace(dtype=existing.dtype, default_initializer=None)
                parameter = joined(existing, request, asked not in self.names)
            if isinstance(target, View):
                parameter = parameter._replace(views={**parameter.views, asked: target})
            return self.declare(parameter)

    def _destination(self, request: Request) -> str | View:
        """Where the rules lead, provided that no name on the way already means something else."""
        target = self.meaning(request.steps[-1].result)
        sources = [request.name, *(step.result for step in request.steps[:-1])]
        for source, (rule, _) in zip(reversed(sources), reversed(request.steps)):
            target = rule.view.on(target) if rule.view else target
            if source in self.names and (taken := self.meaning(source)) != target:
                what = "a parameter" if taken == source else f"an alias of {taken!r}"
                site = next((r.site for r in self[source].requests if r.name == source), "a file")
                raise SharingError(
                    f"The rule {rule} at {rule.site} would send {source!r} (requested at "
                    f"{request.site}) to {target!r}, but it already is {what}, created at {site}. "
                    "Enter the rule before that line, or use model.tie()."
                )
        return target

    def declare(self, parameter: Parameter, value: Formula | None = None) -> Parameter:
        """Internal: add or replace a declaration, and the master that its initializer asks for."""
        name, initializer = parameter.name, parameter.initializer
        inner = initializer.master or (initializer if parameter.master else None)
        with self.lock:
            before = self.blobs.get(name)
            if inner is None:
                self._record(Change(name, before, parameter, value))
                return parameter
            master = parameter.master or fresh_name(f"{name}_fp32", self.names)
            parameter = parameter._replace(master=master)
            copy = Parameter(master, parameter.shape, FLOAT32, inner, role=Role.MASTER, owner=name)
            copy = copy._replace(stream_name=parameter.stream_name or name, shard=parameter.shard)
            # The master gets the value in full precision, and the parameter is rounded from it.
            if value is None and before is not None and before.master is None:
                self._record(Change(master, None, copy, Formula((before,))))
            else:
                self._record(Change(master, self.blobs.get(master), copy, value))
            self._record(Change(name, before, parameter, value and Formula((copy,))))
            return parameter

    def remove(self, name: str) -> None:
        """Internal: drop a parameter with its master and its state."""
        with self.lock:
            owned = [p for p in self.blobs.values() if p.owner == name and p.role]
            for blob in (*owned, self.blobs[name]):
                self._record(Change(blob.name, blob, None))

    def _record(self, change: Change) -> None:
        self.history.append(change)
        self._replace(change.name, change.before, change.after)

    def _replace(self, name: str, before: Parameter | None, after: Parameter | None) -> None:
        self.revision += 1
        aliases = () if after is None else after.aliases
        if before is not None and after is not None and before.aliases is aliases:
            aliases = ()
        elif before is not None and type(aliases) is Appended and aliases.continues(before.aliases):
            aliases = (aliases[-1],)
        elif before is not None:
            for gone in set(before.names).difference(after.names if after else ()):
                self.names.pop(gone, None)
        if after is None:
            self.blobs.pop(name, None)
            return
        self.blobs[name], self.names[name] = after, name
        for alias in aliases:
            self.names[alias] = name
        if after.role is Role.PARAMETER:
            self.numbers.setdefault(name, len(self.numbers))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Internal: a block that keeps other threads out, and changes nothing if it fails."""
        with self.lock:
            start, numbered = len(self.history), len(self.numbers)
            try:
                yield
            except BaseException:
                undone = self.history[start:]
                for name, before, after, _ in reversed(undone):
                    self._replace(name, after, before)
                del self.history[start:]
                while len(self.numbers) > numbered:
                    self.numbers.popitem()
                if any(change.after is None for change in undone):  # Back into their old order.
                    order = [c.name for c in self.history if c.before is None]
                    for name in filter(self.blobs.__contains__, order):
                        self.blobs[name] = self.blobs.pop(name)
                raise


def attached(registry: Registry, kind: type[T]) -> T:
    """The one `kind()` that lives and is pickled with a registry."""
    if kind not in registry.attachments:
        registry.attachments.setdefault(kind, kind())
    found: T = registry.attachments[kind]
    return found


def _check_reuse(
    registry: Registry, name: str, existing: Parameter | None, request: Request, reuse: bool | None
) -> None:
    if existing is None:
        if reuse:
            hint = did_you_mean(name, registry.names)
            raise SharingError(f"reuse=True, but there is no parameter {name!r}.{hint}")
    elif existing.role is not Role.PARAMETER:
        raise SharingError(f"{name!r} is taken by a master or by training state.")
    elif reuse is False:
        via = "" if name == request.name else f", which {request.name!r} is tied to,"
        site = existing.requests[0].site if existing.requests else "an earlier line"
        raise SharingError(f"reuse=False, but {name!r}{via} was created at {site}.")
