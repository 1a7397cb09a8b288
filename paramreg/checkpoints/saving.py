"""Writing a workspace, a torch module or a mapping of arrays as a checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any

from paramreg.arrays import Array
from paramreg.checkpoints import npz_file, safetensors_file, sharded
from paramreg.checkpoints.files import PathLike, as_path
from paramreg.checkpoints.mappings import ArrayValues, OpenCheckpoint
from paramreg.checkpoints.naming import Rename, chosen, renamer, spellings
from paramreg.checkpoints.stored import Stored, Table
from paramreg.collector import without_collector
from paramreg.errors import FormatError, ParamregError, expect, listing, warn
from paramreg.registry import Parameter, Role
from paramreg.registry.derived import View
from paramreg.registry.values import PendingState, ProcessGroup, Snapshot, as_values, following


@without_collector
def save_checkpoint(
    path: PathLike,
    ws: Any,
    *,
    expand_aliases: bool = False,
    rename: Rename = None,
    state: bool = True,
    ties: Mapping[str, str | View] | None = None,
    params: Any = None,
    names: str | None = None,
) -> None:
    """Write every parameter once, with its aliases and tags, atomically.

    `ws` is a workspace, a torch module, or a mapping of names to arrays, for which `ties` maps
    each alias to a name or to a view. The file is safetensors, unless `path` ends in `.npz` or
    `.minidb`. `params` selects what to save.

    `state` adds optimizer state, masters and the random state, with which a resumed run is
    bit-equal to an unbroken one. `expand_aliases` stores a copy under every name, for readers that
    know no aliases. `names="torch"` spells `a/fc_w` as `a.fc.weight`. After that `rename`, a
    mapping or a function, is applied to every name; `None` from it drops that name.

    In a distributed job every rank calls it, and writes its own rows of sharded tables.
    """
    tensors, table, group = contents(ws, expand_aliases, rename, state, ties, params, names)
    suffix = as_path(path).suffix.lower()
    split = [name for name, stored in tensors.items() if isinstance(stored, sharded.Part)]
    if split and suffix in (".minidb", ".npz"):
        raise FormatError(f"{split[0]!r} is split over ranks, so it cannot be saved as {suffix}.")

    def write_whole() -> None:
        if group.rank:
            return
        if suffix == ".minidb":
            from paramreg.checkpoints import minidb  # It needs protobuf.

            minidb.write_tensors(path, ((name, stored.load()) for name, stored in tensors.items()))
        else:
            (npz_file if suffix == ".npz" else safetensors_file).write(path, tensors, table)
        sharded.remove_parts(path)

    if split:
        sharded.write(path, tensors, table, group)
    else:
        group.together(f"saving {path}", lambda: None)  # No rank may still be about to load it.
        group.together(f"saving {path}", write_whole)


def contents(
    ws: Any,
    expand_aliases: bool = False,
    rename: Rename = None,
    state: bool = True,
    ties: Mapping[str, str | View] | None = None,
    params: Any = None,
    names: str | None = None,
) -> tuple[dict[str, Stored], Table, ProcessGroup]:
    """What a checkpoint of `ws` holds, and who writes it. No value is made before it is loaded."""
    values = as_values(ws)
    if values is None:
        expect(
            ws, Mapping, "A checkpoint is saved from a workspace, a module or a mapping of arrays"
        )
    elif ties is not None:
        raise ParamregError(
            "ties= is for a mapping of arrays. A model's own ties are saved anyway."
        )
    holder = values or ArrayValues(ws, ties)
    snapshot, wanted = holder.snapshot(), chosen(params, holder, lambda n: holder.registry[n].name)
    if not wanted and (lost := snapshot.left_out()):
        warn(f"The checkpoint is without {listing(lost)}, which are no parameters or buffers.")
    blobs = [blob for blob in snapshot.blobs.values() if not blob.is_opaque]
    if quantized := [
        blob.name for blob in snapshot.blobs.values() if blob.is_opaque and blob.shape
    ]:
        warn(f"The checkpoint leaves out the quantized {listing(quantized)}. save_nets keeps them.")
    apply, spelled, table = renamer(rename), spellings(blobs, names), Table()
    tensors: dict[str, Stored] = {}
    owners: dict[str, object] = {}
    stored_as: dict[str, str] = {}

    def claim(name: str, blob: object) -> None:
        if owners.setdefault(name, blob) != blob:
            raise FormatError(f"rename gives both {owners[name]!r} and {blob!r} the name {name!r}.")

    for p in (p for p in blobs if p.role is Role.PARAMETER and (not wanted or p.name in wanted)):
        is_dropped = isinstance(rename, Mapping) and rename.get(spelled[p.name], "") is None
        views: dict[str, View | None] = {}
        for name in p.names:
            new = apply(spelled[name])
            if new is not None and not (is_dropped and new not in rename.values()):  # type: ignore[union-attr]
                views[new] = p.views.get(name)
                claim(new, views[new] or p.name)
        whole, first = _stored(snapshot, p), next((n for n in views if not views[n]), None)
        if first is not None:
            stored_as[p.name], tensors[first], table.tags[first] = first, whole, sorted(p.tags)
            if p.owner:
                table.adapters[first] = repr(snapshot.blobs[p.owner].reparameterization)
        for new, view in views.items():
            if expand_aliases or first is None:
                tensors[new] = whole.through(view) if view else whole
            if first is not None and view:
                table.views[new] = View.from_data(first, view.to_data())
            elif first is not None and new != first:
                table.aliases[new] = first
    if isinstance(ws, OpenCheckpoint):
        known = ws.file.table
        table.adapters = {stored_as[n]: how for n, how in known.adapters.items() if n in stored_as}
        table.tags.update((stored_as[n], tags) for n, tags in known.tags.items() if n in stored_as)
    if not state:
        return tensors, table, snapshot.group

    table.random = list(snapshot.random)
    # A rank has only its own rows of the state that no optimizer has claimed.
    pending = snapshot.pending if snapshot.group.size == 1 else PendingState()
    table.optimizers = dict(sorted({**pending.purposes, **holder.optimizers()}.items()))
    kept = {name: (owner, Stored.of(value)) for name, (owner, value) in pending.entries.items()}
    kept.update((p.name, (p.owner, _stored(snapshot, p))) for p in blobs if p.role)
    for name, (owner, stored) in sorted(kept.items(), key=lambda item: item[0]):
        if owner is None or owner in stored_as:
            new = following(name, owner, stored_as[owner]) if owner else name
            claim(new, name)
            tensors[new], table.state[new] = stored, owner and stored_as[owner]
    return tensors, table, snapshot.group


def _stored(snapshot: Snapshot, parameter: Parameter) -> Stored:
    load: functools.partial[Array] = functools.partial(snapshot.read, parameter.name)
    shape = parameter.local().shape
    fixed = tuple(dim for dim in shape if dim is not None)
    # Rows that pile up between steps stay with the rank that owns them.
    source = snapshot.blobs[parameter.owner] if parameter.owner and None in shape else parameter
    kind = Stored if source.shard is None else sharded.Part
    return kind(fixed if fixed == shape else load().shape, parameter.dtype, load)
