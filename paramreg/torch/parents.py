"""What the modules above a tie do for it: carry it over to a new submodule, and check a load."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paramreg.errors import SharingError
from paramreg.registry.derived import View
from paramreg.torch import libraries
from paramreg.torch.holding import ADVICE, Guarded, Place, Tensors, Tie, places_in, tensor_of


class _Succession(NamedTuple):
    """One name of a place, with the module and the tensor that now have that name, if any do."""

    place: Place
    name: str
    holder: nn.Module | None
    tensor: Tensor | None
    #: Whether the name now belongs to a layer that was there before, under another name.
    is_taken: bool = False


class Children(Guarded):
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

    def _successions(
        self, key: str, new: nn.Module | None, inside: set[Place]
    ) -> Iterator[_Succession]:
        """Where each tied name of the child `key` is in `new`, whose places are `inside`."""
        old = dict(places_in(self.get(key)))
        beside = {
            place for other in self if old and other != key for _, place in places_in(self[other])
        }
        holders = {} if new is None else dict(new.named_modules(remove_duplicate=False))
        known = {id(module) for module in self[key].modules()} if old else set()
        for rest, place in old.items():
            if new is not None and place in inside:
                libraries.wrapped(new, place, inside)
            elif place not in beside or len(place.requests) > 1:  # Else it has only moved.
                is_unwrapped = len(holders) == 1 and id(new) in known
                holder = new if is_unwrapped else holders.get(rest.rpartition(".")[0])
                tensor, name = getattr(holder, place.key, None), f"{self.path}{key}.{rest}"
                if id(holder) in known and not is_unwrapped:  # As in `layers = layers[::2]`.
                    yield _Succession(place, name, None, None, is_taken=True)
                    continue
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
        inside = {place for _, place in places_in(new)}
        steps, path = list(self._successions(key, new, inside)), self.path + key
        brought: dict[Tie, Tensor] = {}
        for place, name, _, tensor, _ in steps:
            is_canonical = place is place.tie.living()[0] and not place.view
            if is_canonical and tensor is not None and name not in list(place.requests)[1:]:
                # A head that happens to be registered first must not resize an embedding.
                kinds = [
                    isinstance(p.module(), nn.Embedding) for p in place.tie.living() if not p.view
                ]
                if kinds[0] or not any(kinds) or tensor.shape == tensor_of(place.tie).shape:
                    brought[place.tie] = tensor
        leaving = {id(place) for place, _, holder, *_ in steps if holder is None}
        for place, name, holder, tensor, _ in steps:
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
                    f"{tuple(wanted)}, but the new {path!r} has {tuple(tensor.shape)}. {ADVICE}"
                )
            is_dropped = tie not in brought and _is_changed_copy(place, holder, shared)
            if is_dropped and (error := place.refusal("a changed copy of it, as fusing makes,")):
                raise error
            heir = _place_like(place, holder)
            if heir and heir.tie is not tie and tensor is not shared:
                for other in (p for p in heir.tie.living() if p not in inside):
                    raise SharingError(
                        f"As {name!r}, the new submodule would take a tied tensor, but it is "
                        f"still tied to {other.name!r} where it comes from. Assign a "
                        "copy.deepcopy of it, or untie it first."
                    )
            if rest_of_tie and all(other.view for other in rest_of_tie):
                raise place.refusal("removing it") or AssertionError

        tensors = {place.tie: brought.get(place.tie, tensor_of(place.tie)) for place, *_ in steps}
        for place, name, holder, tensor, is_taken in steps:
            _hand_over(place, name, holder, brought.get(place.tie) is tensor, inside)
            if is_taken:
                place.requests.pop(name, None)
        for tie, tensor in tensors.items():
            tie.assign(tensor)
        if new is not None:
            guard(new, path)


def _place_like(place: Place, holder: nn.Module | None) -> Place | None:
    """The place that `holder` has for the same entry, if that is tied."""
    return getattr(getattr(holder, place.store, {}), "places", {}).get(place.key)


def _is_changed_copy(place: Place, holder: nn.Module | None, shared: Tensor) -> bool:
    """Whether `holder` is a copy of the place's module that has got other values on purpose."""
    twin = _place_like(place, holder)
    if twin is None or twin.view or twin.tie.token != place.tie.token:
        return False
    own = twin.tensors[place.key]
    return not (own.is_meta or shared.is_meta or is_same(own, shared))


def _hand_over(
    place: Place, name: str, holder: nn.Module | None, is_canonical: bool, inside: set[Place]
) -> None:
    """Give one name of a place to the module `holder`, or drop it. `inside` come with that."""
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
    heir = _place_like(place, holder)
    if heir is None or heir.tie is not tie:
        if heir:
            heir.leave()
            tie.absorb(p for p in heir.tie.living() if p not in inside)
        rank = place.rank if is_only else place.rank - 1 if is_canonical else place.rank + 0.5
        heir = Place(holder, place.key, tie, rank)
        heir.view, heir.store = place.view, place.store
        heir.enter()
    if request:
        heir.requests[name] = request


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
