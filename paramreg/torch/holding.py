"""What holds a tie inside a module.

A module that has a tied tensor keeps its parameters and buffers in a `Tensors`, which passes each
write on to the other names. Reading is a plain dict's, so `forward` pays nothing. Ties belong to
module objects and not to paths, so they survive moves and wrappers.
"""

import itertools
import sys
import uuid
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paramreg.errors import ShapeError, SharingError
from paramreg.registry import Request
from paramreg.registry.derived import View
from paramreg.torch import libraries
from paramreg.torch.libraries import Weak
from paramreg.torch.views import serve_view

_PROCESS, _numbers = uuid.uuid4().hex, itertools.count()
ADVICE = "Untie it first, with paramreg.torch.untie."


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

    def absorb(self, places: Iterable["Place"]) -> None:
        """Take over places from another tie, behind those of this one."""
        for place in list(places):
            place.tie.places.remove(place)
            place.tie, place.rank = self, max((p.rank for p in self.places), default=0) + 1
            self.places.append(place)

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
            raise SharingError(f"{self.name!r} would no longer fit: {error} {ADVICE}") from None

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
            + ADVICE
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


class Guarded(dict[str, Any]):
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


class Tensors(Guarded):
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
                    f"offloaded. Keep that on its device. Or {ADVICE.lower()}"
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
