"""What a tie must know of torch's own functions, and of accelerate, peft and transformers.

None of them announces its purpose, and a write looks the same whether it is meant to last or not.
So the calling frames decide. No library is imported here, and none is patched.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from paramreg.errors import SharingError, warn

#: These swap a tensor under each of its names, and later swap the old ones back.
_SWAPPING = ("torch.nn.utils._named_member_accessor", "torch.distributed.fsdp")


class Weak:
    """A weak reference that is copied and pickled along with its module."""

    def __init__(self, module: nn.Module | None) -> None:
        self._reference = weakref.ref(module) if module is not None else lambda: None

    def __call__(self) -> Any:
        return self._reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return Weak, (self(),)


def _frames(frame: FrameType | None, most: int) -> Iterator[FrameType]:
    while frame is not None and most:
        yield frame
        frame, most = frame.f_back, most - 1


def is_passing_swap(caller: FrameType, tensor: Any) -> bool:
    """Whether a write is for one name and for a while: by functional_call, FSDP or offloading."""
    modules = [(f.f_globals.get("__name__", ""), f.f_code.co_name) for f in _frames(caller, 2)]
    if modules[0][0].startswith(_SWAPPING):
        return True
    if modules[0][1] != "set_module_tensor_to_device":
        return False
    is_hook = modules[-1][0] == "accelerate.hooks" and modules[-1][1] != "detach_hook"
    return is_hook or (modules[-1][0].startswith("accelerate.") and tensor.is_meta)


def is_offloading(caller: FrameType, tensor: Any) -> bool:
    """Whether a passing swap takes a tensor's value away."""
    return bool(caller.f_code.co_name == "set_module_tensor_to_device" and tensor.is_meta)


def unwrapped(name: str) -> str:
    """A tensor's name without the wrappers of `torch.compile` and of activation checkpointing."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def is_insertion(caller: FrameType) -> bool:
    """Whether a container is shifting its modules to make room for one."""
    return caller.f_code in (nn.ModuleList.insert.__code__, nn.Sequential.insert.__code__)


def is_saving_pretrained() -> bool:
    """Whether a hook of `state_dict` runs for transformers' `save_pretrained`."""
    return any(frame.f_code.co_name == "save_pretrained" for frame in _frames(sys._getframe(), 5))


def wrapped(wrapper: nn.Module, place: Any, inside: Iterable[Any]) -> None:
    """Check a module that takes the place of a tied one, and holds it. `inside` are its places."""
    configs = [frame.f_locals.get("peft_config") for frame in _frames(sys._getframe(), 12)]
    if any(map(_ties_every_side, configs)):
        return
    has_copy = any(p.tie is not place.tie and p.tie.token == place.tie.token for p in inside)
    if has_copy and (error := place.refusal("a copy of it, as modules_to_save makes,")):
        if not any(getattr(config, "ensure_weight_tying", False) for config in configs):
            raise SharingError(f"{error} With peft, pass ensure_weight_tying=True.")
        warn(f"ensure_weight_tying does not recognize {place.name!r}, so its copy is untied.")
        place.leave()
    guard_merge(wrapper, place)


def _ties_every_side(config: Any) -> bool:
    """Whether this configuration of peft wraps all names of a tie, and ties what it adds."""
    return any(getattr(config, key, None) for key in ("modules_to_tie", "target_modules_to_tie"))


def guard_merge(layer: nn.Module, place: Any) -> None:
    """If `layer` is one of peft's around a tied weight, refuse to merge it into that."""
    if "base_layer" in layer._modules and hasattr(layer, "merge") and place.key == "weight":
        vars(layer)["merge"] = _Merge(Weak(layer), place)


def guard_merges(module: nn.Module) -> None:
    """Guard the peft layers that a module already has."""
    configs = getattr(module, "peft_config", None)
    if isinstance(configs, dict) and not any(map(_ties_every_side, configs.values())):
        for layer in module.modules():
            tensors = getattr(layer._modules.get("base_layer"), "_parameters", None)
            for place in getattr(tensors, "places", {}).values():
                guard_merge(layer, place)


class _Merge:
    """The `merge` of a peft layer, which adds to a weight in place."""

    def __init__(self, layer: Weak, place: Any) -> None:
        self.layer, self.place = layer, place

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        others = [place.name for place in self.place.tie.living() if place is not self.place]
        if others and self.place in self.place.tie.places:
            raise SharingError(
                f"Merging the adapter of {self.place.name!r} would also change {others[0]!r}, "
                "which is tied to it. Untie it first, with paramreg.torch.untie."
            )
        return type(self.layer()).merge(self.layer(), *args, **kwargs)


def pretrained_models(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The transformers models in a module, each with the prefix of its names."""
    if "transformers" in sys.modules:
        for path, inner in module.named_modules():
            if hasattr(type(inner), "get_expanded_tied_weights_keys"):
                yield path + "." * bool(path), inner


def ties_of_class(module: nn.Module, *, certain: bool = False) -> dict[str, str]:
    """What transformers ties when it loads the models in a module: each alias with its source.

    A T5 with a head of its own says that it is tied, so its head is not `certain`.
    """
    ties = {}
    for prefix, model in pretrained_models(module):
        may_differ = certain and getattr(model.config, "scale_decoder_outputs", True) is False
        for alias, name in model.get_expanded_tied_weights_keys().items():
            if not (may_differ and alias.startswith("lm_head.")):
                ties[prefix + alias] = prefix + name
    return ties


def forget_tie(module: nn.Module, untied: str) -> None:
    """Keep transformers from tying a name again, as it does after resizing and on loading."""
    for prefix, model in pretrained_models(module):
        own, ties = untied.removeprefix(prefix), model.get_expanded_tied_weights_keys()
        getattr(model, "all_tied_weights_keys", {}).pop(own, None)
        if untied.startswith(prefix) and ties.pop(own, None):
            model._tied_weights_keys = ties
            if not model.get_expanded_tied_weights_keys(all_submodels=True):
                model.config.tie_word_embeddings = False


class SavePretrained:
    """The `save_pretrained` of a model, refused if `from_pretrained` would not tie it alike."""

    def __init__(self, module: Any, unknown: Any) -> None:
        self.module, self.unknown = module, unknown

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if pair := self.unknown(module):
            raise SharingError(
                f"{pair[0]!r} is tied to {pair[1]!r}, but {type(module).__name__} does not know "
                "that tie, so from_pretrained would not restore it. Save with "
                "paramreg.save_checkpoint, and load into a model that is shared alike. For a "
                "folder that transformers loads untied, call config.save_pretrained(folder), and "
                "save_checkpoint to its model.safetensors with expand_aliases=True."
            )
        return type(module).save_pretrained(module, *args, **kwargs)
