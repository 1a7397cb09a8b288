"""Walking the parameters of several models in step, each parameter once.

A view is a workspace, one scope of it (`ws.scope("teacher")`), or a checkpoint, given as its path.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from paramreg.checkpoints.reader import Checkpoint
from paramreg.errors import ParamregError, ShapeError, SharingError, did_you_mean, itemized
from paramreg.graph import Array, Shape
from paramreg.graph.types import is_float
from paramreg.params import ParameterTags
from paramreg.runtime import ScopeView, Workspace

__all__ = ["average", "copy", "diff", "ema", "zip_params"]

View = Workspace | ScopeView | Checkpoint | str | os.PathLike[str]
_Opened = ScopeView | Checkpoint


def zip_params(*views: View, masters: bool = False) -> Iterator[tuple[Any, ...]]:
    """`(name, value in the first view, value in the second, ...)` for each parameter, once.

    The name is the first view's. The views must have the same parameters, shapes and ties; one
    error lists all that differs, before anything is yielded. `masters` gives a float16
    parameter's float32 master in its place.
    """
    return (
        (name, *(_read(view, key, masters) for view, key in places))
        for name, places in _matched(views)
    )


def ema(shadow: View, live: View, decay: float, *, average_computed: bool = False) -> None:
    """Move `shadow` to `decay * shadow + (1 - decay) * live`.

    COMPUTED parameters are copied, unless `average_computed`.
    """
    if not (isinstance(decay, Real) and 0 <= decay <= 1):
        raise ParamregError(f"decay must be between 0 and 1, not {decay!r}.")
    target = _writable(shadow)
    for name, old, new in _ready(target, target, live):
        computed = ParameterTags.COMPUTED in target.workspace.registry[target.prefix + name].tags
        copied = (computed and not average_computed) or not decay or not is_float(old.dtype)
        target[name] = new if copied else np.where(old == new, old, decay * old + (1 - decay) * new)


def average(target: View, *sources: View) -> None:
    """Set `target` to the mean of `sources`. Integer parameters come from the first source."""
    if not sources:
        raise ParamregError("average needs a target and at least one source.")
    view = _writable(target)
    for name, *values in _ready(view, *sources):
        view[name] = np.mean(values, 0, np.float64) if is_float(values[0].dtype) else values[0]


def copy(target: View, source: View) -> None:
    """Set `target` to the values of `source`."""
    view = _writable(target)
    for name, value in _ready(view, source):
        view[name] = value


def diff(a: View, b: View) -> dict[str, float]:
    """The largest absolute difference of each parameter that differs. NaN equals NaN."""
    return {name: _distance(x, y) for name, x, y in zip_params(a, b) if _changed(x, y).any()}


def _changed(x: Array, y: Array) -> Array:
    return np.asarray((x != y) & ((x == x) | (y == y)))


def _distance(x: Array, y: Array) -> float:
    if x.dtype.hasobject:
        return float("nan")
    changed = _changed(x, y)
    return float(np.abs(x[changed].astype(np.float64) - y[changed].astype(np.float64)).max())


def _matched(views: Sequence[View]) -> list[tuple[str, list[tuple[_Opened, str]]]]:
    """Per parameter, its name in the first view, and its key in each."""
    if not views:
        raise ParamregError("zip_params needs at least one view.")
    opened = [_open(view) for view in views]
    partners = [_partners(opened[0], view, number) for number, view in enumerate(opened, 1)]
    return [
        (names[0], [(view, found[key]) for view, found in zip(opened, partners)])
        for key, names in opened[0].names().items()
    ]


def _ready(target: ScopeView, *sources: View) -> Iterator[tuple[Any, ...]]:
    """`zip_params` for writing to `target`: it is not read, and no source fails halfway."""
    rows = [(name, places[1:]) for name, places in _matched([target, *sources])]
    for _, places in rows:
        for view, key in places:
            _read(view, key, masters=True)
    return ((name, *(_read(*place, masters=True) for place in places)) for name, places in rows)


def _open(view: View) -> _Opened:
    if isinstance(view, Workspace):
        return view.scope("")
    if isinstance(view, str | os.PathLike):
        return Checkpoint(view)
    if not isinstance(view, ScopeView | Checkpoint):
        raise ParamregError(
            f"A view is a workspace, a scope of one or a checkpoint, not a {type(view).__name__}."
        )
    return view


def _writable(view: View) -> ScopeView:
    if not isinstance(view, Workspace | ScopeView):
        raise ParamregError("The first view is written to, so it must be a workspace or a scope.")
    return view.scope("")


def _read(view: _Opened, key: str, masters: bool) -> Array:
    if isinstance(view, Checkpoint):
        return view[f"{key}_fp32" if masters and f"{key}_fp32" in view.table.state else key]
    master = view.workspace.registry[key].master if masters else None
    return view.workspace[master or key]


def _shape(view: _Opened, key: str) -> Shape:
    if isinstance(view, Checkpoint):
        return view.tensors[key].shape
    return view.workspace.registry[key].held().shape


def _partners(first: _Opened, other: _Opened, number: int) -> dict[str, str]:
    """Per parameter of the first view, the one of `other` that shares a name with it."""
    ours, theirs = first.names(), other.names()
    forward, problems, ties = _reach(ours, theirs, "view 1", f"view {number}")
    _, more_problems, more_ties = _reach(theirs, ours, f"view {number}", "view 1")
    shapes = [
        f"{ours[key][0]!r} has the shapes {_shape(first, key)} and {_shape(other, found)}."
        for key, found in forward.items()
        if _shape(first, key) != _shape(other, found)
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
