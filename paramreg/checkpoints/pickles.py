"""Weights as Detectron, VMZ and SlowFast publish them: a pickled dict of arrays."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from paramreg.checkpoints import files
from paramreg.checkpoints.records import Bytes
from paramreg.checkpoints.storage import Unreadable
from paramreg.checkpoints.stored import Stored, Table
from paramreg.checkpoints.unpickling import Unfinished, Unpickler, as_text
from paramreg.errors import FormatError, listing, warn

# A protocol number, or how protocols 0 and 1 start a dict, a list or a call.
_START = re.compile(rb"\x80[\x02-\x05][^\x00]|\([dl]p|[}\]]q|c[\w.]+\r?\n\w+\r?\n")
#: The keys under which training scripts put the weights, beside an epoch and the like.
_SECTIONS = ("blobs", "model", "state_dict", "model_state_dict", "model_state", "module", "net")
_MOMENTUM = "_momentum"


def is_pickle(data: Bytes) -> bool:
    """Whether the data starts like a pickle, and not like the length of a safetensors header."""
    return _START.match(data[:200]) is not None and data[4:9] != b"\0\0\0\0{"


def read(path: files.PathLike) -> tuple[dict[str, Stored], Table]:
    """The numeric arrays of a pickled dict, or of the dict under its key 'blobs' or the like.

    Detectron keeps the momentum of `w` among the blobs, as `w_momentum`. That is state.
    """
    with files.reading(path), files.mapped(path) as data:
        unpickler = Unpickler(data, len(data))
        top = unpickler.load()
        if not isinstance(top, dict):
            raise FormatError("The pickle does not hold a dict of arrays.")
        weights = section(top, lambda found: any(map(_is_array, found.values())))
        entries = {as_text(key): entry for key, entry in weights.items() if _is_array(entry)}
        for name, entry in entries.items():
            if entry.is_plain and not isinstance(entry.value, np.ndarray):
                raise FormatError(f"The array {name!r} has no values.")
        tensors = {
            name: as_stored(path, name, entry)
            for name, entry in entries.items()
            if not entry.is_plain or entry.value.dtype.kind in "biuf"
        }
        if not any(entries[name].is_plain for name in tensors):
            others = f" {listing(tensors)} is not plain data." if tensors else ""
            raise FormatError(f"The pickle holds no arrays, at its top or under 'blobs'.{others}")
    report_unknown(path, unpickler)
    is_detectron = any(top.get(key) is weights for key in ("blobs", b"blobs"))
    owners = {n: n.removesuffix(_MOMENTUM) for n in tensors if n.endswith(_MOMENTUM)}
    return tensors, Table(state={n: w for n, w in owners.items() if is_detectron and w in tensors})


def _is_array(entry: object) -> bool:
    return isinstance(entry, Unfinished) and entry.is_array


def as_stored(path: files.PathLike, name: str, entry: Unfinished) -> Stored:
    """A pickled array as a checkpoint's tensor."""
    if isinstance(entry.value, np.ndarray):
        return Stored.of(entry.value)
    return Unreadable(path, f"{name!r} is not plain data.", "object").stored()


def section(top: Any, has_weights: Callable[[dict[Any, Any]], bool]) -> Any:
    """The part of a checkpoint that holds the weights: `top`, or a dict up to two levels in."""
    for _ in range(2):
        named = {as_text(key): v for key, v in top.items()} if isinstance(top, dict) else {}
        parts = (named[key] for key in _SECTIONS if isinstance(named.get(key), dict))
        top = next(filter(has_weights, parts), top)
    return top


def report_unknown(path: files.PathLike, unpickler: Unpickler) -> None:
    """Tell of the code that an ordinary unpickler would import for this file."""
    if unpickler.unknown:
        warn(
            f"{path} also holds objects of {listing(unpickler.unknown, 4)}. They were passed over, "
            "and nothing was run."
        )
