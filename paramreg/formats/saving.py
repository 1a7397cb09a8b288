"""Writing a workspace as a checkpoint."""

import functools
from collections.abc import Callable, Mapping

from paramreg.checkpoints import minidb, npz_file, safetensors_file, sharded
from paramreg.checkpoints.files import PathLike, as_path
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError, ParamregError, expect
from paramreg.params import Parameter, Role
from paramreg.runtime import Workspace
from paramreg.runtime.spare import Spare, following

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


def renamer(rename: Rename) -> Callable[[str], str | None]:
    """`rename` as a function. A mapping leaves the names that it lacks as they are."""
    expect(rename, Mapping | Callable | None, "rename is a mapping or a function")

    def apply(name: str) -> str | None:
        result = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if not isinstance(result, str | None):
            raise ParamregError(
                f"rename gave {result!r} for {name!r}; it must give a name or None."
            )
        return result if result is None else str(result)

    return apply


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
    job, suffix = ws.registry.job, as_path(path).suffix.lower()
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
    expect(ws, Workspace, "A checkpoint is saved from a workspace")
    ws.held.store.require_whole()
    apply, table = renamer(rename), Table()
    tensors: dict[str, Stored] = {}
    owners: dict[str, str] = {}
    stored_as: dict[str, str] = {}

    def claim(name: str, blob: str) -> None:
        if owners.setdefault(name, blob) != blob:
            raise FormatError(f"rename gives both {owners[name]!r} and {blob!r} the name {name!r}.")

    blobs = [parameter for parameter in ws.registry.blobs.values() if not parameter.is_opaque]
    for parameter in (p for p in blobs if p.role is Role.PARAMETER):
        names = [name for name in dict.fromkeys(map(apply, parameter.names)) if name is not None]
        if isinstance(rename, Mapping) and rename.get(parameter.name, "") is None:
            names = [name for name in names if name in rename.values()]
        for name in names:
            claim(name, parameter.name)
        if names:
            stored_as[parameter.name] = names[0]
            tensors.update(
                dict.fromkeys(names if expand_aliases else names[:1], _stored(ws, parameter))
            )
            table.aliases.update(dict.fromkeys(names[1:], names[0]))
            table.tags[names[0]] = sorted(parameter.tags)
    if not state:
        return tensors, table

    table.random = list(ws.held.random_state)
    # A rank has only its own rows of the state that no optimizer has claimed.
    spare = ws.held.current_spare() if ws.registry.job.size == 1 else Spare()
    purposes = {label: use.purpose for label, use in ws.registry.optimizers.items()}
    table.optimizers = dict(sorted((spare.purposes | purposes).items()))
    kept = {name: (owner, Stored.of(value)) for name, (owner, value) in spare.entries.items()}
    kept.update((p.name, (p.owner, _stored(ws, p))) for p in blobs if p.role is not Role.PARAMETER)
    for name, (owner, stored) in sorted(kept.items(), key=lambda item: item[0]):
        if owner is None or owner in stored_as:
            new = following(name, owner, stored_as[owner]) if owner else name
            claim(new, name)
            tensors[new], table.state[new] = stored, owner and stored_as[owner]
    return tensors, table


def _stored(ws: Workspace, parameter: Parameter) -> Stored:
    load = functools.partial(ws.held.peek, parameter.name, own_rows=True)
    shape = parameter.held().shape
    fixed = tuple(dim for dim in shape if dim is not None)
    # Rows that pile up between steps stay with the rank that owns them.
    source = ws.registry[parameter.owner] if parameter.owner and None in shape else parameter
    kind = Stored if source.shard is None else sharded.Part
    return kind(fixed if fixed == shape else load().shape, parameter.dtype, load)
