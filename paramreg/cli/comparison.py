"""`paramreg diff`: what changed between two checkpoints or models."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from paramreg.checkpoints import storage, values
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored
from paramreg.cli import terminal
from paramreg.errors import listing, warn

_Groups = Mapping[str, Sequence[str]]


class Change(NamedTuple):
    """One difference, and the names that it concerns."""

    kind: str
    names: Sequence[str]
    message: str
    max_difference: float | None = None


def changes(old: Checkpoint, new: Checkpoint) -> list[Change]:
    """The differences in parameters, ties and values."""
    before, after = old.names(views=True), new.names(views=True)
    found = [
        *_one_sided(before, after, "removed", "untied", "the first"),
        *_one_sided(after, before, "added", "tied", "the second"),
    ]
    stored_before, stored_after = _stored_under(old), _stored_under(new)
    pairs: dict[tuple[str, str], str] = {}
    for name, stored in stored_before.items():
        was, now = old.table.views.get(name), new.table.views.get(name)
        if was != now and all(
            name in side.table.views or name in side.table.aliases for side in (old, new)
        ):
            targets = was or old.table.aliases[name], now or new.table.aliases[name]
            found.append(
                Change("tied", [name], "{!r} was {!r}, and is {!r}.".format(name, *targets))
            )
        if name in stored_after and not (was and was == now):
            pairs.setdefault((stored, stored_after[name]), name)
    with terminal.progress() as progress:
        for done, (pair, name) in enumerate(pairs.items()):
            progress("Comparing values", done, len(pairs))
            found += _tensor_changes(name, old, new, *pair)
    return found


def _stored_under(file: Checkpoint) -> dict[str, str]:
    """For each name of a parameter, the tensor that holds its value."""
    own, groups = {*file.tensors, *file.table.views}, file.names(views=True).items()
    return {name: name if name in own else key for key, names in groups for name in names}


def _one_sided(ours: _Groups, theirs: _Groups, lone: str, tie: str, side: str) -> Iterator[Change]:
    """The parameters, aliases and ties that only our side has."""
    owner = {name: key for key, names in theirs.items() for name in names}
    for key, names in ours.items():
        partners = {owner[name]: name for name in names if name in owner}
        extra = [name for name in names if name not in owner]
        if not partners:
            yield Change(lone, names, f"{key!r} is only in {side}.")
        elif extra:
            partner = next(iter(partners.values()))
            yield Change(
                tie, [partner, *extra], f"Only in {side} is {partner!r} also {listing(extra)}."
            )
        if len(partners) > 1:
            tied = list(partners.values())
            yield Change(tie, tied, f"Only in {side} are {listing(tied)} one parameter.")


def _tensor_changes(
    name: str, old: Checkpoint, new: Checkpoint, a: str, b: str
) -> Iterator[Change]:
    x, y = old.stored(a), new.stored(b)
    if _type(x) != _type(y):
        message = f"{name!r} was {_type(x)}, and is {_type(y)}."
        yield Change("dtype" if x.shape == y.shape else "shape", [name], message)
    if a in old.table.tags and b in new.table.tags and old.table.tags[a] != new.table.tags[b]:
        were, are = (listing(tags) or "none" for tags in (old.table.tags[a], new.table.tags[b]))
        yield Change("tags", [name], f"The tags of {name!r} were {were}, and are {are}.")
    made = [side.table.adapters.get(key) for side, key in ((old, a), (new, b))]
    if all(made) and made[0] != made[1]:
        yield Change("adapter", [name], f"{name!r} was of {made[0]}, and is of {made[1]}.")
    if x.shape != y.shape:
        return
    is_numeric = all(storage.is_readable(side) and side.dtype.kind not in "OSU" for side in (x, y))
    p, q = storage.comparable(x), storage.comparable(y)
    if p is None or q is None:
        warn(f"The values of {name!r} cannot be read, so they were not compared.")
    elif not values.is_identical(p, q):
        if is_numeric and (gap := values.difference(p, q)).values:
            message = f"{name!r} differs by up to {gap.largest:.3g}."
            yield Change("values", [name], message, gap.largest)
        elif not is_numeric and _type(x) == _type(y):
            yield Change("values", [name], f"{name!r} differs.", float("nan"))


def _type(stored: Stored) -> str:
    return f"{storage.dtype_name(stored)} {stored.shape}"
