"""The ties that a file's table and its config declare, and whether its values keep them."""

from collections.abc import Mapping
from typing import NamedTuple

from paramreg.checkpoints import storage, values
from paramreg.checkpoints.architectures import Architecture
from paramreg.checkpoints.stored import Stored, Table
from paramreg.registry.derived import View


class Tie(NamedTuple):
    """Names that should be one tensor."""

    #: Per name, the stored one that has its value. The name that loaders prefer is first.
    names: dict[str, str]
    #: The stored name whose value the tie has, and those with other values.
    canonical: str
    differing: list[str]
    #: The names that the config ties, in the order in which transformers prefers them.
    configured: list[str]
    #: If the second name is a view of the first, which is stored too.
    view: View | None = None

    def aliases(self) -> dict[str, str]:
        """The names that truly share a value, each with the stored name that has it."""
        return {n: holder for n, holder in self.names.items() if n != holder and not self.view}


def declared(tensors: Mapping[str, Stored], table: Table, architecture: Architecture) -> list[Tie]:
    """Every tie of which the file has a name."""
    pairs = [
        (name, alias)
        for name, alias in architecture.pairs
        if alias not in architecture.may_differ or not _differ(tensors, name, alias)
    ]
    configured = {name for pair in pairs for name in pair}
    ties = []
    for group in grouped([*pairs, *((name, alias) for alias, name in table.aliases.items())]):
        if stored := [name for name in group if name in tensors]:
            first, *others = stored
            differing = [name for name in others if _differ(tensors, first, name)]
            # Of one value in two precisions, the wider is the original.
            same = [name for name in stored if name not in differing]
            canonical = max(same, key=lambda name: storage.itemsize(tensors[name].kind))
            holders = {n: n if n in tensors else table.aliases.get(n, canonical) for n in group}
            names = {n: held if held in differing else canonical for n, held in holders.items()}
            ties.append(Tie(names, canonical, differing, [n for n in group if n in configured]))
    for alias, view in table.views.items():
        if alias in tensors:
            sides = {view.root: tensors[view.root].through(view), alias: tensors[alias]}
            differing = [alias] if _differ(sides, view.root, alias) else []
            names = {view.root: view.root, alias: alias if differing else view.root}
            ties.append(Tie(names, view.root, differing, [], view))
    return ties


def grouped(pairs: list[tuple[str, str]]) -> list[list[str]]:
    """The names that pairs connect, in the order in which they come."""
    groups: dict[str, list[str]] = {}
    for name, alias in pairs:
        ours, theirs = groups.setdefault(name, [name]), groups.get(alias, [alias])
        if ours is not theirs and name != alias:
            ours += theirs
            groups.update(dict.fromkeys(theirs, ours))
    return list({id(group): group for group in groups.values()}.values())


def _differ(tensors: Mapping[str, Stored], a: str, b: str) -> bool:
    if a not in tensors or b not in tensors:
        return False
    first, second = tensors[a], tensors[b]
    if isinstance(first.kind, str) and storage.dtype_name(second) == first.kind:
        return not values.has_equal_bits(storage.bits(first), storage.bits(second))
    x, y = (storage.comparable(tensors[name]) for name in (a, b))
    return x is None or y is None or not values.is_same(x, y)
