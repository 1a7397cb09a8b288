"""Untying and resizing a module's tensors, with the optimizer's state and groups."""

import copy
import functools
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn, optim

from paramreg.errors import (
    ParamregError,
    ShapeError,
    SharingError,
    UnknownNameError,
    did_you_mean,
    expect,
)
from paramreg.registry.derived import View, root_of
from paramreg.torch.holding import follow_sizes
from paramreg.torch.libraries import forget_tie
from paramreg.torch.sharing import Entry, entries, meanings, registry_of, share
from paramreg.torch.views import end_view, view_keys


def untie(module: nn.Module, alias: str, *, optimizer: optim.Optimizer | None = None) -> None:
    """Make an alias a tensor of its own, which starts from the shared value.

    `alias` may also name a submodule, for all aliases in it. In `optimizer`, the new parameter
    joins the group of the shared one, with a copy of its state.
    """
    found, links = _opened(module, optimizer)
    if any(alias in p.aliases for p in vars(module).get("_paramreg_source", {}).values()):
        raise SharingError(
            f"{alias!r} is tied in the code that to_module wrote. Untie it in the model, and call "
            "to_module again."
        )
    asked = _named(found, alias)
    names = [name for name in asked if name in links]
    if not names:
        others = [name for name, target in links.items() if root_of(target) in asked]
        hint = f"; untie one of its aliases, such as {others[0]!r}" if others else ""
        raise SharingError(f"{alias!r} is a canonical name{hint or ' and has no aliases'}.")
    for name in names:
        for other in (n for n in found if n not in names and found[n][:2] == found[name][:2]):
            raise SharingError(
                f"{name!r} and {other!r} are entries of the very same submodule. Assign a "
                "copy.deepcopy of that submodule to one side, and then untie it."
            )
    for name in {(id(found[name].module), found[name].key): name for name in names}.values():
        holder, key, tensor, _, place = found[name]
        target, shared = links[name], found[root_of(links[name])].tensor
        own = _like(shared, tensor.detach().clone(memory_format=torch.contiguous_format))
        if place:
            place.leave()
        if isinstance(target, View):
            end_view(holder, key, own)
        else:
            setattr(holder, key, own)
        part = target.of if isinstance(target, View) else lambda x: x
        forget_tie(module, name)
        _carry(optimizer, shared, own, part, keeps_old=True)
        _join_group(optimizer, module, shared, own, name)
    registry_of(module)


def resize(
    module: nn.Module,
    names: str | Iterable[str],
    rows: int,
    *,
    optimizer: optim.Optimizer | None = None,
) -> None:
    """Change the first axis of tensors, under every name. A submodule's name means all of its own.

    Old rows and their state in `optimizer` stay. New rows are drawn as the submodule draws its
    own, and get fresh state. Sizes such as `num_embeddings` and `out_features` follow.
    """
    if isinstance(rows, bool) or not isinstance(rows, Integral) or rows < 1:
        raise ShapeError(f"rows is a positive integer, not {rows!r}.")
    found, links = _opened(module, optimizer)
    asked = [
        own
        for name in ([names] if isinstance(names, str) else names)
        for own in _named(found, name)
    ]
    for name in asked:
        if isinstance(links.get(name), View):
            raise SharingError(f"{name!r} is {links[name]}. Resize {root_of(links[name])!r}.")
        if not found[name].tensor.dim():
            raise ShapeError(f"{name!r} is a scalar, which has no rows.")
    chosen = dict.fromkeys(root_of(links.get(name, name)) for name in asked)

    def shape(name: str) -> Any:
        target = links.get(name, name)
        whole = tuple(found[root_of(target)].tensor.shape)
        whole = (int(rows), *whole[1:]) if root_of(target) in chosen else whole
        try:
            return target.shape_of(whole) if isinstance(target, View) else whole
        except ShapeError as error:
            raise ShapeError(f"With {rows} rows, {name!r} would not fit: {error}") from None

    for name, entry in found.items():
        size, bias = shape(name)[:1], name.removesuffix("weight") + "bias"
        if (
            entry.key == "weight"
            and (getattr(entry.module, "padding_idx", None) or 0) >= size[0] > 0
        ):
            raise ShapeError(f"With {rows} rows, the padding_idx of {name!r} would not fit.")
        fitted = bias in found and found[bias].tensor.shape == entry.tensor.shape[:1]
        if entry.key == "weight" and fitted and shape(bias) != size:
            raise ShapeError(
                f"{name!r} would have {size[0]} rows, but {bias!r} {shape(bias)[0]}. Resize both."
            )
    grown = {name: _with_rows(module, found[name], int(rows)) for name in chosen}
    embedding = getattr(module, "get_input_embeddings", None) if hasattr(module, "config") else None
    for name, new in grown.items():
        old = found[name].tensor
        if embedding and getattr(embedding(), "weight", None) is old:
            module.config.get_text_config().vocab_size = int(rows)
            if (bias := module._buffers.get("final_logits_bias")) is not None:  # BART's (1, rows).
                module.final_logits_bias = _padded(int(rows), bias.T).T.contiguous()
        setattr(found[name].module, found[name].key, new)
        if found[name].key == "weight":
            follow_sizes(found[name].module)
        _carry(optimizer, old, new, functools.partial(_padded, int(rows)), keeps_old=False)
    registry_of(module)


def _opened(module: nn.Module, optimizer: Any) -> tuple[dict[str, Entry], dict[str, str | View]]:
    expect(module, nn.Module, "The first argument is a torch module")
    expect(optimizer, optim.Optimizer | None, "optimizer is one of torch.optim")
    if isinstance(optimizer, optim.LBFGS):
        raise ParamregError("LBFGS keeps one state for all parameters. Make it again afterwards.")
    found = entries(module)
    if any(found[alias].place is None for alias in meanings(found)):
        share(module)
        found = entries(module)
    return found, meanings(found)


def _named(found: dict[str, Entry], name: str) -> list[str]:
    expect(name, str, "A tensor's name is a string")
    names = [name] if name in found else [own for own in found if own.startswith(f"{name}.")]
    if not names:
        raise UnknownNameError(f"The module has no tensor {name!r}.{did_you_mean(name, found)}")
    return names


def _like(old: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data


def _padded(rows: int, tensor: Tensor) -> Tensor:
    more = tensor.new_zeros((max(0, rows - len(tensor)), *tensor.shape[1:]))
    return torch.cat([tensor[:rows], more])


def _with_rows(root: nn.Module, entry: Entry, rows: int) -> Tensor:
    """The tensor at a new size. A stand-in for its submodule draws the new rows."""
    old, holder = entry.tensor, entry.module
    new = _like(old, _padded(rows, old.detach()))
    if rows > len(old) and not view_keys(holder):
        twin = copy.copy(holder)
        for store in ("_parameters", "_buffers"):
            tensors = getattr(holder, store).items()
            own = {key: x if x is None else _like(x, torch.empty_like(x)) for key, x in tensors}
            vars(twin)[store] = own | ({entry.key: new} if entry.key in own else {})
        vars(twin)["_modules"] = {}
        if hasattr(root, "_init_weights") and hasattr(root, "config"):
            root._init_weights(twin)  # type: ignore[operator]
        elif hasattr(twin, "reset_parameters") and not holder._modules:
            twin.reset_parameters()  # type: ignore[operator]
        new.detach()[: len(old)] = old.detach()
    return new


def _join_group(
    optimizer: optim.Optimizer | None, module: nn.Module, shared: Tensor, own: Tensor, name: str
) -> None:
    """It goes where a new optimizer would have it, since saved state is matched by position."""
    order = {id(tensor): place for place, tensor in enumerate(module.parameters())}
    for group in optimizer.param_groups if optimizer and id(own) in order else ():
        if any(tensor is shared for tensor in group["params"]):
            place = sum(order.get(id(tensor), -1) < order[id(own)] for tensor in group["params"])
            group["params"].insert(place, own)
            group.get("param_names", []).insert(place, name)


def _carry(
    optimizer: optim.Optimizer | None,
    old: Tensor,
    new: Tensor,
    part: Callable[[Tensor], Tensor],
    *,
    keeps_old: bool,
) -> None:
    """Give `new` `part` of the state of `old`, and if that goes, its gradient and place."""
    if not keeps_old:
        new.grad = None if old.grad is None or old.grad.is_sparse else part(old.grad)
        for group in optimizer.param_groups if optimizer else ():
            group["params"][:] = [new if tensor is old else tensor for tensor in group["params"]]
    if optimizer is None or old not in optimizer.state:
        return
    state = copy.deepcopy(optimizer.state[old] if keeps_old else optimizer.state.pop(old))
    for key, value in state.items():
        if isinstance(value, Tensor) and value.dim():
            if value.shape == old.shape or (not keeps_old and len(value) == len(old) > 1):
                state[key] = part(value).contiguous()
            elif keeps_old and (new.shape != old.shape or not torch.equal(new, old)):
                return  # Factored state, as Adafactor's, means nothing for a view.
    if "step_size" in state and not keeps_old:  # Rprop never moves a row whose step is zero.
        state["step_size"][len(old) :] = optimizer.defaults["lr"]
    optimizer.state[new] = state
