"""Which parameters a call of `minimize` steps, and with which settings."""

from collections.abc import Callable, Mapping
from typing import Any

from paramreg.errors import ParamregError, SharingError
from paramreg.model import ModelHelper, Net
from paramreg.model.blob import as_names
from paramreg.model.gradients import trainable
from paramreg.registry import Role

Settings = Mapping[str, Any]


def select(
    model: ModelHelper, params: Any, settings_with: Callable[[Settings], Settings]
) -> dict[str, Settings]:
    """The settings of each selected parameter. Frozen ones are left out.

    `params` is None for all, a selection, or groups as in `torch.optim`: mappings of settings with
    a selection under "params". A group without one holds the parameters that no other does.
    """
    is_one = isinstance(params, Mapping | str) or not hasattr(params, "__iter__")
    listed = [params] if is_one else list(params)
    if not (listed and all(isinstance(group, Mapping) for group in listed)):
        listed = [{} if params is None else {"params": listed}]
    if sum("params" not in group for group in listed) > 1:
        raise ParamregError("Only one group may leave out 'params'.")
    chosen: dict[str, tuple[str, Settings]] = {}
    frozen, used = model.net.builder.frozen_parameters(), model.net.stored_types()
    allowed = [n for n in used if model.registry[n].role is Role.PARAMETER and n not in frozen]
    for group in sorted(listed, key=lambda group: "params" not in group):
        settings = settings_with({key: value for key, value in group.items() if key != "params"})
        if "params" not in group:
            others = [
                n for n in allowed if n not in chosen and model.registry[n].owner not in chosen
            ]
            chosen.update((name, (name, settings)) for name in others)
            continue
        names = as_names(group["params"])
        if not names:
            raise ParamregError("The selection of parameters to optimize is empty.")
        for asked in names:
            other, earlier = chosen.setdefault(model.param_info(asked).name, (asked, settings))
            if earlier != settings:
                key = next(key for key in settings if settings[key] != earlier[key])
                aliases = model.param_info(asked).aliases if other == asked else ()
                who = (
                    f"{other!r} and {asked!r} are one parameter, which"
                    if other != asked
                    else repr(asked)
                )
                also = f" (also named {', '.join(map(repr, aliases[:3]))})" if aliases else ""
                raise SharingError(
                    f"{who}{also} is in two groups with different settings: "
                    f"{key}={earlier[key]!r} and {key}={settings[key]!r}."
                )
    for name in chosen.keys() - used.keys():
        raise ParamregError(f"{model.name!r} does not use the parameter {name!r}.")
    selected = {name: chosen[name][1] for name in allowed if name in chosen}
    if not stepped(model.net, selected):
        raise ParamregError(
            "The selection of parameters to optimize is empty, or all of them are frozen or "
            "COMPUTED."
        )
    return selected


def stepped(net: Net, selected: Mapping[str, Settings]) -> dict[str, Settings]:
    """The settings of the trainable parameters that were `selected` under any of their names.

    What a reparameterization added goes with its weight, unless it was selected itself.
    """
    registry, found = net.builder.registry, {}
    assert registry is not None
    for name in trainable(net, registry):
        parameter = registry.blobs[name]
        names = (*parameter.names, *(registry[parameter.owner].names if parameter.owner else ()))
        if known := next((own for own in names if own in selected), None):
            found[name] = selected[known]
            for other in filter(selected.__contains__, parameter.names):
                if selected[other] != selected[known]:
                    raise SharingError(
                        f"{known!r} and {other!r} would be one parameter, but {net.name!r} is "
                        "trained with them in groups of different settings."
                    )
    return found
