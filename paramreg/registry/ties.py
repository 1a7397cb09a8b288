"""Changing parameters that exist: tie, untie, resize, reparameterize and merge.

Each works on the declarations alone. The formulas that it leaves in the registry's history tell
every workspace how its values follow. The caller holds a transaction.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from paramreg.arrays import Array, is_float, widened
from paramreg.errors import ShapeError, SharingError, Site
from paramreg.registry.derived import LoRA, Reparameterization, View, moved, root_of, row_norms
from paramreg.registry.parameter import (
    Appended,
    FirstValue,
    Parameter,
    ParameterTags,
    Request,
    Role,
    joined,
    through,
)
from paramreg.registry.registry import Formula, Registry
from paramreg.registry.rules import fresh_name
from paramreg.registry.values import fits, following, has_rows_of


def tie(registry: Registry, name: str, to: str | View, site: Site) -> None:
    """Make the parameter `name`, with all its aliases, a name of `to`."""
    gone, kept = _plain(registry, name), _parameter(registry, root_of(to))
    target = moved(to, registry.meaning(root_of(to)))
    if gone is kept:
        if registry.meaning(name) == target:
            return
        raise SharingError(
            f"Tying {name!r} to {to!r} forms a cycle: both already are names of {kept.name!r}."
        )
    if view := gone.views.get(name):
        if not view.is_whole:
            raise SharingError(
                f"{name!r} is {view}, only a part of that parameter. Untie it first."
            )
        target = view.on(target)  # A transpose is its own inverse.
    request = Request(gone.name, (), site, gone.shape, gone.dtype, gone.tags, gone.param_type)
    request = request._replace(event="tied")
    if isinstance(target, View):
        request = through(target, request, kept)
    earlier, kept = kept.requests, joined(kept, request, True)
    meanings = {n: moved(gone.views.get(n, gone.name), target) for n in gone.names}
    registry.remove(gone.name)
    registry.declare(
        kept._replace(
            aliases=(*kept.aliases, *gone.aliases),
            requests=(*earlier, *gone.requests, request),
            views={**kept.views, **{n: v for n, v in meanings.items() if isinstance(v, View)}},
        )
    )


def untie(
    registry: Registry, alias: str, site: Site, viewed: Callable[[Parameter, View], Parameter]
) -> None:
    """Make an alias a parameter of its own, with the shared one's value and a copy of its state.

    `viewed` gives a declaration the initializer for a view of it.
    """
    shared = _plain(registry, alias)
    if alias == shared.name:
        others = (
            f"; untie one of its aliases, such as {shared.aliases[0]!r}" if shared.aliases else ""
        )
        raise SharingError(f"{alias!r} is a canonical name{others or ' and has no aliases'}.")
    view = shared.views.get(alias)
    staying = [request for request in shared.requests if request.name != alias]
    registry.declare(
        shared._replace(
            aliases=tuple(name for name in shared.aliases if name != alias),
            requests=tuple(staying or shared.requests[:1]),
            views={name: other for name, other in shared.views.items() if name != alias},
        )
    )

    own = viewed(shared, view)._replace(shape=view.shape_of(shared.shape)) if view else shared
    own = own._replace(name=alias, aliases=(), views={}, only_aliased=False)
    own = own._replace(stream_name=shared.stream_name or shared.name)
    requests = [request for request in shared.requests if request.name == alias]
    own = own._replace(requests=(*requests, Request(alias, (), site, own.shape, event="untied")))
    if shared.master:
        own = own._replace(master=fresh_name(f"{alias}_fp32", registry.names))
    registry.declare(own, Formula((_precise(registry, shared),), view.of if view else None))
    for state in registry.state(shared.name):
        if not state.name.startswith(f"{shared.name}:"):
            continue  # The accumulator of a gradient, which belongs to its net.
        part = view if has_rows_of(state.name, state.shape, shared) else None
        if view and (None in state.shape or (part and not fits(part, state.shape, shared))):
            continue  # It means nothing for the view, whose own starts afresh.
        copy = state._replace(name=following(state.name, shared.name, alias), owner=alias)
        copy = copy._replace(shape=part.shape_of(state.shape)) if part else copy
        registry.declare(copy, Formula((state,), part.of if part else None))


def resize(
    registry: Registry,
    name: str,
    rows: int,
    site: Site,
    resized: Callable[[Parameter, int], tuple[Parameter, FirstValue]],
) -> None:
    """Change the first axis of a parameter, its state and its adapters.

    `resized` gives a declaration the initializer for the new size, and tells that of new rows.
    """
    parameter = _parameter(registry, name)
    if name in parameter.views:
        raise SharingError(f"{name!r} is {parameter.views[name]}. Resize {parameter.name!r}.")
    if parameter.owner:
        raise SharingError(f"{name!r} follows the size of {parameter.owner!r}. Resize that.")
    if not parameter.shape:
        raise ShapeError(f"{name!r} is a scalar, which has no rows.")
    for alias, view in parameter.views.items():
        try:
            view.shape_of((rows, *parameter.shape[1:]))
        except ShapeError as error:
            raise ShapeError(f"With {rows} rows, {alias!r} would not fit: {error}") from None
    if rows == parameter.shape[0]:
        return

    def change(blob: Parameter, new_rows: Formula | None = None) -> Parameter:
        shape = (rows, *blob.shape[1:])
        after, initializer = resized(blob, rows)
        old = _precise(registry, blob)
        fresh = Parameter(
            "", shape, old.dtype, initializer, stream_name=old.stream_name or old.name
        )
        more = new_rows or Formula((fresh,))
        formula = Formula((old, *more.sources), functools.partial(_extended, more.compute))
        if not blob.role:
            event = Request(blob.name, (), site, shape, event=f"resized to {rows} rows")
            after = after._replace(requests=Appended(blob.requests, event))
        after = registry.declare(after._replace(shape=shape), formula)
        for state in registry.state(blob.name):
            if state.name.endswith("/accumulated_indices") and rows < (blob.shape[0] or 0):
                values = registry[state.name.replace("_indices", "_values")]
                for pile in (values, state):
                    registry.declare(pile, Formula((pile, state), functools.partial(_below, rows)))
            elif has_rows_of(state.name, state.shape, blob):
                change(state)
        return after

    weight = change(parameter)
    if isinstance(parameter.reparameterization, LoRA):
        change(registry[parameter.adapters[1]])
    elif parameter.reparameterization:
        change(registry[parameter.adapters[0]], _norms_of(registry, weight))


def _extended(compute: Callable[[Array], Array] | None, old: Array, new: Array) -> Array:
    new = compute(new) if compute else new
    return np.concatenate([old[: len(new)], new[len(old) :].astype(old.dtype)])


def _below(rows: int, pile: Array, ids: Array) -> Array:
    return np.asarray(pile[ids < rows])


def reparameterize(
    registry: Registry,
    name: str,
    how: Reparameterization,
    site: Site,
    initializers: Callable[[Parameter], Sequence[FirstValue]],
) -> None:
    """Add the parameters of `how` to a weight. `initializers` gives theirs, for that weight."""
    weight = _plain(registry, name)
    if len(weight.shape) < 2 or not is_float(weight.dtype) or not weight.trainable:
        raise ShapeError(
            f"{how} is for trainable matrices and filters, but {name!r} is {weight.type}"
            f"{' and COMPUTED' * (ParameterTags.COMPUTED in weight.tags)}."
        )
    rows, *columns = (dim or 0 for dim in weight.shape)
    event = Request(weight.name, (), site, weight.shape, event=f"reparameterized by {how}")
    after = weight._replace(reparameterization=how, requests=Appended(weight.requests, event))
    is_lora = isinstance(how, LoRA)
    tags = frozenset({ParameterTags.LORA} if is_lora else ())
    registry.declare(after)
    shapes = how.shapes(rows, math.prod(columns))
    for added, shape, first in zip(after.adapters, shapes, initializers(weight)):
        if added in registry:
            raise SharingError(f"{how} would add {added!r}, but that name is taken.")
        adapter = Parameter(added, shape, weight.dtype, first, tags, owner=weight.name)
        adapter = adapter._replace(requests=(Request(added, (), site, shape, event="added"),))
        if added.endswith("_lora_b"):
            adapter = adapter._replace(param_type=weight.param_type)
        registry.declare(adapter, None if is_lora else _norms_of(registry, weight))


def _norms_of(registry: Registry, weight: Parameter) -> Formula:
    """The value that the `g` of a weight norm starts from."""
    return Formula((_precise(registry, weight),), _norms)


def _norms(w: Array) -> Array:
    return row_norms(widened(w))


def merge(
    registry: Registry, name: str, site: Site, merged: Callable[[Parameter], FirstValue]
) -> None:
    """Make a reparameterized weight what its uses read, and drop the added parameters.

    `merged` gives the weight's initializer from then on.
    """
    weight = _parameter(registry, name)
    if weight.reparameterization is None:
        raise SharingError(f"{name!r} is not reparameterized, so there is nothing to merge.")
    sources = tuple(_precise(registry, registry[n]) for n in (weight.name, *weight.adapters))
    event = Request(weight.name, (), site, weight.shape, event="merged")
    registry.declare(
        weight._replace(
            initializer=merged(weight),
            reparameterization=None,
            requests=Appended(weight.requests, event),
        ),
        Formula(sources, functools.partial(_merged, weight.reparameterization)),
    )
    for adapter in weight.adapters:
        registry.remove(adapter)


def _merged(how: Reparameterization, *values: Array) -> Array:
    return how.merged(*map(widened, values))


def _precise(registry: Registry, parameter: Parameter) -> Parameter:
    return registry.blobs[parameter.master] if parameter.master else parameter


def _parameter(registry: Registry, name: str) -> Parameter:
    parameter = registry[name]
    if parameter.role is not Role.PARAMETER:
        raise SharingError(f"{name!r} is a master or training state, which has no ties.")
    if parameter.shard is not None:
        raise SharingError(
            f"{name!r} is split over ranks, so it cannot change. Change it before "
            "distributed.shard, or save a checkpoint and load that into a changed model."
        )
    return parameter


def _plain(registry: Registry, name: str) -> Parameter:
    """A parameter that is neither reparameterized nor was added for one."""
    parameter = _parameter(registry, name)
    if parameter.reparameterization:
        raise SharingError(
            f"{name!r} is reparameterized by {parameter.reparameterization}. Merge it first."
        )
    if parameter.owner:
        raise SharingError(f"{name!r} was added for {parameter.owner!r}, and changes only with it.")
    return parameter
