"""Loading a checkpoint into a workspace: everything is checked before anything changes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from paramreg.errors import FormatError, ParamregError, ShapeError, SharingError, did_you_mean, warn
from paramreg.formats import sharded
from paramreg.formats.checkpoint import Checkpoint
from paramreg.formats.files import PathLike
from paramreg.formats.saving import Rename, following, renamer
from paramreg.formats.stored import Stored
from paramreg.graph import Array, DType, TensorType
from paramreg.graph.types import FLOAT32, is_float
from paramreg.params import Parameter, Registry, Role
from paramreg.runtime import Workspace

Transform = Callable[[str, Array], Any] | None
_SHOWN = 6
#: State that only by chance has as many rows as its parameter.
_NOT_BY_ROW = ("/step", "/accumulated_indices", "/accumulated_values")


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
    and may transpose and the like. Narrow floats are widened. Optimizer state that the file lacks
    starts afresh.
    """
    if not isinstance(ws, Workspace):
        raise ParamregError(f"A checkpoint is loaded into a workspace, not a {type(ws).__name__}.")
    file, registry = Checkpoint(path), ws.registry
    offers, unused = _match(file, ws, rename)
    missing = [name for name in registry if name not in offers and not registry[name].is_opaque]
    values = {
        name: _value(file, registry[name], found, transform) for name, found in offers.items()
    }
    _refuse(
        _Misfit,
        file,
        "does not fit the model",
        [_misfit(registry[n], v) for n, v in values.items()],
    )
    if strict:
        stated = [*file.tensors, *file.table.aliases]
        problems = [
            f"{n!r} is missing from the file.{did_you_mean(n, unused or stated)}"
            for n in missing[:_SHOWN]
        ]
        problems += [
            f"{n!r} is not in the model.{did_you_mean(n, missing)}" for n in unused[:_SHOWN]
        ]
        more = len(missing) + len(unused) - len(problems)
        advice = "Pass rename= to match names, or strict=False to load the rest."
        _refuse(FormatError, file, "has other names than the model", problems, more, advice)

    state = _state(file, registry, offers, transform)
    known = {name: value for name, value in state.items() if name in registry.blobs}
    _refuse(
        _Misfit,
        file,
        "has other training state",
        [_misfit(registry[n], v) for n, v in known.items()],
    )
    stale = [
        blob.name
        for blob in registry.blobs.values()
        if blob.role is Role.STATE and (blob.owner in values if blob.owner else not missing)
    ]
    fresh = [name for name in stale if name not in known and name not in values]
    if fresh and any(":" in name for name in state.keys() - known.keys()):
        warn(
            f"{file.path} holds another optimizer's state, so {fresh[0]!r} and the like start "
            "afresh."
        )

    ws.restore(
        {**values, **known},
        fresh,
        spare={n: v for n, v in state.items() if n not in known},
        mends=not missing,
    )
    if file.table.random and not missing:
        ws.random_state = (file.table.random[0], file.table.random[1])
    return LoadReport([name for name in registry if name in values], missing, unused)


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
) -> Array:
    """The one value that all of a parameter's names in the file agree on."""
    distinct: dict[str, _Offer] = {}
    for offer in offers:
        distinct.setdefault(offer.stored_name, offer)
    first, *others = distinct.values()
    value = _read(file, first.stored_name, first.model_name, parameter, transform)
    for other in others:
        rival = _read(file, other.stored_name, other.model_name, parameter, transform)
        if not np.array_equal(value, rival, equal_nan=is_float(value.dtype)):
            raise _BrokenTie(
                f"{file.path} holds different values for {first.file_name!r} and "
                f"{other.file_name!r}, but the model ties them as {parameter.name!r}. Drop the one "
                f"that is wrong with rename={{{other.file_name!r}: None}}, or untie them."
            )
    return value


def _read(
    file: Checkpoint, stored: str, name: str, parameter: Parameter | None, transform: Transform
) -> Array:
    """A tensor of the file, or this rank's rows of it if it is for a sharded `parameter`."""
    tensor = file.tensors[stored]
    if transform is not None:
        changed = transform(name, tensor.load())
        if changed is None:
            raise ParamregError(f"transform gave None for {name!r}. It must return an array.")
        # The caller may keep what it returned, so only a read-only result is used as it is.
        value = np.array(changed) if np.asarray(changed).flags.writeable else np.asarray(changed)
        tensor = Stored.of(value)
    if parameter is None or parameter.shard is None:
        return tensor.load()
    if tensor.shape[:1] != parameter.shape[:1]:
        raise _Misfit(
            f"{file.path} does not fit the model: {parameter.name!r} is {parameter.type}, but "
            f"the file's {stored!r} has the shape {tensor.shape}."
        )
    return sharded.rows_of(tensor, parameter.shard)


def _state(
    file: Checkpoint, registry: Registry, offers: Mapping[str, list[_Offer]], transform: Transform
) -> dict[str, Array]:
    """The file's masters and training state, under the names that the model would give them."""
    heirs: dict[str, list[str]] = {}
    for name, found in offers.items():
        for stored in dict.fromkeys(
            file.table.aliases.get(o.file_name, o.file_name) for o in found
        ):
            heirs.setdefault(stored, []).append(name)
    state = {}
    for stored, owner in file.table.state.items():
        if stored not in file.tensors:
            raise FormatError(f"{file.path} lists the state {stored!r}, but does not hold it.")
        if owner is None:
            state[stored] = file.tensors[stored].load()
        for heir in heirs.get(owner or "", ()):
            is_alike = file.tensors[stored].shape == file.tensors[owner or ""].shape
            name, table = offers[heir][0].model_name, registry[heir]
            by_row = file.tensors[stored].shape[:1] == table.shape[:1]
            value = _read(
                file,
                stored,
                name,
                table if by_row and not stored.endswith(_NOT_BY_ROW) else None,
                transform if is_alike and stored.endswith("_fp32") else None,
            )
            state[following(stored, owner or "", heir)] = value
    return state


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


def _refuse(
    kind: type[FormatError],
    file: Checkpoint,
    what: str,
    problems: Iterable[str],
    more: int = 0,
    advice: str = "",
) -> None:
    lines = [problem for problem in problems if problem]
    more += max(0, len(lines) - 2 * _SHOWN)
    if lines:
        lines = lines[: 2 * _SHOWN] + [f"And {more} more."] * bool(more)
        text = f"{file.path} {what}:" + "".join(f"\n  {line}" for line in lines)
        raise kind(f"{text}\n{advice}".rstrip())
