"""`paramreg inspect`: what a model or a checkpoint holds. No tensor is made or read."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paramreg.arrays import Shape, TensorType, human_bytes
from paramreg.checkpoints import storage
from paramreg.checkpoints.reader import Checkpoint
from paramreg.cli.sources import Loaded
from paramreg.cli.terminal import columns, counted
from paramreg.errors import UnknownNameError, did_you_mean

if TYPE_CHECKING:
    from paramreg.model import ModelHelper

Report = dict[str, Any]
_ALIASES_SHOWN = 3


def report(source: Loaded | Checkpoint) -> Report:
    """The facts, as JSON has them."""
    return _of_model(source.model) if isinstance(source, Loaded) else _of_checkpoint(source)


def _of_model(model: "ModelHelper") -> Report:
    from paramreg.ops.control.subnets import with_nested

    declared = [model.registry[info.name] for info in model.params()]
    parameters = [
        _parameter(p.names, None, None, 0, p.tags)
        if p.is_opaque
        else _parameter(p.names, p.shape, p.dtype.name, p.nbytes, p.tags)
        for p in declared
    ]
    views = {alias: view for p in declared for alias, view in p.views.items()}
    adapters = {name: repr(p.reparameterization) for p in declared for name in p.adapters}
    _note_derived(parameters, views, adapters)
    return {
        "kind": "model",
        "name": model.name,
        "inputs": [_blob(name, kind) for name, kind in model.net.input_types.items()],
        "outputs": [_blob(name, model.net.type_of(name)) for name in model.outputs],
        "operators": dict(Counter(op.type for op in with_nested(model.net.ops)).most_common()),
        **_totals(parameters, sum(p.spared * p.dtype.itemsize for p in declared)),
    }


def _of_checkpoint(file: Checkpoint) -> Report:
    def entry(names: Sequence[str]) -> Report:
        stored, tags = file.tensors[names[0]], file.table.tags.get(names[0], ())
        dtype, nbytes = storage.dtype_name(stored), storage.nbytes(stored)
        return _parameter(names, stored.shape, dtype, nbytes, tags)

    parameters = list(map(entry, file.names(views=True).values()))
    _note_derived(parameters, file.table.views, file.table.adapters)
    spared = (name for p in parameters for name in p["aliases"] if name not in file.tensors)
    saved = sum(storage.nbytes(file.stored(name)) for name in spared)
    return {
        "kind": "checkpoint",
        "name": file.path.name,
        "state": [entry([name]) for name in file.table.state if name in file.tensors],
        **_totals(parameters, saved),
    }


def _note_derived(
    parameters: list[Report], views: Mapping[str, object], adapters: Mapping[str, str]
) -> None:
    """Add which aliases are views, and what added a parameter, where there is any."""
    for parameter in parameters:
        if own := {name: repr(views[name]) for name in parameter["aliases"] if name in views}:
            parameter["views"] = own
        if parameter["name"] in adapters:
            parameter["adapter"] = adapters[parameter["name"]]


def _aliases(parameter: Report) -> list[str]:
    views = parameter.get("views", {})
    return [f"{name} = {views[name]}" if name in views else name for name in parameter["aliases"]]


def _blob(name: str, kind: TensorType) -> Report:
    return {
        "name": name,
        "shape": kind.shape,
        "dtype": None if kind.dtype is None else kind.dtype.name,
    }


def _parameter(
    names: Sequence[str], shape: Shape | None, dtype: str | None, nbytes: int, tags: Iterable[str]
) -> Report:
    size = 0 if shape is None else math.prod(dim or 0 for dim in shape)
    kind = {"name": names[0], "shape": shape, "dtype": dtype, "size": size, "bytes": nbytes}
    return kind | {"tags": sorted(tags), "aliases": names[1:]}


def _totals(parameters: list[Report], saved: int) -> Report:
    return {
        "parameters": parameters,
        "size": sum(parameter["size"] for parameter in parameters),
        "bytes": sum(parameter["bytes"] for parameter in parameters),
        "bytes_saved_by_sharing": saved,
    }


def as_lines(facts: Report) -> Iterator[str]:
    """A report for a terminal."""
    yield f"{facts['name'] or 'unnamed'} ({facts['kind']})"
    for part in ("inputs", "outputs"):
        if facts.get(part):
            yield f"{part}:"
            yield from columns((blob["name"], *_type_cells(blob)) for blob in facts[part])
    if facts["parameters"]:
        yield "parameters:"
        headings = ("name", "shape", "dtype", "bytes", "tags", "aliases")
        yield from columns([headings, *map(_row, facts["parameters"])])
    if operators := facts.get("operators"):
        kinds = ", ".join(f"{count} {kind}" for kind, count in operators.items())
        yield f"{counted(sum(operators.values()), 'operator')}: {kinds}"
    if state := facts.get("state"):
        nbytes = human_bytes(sum(tensor["bytes"] for tensor in state))
        yield f"{counted(len(state), 'tensor')} of training state, {nbytes}"
    saved = facts["bytes_saved_by_sharing"]
    size = f"{counted(facts['size'], 'value')}, {human_bytes(facts['bytes'])}"
    if facts["parameters"] and all(p["shape"] is None for p in facts["parameters"]):
        size = "whose shapes only the init net knows"
    sharing = f"; sharing saves {human_bytes(saved)}" if saved else ""
    yield f"{counted(len(facts['parameters']), 'parameter')}, {size}{sharing}"


def _type_cells(blob: Report) -> tuple[str, str]:
    return "any shape" if blob["shape"] is None else str(blob["shape"]), blob["dtype"] or ""


def _row(parameter: Report) -> tuple[str, ...]:
    aliases = _aliases(parameter)
    if len(aliases) > _ALIASES_SHOWN:
        aliases[_ALIASES_SHOWN - 1 :] = [f"and {len(aliases) - _ALIASES_SHOWN + 1} more"]
    sizes = (*_type_cells(parameter), human_bytes(parameter["bytes"]))
    tags = [*parameter["tags"], *filter(None, [parameter.get("adapter")])]
    notes = (", ".join(tags), ", ".join(aliases))
    return (parameter["name"], *(sizes if parameter["shape"] is not None else "???"), *notes)


def explanation(source: Loaded | Checkpoint, name: str) -> Report:
    """One parameter by any of its names, with the lines that tell how it came to be."""
    parameters = report(source)["parameters"]
    by_name = {known: p for p in parameters for known in (p["name"], *p["aliases"])}
    if name not in by_name:
        hint = did_you_mean(name, by_name)
        raise UnknownNameError(f"{source.path} has no parameter {name!r}.{hint}")
    found: Report = by_name[name]
    if isinstance(source, Loaded):
        lines = source.model.registry.explain(name).split("\n")
    else:
        facts = ", ".join([f"{found['dtype']} {found['shape']}", *found["tags"]])
        lines = [f"{found['name']}: {facts}", *(f"  also named {a}" for a in _aliases(found))]
    return found | {"explanation": lines}
