"""A submodule that serves a view: a subclass in which the name is a property."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from paramreg.errors import SharingError
from paramreg.torch import libraries


def serve_view(module: nn.Module, key: str) -> None:
    """Turn a module's parameter or buffer into a view. `_paramreg_views` must then tell of what."""
    order = [*module._parameters, *module._buffers]
    vars(module).setdefault("_paramreg_order", order)
    for tensors in (module._parameters, module._buffers):
        dict.pop(tensors, key, None)
    vars(module).setdefault("_paramreg_views", {})[key] = None
    _set_class(module)


def end_view(module: nn.Module, key: str, tensor: Tensor) -> None:
    """Give a module a tensor of its own in the place of a view."""
    del vars(module)["_paramreg_views"][key]
    _set_class(module)
    tensors: Any = module._parameters if isinstance(tensor, nn.Parameter) else module._buffers
    dict.__setitem__(tensors, key, tensor)
    for name in filter(tensors.__contains__, vars(module)["_paramreg_order"]):
        dict.__setitem__(tensors, name, dict.pop(tensors, name))


def view_keys(module: nn.Module) -> tuple[str, ...]:
    """The names that a module serves as views."""
    return tuple(vars(module).get("_paramreg_views", ()))


def _set_class(module: nn.Module) -> None:
    kind: Any = type(module)
    keys = tuple(sorted(view_keys(module)))
    if "_view_keys" in vars(kind) or not isinstance(module, _ServingViews):
        kind = kind.__bases__[-1] if "_view_keys" in vars(kind) else kind
        module.__class__ = _subclass(kind, keys) if keys else kind
    else:  # Someone else's subclass of ours. A property that has no view steps aside.
        module.__class__ = type(kind.__name__, (kind,), {key: _property(key) for key in keys})


@functools.cache
def _subclass(base: type, keys: tuple[str, ...]) -> type:
    properties = {key: _property(key) for key in keys}
    members = {"_view_keys": keys, "__module__": base.__module__, **properties}
    return type(base.__name__, (_ServingViews, base), members)


def _property(key: str) -> property:
    def read(module: Any) -> Any:
        if key not in module._paramreg_views:
            raise AttributeError(key)
        tensors, source, steps = module._paramreg_views[key]
        tensor = tensors[source]
        for step in steps:
            tensor = tensor.T if step == "T" else tensor[step[0] : step[1]]
        return tensor

    return property(read)


def _empty(base: type, keys: tuple[str, ...]) -> Any:
    kind: Any = _subclass(base, keys)
    return kind.__new__(kind)


class _ServingViews(nn.Module):
    """Keeps the views in the state dict, and writes through them."""

    _view_keys: tuple[str, ...]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty, (type(self).__bases__[-1], self._view_keys), self.__getstate__()  # type: ignore[no-untyped-call]

    def _place(self, key: str) -> Any:
        places = [getattr(tensors, "places", {}) for tensors in (self._parameters, self._buffers)]
        return places[0].get(key) or places[1][key]

    def __setattr__(self, key: str, value: Any) -> None:
        if key not in view_keys(self):
            return super().__setattr__(key, value)
        if libraries.is_passing_swap(sys._getframe(1), value):
            return None  # The view follows its source.
        place = self._place(key)
        if not (isinstance(value, Tensor) and place.view.is_whole):
            raise place.refusal("assigning to this view") or SharingError(f"{key!r} is a view.")
        whole = value.detach().T.contiguous()
        is_parameter = place.store == "_parameters"
        return place.tie.assign(nn.Parameter(whole, value.requires_grad) if is_parameter else whole)  # type: ignore[no-any-return]

    def __delattr__(self, key: str) -> None:
        if key in view_keys(self) and (error := self._place(key).refusal("removing it")):
            raise error
        super().__delattr__(key)

    def _stored_views(self) -> list[str]:
        return [key for key in view_keys(self) if key not in self._non_persistent_buffers_set]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        for key in self._stored_views():
            own[prefix + key] = (
                getattr(self, key) if keep_vars else getattr(self, key).detach().contiguous()
            )
        order = [prefix + key for key in vars(self)["_paramreg_order"]]
        destination.update({**{name: own[name] for name in order if name in own}, **own})

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        _, missing, _, errors = rest
        given = {key: state.pop(prefix + key, None) for key in self._stored_views()}
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        for key, value in given.items():
            view = getattr(self, key)
            if value is None:
                missing.append(prefix + key)
            elif value.shape != view.shape:
                errors.append(f"size mismatch for {prefix + key}: {value.shape}, not {view.shape}.")
            elif metadata.get("assign_to_params_buffers") and self._place(key).view.is_whole:
                setattr(self, key, value.detach().requires_grad_(view.requires_grad))
            elif not view.is_meta:
                with torch.no_grad():
                    view.detach().copy_(value)
