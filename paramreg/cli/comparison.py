"""`paramreg diff`: what changed between two checkpoints or models."""

import difflib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramreg import visit
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Table
from paramreg.cli import terminal
from paramreg.cli.sources import Loaded, Tensors
from paramreg.errors import listing
from paramreg.graph import Graph, Op, TensorType
from paramreg.ops import OPERATORS

_Groups = Mapping[str, Sequence[str]]


class Change(NamedTuple):
    """One difference, and the names that it concerns."""

    kind: str
    names: Sequence[str]
    message: str
    max_difference: float | None = None


def changes(a: Loaded | Checkpoint, b: Loaded | Checkpoint) -> list[Change]:
    """The differences in parameters, ties and values; between models, also in their nets."""
    old, new = (side.checkpoint() if isinstance(side, Loaded) else side for side in (a, b))
    before, after = old.names(), new.names()
    found = [
        *_one_sided(before, after, "removed", "untied", "the first"),
        *_one_sided(after, before, "added", "tied", "the second"),
    ]
    stored_before, stored_after = _stored_under(old), _stored_under(new)
    pairs: dict[tuple[str, str], str] = {}
    for name, stored in stored_before.items():
        if name in stored_after:
            pairs.setdefault((stored, stored_after[name]), name)
    for pair, name in terminal.tracked(pairs.items(), "Comparing values"):
        found += _tensor_changes(name, old, new, *pair)
    if isinstance(a, Loaded) and isinstance(b, Loaded):
        found += _net_changes(a, b)
    return found


def as_lines(found: Sequence[Change]) -> Iterator[str]:
    """A report for a terminal."""
    yield from (f"{change.kind}: {change.message}" for change in found)
    yield f"{terminal.counted(len(found), 'difference')}." if found else "No differences."


def _stored_under(file: Checkpoint) -> dict[str, str]:
    """For each name of a parameter, the tensor that holds its value."""
    groups = file.names().items()
    return {name: name if name in file.tensors else key for key, names in groups for name in names}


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
    x, y = old.tensors[a], new.tensors[b]
    if x[:2] != y[:2]:
        message = f"{name!r} was {TensorType(*x[:2])}, and is {TensorType(*y[:2])}."
        yield Change("dtype" if x.shape == y.shape else "shape", [name], message)
    if a in old.table.tags and b in new.table.tags and old.table.tags[a] != new.table.tags[b]:
        were, are = (listing(tags) or "none" for tags in (old.table.tags[a], new.table.tags[b]))
        yield Change("tags", [name], f"The tags of {name!r} were {were}, and are {are}.")
    if x.shape == y.shape and x.dtype.hasobject == y.dtype.hasobject:
        views = Tensors(old.path, {name: x}, Table()), Tensors(new.path, {name: y}, Table())
        for distance in visit.diff(*views).values():
            yield Change("values", [name], f"{name!r} differs by up to {distance:.3g}.", distance)


def _net_changes(a: Loaded, b: Loaded) -> Iterator[Change]:
    for part in ("inputs", "outputs"):
        were, are = getattr(a.model, part), getattr(b.model, part)
        if were != are:
            yield Change(part, are, f"They were {listing(were)}, and are {listing(are)}.")
    for name, was in a.model.net.draft.input_types.items():
        now = b.model.net.draft.input_types.get(name, was)
        if now != was:
            yield Change("inputs", [name], f"{name!r} was {was}, and is {now}.")
    old, new = (
        side.model.predict_net(side.model.outputs).draft.exported()[0].ops for side in (a, b)
    )
    before, after = list(map(_described, old)), list(map(_described, new))
    for action, i, j, k, m in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if action != "equal":
            for verb, ops, texts in (
                ("Removed", old[i:j], before[i:j]),
                ("Added", new[k:m], after[k:m]),
            ):
                for op, text in zip(ops, texts):
                    yield Change("operator", op.outputs, f"{verb} {text}.")


def _described(op: Op) -> str:
    """An operator as it was asked for, without the arguments that are at their defaults."""
    definition = OPERATORS.get(op.type)
    args = [
        f"{key}={_shown(value)}"
        for key, value in sorted(op.args.items())
        if _shown(value) != _shown(getattr(definition, key, None))
    ]
    inputs = map(repr, op.via or op.inputs)
    return f"{op.type}({', '.join([*inputs, *args])}) -> {', '.join(map(repr, op.outputs))}"


def _shown(value: Any) -> str:
    """An argument as a net file holds it: floats are float32, and switches are integers."""
    if isinstance(value, Graph):
        return f"[{'; '.join(map(_described, value.ops))}]"
    if isinstance(value, tuple | np.ndarray):
        if isinstance(value, np.ndarray) and value.size > 16 and not value.dtype.hasobject:
            return f"<{value.size} values {hashlib.sha256(value.tobytes()).hexdigest()[:8]}>"
        items = value.reshape(-1).tolist() if isinstance(value, np.ndarray) else value
        return f"[{', '.join(map(_shown, items))}]"
    if isinstance(value, float):
        return str(np.float32(value)).removesuffix(".0")
    return repr(int(value) if isinstance(value, bool) else value)
