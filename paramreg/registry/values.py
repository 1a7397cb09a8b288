"""`Values`: all that checkpoints and `visit` know of whatever holds a registry's arrays."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from paramreg.arrays import Array, Shape
from paramreg.errors import ParamregError, UnknownNameError, did_you_mean, expect
from paramreg.registry.derived import Transposed, View
from paramreg.registry.parameter import Parameter, as_tags
from paramreg.registry.registry import Registry
from paramreg.registry.rules import fresh_name

Result = TypeVar("Result")
#: State that only by chance has as many rows as its parameter.
_NOT_BY_ROW = ("/step", "/accumulated_indices", "/accumulated_values")


class ProcessGroup:
    """The processes that train together: here just one. `paramreg.distributed` has MPI's."""

    rank = 0
    size = 1

    def together(self, activity: str, action: Callable[[], Result]) -> list[Result]:
        """What `action` gives on each rank. If it is refused on one, all raise."""
        return [action()]


class Entry(NamedTuple):
    """A master or a piece of state, with its parameter if it has one."""

    owner: str | None
    value: Array


@dataclass
class PendingState:
    """State from a checkpoint, which waits for the optimizer that it belongs to."""

    #: By name: `<parameter>:<label>/<slot>`, `<label>/<slot>` or a master's.
    entries: dict[str, Entry] = field(default_factory=dict)
    #: Per label, what that optimizer was for.
    purposes: dict[str, str] = field(default_factory=dict)

    def relabel(self, optimizers: Mapping[str, str]) -> None:
        """Take the labels that `optimizers` has for the same purposes: the order may differ."""
        labels: dict[str, str] = {}
        for label, purpose in self.purposes.items():
            twins = [own for own, other in optimizers.items() if other == purpose]
            free = [own for own in twins if own not in labels.values()]
            if free:
                labels[label] = label if label in free else free[0]
        for label in (self.purposes.keys() - labels.keys()) & set(labels.values()):
            labels[label] = fresh_name(f"{label}_earlier", self.purposes, labels.values())
        self.purposes = {labels.get(label, label): text for label, text in self.purposes.items()}
        self.entries = {_relabelled(n, e.owner, labels): e for n, e in self.entries.items()}


def _relabelled(name: str, owner: str | None, labels: Mapping[str, str]) -> str:
    prefix = f"{owner}:" if owner else ""
    label, slash, slot = name.removeprefix(prefix).partition("/")
    return f"{prefix}{labels[label]}/{slot}" if slash and label in labels else name


def following(state: str, owner: str, new_owner: str) -> str:
    """The name of a master or of state, after its parameter is renamed."""
    return new_owner + state.removeprefix(owner) if state.startswith(owner) else state


def has_rows_of(state: str, shape: Shape, parameter: Parameter) -> bool:
    """Whether state of this name and shape has a row for each of its parameter's."""
    return bool(shape) and shape[:1] == parameter.shape[:1] and not state.endswith(_NOT_BY_ROW)


def fits(view: View, shape: Shape, parameter: Parameter) -> bool:
    """Whether a view of a parameter also is one of its state of this shape."""
    return shape == parameter.shape or not any(isinstance(s, Transposed) for s in view.chain())


@dataclass
class Snapshot:
    """Declarations and their values between two steps. No value is made before it is read."""

    blobs: Mapping[str, Parameter]
    #: The value of a canonical name; for a sharded table, this rank's rows.
    read: Callable[[str], Array]
    #: The same, but from the float32 master where there is one.
    read_precise: Callable[[str], Array]
    pending: PendingState = field(default_factory=PendingState)
    #: The seed of dropout and the like, and how many runs have drawn from it.
    random: Sequence[int] = ()
    group: ProcessGroup = field(default_factory=ProcessGroup)
    #: Where the values are no arrays: the holder's own tensor, on its device.
    read_native: Callable[[str], Any] | None = None
    #: Whether it holds only some of its model's parameters, as a module for some outputs does.
    is_part: bool = False
    #: Names what else its holder would save, such as a module's packed weights.
    left_out: Callable[[], Sequence[str]] = list


@dataclass
class Loaded:
    """What a checkpoint gives, checked against the declarations."""

    #: By canonical name: parameters, masters and state. A narrower dtype is still to be widened.
    arrays: Mapping[str, Array]
    #: The state and the adapters that start afresh.
    fresh: Sequence[str] = ()
    pending: PendingState = field(default_factory=PendingState)
    random: Sequence[int] = ()
    #: Whether every parameter is there.
    is_whole: bool = False


class Move(NamedTuple):
    """Make `name` `decay` times itself plus the rest times `source`. It may be a view's name."""

    name: str
    source: str
    decay: float = 0.0


@runtime_checkable
class Values(Protocol):
    """The arrays of one registry. Each method sees or makes one state, whatever threads do."""

    @property
    def registry(self) -> Registry:
        """The declarations."""

    def snapshot(self) -> Snapshot:
        """The present values."""

    def optimizers(self) -> Mapping[str, str]:
        """Per label in the names of state, what that optimizer is for."""

    def restore(self, loaded: Loaded) -> None:
        """Take the values of a checkpoint."""

    def blend(self, read: Callable[[str], Array], moves: Sequence[Move]) -> None:
        """Move parameters towards values that `read` gives."""


def as_values(holder: object) -> Values | None:
    """A workspace as it is, a torch module as `Values`, and anything else as None."""
    torch = sys.modules.get("torch.nn")
    if torch is not None and isinstance(holder, torch.Module):
        return ADAPTERS["torch"](holder)
    return holder if isinstance(holder, Values) else None


#: Per framework, what makes `Values` of its models. The package's root fills it in.
ADAPTERS: dict[str, Callable[[Any], Values]] = {}


def selected(
    parameters: Sequence[Parameter],
    tags: Any,
    scope: str | None,
    match: str | None,
    mark: str = "/",
) -> list[Parameter]:
    """Those with any of `tags`, a name under `scope`, and a name that the glob `match` fits."""
    expect(scope, str | None, "scope is a string")
    expect(match, str | None, "match is a glob")
    found, weights = list(parameters), {p.name: p for p in parameters if p.reparameterization}

    def names(p: Parameter) -> Sequence[str]:
        """An adapter goes with each name of its weight."""
        weight = weights.get(p.owner or "")
        return [n + p.name.removeprefix(weight.name) for n in weight.names] if weight else p.names

    if tags is not None:
        wanted = as_tags(tags)
        found = [p for p in found if p.tags & wanted]
    if scope and (prefix := scope.strip(mark)):
        found = [p for p in found if any(name.startswith(prefix + mark) for name in names(p))]
    if match is not None:
        found = [p for p in found if any(n == match or fnmatchcase(n, match) for n in names(p))]
    return found


def whole_value(snapshot: Snapshot, name: str) -> Array:
    """A value, which must not be split over ranks."""
    if snapshot.blobs[name].shard is not None:
        raise ParamregError(
            f"{name!r} is split over ranks, but all of it is needed. Save a checkpoint, and load "
            "that in one process."
        )
    return snapshot.read(name)


class ScopeView(Mapping[str, Array]):
    """The parameters of a workspace that have a name under one scope, by the rest of that name."""

    def __init__(self, workspace: Any, prefix: str) -> None:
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
        value: Array = self.workspace[self.prefix + as_name(name)]
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self.workspace[self.prefix + as_name(name)] = value

    def __iter__(self) -> Iterator[str]:
        return (relative[0] for relative in self.names().values())

    def __len__(self) -> int:
        return len(self.names())


def as_name(blob: Any) -> str:
    """A full name, or anything that has one as its `name`."""
    name = getattr(blob, "name", blob)
    if not isinstance(name, str):
        raise ParamregError(f"Expected a blob or its name, not {repr(blob)[:60]}.")
    return name
