"""A YAML document as nodes that know their line. Scalars stay text until their place is known."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from string import Template
from typing import NamedTuple

from paramreg.errors import FormatError, ParamregError, Site, blame, did_you_mean, listing

_LONGEST_TEXT = 4096


class YamlError(FormatError):
    """A mistake in a model file, with its file and line."""


class Limits(NamedTuple):
    """How far a file may expand."""

    operators: int
    depth: int


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A scalar, a list or a mapping. An alias is the very node that it refers to."""

    site: Site
    value: "str | tuple[Node, ...] | dict[str, Entry]"
    quoted: bool = False
    #: The number of nodes and of levels, with aliases expanded.
    size: int = 1
    depth: int = 0
    #: The variables that it mentions.
    mentions: frozenset[str] = frozenset()

    def __str__(self) -> str:
        if isinstance(self.value, str):
            return repr(self.value[:60]) if self.value else "nothing"
        return "a list" if isinstance(self.value, tuple) else "a mapping"

    def error(self, message: str) -> YamlError:
        """An error at this node."""
        return YamlError(f"{self.site.file}:{self.site.line}: {message}")

    def unexpected(self, wanted: str, hint: str = "") -> YamlError:
        """An error that says what belongs here."""
        return self.error(f"Expected {wanted}, not {self}.{hint}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Attribute what the block builds, and the builder's errors, to this node's line."""
        try:
            with blame(self.site):
                yield
        except YamlError:
            raise
        except ParamregError as error:
            raise type(error)(str(self.error(str(error)))) from None

    @property
    def is_null(self) -> bool:
        """Whether it is one of the spellings of no value."""
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL", "None")

    def items(self) -> tuple["Node", ...]:
        """The items of a list. Anything else is a list of one."""
        return self.value if isinstance(self.value, tuple) else (self,)

    def entries(self) -> Mapping[str, "Entry"]:
        """The entries of a mapping, which may be left empty."""
        if isinstance(self.value, dict):
            return self.value
        if self.is_null:
            return {}
        raise self.unexpected("a mapping, such as {key: value}")

    def fields(
        self, owner: str, known: Collection[str], required: Iterable[str] = ()
    ) -> dict[str, "Node"]:
        """The values of a mapping that has only `known` keys, and all the `required` ones."""
        entries = self.entries()
        for name, (key, _) in entries.items():
            if name not in known:
                hint = did_you_mean(name, known) or f" It takes {listing(known, 24) or 'none'}."
                if ":" in name:
                    hint = " Put a space after the colon."
                raise key.error(f"{owner} has no key {key}.{hint}")
        for name in required:
            if name not in entries:
                raise self.error(f"{owner} needs the key {name!r}.")
        return {name: entry.value for name, entry in entries.items()}


class Entry(NamedTuple):
    """A key of a mapping and its value."""

    key: Node
    value: Node


def scalar(site: Site, text: str, quoted: bool = False) -> Node:
    """A scalar as the file has it. A lone `$` counts as a mention, so that filling refuses it."""
    found = Template.pattern.finditer(text)
    mentions = frozenset(match["named"] or match["braced"] or "$" for match in found)
    return Node(site, text, quoted, mentions=mentions)


def sequence(site: Site, items: Iterable[Node], limits: Limits) -> Node:
    """A list."""
    items = tuple(items)
    depth = 1 + max((item.depth for item in items), default=0)
    size = 1 + sum(item.size for item in items)
    mentions = frozenset(name for item in items for name in item.mentions)
    node = Node(site, items, size=size, depth=depth, mentions=mentions)
    require_depth(node, depth, limits)
    return node


def mapping(site: Site, entries: Iterable[Entry], limits: Limits) -> Node:
    """A mapping without duplicate keys. Its own keys beat those that `<<` merges in."""
    found: dict[str, Entry] = {}
    for key, value in entries:
        if not isinstance(key.value, str):
            raise key.unexpected("a name as a key")
        if key.value in found:
            first = found[key.value].key.site.line
            raise key.error(f"The key {key} is already on line {first}. Remove one of them.")
        found[key.value] = Entry(key, value)
    for merged in found.pop("<<").value.items() if "<<" in found else ():
        found.update({name: e for name, e in merged.entries().items() if name not in found})
    parts = sequence(site, (node for entry in found.values() for node in entry), limits)
    return replace(parts, value=found)


def require_depth(node: Node, depth: int, limits: Limits) -> None:
    """Refuse nesting beyond the limit."""
    if depth > limits.depth:
        raise node.error(
            f"The nesting passes the limit of {limits.depth} levels. `max_depth` raises it."
        )


@dataclass(frozen=True)
class Variables:
    """What each `$name` stands for."""

    values: Mapping[str, Node]
    limits: Limits

    def having(self, more: Mapping[str, Node]) -> "Variables":
        """These and some more."""
        return Variables({**self.values, **more}, self.limits)

    def fill(self, node: Node) -> Node:
        """`node` with its variables replaced."""
        most = max(self.limits.operators, _LONGEST_TEXT)
        if node.size <= most:
            node = self._replaced(node)
        if node.size > most:
            raise node.error(
                f"This expands to more than the limit of {most:,} values. "
                "`max_operators` raises it."
            )
        return node

    def _replaced(self, node: Node) -> Node:
        if not node.mentions:
            return node
        if isinstance(node.value, tuple):
            return sequence(node.site, map(self._replaced, node.value), self.limits)
        if isinstance(node.value, dict):
            entries = (Entry(*map(self._replaced, entry)) for entry in node.value.values())
            return mapping(node.site, entries, self.limits)
        texts = {}
        for name in sorted(node.mentions - {"$"}):
            if name not in self.values:
                hint = did_you_mean(name, self.values) or " Define it under 'vars'."
                raise node.error(f"There is no variable {name!r}.{hint}")
            value = self.values[name]
            if node.value in (f"${name}", f"${{{name}}}"):
                return replace(value, site=node.site)
            if not isinstance(value.value, str):
                raise node.error(f"${name} is {value}, so it cannot be part of {node}.")
            texts[name] = value.value
        try:
            text = Template(node.value[: _LONGEST_TEXT + 1]).substitute(texts)
        except ValueError:
            raise node.error(f"{node} has a $ without a name. Write $$ for the sign.") from None
        if max(len(text), len(node.value)) > _LONGEST_TEXT:
            raise node.error(f"{node} passes the limit of {_LONGEST_TEXT} characters.")
        return Node(node.site, text, node.quoted)
