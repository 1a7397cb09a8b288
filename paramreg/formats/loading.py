"""Loading a checkpoint into a workspace: everything is checked before anything changes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from paramreg.checkpoints import sharded
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored
from paramreg.errors import (
    FormatError,
    ParamregError,
    ShapeError,
    SharingError,
    did_you_mean,
    expect,
    itemized,
    warn,
)
from paramreg.formats.saving import Rename, renamer
from paramreg.formats.state import inherited
from paramreg.graph import Array, DType, TensorType
from paramreg.graph.types import FLOAT32, is_float, read_only
from paramreg.params import Parameter, Registry, Role
from paramreg.runtime import Workspace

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


def load_checkpoint(
    path: PathLike,
    ws: Workspace,
    *,
    strict: bool = True,
    rename: Rename = None,
    transform: Transform = None,
) -> LoadReport:
    """Give the workspace the values in a checkpoint, under any of each parameter's names.

    It reads safetensors (also sharded), npz, minidb and Detectron-style pickles. A safetensors
    tensor is read when it is first used, and stays mapped until it is written.

    `strict` refuses missing and unused names. `rename` is a mapping or a function from the file's
    names to the model's; `None` from it drops a tensor. `transform(name, array)` gets the new name,
    and may transpose and the like. Narrow floats are widened. Optimizer state starts afresh where
    the file lacks it, or `transform` changed its parameter.
    """
    expect(ws, Workspace, "A checkpoint is loaded into a workspace")
    expect(transform, Callable | None, "transform is a function of a name and an array")
    file, registry = Checkpoint(path), ws.registry
    offers, unused = _match(file, ws, rename)
    missing = [name for name in registry if name not in offers and not registry[name].is_opaque]
    values: dict[str, Array] = {}
    heirs: dict[str, list[str]] = {}
    for name, found in offers.items():
        values[name], is_as_stored = _value(file, registry[name], found, transform)
        if is_as_stored:
            stored = file.table.aliases.get(found[0].file_name, found[0].file_name)
            heirs.setdefault(stored, []).append(name)
    _refuse_misfits(file, registry, values, "does not fit the model")
    if strict:
        _refuse_other_names(file, missing, unused)
    elif missing and not values:
        warn(f"No name in {file.path} is one of the model's, so nothing was loaded.")

    spare = inherited(file, registry, heirs, is_whole=not missing)
    state = {n: spare.entries.pop(n).value for n in list(spare.entries) if n in registry.blobs}
    _refuse_misfits(file, registry, state, "has other training state")
    fresh = [
        blob.name
        for blob in registry.blobs.values()
        if blob.role is Role.STATE and (blob.owner in values if blob.owner else not missing)
        if blob.name not in state and blob.name not in values
    ]
    if (
        fresh
        and not state.keys() - {p.master for p in registry.values()}
        and any(":" in name for name in spare.entries)
    ):
        warn(
            f"{file.path} holds another optimizer's state, so {fresh[0]!r} and the like start "
            "afresh."
        )

    ws.held.restore({**values, **state}, fresh, spare, is_whole=not missing)
    if file.table.random and not missing:
        ws.held.random_state = (file.table.random[0], file.table.random[1])
    return LoadReport([name for name in registry if name in values], missing, unused)


def _refuse_misfits(
    file: Checkpoint, registry: Registry, values: Mapping[str, Array], what: str
) -> None:
    misfits = [why for name, value in values.items() if (why := _misfit(registry[name], value))]
    if misfits:
        raise _Misfit(itemized(f"{file.path} {what}:", misfits))


def _refuse_other_names(file: Checkpoint, missing: list[str], unused: list[str]) -> None:
    near = unused or [*file.tensors, *file.table.aliases]
    lines = [f"{n!r} is missing from the file.{did_you_mean(n, near)}" for n in missing[:_SHOWN]]
    lines += [f"{n!r} is not in the model.{did_you_mean(n, missing)}" for n in unused[:_SHOWN]]
    if lines:
        text = itemized(
            f"{file.path} has other names than the model:", lines, len(missing) + len(unused)
        )
        raise FormatError(f"{text}\nPass rename= to match names, or strict=False to load the rest.")


def _match(
    file: Checkpoint, ws: Workspace, rename: Rename
) -> tuple[dict[str, list[_Offer]], list[str]]:
    """Per parameter, the file's names that reach it; and the file's tensors that reach none."""
    apply = renamer(rename)
    offers: dict[str, list[_Offer]] = {}
    unused = []
    for stored, names in file.names().items():
        if isinstance(rename, Mapping) and rename.get(stored, "") is None:
            names = tuple(name for name in names if name in rename)
        renamed = [(name, new) for name in names if (new := apply(name)) is not None]
        reached = [(name, new) for name, new in renamed if new in ws.registry]
        for name, new in reached:
            offer = _Offer(name if name in file.tensors else stored, name, new)
            offers.setdefault(ws.registry.canonical(new), []).append(offer)
        if renamed and not reached:
            unused.append(renamed[0][1])
    return offers, unused


def _value(
    file: Checkpoint, parameter: Parameter, offers: list[_Offer], transform: Transform
) -> tuple[Array, bool]:
    """The one value that all of a parameter's names agree on, and whether it is as stored."""
    distinct: dict[str, _Offer] = {}
    for offer in offers:
        distinct.setdefault(offer.stored_name, offer)
    first, *others = distinct.values()
    value, is_as_stored = _read(file, first, parameter, transform)
    for other in others:
        rival, _ = _read(file, other, parameter, transform)
        if not np.array_equal(value, rival, equal_nan=is_float(value.dtype)):
            raise _BrokenTie(
                f"{file.path} holds different values for {first.file_name!r} and "
                f"{other.file_name!r}, but the model ties them as {parameter.name!r}. Drop the one "
                f"that is wrong with rename={{{other.file_name!r}: None}}, or untie them."
            )
    return value, is_as_stored


def _read(
    file: Checkpoint, offer: _Offer, parameter: Parameter, transform: Transform
) -> tuple[Array, bool]:
    """A tensor of the file, or this rank's rows of it; and whether `transform` left it alone."""
    tensor = stored = file.tensors[offer.stored_name]
    if transform is not None:
        original = read_only(stored.load())
        changed = transform(offer.model_name, original)
        if changed is None:
            raise ParamregError(f"transform gave None for {offer.model_name!r}, not an array.")
        if changed is not original:
            # The caller may keep what it returned, so only a read-only result is used as it is.
            array = np.asarray(changed)
            tensor = Stored.of(array.copy() if array.flags.writeable else array)
    if parameter.shard is None:
        return tensor.load(), tensor is stored
    if tensor.shape[:1] != parameter.shape[:1]:
        raise _Misfit(
            f"{file.path} does not fit the model: {parameter.name!r} is {parameter.type}, but "
            f"the file's {offer.stored_name!r} has the shape {tensor.shape}."
        )
    return sharded.rows_of(tensor, parameter.shard), tensor is stored


def _widens(source: DType, target: DType) -> bool:
    if is_float(source) and is_float(target):
        return source == target or source.itemsize < target.itemsize
    return source.kind == target.kind and np.can_cast(source, target)


def _misfit(parameter: Parameter, value: Array) -> str:
    """Why a value cannot be that of a parameter, or an empty string."""
    declared = parameter.held().type
    if not declared.admits(TensorType(value.shape, None)):
        is_transposed = declared.shape == value.shape[::-1]
        hint = " transform= can transpose it." if is_transposed else ""
    elif not _widens(value.dtype, FLOAT32 if parameter.master else parameter.dtype):
        hint = " transform= can convert it."
    else:
        return ""
    return f"{parameter.name!r} is {declared}, but the file has {TensorType.of(value)}.{hint}"
