"""Loading a checkpoint into a workspace or a module: all is checked before anything changes."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramreg.arrays import FLOAT32, Array, DType, TensorType, is_float, read_only
from paramreg.checkpoints import sharded
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.mappings import as_checkpoint
from paramreg.checkpoints.naming import STEP_COUNT, Rename, chosen, in_torch, renamer, spellings
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored
from paramreg.collector import without_collector
from paramreg.errors import (
    FormatError,
    ParamregError,
    ShapeError,
    SharingError,
    did_you_mean,
    expect,
    itemized,
    listing,
    warn,
)
from paramreg.registry import Parameter, Registry, Role
from paramreg.registry.derived import View
from paramreg.registry.values import (
    Entry,
    Loaded,
    PendingState,
    Values,
    as_values,
    following,
    has_rows_of,
)

Transform = Callable[[str, Array], Any] | None
_SHOWN = 6


class _BrokenTie(SharingError, FormatError):
    """A file gives one parameter two values."""


class _Misfit(ShapeError, FormatError):
    """A file's tensor has another type than its parameter."""


class LoadReport(NamedTuple):
    """What `load_checkpoint` did."""

    #: The canonical names of the parameters that got a value, and of those that got none.
    loaded: list[str]
    missing: list[str]
    #: The file's parameters that the model has no place for.
    unused: list[str]


class _Offer(NamedTuple):
    """One of a file's names that reaches a parameter."""

    stored_name: str
    file_name: str
    model_name: str
    #: What the file's name is of the stored tensor, and the model's name of the parameter.
    file_view: View | None
    model_view: View | None


@without_collector
def load_checkpoint(
    path: PathLike | Mapping[str, Any],
    ws: Any,
    *,
    strict: bool = True,
    rename: Rename = None,
    transform: Transform = None,
    params: Any = None,
    names: str | None = None,
) -> LoadReport:
    """Give a workspace or a torch module the values in a checkpoint, under any of their names.

    `path` is a file that `open_checkpoint` reads, or a mapping of arrays. In a workspace, a mapped
    tensor is read when it is first used, and stays mapped until it is written.

    `strict` refuses missing and unused names. With `params`, only those are loaded and can be
    missing. `rename` is a mapping or a function from the file's names to the model's; `None` from
    it drops a tensor. With `names="torch"` the model's are spelled `a.fc.weight` for `a/fc_w`.
    `transform(name, array)` gets the model's name, and may transpose and the like.

    Narrow floats are widened. Optimizer state starts afresh where the file lacks it, or
    `transform` changed its parameter. So does what a reparameterization added.
    """
    holder = as_values(ws)
    expect(holder or ws, Values, "A checkpoint is loaded into a workspace or a torch module")
    expect(transform, Callable | None, "transform is a function of a name and an array")
    assert holder is not None
    file, registry = as_checkpoint(path), holder.registry
    wanted = chosen(params, holder, lambda name: registry[name].name)
    spelled = spellings(list(registry.blobs.values()), names)
    offers, unused = _match(file, registry, spelled, rename, wanted)
    if names == "torch":
        unused = [name for name in unused if not name.endswith(STEP_COUNT)]
    values: dict[str, Array] = {}
    heirs: dict[str, list[str]] = {}
    for name, found in offers.items():
        value, is_as_stored = _value(file, registry[name], found, transform)
        if value is not None:
            values[name] = value
        if is_as_stored:
            stored = file.table.aliases.get(found[0].file_name, found[0].file_name)
            heirs.setdefault(stored, []).append(name)
            _refuse_other_adapter(file, stored, registry, name)
    groups = [registry[name].adapters for name in values]
    restarted = {name for group in groups if values.keys().isdisjoint(group) for name in group}
    expected = [n for n in registry if not registry[n].is_opaque and (not wanted or n in wanted)]
    missing = [name for name in expected if name not in values and name not in restarted]
    missing = [name for name in missing if not name.endswith(STEP_COUNT)]

    _refuse_misfits(file, registry, values, "does not fit the model")
    _refuse_lost_adapters(file, registry, offers)
    if strict and (missing or (unused and not wanted)):
        _refuse_other_names(file, [spelled[name] for name in missing], unused)
    if missing and not values:
        advice = _wrapper_advice([spelled[name] for name in missing], unused)
        warn(
            f"No name in {file.path} is one of the model's, so nothing was loaded. {advice}".strip()
        )
    _warn_of_lost_scales(file, values, unused)

    resumes = not missing and not (wanted and unused)
    pending = _inherited(file, registry, heirs, resumes)
    pending.relabel(holder.optimizers())
    state = {n: pending.entries.pop(n).value for n in list(pending.entries) if n in registry.blobs}
    _refuse_misfits(file, registry, state, "has other training state")
    is_whole = not missing and (not wanted or len(wanted) == len(registry))
    changed = {*values, *restarted}
    fresh = [
        blob.name
        for blob in registry.blobs.values()
        if blob.role is Role.STATE and (blob.owner in changed if blob.owner else is_whole)
        if blob.name not in state and blob.name not in values
    ]
    has_state = state.keys() - {p.master for p in registry.values()}
    if fresh and not has_state and not restarted and any(":" in name for name in pending.entries):
        warn(
            f"{file.path} holds another optimizer's state, so {fresh[0]!r} and the like start "
            "afresh."
        )
    random = file.table.random if resumes else ()
    holder.restore(Loaded({**values, **state}, [*restarted, *fresh], pending, random, is_whole))
    return LoadReport([name for name in registry if name in values], missing, unused)


def _match(
    file: Checkpoint,
    registry: Registry,
    spelled: Mapping[str, str],
    rename: Rename,
    wanted: set[str] | None,
) -> tuple[dict[str, list[_Offer]], list[str]]:
    """Per parameter, the file's names that reach it; and the file's tensors that reach none."""
    apply, views = renamer(rename), file.table.views
    known = {name: name for name in registry.names if name not in spelled}
    known.update((spelling, name) for name, spelling in spelled.items())
    groups = {stored: list(names) for stored, names in file.names().items()}
    for alias, view in views.items():
        groups[file.table.aliases.get(view.root, view.root)].append(alias)
    offers: dict[str, list[_Offer]] = {}
    unused = []
    for stored, names in groups.items():
        if isinstance(rename, Mapping) and rename.get(stored, "") is None:
            names = [name for name in names if name in rename]
        renamed = [(name, new) for name in names if (new := apply(name)) is not None]
        reached = [(name, known[new]) for name, new in renamed if new in known]
        reached = [pair for pair in reached if not wanted or registry.canonical(pair[1]) in wanted]
        for name, own in reached:
            source = (
                (name, name, own, None)
                if name in file.tensors
                else (stored, name, own, views.get(name))
            )
            parameter = registry[own]
            offers.setdefault(parameter.name, []).append(_Offer(*source, parameter.views.get(own)))
        if renamed and not reached:
            unused.append(renamed[0][1])
    return offers, unused


def _value(
    file: Checkpoint, parameter: Parameter, offers: list[_Offer], transform: Transform
) -> tuple[Array | None, bool]:
    """The one value that all of a parameter's names agree on, and whether it is as stored.

    There is none if the file has only views of the parameter, and they leave some of it out.
    """
    offers.sort(
        key=lambda o: (o.model_view is not None, o.model_view and not o.model_view.is_whole)
    )
    distinct: dict[object, _Offer] = {}
    for offer in offers:
        ours, theirs = (view and view.to_data() for view in (offer.model_view, offer.file_view))
        is_repeat = ours == theirs and (offer.stored_name, "None None") in distinct
        if not is_repeat:
            distinct.setdefault((offer.stored_name, f"{ours} {theirs}"), offer)
    parts = [(offer, *_read(file, offer, parameter, transform)) for offer in distinct.values()]
    first, value, is_as_stored = parts[0]
    if view := first.model_view:
        shape, is_as_stored = tuple(dim or 0 for dim in parameter.shape), False
        if view.is_whole:
            value = np.ascontiguousarray(value.T)
        else:
            value, covered = np.zeros(shape, value.dtype), np.zeros(shape, bool)
            for offer, part, _ in reversed(parts):
                assert offer.model_view is not None
                offer.model_view.of(value)[...], offer.model_view.of(covered)[...] = part, True
            if not covered.all():
                return None, False
    for other, rival, _ in parts[1:]:
        fits = other.model_view is None or value.shape == parameter.shape
        own = other.model_view.of(value) if other.model_view and fits else value
        if fits and not np.array_equal(own, rival, equal_nan=is_float(value.dtype)):
            raise _BrokenTie(
                f"{file.path} holds different values for {first.file_name!r} and "
                f"{other.file_name!r}, but the model ties them as {parameter.name!r}. Drop the one "
                f"that is wrong with rename={{{other.file_name!r}: None}}, or untie them."
            )
    return value, is_as_stored


def _read(
    file: Checkpoint, offer: _Offer, parameter: Parameter, transform: Transform
) -> tuple[Array, bool]:
    """A tensor of the file, or this rank's rows of it; and whether it is just as stored."""
    tensor = stored = file.tensors[offer.stored_name]
    if offer.file_view:
        tensor = stored.through(offer.file_view)
    if transform is not None:
        original = read_only(tensor.load())
        changed = transform(offer.model_name, original)
        if changed is None:
            raise ParamregError(f"transform gave None for {offer.model_name!r}, not an array.")
        if changed is not original:
            # The caller may keep what it returned, so only a read-only result is used as it is.
            array = np.asarray(changed)
            tensor = Stored.of(array.copy() if array.flags.writeable else array)
    declared = parameter.type_as(offer.model_name)
    rows_differ = parameter.shard is not None and tensor.shape[:1] != parameter.shape[:1]
    if rows_differ or (offer.model_view and tensor.shape != declared.shape):
        raise _Misfit(
            f"{file.path} does not fit the model: {offer.model_name!r} is {declared}, but "
            f"the file's {offer.stored_name!r} has the shape {tensor.shape}."
        )
    if parameter.shard is None:
        return tensor.load(), tensor is stored
    return sharded.rows_of(tensor, parameter.shard), tensor is stored


def _inherited(
    file: Checkpoint, registry: Registry, heirs: Mapping[str, Sequence[str]], resumes: bool
) -> PendingState:
    """The file's masters and state, under the names that the model gives them or would.

    `heirs` holds, per parameter of the file, those of the model that took its value as it is.
    Counters belong to no parameter, and come along only if the whole run `resumes`.
    """
    state = {}
    for stored, owner in file.table.state.items():
        if stored not in file.tensors:
            raise FormatError(f"{file.path} lists the state {stored!r}, but does not hold it.")
        tensor = file.tensors[stored]
        if owner is None and resumes:
            state[stored] = Entry(None, tensor.load())
        for heir in heirs.get(owner or "", ()):
            rows = (
                registry[heir].shard if has_rows_of(stored, tensor.shape, registry[heir]) else None
            )
            value = tensor.load() if rows is None else sharded.rows_of(tensor, rows)
            state[following(stored, owner or "", heir)] = Entry(heir, value)
    return PendingState(state, dict(file.table.optimizers))


def _refuse_other_adapter(file: Checkpoint, stored: str, registry: Registry, name: str) -> None:
    owner, theirs = registry[name].owner, file.table.adapters.get(stored)
    if owner and theirs and registry[name].role is Role.PARAMETER:
        ours = registry[owner].reparameterization
        if repr(ours) != theirs:
            raise _Misfit(f"{file.path} holds {stored!r} for {theirs}, but the model has {ours}.")


def _refuse_lost_adapters(
    file: Checkpoint, registry: Registry, offers: Mapping[str, list[_Offer]]
) -> None:
    """An adapter belongs to all names of its weight, so all that take the weight need it."""
    taken = [found[0].stored_name for found in offers.values()] if file.table.adapters else []
    adapted = {re.sub("_(lora_[ab]|g)$", "", n) for n in taken if n in file.table.adapters}
    for name, (offer, *_) in offers.items() if adapted else ():
        stored = file.table.aliases.get(offer.stored_name, offer.stored_name)
        if stored in adapted and offers.keys().isdisjoint(registry[name].adapters):
            raise _BrokenTie(
                f"In {file.path}, {offer.file_name!r} is {stored!r} and has its adapters, "
                f"but the model keeps {name!r} apart. Tie them, or merge before saving."
            )


def _refuse_misfits(
    file: Checkpoint, registry: Registry, values: Mapping[str, Array], what: str
) -> None:
    misfits = [why for name, value in values.items() if (why := _misfit(registry[name], value))]
    if misfits:
        raise _Misfit(itemized(f"{file.path} {what}:", misfits))


def _misfit(parameter: Parameter, value: Array) -> str:
    """Why a value cannot be that of a parameter, or an empty string."""
    declared = parameter.local().type
    if not declared.admits(TensorType(value.shape, None)):
        is_transposed = declared.shape == value.shape[::-1]
        hint = " transform= can transpose it." if is_transposed else ""
    elif not _widens(value.dtype, dtype := FLOAT32 if parameter.master else parameter.dtype):
        hint = f" transform= can convert it: lambda name, x: x.astype({dtype.name!r})"
    else:
        return ""
    return f"{parameter.name!r} is {declared}, but the file has {TensorType.of(value)}.{hint}"


def _widens(source: DType, target: DType) -> bool:
    if is_float(source) and is_float(target):
        return source == target or source.itemsize < target.itemsize
    return source.kind == target.kind and np.can_cast(source, target)


def _refuse_other_names(file: Checkpoint, missing: list[str], unused: list[str]) -> None:
    near = unused or [*file.tensors, *file.table.aliases]
    lines = [f"{n!r} is missing from the file.{did_you_mean(n, near)}" for n in missing[:_SHOWN]]
    lines += [f"{n!r} is not in the model.{did_you_mean(n, missing)}" for n in unused[:_SHOWN]]
    heading = f"{file.path} has other names than the model:"
    advice = _wrapper_advice(missing, unused) or _advice(file, missing, unused)
    raise FormatError(f"{itemized(heading, lines, len(missing) + len(unused))}\n{advice}")


def _advice(file: Checkpoint, missing: list[str], unused: list[str]) -> str:
    adapters = file.table.adapters
    if not set(unused).isdisjoint(map(in_torch, missing)):
        return "Its names are spelled as in PyTorch: pass names='torch'."
    if how := next((adapters[name] for name in unused if name in adapters), None):
        return f"It holds adapters: reparameterize the model with {how} first."
    if missing and adapters.keys() >= set(file):
        return "It holds only adapters: pass params= to say which to load."
    return "Pass rename= to match names, or strict=False to load the rest."


def _wrapper_advice(missing: list[str], unused: list[str]) -> str:
    """The `rename` for a prefix that all names of one side have, as a wrapper gives them."""
    for longer, shorter, owner in ((unused, set(missing), "file"), (missing, set(unused), "model")):
        first = longer[0] if longer else ""
        for prefix in (first[: cut + 1] for cut, mark in enumerate(first) if mark in "./"):
            stripped = [name.removeprefix(prefix) for name in longer if name.startswith(prefix)]
            if len(stripped) == len(longer) and 2 * len(shorter.intersection(stripped)) > len(
                longer
            ):
                mend = f"name.removeprefix({prefix!r})" if owner == "file" else f"{prefix!r} + name"
                return f"The {owner}'s names start with {prefix!r}: pass rename=lambda name: {mend}"
    return ""


def _warn_of_lost_scales(file: Checkpoint, values: Mapping[str, Array], unused: list[str]) -> None:
    """Quantized weights are their values times a scale, which some other tensor holds."""
    quantized = [n for n, value in values.items() if is_float(value.dtype) and value.itemsize == 1]
    scales = [name for name in unused if "scale" in name.lower()]
    if quantized and scales:
        warn(
            f"{file.path} holds {listing(quantized, 3)} in 8 bits, and their scales are left "
            f"unused: {listing(scales, 3)}. Multiply by them in transform=."
        )
