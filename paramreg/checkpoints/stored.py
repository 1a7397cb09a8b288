"""What a checkpoint holds, in any of its containers."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from paramreg.arrays import Array, DType, as_dtype
from paramreg.errors import FormatError
from paramreg.registry.derived import View

#: The key of the table in a safetensors file's metadata.
TABLE_KEY = "paramreg"
#: A table without views and adapters is written as version 1.
VERSION = 2


class Stored(NamedTuple):
    """A tensor whose values are read when `load` is called, and are then mapped if they can be."""

    shape: tuple[int, ...]
    #: The dtype, or the name of one of ml_dtypes, which takes a second to import.
    kind: DType | str
    load: Callable[[], Array]

    @property
    def dtype(self) -> DType:
        """The type of its values."""
        return as_dtype(self.kind) if isinstance(self.kind, str) else self.kind

    @classmethod
    def of(cls, array: Array) -> "Stored":
        """A tensor that has already been read."""
        return cls(array.shape, array.dtype, lambda: array)

    def through(self, view: View) -> "Stored":
        """A view of this tensor, as a tensor of its own."""
        shape = tuple(dim or 0 for dim in view.shape_of(self.shape))
        return Stored(shape, self.kind, lambda: np.ascontiguousarray(view.of(self.load())))


@dataclass
class Table:
    """What a checkpoint tells beside its tensors."""

    #: Each alias with the name that its tensor is stored under.
    aliases: dict[str, str] = field(default_factory=dict)
    tags: dict[str, list[str]] = field(default_factory=dict)
    #: The tensors that are masters or training state, each with its parameter or None.
    state: dict[str, str | None] = field(default_factory=dict)
    #: The seed of dropout and the like, and how many runs have drawn from it.
    random: list[int] = field(default_factory=list)
    #: Per label in the names of state, what that optimizer was for.
    optimizers: dict[str, str] = field(default_factory=dict)
    #: The names that are a view of a stored tensor. They are not among the `aliases`.
    views: dict[str, View] = field(default_factory=dict)
    #: The tensors that a reparameterization added, each with that one as it prints.
    adapters: dict[str, str] = field(default_factory=dict)

    def tensor_of(self, name: str, tensors: Mapping[str, Stored]) -> Stored:
        """The tensor that is stored under a name, or else what that is an alias or a view of."""
        if name not in tensors and name in self.views:
            return tensors[self.views[name].root].through(self.views[name])
        return tensors[name if name in tensors else self.aliases[name]]

    def part(self, name: str) -> "Table":
        """What the table tells of one tensor."""
        return Table(
            {alias: name for alias, target in self.aliases.items() if target == name},
            {name: self.tags[name]} if name in self.tags else {},
            {name: self.state[name]} if name in self.state else {},
            self.random,
            self.optimizers,
            {alias: view for alias, view in self.views.items() if view.root == name},
            {name: self.adapters[name]} if name in self.adapters else {},
        )

    def renamed(self, new: Callable[[str], str]) -> "Table":
        """The table for tensors that have other names."""
        return Table(
            {new(alias): new(name) for alias, name in self.aliases.items()},
            {new(name): tags for name, tags in self.tags.items()},
            {new(name): owner and new(owner) for name, owner in self.state.items()},
            self.random,
            self.optimizers,
            {new(a): View.from_data(new(v.root), v.to_data()) for a, v in self.views.items()},
            {new(name): how for name, how in self.adapters.items()},
        )

    def to_json(self) -> str:
        """The table as files hold it."""
        fields = {"version": VERSION, **vars(self)}
        fields["views"] = {alias: [view.root, view.to_data()] for alias, view in self.views.items()}
        if not (self.views or self.adapters):
            del fields["views"], fields["adapters"]
            fields["version"] = 1
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Table":
        """The table that a file holds."""
        try:
            stored = json.loads(text)
            version = stored.pop("version")
            if version > VERSION:
                raise FormatError(
                    f"It has format version {version}, but this paramreg reads up to {VERSION}. "
                    "Upgrade paramreg."
                )
            views = {
                alias: View.from_data(*data) for alias, data in stored.pop("views", {}).items()
            }
            table = cls(**stored, views=views)
            texts: list[Any] = [
                *table.aliases.values(),
                *table.optimizers.values(),
                *table.adapters.values(),
                *(owner or "" for owner in table.state.values()),
            ]
            texts += [tag for tags in table.tags.values() for tag in tags]
            is_sound = all(isinstance(text, str) for text in texts)
            is_sound &= [type(number) for number in table.random] in ([], [int, int])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            is_sound = False
        if not is_sound:
            raise FormatError("Its table of aliases is damaged.")
        return table
