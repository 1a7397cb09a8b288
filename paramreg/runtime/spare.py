"""State from a checkpoint, which waits for the optimizer that it belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from paramreg.graph import Array, fresh_name
from paramreg.params import Registry


class Entry(NamedTuple):
    """A master or a piece of state, with its parameter if it has one."""

    owner: str | None
    value: Array


def following(state: str, owner: str, new_owner: str) -> str:
    """The name of a master or of state, after its parameter is renamed."""
    return new_owner + state.removeprefix(owner) if state.startswith(owner) else state


@dataclass
class Spare:
    """Entries by name: `<parameter>:<label>/<slot>`, `<label>/<slot>` or a master's."""

    entries: dict[str, Entry] = field(default_factory=dict)
    #: Per label, what that optimizer was for.
    purposes: dict[str, str] = field(default_factory=dict)

    def relabel(self, registry: Registry) -> None:
        """Name the state as the registry's optimizers do: they may be made in another order."""
        labels: dict[str, str] = {}
        for label, purpose in self.purposes.items():
            twins = [own for own, use in registry.optimizers.items() if use.purpose == purpose]
            free = [own for own in twins if own not in labels.values()]
            if free:
                labels[label] = label if label in free else free[0]
        for label in (self.purposes.keys() - labels.keys()) & set(labels.values()):
            labels[label] = fresh_name(f"{label}_earlier", self.purposes, labels.values())
        self.purposes = {labels.get(label, label): text for label, text in self.purposes.items()}
        self.entries = {_relabelled(n, e.owner, labels): e for n, e in self.entries.items()}

    def fork(self, owner: str, heir: str) -> None:
        """Give a parameter that was untied the state of the one that it was tied to."""
        for name, entry in list(self.entries.items()):
            if entry.owner == owner:
                self.entries[following(name, owner, heir)] = Entry(heir, entry.value)


def _relabelled(name: str, owner: str | None, labels: Mapping[str, str]) -> str:
    prefix = f"{owner}:" if owner else ""
    label, slash, slot = name.removeprefix(prefix).partition("/")
    return f"{prefix}{labels[label]}/{slot}" if slash and label in labels else name
