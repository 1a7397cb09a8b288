"""Repeating a layer without checking it again.

Large models come from loops, whose calls of a layer differ only in their names. The first such
call takes the long way and leaves a stamp: its requests, its operator and the type of its result.
The others fill in their names. If a name is taken, or anything else is out of the ordinary, the
call takes the long way too, so every error comes from there.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec

from paramreg.errors import Site, call_site
from paramreg.graph import Op, TensorType
from paramreg.model import BlobReference, ModelHelper
from paramreg.model.blob import reference
from paramreg.model.helper import transaction
from paramreg.naming import current_scope
from paramreg.params.agreement import Precedent

P = ParamSpec("P")
_PLAIN = frozenset({bool, int, float, str, type(None)})


class Stamp(NamedTuple):
    """A call of a layer that added one operator, on its input and its own parameters."""

    op: Op
    site: Site
    result: TensorType
    #: Where the input stands among those of the operator.
    place: int
    #: Per parameter: what follows the layer's name in its own, and its request.
    suffixes: tuple[str, ...]
    precedents: tuple[Precedent, ...]


def stamped(layer: Callable[P, BlobReference]) -> Callable[P, BlobReference]:
    """For a layer whose work depends only on its input's type and on its other arguments."""
    kind = layer.__name__

    @functools.wraps(layer)
    def call(*args: P.args, **kwargs: P.kwargs) -> BlobReference:
        if len(args) < 3 or kwargs.get("reuse") is not None:
            return layer(*args, **kwargs)
        model, x, name, *settings = args
        settings += kwargs.values()
        kinds = tuple(map(type, settings))
        if not (
            type(model) is ModelHelper
            and type(x) is BlobReference
            and type(name) is str
            and name
            and x.net is model.net
            and (given := model.net.draft.types.get(x.asked))
            and _PLAIN.issuperset(kinds)
        ):
            return layer(*args, **kwargs)

        key = (kind, call_site(), given, kinds, *settings, *kwargs)
        name, stamp = current_scope() + name, model.stamps.get(key)
        if stamp is not None:
            with transaction(model):
                if _applied(stamp, model, x.asked, name):
                    return reference(name, model.net)
        before = model.net.draft.added.count
        result = layer(*args, **kwargs)
        if stamp is None and model.net.draft.added.count == before + 1:
            model.stamps[key] = _taken(model, x.asked, name)
        return result

    return call


def _taken(model: ModelHelper, x: str, name: str) -> Stamp | None:
    """The stamp of the layer that was just added, if it can have one."""
    draft = model.net.draft
    op = draft.ops[-1]
    asked = list(op.via or op.inputs)
    if op.outputs != (name,) or x not in asked:
        return None
    asked.pop(place := asked.index(x))
    precedents = []
    for parameter in asked:
        if not (precedent := model.registry.precedent(parameter)):
            return None
        precedents.append(precedent)
    suffixes = tuple(parameter.removeprefix(name) for parameter in asked)
    return Stamp(op, model.layer_sites[name], draft.types[name], place, suffixes, tuple(precedents))


def _applied(stamp: Stamp, model: ModelHelper, x: str, name: str) -> bool:
    """Whether the layer `name` could be added from the stamp. If not, nothing has changed."""
    op, site, result, place, suffixes, precedents = stamp
    draft, registry = model.net.draft, model.registry
    types = draft.types
    if name in model.layer_sites or name in types or name in registry.names:
        return False
    asked = list(map(name.__add__, suffixes))
    inputs = registry.repeat(asked, precedents, types)
    if inputs is None:
        return False
    used, created = draft.requested, model.param_init_net.draft.requested
    for parameter, canonical in zip(asked, inputs):
        used[parameter] = None
        if parameter == canonical:
            created[parameter] = None
    asked.insert(place, x)
    inputs.insert(place, x)
    draft.added.add(op.type, inputs, (name,), op.args, site, via=() if inputs == asked else asked)
    types[name], model.layer_sites[name] = result, site
    return True
