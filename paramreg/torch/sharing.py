"""`share`: a module's names as a registry, and rules that tie them."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paramreg.arrays import DType, as_dtype
from paramreg.checkpoints.ties import grouped
from paramreg.collector import without_collector
from paramreg.errors import (
    ParamregError,
    SharingError,
    Site,
    UnusedSharingWarning,
    call_site,
    expect,
    listing,
    warn,
)
from paramreg.registry import Parameter, ParameterTags, Registry, Request, Step
from paramreg.registry.derived import View, moved, root_of
from paramreg.registry.parameter import as_tags, created, joined, through
from paramreg.registry.rules import Rule, RuleSet, checked_rules, follow, refuse_cycles
from paramreg.registry.values import selected
from paramreg.torch import libraries
from paramreg.torch.holding import Place, Tie
from paramreg.torch.parents import guard
from paramreg.torch.views import view_keys


class Entry(NamedTuple):
    """Where one name of a module leads."""

    module: nn.Module
    key: str
    #: Its tensor; for a view, the view.
    tensor: Tensor
    is_buffer: bool
    place: Place | None


def entries(root: nn.Module) -> dict[str, Entry]:
    """Every parameter, buffer and view, under each of its names."""
    found = {}
    for path, module in root.named_modules(remove_duplicate=False):
        prefix, views = path + "." * bool(path), view_keys(module)
        for is_buffer, tensors in ((False, module._parameters), (True, module._buffers)):
            places = getattr(tensors, "places", {})
            for key in filter(places.__contains__, views):
                found[prefix + key] = Entry(
                    module, key, getattr(module, key), is_buffer, places[key]
                )
            for key, tensor in tensors.items():
                if tensor is not None:
                    found[prefix + key] = Entry(module, key, tensor, is_buffer, places.get(key))
    return found


def meanings(found: Mapping[str, Entry]) -> dict[str, str | View]:
    """Each alias with its canonical name, or with the view of it. An intact tie is one tensor."""
    firsts: dict[object, str] = {}
    held = [(name, entry.place) for name, entry in found.items() if entry.place]
    for name, place in sorted(held, key=lambda item: (item[1].rank, item[0] != item[1].name)):
        if not place.view:
            firsts.setdefault(id(found[name].tensor), name)
            firsts.setdefault(place.tie, name)
    links: dict[str, str | View] = {}
    for name, entry in found.items():
        if entry.place and entry.place.view and entry.place.tie in firsts:
            links[name] = entry.place.view.on(firsts[entry.place.tie])
        elif firsts.setdefault(id(entry.tensor), name) != name:
            links[name] = firsts[id(entry.tensor)]
    return links


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    """numpy's dtype for one of torch's."""
    return as_dtype(str(dtype).removeprefix("torch."))


def declarations(
    found: Mapping[str, Entry],
    links: Mapping[str, str | View],
    site: Site,
    steps: Mapping[str, tuple[Step, ...]] = {},
) -> dict[str, Parameter]:
    """The parameters that these names and ties make. The names of a tie must agree."""

    def request(name: str) -> Request:
        _, key, tensor, is_buffer, place = found[name]
        if nn.parameter.is_lazy(tensor):
            raise ParamregError(
                f"{name!r} is lazy and has no shape yet. Run the module once first."
            )
        tag = "COMPUTED" if is_buffer else "BIAS" if "bias" in key else "WEIGHT"
        how = steps.get(name, ()), site
        if place and name not in steps and (earlier := place.requests.get(name)):
            how = earlier.steps, earlier.site
        return Request(name, *how, tuple(tensor.shape), numpy_dtype(tensor.dtype), as_tags(tag))

    parameters = {name: created(name, request(name)) for name in found if name not in links}
    for alias, target in links.items():
        parameter, asked = parameters[root_of(target)], request(alias)
        if isinstance(target, View):
            asked = through(target, asked, parameter)
            parameter = parameter._replace(views={**parameter.views, alias: target})
        parameters[parameter.name] = joined(parameter, asked, True)
    return parameters


@without_collector
def share(module: nn.Module, rules: Mapping[str, str | View] | None = None) -> Registry:
    """Hold the ties that a module has, add those of `rules`, and return its registry.

    Rules are those of `ParameterSharing`, with dots for slashes: `{"lm_head": "embed"}`,
    `{"blocks.*": "blocks.0"}`. They cover parameters and buffers, and tie the names that exist on
    both sides. The target's value wins. From then on a tie holds through loading, casts, copies
    and assignments, and a change of one side alone is a `SharingError`.
    """
    expect(module, nn.Module, "share takes a torch module")
    rules = checked_rules({} if rules is None else rules)
    site, found = call_site(), entries(module)
    links = meanings(found)
    # Building a model on `meta` can lose the ties of its class, and there no value stands against.
    for alias, name in libraries.ties_of_class(module, certain=True).items():
        if all(own in found and found[own].tensor.is_meta for own in (alias, name)):
            _link(links, alias, name)
    steps, complaints = _apply_rules(found, links, rules, site)
    links = {alias: _resolved(links, alias) for alias in found if alias in links}
    parameters = declarations(found, links, site, steps)
    for parameter in parameters.values():
        if parameter.aliases:
            _hold(parameter, found)
    guard(module)
    libraries.guard_merges(module)
    for _, model in libraries.pretrained_models(module):
        if _unknown_to_class(model):
            vars(model)["save_pretrained"] = libraries.SavePretrained(model, _unknown_to_class)
        elif _keep_all_values not in model._state_dict_hooks.values():
            model.register_state_dict_post_hook(_keep_all_values)
    _warn_of_shared_memory(found, parameters)
    registry = registry_of(module, parameters)
    for complaint in complaints:
        warn(complaint, UnusedSharingWarning)
    return registry


def _warn_of_shared_memory(found: Mapping[str, Entry], canonical: Iterable[str]) -> None:
    """Two parameters on one array, as `a.data = b.data` makes, look like a tie and are none."""
    seen: dict[object, str] = {}
    for name in canonical:
        tensor = found[name].tensor
        if type(tensor) is nn.Parameter and tensor.layout is torch.strided and tensor.data_ptr():
            first = seen.setdefault((tensor.device, tensor.data_ptr(), tensor.numel()), name)
            if first != name:
                is_turned = tensor.stride()[::-1] == found[first].tensor.stride() != tensor.stride()
                target = f"derive.Transposed({first!r})" if is_turned else repr(first)
                warn(
                    f"{name!r} and {first!r} are two parameters on the same memory. That is no "
                    f"tie: a cast or a copy parts them. For one, add the rule {name!r}: {target}."
                )


def _hold(parameter: Parameter, found: Mapping[str, Entry]) -> None:
    tie, places = Tie(), dict[tuple[int, str], Place]()
    earlier = {had: name for name in parameter.names if (had := found[name].place)}
    for had in earlier:
        had.leave()
    for request in parameter.requests:
        module, key, _, is_buffer, _ = found[request.name]
        if not (place := places.get((id(module), key))):
            place = places[id(module), key] = Place(module, key, tie, len(places))
            place.view = parameter.views.get(request.name)
            place.store = "_buffers" if is_buffer else "_parameters"
            place.enter()
        place.requests[request.name] = request
    for old in {place.tie: name for place, name in earlier.items() if name not in parameter.views}:
        tie.absorb(old.living())  # Its names outside this module.
    tie.assign(found[parameter.name].tensor)


def registry_of(module: nn.Module, parameters: Mapping[str, Parameter] | None = None) -> Registry:
    """The module's one registry, brought up to date."""
    if parameters is None:
        parameters = declarations(found := entries(module), meanings(found), call_site())
    registry: Registry = vars(module).setdefault("_paramreg", Registry())
    Registry.__init__(registry)
    for parameter in in_model_names(module, parameters).values():
        registry.declare(parameter)
    return registry


def in_model_names(module: nn.Module, parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """Declarations by their dotted names. One from `to_module` is the model's, with its names."""
    names, source = (vars(module).get(f"_paramreg_{kind}", {}) for kind in ("names", "source"))
    return {
        path: source[names[path]]._replace(shape=own.shape, dtype=own.dtype)
        if path in names
        else own
        for path, own in parameters.items()
    }


def _apply_rules(
    found: Mapping[str, Entry],
    links: dict[str, str | View],
    rules: dict[str, str | View],
    site: Site,
) -> tuple[dict[str, tuple[Step, ...]], list[str]]:
    """Add what the rules tie to `links`. Gives each name's steps, and what there is to warn of."""

    def respelled(target: str | View, old: str, new: str) -> Any:
        return moved(target, root_of(target).replace(old, new))

    def dotted(rule: Rule) -> Rule:
        source, target = (name.replace("/", ".") for name in (rule.source, rule.target))
        view = rule.view and respelled(rule.view, "/", ".")
        return dataclasses.replace(rule, source=source, target=target, view=view)

    slashed = {a.replace(".", "/"): respelled(b, ".", "/") for a, b in rules.items()}
    steps: dict[str, tuple[Step, ...]] = {}
    left_out: dict[Rule, list[str]] = {}
    try:
        refuse_cycles(sets := [RuleSet(slashed, "", site)])
        spelled = {rule: dotted(rule) for rule in sets[0].rules}
        for name in found if rules else ():
            sets[0].seen[path := name.replace(".", "/")] = True
            taken = [Step(spelled[rule], to.replace("/", ".")) for rule, to in follow(path, sets)]
            if taken and not any(step.result in found for step in taken):
                left_out.setdefault(taken[0].rule, []).append(name)
            while taken and taken[-1].result not in found:
                taken.pop()
            if taken:
                steps[name] = tuple(taken)
    except SharingError as error:
        raise SharingError(str(error).replace("/", ".")) from None
    for name, route in steps.items():
        target: str | View = route[-1].result
        for rule, _ in reversed(route):
            target = rule.view.on(target) if rule.view else target
        _link(links, name, target, route[0].rule)
    complaints = [complaint.replace("/", ".") for complaint in sets[0].complaints()]
    return steps, complaints + [
        f"The sharing rule {rule} at {site} leaves out {listing(names)}: its target has no such "
        "tensor."
        for rule, names in left_out.items()
    ]


def _link(
    links: dict[str, str | View], name: str, target: str | View, rule: Rule | None = None
) -> None:
    """Make `name`, with all that it is tied to, mean `target`."""
    ours, theirs = _resolved(links, name), _resolved(links, target)
    if ours == theirs == name and isinstance(target, str):  # The target becomes the canonical name.
        links.pop(target, None)
        links[name] = target
    elif ours != theirs:
        if root_of(ours) == root_of(theirs) or (isinstance(ours, View) and not ours.is_whole):
            how = f" by the rule {rule}" if rule else ""
            raise SharingError(f"{name!r} is {ours!r}, so it cannot be tied to {target!r}{how}.")
        links[root_of(ours)] = ours.on(theirs) if isinstance(ours, View) else theirs


def _resolved(links: Mapping[str, str | View], target: str | View) -> str | View:
    while (root := root_of(target)) in links:
        target = moved(target, links[root])
    return target


def _unknown_to_class(module: nn.Module) -> tuple[str, str] | None:
    """Two tied names of a transformers model that its class would load as two tensors."""
    found = entries(module)
    groups = grouped([(name, alias) for alias, name in libraries.ties_of_class(module).items()])
    known = {name: group[0] for group in groups for name in group}
    for alias, target in meanings(found).items():
        name, (holder, key, *_) = root_of(target), found[alias]
        is_saved = key not in holder._non_persistent_buffers_set
        is_known = target == name and known.get(alias, alias) == known.get(name, name)
        if is_saved and not is_known and (holder, key) != found[name][:2]:
            return alias, name
    return None


def _keep_all_values(module: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """If its config was untied after `share`, `save_pretrained` must not drop a tied name."""
    if not prefix and libraries.is_saving_pretrained() and (pair := _unknown_to_class(module)):
        for alias in meanings(entries(module)).keys() & state.keys():
            state[alias] = state[alias].clone()
        warn(
            f"{pair[0]!r} is still tied to {pair[1]!r}, although the config no longer says so. "
            "Each is saved as a copy. To train them apart, use paramreg.torch.untie."
        )


def params(
    module: nn.Module, *, tags: Any = None, scope: str | None = None, match: str | None = None
) -> list[Any]:
    """A module's `nn.Parameter`s, each once, for the groups of an optimizer.

    The selectors are those of `ModelHelper.params`. A name with "bias" in its last part is tagged
    BIAS, and any other WEIGHT. Buffers are COMPUTED, and come only if `tags` asks for them.
    """
    expect(module, nn.Module, "params takes a torch module")
    found = entries(module)
    declared = in_model_names(module, declarations(found, meanings(found), call_site()))
    mark = "/" if "_paramreg_names" in vars(module) else "."
    chosen = {p.name for p in selected(list(declared.values()), tags, scope, match, mark)}
    has_buffers = tags is not None and ParameterTags.COMPUTED in as_tags(tags)
    listed = (found[path] for path, parameter in declared.items() if parameter.name in chosen)
    return [
        e.tensor
        for e in listed
        if (has_buffers if e.is_buffer else isinstance(e.tensor, nn.Parameter))
    ]
