"""Weights as Detectron, VMZ and SlowFast publish them: a pickled dict of arrays."""

import re

import numpy as np

from paramreg.arrays import Array
from paramreg.checkpoints import files
from paramreg.checkpoints.records import Bytes
from paramreg.checkpoints.unpickling import Unfinished, as_text, unpickle
from paramreg.errors import FormatError

# A protocol number, or how protocols 0 and 1 start a dict, a list or a call.
_START = re.compile(rb"\x80[\x02-\x05][^\x00]|\([dl]p|[}\]]q|c[\w.]+\r?\n\w+\r?\n")
_SECTIONS = ("blobs", "model", "state_dict")


def is_pickle(data: Bytes) -> bool:
    """Whether the data starts like a pickle, and not like the length of a safetensors header."""
    return _START.match(data[:200]) is not None and data[4:9] != b"\0\0\0\0{"


def read_tensors(path: files.PathLike) -> dict[str, Array]:
    """The numeric arrays of a pickled dict, or of the dict under its key 'blobs' or the like."""
    with files.reading(path), files.mapped(path), open(path, "rb") as file:
        entries = _entries(unpickle(file))
        section = next((key for key in _SECTIONS if isinstance(entries.get(key), dict)), None)
        arrays = {}
        for name, entry in (_entries(entries[section]) if section else entries).items():
            if isinstance(entry, Unfinished) and entry.is_array:
                if not isinstance(entry.value, np.ndarray):
                    raise FormatError(f"The array {name!r} has no values.")
                if entry.value.dtype.kind in "biuf":
                    arrays[name] = entry.value
        if not arrays:
            raise FormatError("The pickle holds no arrays, at its top or under 'blobs'.")
    return arrays


def _entries(value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise FormatError("The pickle does not hold a dict of arrays.")
    return {as_text(key): entry for key, entry in value.items()}
