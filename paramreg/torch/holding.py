"""What holds a tie inside a module.

A module that has a tied tensor keeps its parameters and buffers in a `Tensors`, which passes each
write on to the other names. The modules above it keep their children in a `Children`, which
carries the ties over to a new submodule. Reading is a plain dict's, so `forward` pays nothing. Ties
belong to module objects and not to paths, so they survive moves and wrappers.
"""

import itertools
import sys
import uuid
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paramreg.errors import ShapeError, SharingError
from paramreg.registry import Request
from paramreg.registry.derived import View
from paramreg.torch import libraries
from paramreg.torch.libraries import Weak
from paramreg.torch.views import serve_view

_PROCESS, _numbers = uuid.uuid4().hex, itertools.count()
_ADVICE = "Untie it first, with paramreg.torch.untie."


class Tie:
    """The places that hold one tensor. The first is the canonical one."""

    def __init__(self, token: str = "") -> None:
        #: Equal in the copies of a tie.
        self.token = token or f"{_PROCESS} {next(_numbers)}"
        self.places: list[Place] = []
        #: The tensors that it had before, by their ids, as long as something else holds them.
        self.former: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tie, (self.token,)  # Places that are copied too enter themselves again.

    def living(self) -> list["Place"]:
        """The places whose modules still exist, in order."""
        return sorted((p for p in self.places if p.module() is not None), key=lambda p: p.rank)

    def assign(self, tensor: Tensor) -> None:
        """Make `tensor` that of every name."""
        places = self.living()
        for place in places:
            place.require_fit(tensor)
        for place in places:
            place.take(tensor, places[0])
        self.former.pop(id(tensor), None)


class Place:
    """One entry of one module in a tie. A module that is registered twice gives it two names."""

    def __init__(self, module: nn.Module, key: str, tie: Tie, rank: float) -> None:
        self.module, self.key, self.tie, self.rank = Weak(module), key, tie, rank
        self.store = "_buffers" if key in module._buffers else "_parameters"
        self.view: View | None = None
        #: Per name, how it came to be tied.
        self.requests: dict[str, Request] = {}
        tie.places.append(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.tie.places.append(self)

    @property
    def name(self) -> str:
        """What messages call it."""
        return next(iter(self.requests), self.key)

    @property
    def tensors(self) -> "Tensors":
        """The dict that it is an entry of."""
        found: Tensors = getattr(self.module(), self.store)
        return found

    def enter(self) -> None:
        """Start to guard the entry."""
        module = self.module()
        if not isinstance(tensors := getattr(module, self.store), Tensors):
            tensors = vars(module)[self.store] = Tensors(tensors)
        tensors.places[self.key] = self
        if self.view:
            serve_view(module, self.key)

    def leave(self) -> None:
        """Stop being part of the tie. The module keeps what it has."""
        self.tie.places.remove(self)
        if self.module() is not None and self.tensors.places.get(self.key) is self:
            del self.tensors.places[self.key]

    def require_fit(self, tensor: Tensor) -> None:
        """Refuse a tensor that this place's view cannot be taken of."""
        try:
            self.view and self.view.shape_of(tuple(tensor.shape))
        except ShapeError as error:
            raise SharingError(f"{self.name!r} would no longer fit: {error} {_ADVICE}") from None

    def take(self, tensor: Tensor, canonical: "Place") -> None:
        """Hold the tie's tensor, or read it from the `canonical` place."""
        module, tensors = self.module(), self.tensors
        old = tensors.get(self.key)
        if self.view:
            views = vars(module).setdefault("_paramreg_views", {})
            views[self.key] = canonical.tensors, canonical.key, tuple(self.view.to_data())
        else:
            dict.__setitem__(tensors, self.key, tensor)
            if old is not tensor and isinstance(old, nn.Parameter):
                self.tie.former[id(old)] = old
        if self.key == "weight" and (old is None or old.shape != tensor.shape):
            follow_sizes(module)

    def refusal(self, what: str) -> SharingError | None:
        """The error for a change of this side alone, if there is another side."""
        others = [place.name for place in self.tie.living() if place is not self]
        if not others:
            return None
        return SharingError(
            f"{self.name!r} is tied to {others[0]!r}, and {what} would change only one of them. "
            + _ADVICE
        )


def follow_sizes(module: Any) -> None:
    """Let a layer's sizes, such as `out_features`, be those of its weight."""
    shape = module.weight.shape
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and len(shape) == 2:
        module.num_embeddings, module.embedding_dim = shape
    elif isinstance(module, nn.Linear) and len(shape) == 2:
        module.out_features, module.in_features = shape
    elif isinstance(module, nn.LayerNorm):
        module.normalized_shape = tuple(shape)
    elif hasattr(module, "num_features"):
        module.num_features = shape[0]
    elif isinstance(module, nn.modules.conv._ConvNd):
        setattr(module, "in_channels" if module.transposed else "out_channels", shape[0])


class _Guarded(dict[str, Any]):
    """Copying and unpickling fill it without its guards."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (), (dict(self), vars(self))

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        dict.update(self, state[0])
        vars(self).update(state[1])

    def pop(self, key: str, *default: Any) -> Any:
        if key not in self:
            return dict.pop(self, key, *default)
        value = self[key]
        del self[key]
        return value


class Tensors(_Guarded):
    """A module's `_parameters` or `_buffers`."""

    def __init__(self, *entries: Any) -> None:
        super().__init__(*entries)
        self.places: dict[str, Place] = {}

    def __setitem__(self, key: str, tensor: Any) -> None:
        if key not in self.places or torch.compiler.is_compiling():
            return dict.__setitem__(self, key, tensor)
        place = self.places[key]
        if tensor is None:
            self._leave(place, "setting it to None")
        elif not libraries.is_passing_swap(sys._getframe(1), tensor):
            return place.tie.assign(tensor)
        elif libraries.is_offloading(sys._getframe(1), tensor):
            for viewer in (other for other in place.tie.living() if other.view):
                raise SharingError(
                    f"{viewer.name!r} is a view of {place.name!r}, and needs it while it is "
                    f"offloaded. Keep that on its device. Or {_ADVICE.lower()}"
                )
        return dict.__setitem__(self, key, tensor)

    def __delitem__(self, key: str) -> None:
        if key in self.places:
            self._leave(self.places[key], "removing it, as prune and weight_norm do,")
        dict.__delitem__(self, key)

    def _leave(self, place: Place, what: str) -> None:
        if error := place.refusal(what):
            if self.get(pruned := f"{place.key}_orig", self) is self.get(place.key):
                dict.__delitem__(self, pruned)  # What prune has already added.
            raise error
        place.leave()


def places_in(module: nn.Module | None, prefix: str = "") -> Iterator[tuple[str, Place]]:
    """The tied places in a module, each with its path from there."""
    for path, inner in (
        module.named_modules(prefix=prefix, remove_duplicate=False) if module is not None else ()
    ):
        for tensors in (inner._parameters, inner._buffers):
            for key, place in getattr(tensors, "places", {}).items():
                yield f"{path}.{key}" if path else key, place


class _Succession(NamedTuple):
    """One name of a place, with the module and the tensor that now have that name, if any do."""

    place: Place
    name: str
    holder: nn.Module | None
    tensor: Tensor | None


class Children(_Guarded):
    """The `_modules` of a module that has ties below it. `path` is that module's, with a dot."""

    path = ""

    def __setitem__(self, key: str, new: Any) -> None:
        is_move = any(new is other for other in self.values())
        if self.get(key, new) is not new and not (
            is_move or libraries.is_insertion(sys._getframe(1))
        ):
            self._replace(key, new)
        dict.__setitem__(self, key, new)

    def __delitem__(self, key: str) -> None:
        self._replace(key, None)
        dict.__delitem__(self, key)

    def _successions(self, key: str, new: nn.Module | None) -> Iterator[_Succession]:
        """Where each tied name of the child `key` is in `new`."""
        old = dict(places_in(self.get(key)))
        inside = {place for _, place in places_in(new)}
        beside = {
            place for other in self if old and other != key for _, place in places_in(self[other])
        }
        holders = {} if new is None else dict(new.named_modules(remove_duplicate=False))
        for rest, place in old.items():
            if new is not None and place in inside:
                libraries.wrapped(new, place, inside)
            elif place not in beside or len(place.requests) > 1:  # Else it has only moved.
                is_unwrapped = len(holders) == 1 and any(new is x for x in self[key].modules())
                holder = new if is_unwrapped else holders.get(rest.rpartition(".")[0])
                tensor, name = getattr(holder, place.key, None), f"{self.path}{key}.{rest}"
                if isinstance(tensor, Tensor) and (
                    place.view or place.key in getattr(holder, place.store)
                ):
                    yield _Succession(place, name, holder, tensor)
                    continue
                # A module without tensors just drops the name, and so does one for all sides.
                is_fine = new is None or not new.state_dict(keep_vars=True)
                is_fine |= set(place.tie.living()) <= set(old.values())
                if not is_fine and (
                    error := place.refusal(f"a submodule without the tensor {rest!r}")
                ):
                    raise error
                yield _Succession(place, name, None, None)

    def _replace(self, key: str, new: nn.Module | None) -> None:
        """Carry the ties of a child over to `new`. All is checked before anything changes."""
        steps, path = list(self._successions(key, new)), self.path + key
        brought: dict[Tie, Tensor] = {}
        for place, name, _, tensor in steps:
            is_canonical = place is place.tie.living()[0] and not place.view
            if is_canonical and tensor is not None and name not in list(place.requests)[1:]:
                # A head that happens to be registered first must not resize an embedding.
                kinds = [
                    isinstance(p.module(), nn.Embedding) for p in place.tie.living() if not p.view
                ]
                if kinds[0] or not any(kinds) or tensor.shape == tensor_of(place.tie).shape:
                    brought[place.tie] = tensor
        leaving = {id(place) for place, _, holder, _ in steps if holder is None}
        for place, name, holder, tensor in steps:
            tie = place.tie
            shared = brought.get(tie, tensor_of(tie))
            rest_of_tie = [other for other in tie.living() if id(other) not in leaving]
            for other in rest_of_tie:
                other.require_fit(shared)
            wanted = place.view.of(shared).shape if place.view else shared.shape
            if tensor is not None and tensor.shape != wanted:
                partner = next((p.name for p in tie.living() if p is not place), place.name)
                raise SharingError(
                    f"{name!r} is tied to {partner!r}, so it must have the shape "
                    f"{tuple(wanted)}, but the new {path!r} has {tuple(tensor.shape)}. {_ADVICE}"
                )
            is_dropped = tie not in brought and _is_changed_copy(place, holder, shared)
            if is_dropped and (error := place.refusal("a changed copy of it, as fusing makes,")):
                raise error
            if rest_of_tie and all(other.view for other in rest_of_tie):
                raise place.refusal("removing it") or AssertionError

        tensors = {place.tie: brought.get(place.tie, tensor_of(place.tie)) for place, *_ in steps}
        for place, name, holder, tensor in steps:
            _hand_over(place, name, holder, brought.get(place.tie) is tensor)
        for tie, tensor in tensors.items():
            tie.assign(tensor)
        if new is not None:
            guard(new, path)


def _is_changed_copy(place: Place, holder: nn.Module | None, shared: Tensor) -> bool:
    """Whether `holder` is a copy of the place's module that has got other values on purpose."""
    tensors = getattr(holder, place.store, {})
    twin = getattr(tensors, "places", {}).get(place.key)
    if twin is None or twin.view or twin.tie.token != place.tie.token:
        return False
    own = tensors[place.key]
    return not (own.is_meta or shared.is_meta or is_same(own, shared))


def _hand_over(place: Place, name: str, holder: nn.Module | None, is_canonical: bool) -> None:
    """Give one name of a place to the module `holder`, or drop it."""
    tie, is_only = place.tie, len(place.requests) < 2
    if is_only and holder is None:  # It may be put back, so it stays in the tie, behind the others.
        place.rank = max(other.rank for other in tie.places) + 1
        return
    name = place.name if is_only else name
    request = place.requests.pop(name, None)
    if is_only:
        place.leave()
    if holder is None:
        return
    heir = getattr(getattr(holder, place.store), "places", {}).get(place.key)
    if heir is None or heir.tie is not tie:
        if heir:
            heir.leave()
        rank = place.rank if is_only else place.rank - 1 if is_canonical else place.rank + 0.5
        heir = Place(holder, place.key, tie, rank)
        heir.view, heir.store = place.view, place.store
        heir.enter()
    if request:
        heir.requests[name] = request


def tensor_of(tie: Tie) -> Tensor:
    """The tensor of a tie's canonical name."""
    first = tie.living()[0]
    tensors, key = (
        vars(first.module())["_paramreg_views"][first.key][:2]
        if first.view
        else (first.tensors, first.key)
    )
    tensor: Tensor = tensors[key]
    return tensor


def guard(module: nn.Module, path: str = "") -> bool:
    """Guard the children of every module that has a tie below it. Gives whether it has a tie."""
    prefix, children = path + "." * bool(path), module._modules.items()
    below = sum([guard(child, prefix + key) for key, child in children if child is not None])
    if below:
        if not isinstance(module._modules, Children):
            vars(module)["_modules"] = Children(module._modules)
        vars(module._modules)["path"] = prefix
    is_tied = isinstance(module._parameters, Tensors) or isinstance(module._buffers, Tensors)
    if (below + is_tied > 1 or not path) and "_paramreg_hooked" not in vars(module):
        vars(module)["_paramreg_hooked"] = True
        module._register_load_state_dict_pre_hook(_refuse_differing_values, with_module=True)  # type: ignore[no-untyped-call]
    return bool(below or is_tied)


def _refuse_differing_values(
    module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Before `load_state_dict` changes anything: the names of each tie must agree."""
    given: dict[Tie, list[tuple[str, View | None, Tensor]]] = {}
    for name, place in places_in(module, prefix.rstrip(".")):
        if (
            isinstance(value := state.get(name, state.get(libraries.unwrapped(name))), Tensor)
            and not value.is_meta
        ):
            given.setdefault(place.tie, []).append((name, place.view, value))
    for values in given.values():
        values.sort(key=lambda entry: 0 if entry[1] is None else 2 - entry[1].is_whole)
        (first, arranged, whole), *others = values
        if arranged and not arranged.is_whole:
            others = [entry for entry in others if entry[1] == arranged]
        for name, view, value in others:
            expected = whole if view == arranged else whole.T if arranged else whole
            if not is_same(view.of(expected) if view and view != arranged else expected, value):
                raise SharingError(
                    f"The state dict holds different values for {first!r} and {name!r}, but the "
                    "module ties them. Drop the wrong one and pass strict=False, or untie them."
                )


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same values, in the narrower of their dtypes. NaN equals NaN."""
    if a.shape != b.shape:
        return False
    if a is b:
        return True
    a, b = sorted((a, b), key=lambda tensor: -tensor.element_size())
    a = a.to(b.device, b.dtype)
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())
