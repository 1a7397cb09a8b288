"""Writing one checkpoint's tensors in any container, as `convert` and `repair` do."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from paramreg.arrays import FLOAT32, INT64, Array, DType, is_float
from paramreg.checkpoints import minidb, npz_file, safetensors_file, storage, torch_file
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError, listing, warn

#: The container that a suffix asks for.
SUFFIXES = {
    **{f".{name}": name for name in ("safetensors", "npz", "minidb")},
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "torch"),
}
_HOLDS = {
    "safetensors": safetensors_file.holds,
    "npz": npz_file.holds,
    "minidb": minidb.holds,
    "torch": torch_file.holds,
}


def write(
    path: Path, container: str, source: Checkpoint, tensors: Mapping[str, Stored], table: Table
) -> None:
    """Write tensors that come from `source`. What is widened or left out gets a warning."""
    left = [*source.beside, *(table.state if container == "torch" else ())]
    if left and path.exists() and path.samefile(source.path):
        raise FormatError(f"{path} is the source, and would lose its {listing(left, 4)}.")
    tensors = _fitted(path, container, tensors)
    aliases = {alias: name for alias, name in table.aliases.items() if name in tensors}
    table = dataclasses.replace(table, aliases=aliases)
    if container == "minidb":  # It has no table of aliases, so every name gets a copy.
        names = dict.fromkeys([*tensors, *aliases, *table.views])
        minidb.write_tensors(path, ((n, table.tensor_of(n, tensors).load()) for n in names))
    elif container == "safetensors":
        notes = safetensors_file.notes(source.path) if source.container == container else None
        safetensors_file.write(path, tensors, table, notes)
    elif container == "npz":
        npz_file.write(path, tensors, table)
    else:  # A state dict has no place for an optimizer's state.
        torch_file.write(path, {n: t for n, t in tensors.items() if n not in table.state}, table)
    if left:
        warn(f"The copy holds only the weights of {source.path}, and not its {listing(left, 4)}.")


def _fitted(path: Path, container: str, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors in dtypes that the container has. No number is changed or left out."""
    fitted, widened, dropped = {}, [], []
    for name, stored in tensors.items():
        dtype, kind = stored.dtype, storage.dtype_name(stored)
        if _HOLDS[container](stored):
            fitted[name] = stored
        elif dtype.kind in "OSU" or kind.startswith(("object", "file", "datetime", "timedelta")):
            dropped.append(name)
        elif (is_float(dtype) and dtype.itemsize < 4) or kind == "uint32":
            wide = FLOAT32 if is_float(dtype) else INT64
            fitted[name] = Stored(stored.shape, wide, functools.partial(_widened, stored, wide))
            widened.append(name)
        else:
            raise FormatError(f"{container} cannot hold {name!r}, of the dtype {kind}.")
    if widened:
        kinds = " or ".join(sorted({tensors[name].dtype.name for name in widened}))
        warn(f"{path} cannot hold {kinds}, so it has {listing(widened, 3)} widened, exactly.")
    if dropped:
        warn(f"{path} cannot hold text, dates or objects, so it is without {listing(dropped)}.")
    return fitted


def _widened(stored: Stored, dtype: DType) -> Array:
    return np.asarray(stored.load(), dtype)
