"""Walking the parameters of several models in step, each parameter once.

A view is a workspace, one scope of it (`ws.scope("teacher")`), a torch module, or a checkpoint,
given as its path or as `open_checkpoint` returned it.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from paramreg.arrays import Array, Shape, is_float
from paramreg.checkpoints.mappings import OpenCheckpoint, as_checkpoint
from paramreg.checkpoints.naming import STEP_COUNT, in_torch
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.values import difference
from paramreg.errors import ParamregError, ShapeError, SharingError, did_you_mean, itemized
from paramreg.registry import Parameter, ParameterTags, Role, derived
from paramreg.registry.values import Move, ScopeView, Snapshot, Values, as_values

__all__ = ["average", "copy", "diff", "ema", "zip_params"]

View = Any


def zip_params(*views: View, masters: bool = False) -> Iterator[tuple[Any, ...]]:
    """`(name, value in the first view, value in the second, ...)` for each parameter, once.

    The name is the first view's. The views must have the same parameters, shapes and ties; one
    error lists all that differs, before anything is yielded. `masters` gives a float16
    parameter's float32 master in its place.
    """
    if not views:
        raise ParamregError("zip_params needs at least one view.")
    sides = _opened(views)
    return (
        (sides[0].names[keys[0]][0], *(side.read(key, masters) for side, key in zip(sides, keys)))
        for keys in _matched(sides)
    )


def ema(shadow: View, live: View, decay: float, *, average_computed: bool = False) -> None:
    """Move `shadow` to `decay * shadow + (1 - decay) * live`.

    COMPUTED parameters are copied, unless `average_computed`. The average of a float16 or bfloat16
    parameter is kept in float32, since most steps would be too small to move it.
    """
    if not (isinstance(decay, Real) and 0 <= decay <= 1):
        raise ParamregError(f"decay must be between 0 and 1, not {decay!r}.")
    values, (target, source), pairs = _prepared(shadow, live)
    moves = []
    for ours, theirs in pairs:
        parameter = target.parameters[ours]
        is_copied = ParameterTags.COMPUTED in parameter.tags and not average_computed
        moves.append(Move(ours, theirs, 0 if is_copied or not is_float(parameter.dtype) else decay))
    values.blend(source, moves)


def average(target: View, *sources: View) -> None:
    """Set `target` to the mean of `sources`. Integer parameters come from the first source."""
    if not sources:
        raise ParamregError("average needs a target and at least one source.")
    values, (_, *sides), rows = _prepared(target, *sources)
    keys = {ours: theirs for ours, *theirs in rows}

    def mean(name: str) -> Array:
        arrays = [side(key) for side, key in zip(sides, keys[name])]
        is_mean = is_float(arrays[0].dtype)
        return np.mean([np.asarray(x, np.float64) for x in arrays], 0) if is_mean else arrays[0]

    values.blend(mean, [Move(name, name) for name in keys])


def copy(target: View, source: View) -> None:
    """Set `target` to the values of `source`."""
    values, (_, side), pairs = _prepared(target, source)
    values.blend(side, [Move(ours, theirs) for ours, theirs in pairs])


def diff(a: View, b: View) -> dict[str, float]:
    """The largest absolute difference of each parameter that differs. NaN equals NaN."""
    found = {name: difference(x, y) for name, x, y in zip_params(a, b)}
    return {name: largest for name, (count, largest) in found.items() if count}


class _Side:
    """One view. Its keys are canonical names, or views whose parameter has no other name in it."""

    def __init__(self, snapshot: Snapshot, prefix: str = "") -> None:
        self.snapshot = snapshot
        self.parameters: dict[str, Parameter] = {}
        #: Per key, its names within the scope; and of those, what each is of the key's value.
        self.names: dict[str, list[str]] = {}
        self.arrangements: dict[str, object] = {}
        for p in (blob for blob in snapshot.blobs.values() if blob.role is Role.PARAMETER):
            inside = [name for name in p.names if name.startswith(prefix)]
            is_whole, firsts = any(name not in p.views for name in inside), dict[object, str]()
            for name in sorted(inside, key=p.views.__contains__):
                view, own = p.views.get(name), name.removeprefix(prefix)
                key = p.name if is_whole else firsts.setdefault(view, name)
                self.parameters[key] = p
                self.names.setdefault(key, []).append(own)
                if view and is_whole:
                    self.arrangements[own] = view.to_data()

    def meet(self, module: "_Side") -> None:
        """Beside a torch module, a name that it lacks is spelled as PyTorch does."""
        known = {name for names in module.names.values() for name in names}
        self.names = {
            key: [
                name if name in known or in_torch(name) not in known else in_torch(name)
                for name in names
            ]
            for key, names in self.names.items()
            if not key.endswith(STEP_COUNT)
        }
        self.arrangements = {
            n if n in known else in_torch(n): x for n, x in self.arrangements.items()
        }

    def shape(self, key: str) -> Shape | None:
        return self.parameters[key].local().type_as(key).shape

    def read(self, key: str, masters: bool, read: Callable[[str], Any] | None = None) -> Any:
        parameter = self.parameters[key]
        read = read or (self.snapshot.read_precise if masters else self.snapshot.read)
        value, view = read(parameter.name), parameter.views.get(key)
        return view.of(value) if view else value

    def __call__(self, key: str) -> Array:
        return np.asarray(self.read(key, masters=True))

    def native(self, key: str) -> Any:
        """The value as its holder has it, such as a tensor on its device."""
        return self.read(key, True, self.snapshot.read_native)


def _opened(views: Sequence[View]) -> list[_Side]:
    """Scopes of one workspace are read from one snapshot."""
    snapshots: dict[int, Snapshot] = {}
    sides = []
    for view in views:
        holder, prefix = (
            (view.workspace, view.prefix) if isinstance(view, ScopeView) else (view, "")
        )
        if id(holder) not in snapshots:
            values = as_values(holder)
            snapshots[id(holder)] = values.snapshot() if values else _of_file(holder)
        sides.append(_Side(snapshots[id(holder)], prefix))
    modules = [side for side in sides if side.snapshot.read_native and not side.snapshot.is_part]
    if modules and len(modules) < len(sides):
        for side in sides:
            side.meet(modules[0])
    return sides


def _of_file(view: View) -> Snapshot:
    if not isinstance(view, str | os.PathLike | Checkpoint | OpenCheckpoint):
        raise ParamregError(
            "A view is a workspace, a scope of one, a torch module or a checkpoint, not a "
            f"{type(view).__name__}."
        )
    file = as_checkpoint(view)
    views: dict[str, dict[str, derived.View]] = {name: {} for name in file}
    for alias, part in file.table.views.items():
        views[file.table.aliases.get(part.root, part.root)][alias] = part
    blobs = {
        name: Parameter(
            name,
            file.tensors[name].shape,
            file.tensors[name].dtype,
            aliases=(*others, *views[name]),
            views=views[name],
        )
        for name, *others in file.names().values()
    }

    def read_precise(name: str) -> Array:
        return file[f"{name}_fp32" if f"{name}_fp32" in file.table.state else name]

    return Snapshot(blobs, file.__getitem__, read_precise)


def _prepared(target: View, *sources: View) -> tuple[Values, list[_Side], list[list[str]]]:
    """For writing to `target`: its values, all views and their keys. No source fails halfway."""
    values = as_values(target.workspace if isinstance(target, ScopeView) else target)
    if values is None:
        raise ParamregError(
            "The first view is written to, so it must be a workspace or a scope, or a torch module."
        )
    sides = _opened([target, *sources])
    rows = _matched(sides)
    for keys in rows:
        for side, key in zip(sides[1:], keys[1:]):
            side.native(key)
    return values, sides, rows


def _matched(sides: Sequence[_Side]) -> list[list[str]]:
    """Per parameter, its key in each view."""
    partners = [_partners(sides[0], side, number) for number, side in enumerate(sides[1:], 2)]
    return [
        [key, *(found[key] for found in partners)]
        for key in sides[0].names
        if all(key in found for found in partners)
    ]


def _partners(first: _Side, other: _Side, number: int) -> dict[str, str]:
    """Per parameter of the first view, the one of `other` that shares a name with it."""
    ours, theirs = first.names, other.names
    forward, problems, ties = _reach(ours, theirs, "view 1", f"view {number}")
    _, more_problems, more_ties = _reach(theirs, ours, f"view {number}", "view 1")
    problems = [] if other.snapshot.is_part and forward else problems
    more_problems = [] if first.snapshot.is_part and forward else more_problems
    if first.arrangements != other.arrangements:
        ties += [
            f"{name!r} is not the same view of its parameter in both."
            for key, found in forward.items()
            for name in set(ours[key]).intersection(theirs[found])
            if first.arrangements.get(name) != other.arrangements.get(name)
        ]
    for key, found in forward.items():
        hows = [
            side.parameters[own].reparameterization for side, own in ((first, key), (other, found))
        ]
        if all(hows) and hows[0] != hows[1]:
            ties.append(f"{ours[key][0]!r} has {hows[0]} in one, and {hows[1]} in the other.")
    shapes = [
        f"{ours[key][0]!r} has the shapes {first.shape(key)} and {other.shape(found)}."
        for key, found in forward.items()
        if first.shape(key) != other.shape(found)
    ]
    lines = [*ties, *more_ties, *shapes, *problems, *more_problems]
    if lines:
        kind = SharingError if ties or more_ties else ShapeError if shapes else ParamregError
        raise kind(itemized(f"Views 1 and {number} do not match:", lines))
    return forward


def _reach(
    ours: Mapping[str, Sequence[str]], theirs: Mapping[str, Sequence[str]], here: str, there: str
) -> tuple[dict[str, str], list[str], list[str]]:
    """Each of our parameters' partner; those that have none; those that have several."""
    owner = {name: key for key, names in theirs.items() for name in names}
    partners, split = {}, []
    lonely: list[str] = []
    for key, names in ours.items():
        found = {owner[name]: name for name in names if name in owner}
        if len(found) > 1:
            a, b = list(found.values())[:2]
            split.append(f"{a!r} and {b!r} are tied in {here}, but not in {there}.")
        elif found:
            (partners[key],) = found
        else:
            hint = did_you_mean(names[0], owner) if len(lonely) < 6 else ""
            lonely.append(f"{names[0]!r} is only in {here}.{hint}")
    return partners, lonely, split
