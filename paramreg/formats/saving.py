"""Writing a workspace as a checkpoint."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from paramreg.errors import FormatError, ParamregError
from paramreg.formats import minidb, npz_file, safetensors_file, sharded
from paramreg.formats.files import PathLike
from paramreg.formats.stored import Stored, Table
from paramreg.params import Parameter, Role
from paramreg.runtime import Workspace

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


def renamer(rename: Rename) -> Callable[[str], str | None]:
    """`rename` as a function. A mapping leaves the names that it lacks as they are."""
    if rename is not None and not isinstance(rename, Mapping) and not callable(rename):
        raise ParamregError(f"rename is a mapping or a function, not a {type(rename).__name__}.")

    def apply(name: str) -> str | None:
        result = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if not isinstance(result, str | None):
            raise ParamregError(
                f"rename gave {result!r} for {name!r}; it must give a name or None."
            )
        return result if result is None else str(result)

    return apply


def following(state: str, owner: str, new_owner: str) -> str:
    """The name of a master or of state, after its parameter is renamed."""
    return new_owner + state.removeprefix(owner) if state.startswith(owner) else state


def save_checkpoint(
    path: PathLike,
    ws: Workspace,
    *,
    expand_aliases: bool = False,
    rename: Rename = None,
    state: bool = True,
) -> None:
    """Write every parameter once, with its aliases and tags, atomically.

    The file is safetensors, unless `path` ends in `.npz` or `.minidb`. `state` adds optimizer
    state, masters and the random state, with which a resumed run is bit-equal to an unbroken one.
    `expand_aliases` stores a copy under every name, for readers that know no aliases. `rename` is
    a mapping or a function, applied to every name; `None` from it drops that name.

    In a distributed job every rank calls it, and writes its own rows of sharded tables.
    """
    tensors, table = contents(ws, expand_aliases, rename, state)
    job, suffix = ws.registry.job, Path(path).suffix.lower()
    split = [name for name, stored in tensors.items() if isinstance(stored, sharded.Part)]
    if split and suffix in (".minidb", ".npz"):
        raise FormatError(f"{split[0]!r} is split over ranks, so it cannot be saved as {suffix}.")

    def write_whole() -> None:
        if job.rank:
            return
        if suffix == ".minidb":
            minidb.write_tensors(path, ((name, stored.load()) for name, stored in tensors.items()))
        else:
            (npz_file if suffix == ".npz" else safetensors_file).write(path, tensors, table)
        sharded.remove_parts(path)

    if split:
        sharded.write(path, tensors, table, job)
    else:
        job.together(f"saving {path}", lambda: None)  # No rank may still be about to load it.
        job.together(f"saving {path}", write_whole)


def contents(
    ws: Workspace, expand_aliases: bool = False, rename: Rename = None, state: bool = True
) -> tuple[dict[str, Stored], Table]:
    """What a checkpoint of `ws` holds. No value is made before its `load` is called."""
    if not isinstance(ws, Workspace):
        raise ParamregError(f"A checkpoint is saved from a workspace, not a {type(ws).__name__}.")
    ws.require_whole()
    apply, table = renamer(rename), Table(random=list(ws.random_state) if state else [])
    tensors: dict[str, Stored] = {}
    owners: dict[str, str] = {}
    stored_as: dict[str, str] = {}

    def claim(name: str, parameter: Parameter) -> None:
        if owners.setdefault(name, parameter.name) != parameter.name:
            raise FormatError(
                f"rename gives both {owners[name]!r} and {parameter.name!r} the name {name!r}."
            )

    blobs = [parameter for parameter in ws.registry.blobs.values() if not parameter.is_opaque]
    for parameter in (p for p in blobs if p.role is Role.PARAMETER):
        names = [name for name in dict.fromkeys(map(apply, parameter.names)) if name is not None]
        if isinstance(rename, Mapping) and rename.get(parameter.name, "") is None:
            names = [name for name in names if name in rename.values()]
        for name in names:
            claim(name, parameter)
        if names:
            stored_as[parameter.name] = names[0]
            tensors.update(
                dict.fromkeys(names if expand_aliases else names[:1], _stored(ws, parameter))
            )
            table.aliases.update(dict.fromkeys(names[1:], names[0]))
            table.tags[names[0]] = sorted(parameter.tags)
    for parameter in (p for p in blobs if p.role is not Role.PARAMETER and state):
        name, owner = parameter.name, parameter.owner
        if owner is None or owner in stored_as:
            name = following(name, owner, stored_as[owner]) if owner else name
            claim(name, parameter)
            tensors[name], table.state[name] = _stored(ws, parameter), owner and stored_as[owner]
    return tensors, table


def _stored(ws: Workspace, parameter: Parameter) -> Stored:
    load = functools.partial(ws.peek, parameter.name, own_rows=True)
    shape = parameter.held().shape
    fixed = tuple(dim for dim in shape if dim is not None)
    # Rows that pile up between steps stay with the rank that owns them.
    source = ws.registry[parameter.owner] if parameter.owner and None in shape else parameter
    kind = Stored if source.shard is None else sharded.Part
    return kind(fixed if fixed == shape else load().shape, parameter.dtype, load)
