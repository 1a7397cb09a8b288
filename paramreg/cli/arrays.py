"""The inputs and outputs of `paramreg run`."""

import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from paramreg.arrays import Array, TensorType
from paramreg.checkpoints import files, npz_file
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError, ParamregError, did_you_mean, listing


def read_feeds(given: Sequence[str], inputs: Sequence[str]) -> dict[str, Array]:
    """The arrays that each `NAME=FILE` or `FILE` gives."""
    feeds: dict[str, Array] = {}
    for text in given:
        for name, array in _feeds(text, inputs).items():
            if feeds.setdefault(name, array) is not array:
                raise ParamregError(f"The input {name!r} is given twice.")
    return feeds


def _feeds(text: str, inputs: Sequence[str]) -> dict[str, Array]:
    # Both a blob's name and a file's may have an equals sign.
    name = max((n for n in inputs if text.startswith(f"{n}=")), key=len, default=None)
    if name is None and "=" in text and not Path(text).exists():
        asked = text.partition("=")[0]
        hint = did_you_mean(asked, inputs) or f" Its inputs are {listing(inputs) or 'none'}."
        raise ParamregError(f"The model has no input {asked!r}.{hint}")
    path = Path(text if name is None else text[len(name) + 1 :])
    wanted = inputs if name is None else [name]
    arrays = _arrays(path)
    found = {key: arrays[key] for key in wanted if key in arrays}
    if not found and len(arrays) == len(wanted) == 1:
        found = dict(zip(wanted, arrays.values()))
    if not found:
        held = listing(filter(None, arrays)) or "no named array"
        raise ParamregError(
            f"{path} holds {held}, but the inputs are {listing(wanted) or 'none'}. "
            "Give each as NAME=FILE.npy, or name the arrays of an .npz file after them."
        )
    return found


def _arrays(path: Path) -> Mapping[str, Array]:
    with files.mapped(path) as data:
        if data[:6] != b"\x93NUMPY":
            return Checkpoint(path)
    with files.reading(path):
        try:
            return {"": np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))}
        except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
            raise FormatError(f"It is damaged or holds no plain array: {error}") from None


def require_place(path: Path, names: Sequence[str]) -> None:
    """Refuse, before the run, a file that cannot hold the outputs."""
    if path.suffix.lower() != ".npz" and (path.suffix.lower() != ".npy" or len(names) != 1):
        raise ParamregError(
            f"Cannot save {listing(names)} in {path}. Use an .npz file, or an .npy file for one."
        )


def save(path: Path, results: Mapping[str, Array]) -> None:
    """Write the outputs. Their names are keys in an .npz file, and never name a file."""
    if path.suffix.lower() == ".npz":
        npz_file.write(path, {name: Stored.of(array) for name, array in results.items()}, Table())
        return
    ((name, array),) = results.items()
    if array.dtype.hasobject:
        raise FormatError(f"An .npy file cannot hold the strings of {name!r}. Use --json.")
    with files.replacing(path) as file:
        np.save(file, array, allow_pickle=False)


def as_json(results: Mapping[str, Array], *, with_values: bool) -> dict[str, object]:
    """Each output's shape, dtype and values."""
    return {
        name: {"shape": array.shape, "dtype": array.dtype.name}
        | ({"values": array.tolist()} if with_values else {})
        for name, array in results.items()
    }


def as_lines(results: Mapping[str, Array], *, with_values: bool) -> Iterator[str]:
    """Each output's type, and its values cut short."""
    for name, array in results.items():
        yield f"{name}: {TensorType.of(array)}"
        if with_values:
            yield from np.array2string(array, max_line_width=100, threshold=200).split("\n")
