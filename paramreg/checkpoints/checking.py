"""Finding the faults of a checkpoint. Its values are read once, a block at a time."""

import functools
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paramreg.arrays import Array, human_bytes
from paramreg.checkpoints import architectures, shard_index, storage, ties, values
from paramreg.checkpoints.files import PathLike
from paramreg.checkpoints.findings import Finding
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored
from paramreg.checkpoints.ties import Tie
from paramreg.errors import listing, warn

#: Is told what is being done, and how many of how many bytes are done.
Progress = Callable[[str, int, int], None]
#: Tables that every layer computes alike: of positions, filters and quantization.
_COMPUTED = re.compile(
    r"rotary|rope|inv_freq|_cached|embed_positions|pos\w*_enc|quant_(map|state)"
    r"|(freqs\w*|mask|filter|window|anchors|\bpe)$"
)
#: Scalars that start at infinity, such as those of an observer for quantization.
_BOUND = re.compile(r"(\b|_)(min|max|best)(\b|_)")
_BIAS = re.compile(r"(bias\w*|_b|beta)$")
#: The vectors of an ONNX graph that are no longer are mostly arguments, such as a resize's scales.
_ARGUMENT_SIZE = 16
_MOST_THREADS = 4
#: With more broken ties, a command that chooses for all is too long to read.
_MOST_CHOICES = 8


class Duplicate(NamedTuple):
    """Stored tensors with the same values."""

    names: list[str]
    #: Those that are the transpose of the first.
    transposed: list[str]
    wasted_bytes: int


def check_checkpoint(path: PathLike) -> list[Finding]:
    """What is wrong with a checkpoint or a Hugging Face folder, as `paramreg check` tells it.

    The kinds are `broken-tie`, `lost`, `stale-index`, `non-finite` and `duplicate`. If the folder's
    architecture is not known, a warning says that its ties were not checked.
    """
    return Examination(Checkpoint(path, mending=True).unwrapped()).findings()


class Examination:
    """One pass over a checkpoint, and what it found, by kind."""

    def __init__(self, file: Checkpoint, progress: Progress | None = None) -> None:
        self.file = file
        self.non_finite: list[Finding] = []
        alike: dict[object, list[str]] = defaultdict(list)
        for name, found, sample in scan(file, file.tensors, progress):
            self.non_finite += found
            if self._may_be_duplicate(name, file.tensors[name]):
                alike[sample].append(name)
        self.broken = [tie for tie in file.groups if tie.differing]
        #: Per name that is tied, its tie.
        self.tie_of = {name: tie for tie in reversed(file.groups) for name in tie.names}
        self.duplicates = [found for names in alike.values() for found in self._among(names)]
        # Biases that are added up get the same updates, as at a ResNet's shortcuts. They count
        # only beside weights that are equal too.
        if all(_BIAS.search(name) for found in self.duplicates for name in found.names):
            self.duplicates = list(filter(self.is_declared, self.duplicates))
        architecture = file.architecture
        if file.other_weights:
            warn(
                f"The tensors under {listing(file.other_weights)} in {file.path} were not checked."
            )
        if shard_index.NUMBER.search(file.path.name) and any(file.path.parent.glob("*.index.json")):
            warn(f"{file.path} is one shard. For ties between shards, check its folder.")
        if not architecture.is_checked:
            what = "other ties" if architecture.pairs else "ties"
            warn(
                f"The {what} of {architecture.name} were not checked: they are "
                f"not in the table that paramreg took from transformers {architectures.version()}."
            )

    def findings(self) -> list[Finding]:
        """Every fault."""
        return [
            *self.non_finite,
            *map(self.of_broken_tie, self.broken),
            *map(self.of_lost, self.lost()),
            *self.wrapped(),
            *self.stale_index(),
            *map(self.of_duplicate, self.duplicates),
        ]

    @property
    def source(self) -> Path:
        """What to give `paramreg repair`: the folder, if the file is the model of one."""
        file = self.file
        return file.path.parent if file.index or file.is_folders_model else file.path

    def command(self, *options: str, target: Path | None = None) -> str:
        """The command line that repairs the checkpoint, with a choice for each broken tie."""
        for tie in self.broken if len(self.broken) <= _MOST_CHOICES else ():
            is_untied = "--untie" in options and self.can_untie(tie)
            if not is_untied and tie.names.keys().isdisjoint(options):
                options += ("--keep", self._sides[tie.canonical, tie.differing[0]][0])
        source = self.source
        if source == self.file.path:
            suffix = ".safetensors" if self.file.container == "pickle" else source.suffix
            target = target or source.with_name(f"{source.stem}-repaired{suffix}")
        else:  # Not beside a snapshot, which lies in a cache.
            target = target or Path(f"{source.resolve().name}-repaired")
        old, new = (re.sub("^-", "./-", str(path)) for path in (source, target))
        return shlex.join(["paramreg", "repair", old, "-o", new, *options])

    def resized(self, tie: Tie) -> dict[str, int]:
        """The sides that lack the config's vocabulary although another has it, with its size."""
        rows = {side: self.file.tensors[side].shape[:1] for side in (tie.canonical, *tie.differing)}
        sizes = self.file.architecture.vocabularies & set().union(*rows.values())
        return {side: min(sizes) for side in rows if sizes and sizes.isdisjoint(rows[side])}

    def can_untie(self, tie: Tie) -> bool:
        """Whether a config can say that the sides of a broken tie are apart."""
        if len({tie.names[name] for name in tie.configured}) < 2:
            return True
        if self.resized(tie):  # The config has one size for all sides.
            return False
        still = self.untied_groups
        return still is not None and all(
            len({tie.names[name] for name in group if name in tie.names}) < 2 for group in still
        )

    @functools.cached_property
    def untied_groups(self) -> list[list[str]] | None:
        """The ties that are left once the config's flags are off, or None if they must stay on."""
        config = self.file.architecture.untied
        names = {*self.file.tensors, *self.file.table.aliases}
        return None if config is None else ties.grouped(architectures.of(config, names).pairs)

    @functools.cached_property
    def _sides(self) -> dict[tuple[str, str], list[str]]:
        """Per broken tie, the names that are worth keeping, the likeliest first."""
        return {(tie.canonical, tie.differing[0]): self._worth_keeping(tie) for tie in self.broken}

    def _worth_keeping(self, tie: Tie) -> list[str]:
        tensors, resized = self.file.tensors, self.resized(tie)
        spoiled = {name for found in self.non_finite for name in found.names}
        sides = [tie.canonical, *tie.differing]
        filled = [side for side in sides if not _is_zero(tensors[side])] or sides
        return sorted(filled, key=lambda s: (s in spoiled, 0 in tensors[s].shape, s in resized))

    def of_broken_tie(self, tie: Tie) -> Finding:
        """The finding for a tie whose names have different values."""
        name, _ = names = tie.canonical, tie.differing[0]
        is_configured = set(names) <= set(tie.configured)
        by = f"config.json ({self.file.architecture.name})" if is_configured else "its metadata"
        a, b = (storage.comparable(self.file.tensors[side]) for side in names)
        a = tie.view.of(a) if tie.view else a
        choices = self._sides[names]
        empty = [side for side in (name, *tie.differing) if side not in choices]
        if a is None or b is None or a.dtype.kind in "OSU" or b.dtype.kind in "OSU":
            how = "their values differ"
        elif a.shape != b.shape:
            how = f"their shapes differ: {a.shape} and {b.shape}"
        elif empty:
            how = f"their values differ: {empty[0]!r} is all zeros"
        elif (gap := values.difference(a, b)).values:
            how = f"{gap.values:,} of their {a.size:,} values differ, by up to {gap.largest:.3g}"
        else:
            how = f"their dtypes differ: {a.dtype} and {b.dtype}"
        mend = self.command("--keep", choices[0])
        others = [shlex.join(["--keep", choice]) for choice in choices[1:3]]
        others += ["--untie"] * (not empty and self.can_untie(tie))
        instead = f" (or with {' or '.join(others)})" if others else ""
        message = (
            f"{listing(tie.differing)} is tied to {name!r} by {by}, but {how}. "
            "One loader drops a side and another unties them, so the model can give wrong outputs "
            f"without an error. To mend it{instead}: {mend}"
        )
        return Finding("broken-tie", [name, *tie.differing], message)

    def lost(self) -> list[str]:
        """The tensors that the architecture needs, and that transformers would not find."""
        file = self.file
        if not file.index and shard_index.NUMBER.search(file.path.name):
            return []  # The other shards may have them.
        # DeepSpeed leaves an empty tensor in the place of one that it has split over ranks.
        held = (name for name, stored in file.tensors.items() if 0 not in stored.shape)
        seen = {*held, *(file.table.aliases if file.is_of_torch else ())}
        # A quantized weight is stored under other names of its module.
        packed = {re.sub(r"\.(qweight|weight[_.].*)$", ".weight", name) for name in seen}
        return [name for name in file.architecture.needs if name not in seen | packed]

    def of_lost(self, name: str) -> Finding:
        """The finding for a tensor that is needed and absent."""
        if name in self.file.table.aliases:
            held = "only a note in the file's metadata ties it, which transformers does not read"
            mend = f"To mend it: {self.command()}"
        else:
            is_empty = name in self.file.tensors
            held = "it is empty there" if is_empty else "the checkpoint does not hold it"
            mend = (
                "No repair can bring it back: save the model again, or set tie_word_embeddings in "
                "config.json if it was trained tied."
            )
        message = (
            f"{self.file.architecture.name} needs {name!r} as a tensor of its own under this "
            f"config.json, but {held}. The model would run with other values in its place. {mend}"
        )
        return Finding("lost", [name], message)

    def wrapped(self) -> Iterator[Finding]:
        """The finding for a folder's model whose weights a prefix or a key hides altogether."""
        file = self.file
        if file.prefix:
            why = f"Every name starts with {file.prefix!r}"
        elif file.is_nested and file.is_folders_model:
            why = f"{file.path.name} has its weights under a key, as a training checkpoint does"
        else:
            return
        harm = f"{file.architecture.name} would find none of them, and run with random values"
        names = [file.prefix + name for name in file.tensors]
        yield Finding("lost", names, f"{why}, so {harm}. To mend it: {self.command()}")

    def stale_index(self) -> Iterator[Finding]:
        """The findings for an index that disagrees with its shards."""
        index = self.file.index
        if index is None:
            return
        for names, fault in index.faults():
            if all(name in self.file or name in self.tie_of for name in names):
                mend = f"To mend it: {self.command()}"
            elif index.listed[names[0]] in index.absent:
                mend = "Download or copy that file again."
            else:
                mend = f"To mend the index, without that tensor: {self.command()}"
            message = (
                f"{self.file.path.name} {fault}. A loader that trusts the index fails, or takes a "
                f"wrong value. {mend}"
            )
            yield Finding("stale-index", names, message)

    def is_declared(self, duplicate: Duplicate) -> bool:
        """Whether the file or its config makes these names one tensor."""
        ties = [self.tie_of.get(name) for name in duplicate.names]
        return all(ties) and len({tie.canonical for tie in ties if tie}) == 1

    def of_duplicate(self, duplicate: Duplicate) -> Finding:
        """The finding for values that are stored more than once."""
        names, transposed, wasted = duplicate
        how = f", with {listing(transposed)} transposed" if transposed else ""
        if self.is_declared(duplicate) or not self.file.architecture.name:
            mend = f"To store one copy: {self.command()}"
        else:
            mend = "No tie of config.json is known to join them, so a repair must keep each."
        message = f"{listing(names)} are identical{how}, which wastes {human_bytes(wasted)}. {mend}"
        return Finding("duplicate", names, message, wasted)

    def _may_be_duplicate(self, name: str, stored: Stored) -> bool:
        """Wide integers are positions and shapes, which are equal without being one parameter."""
        size, dtype = math.prod(stored.shape), storage.dtype_name(stored)
        if self.file.container == "onnx" and len(stored.shape) < 2 and size <= _ARGUMENT_SIZE:
            return False
        is_weight = "float" in dtype or "complex" in dtype or dtype in ("int8", "uint8")
        return is_weight and size > 1 and name not in self.file.table.state

    def _among(self, names: list[str]) -> Iterator[Duplicate]:
        """The duplicates among tensors whose samples agree."""
        file = self.file
        groups: dict[object, dict[str, bool]] = {}
        for name in names if len(names) > 1 else ():
            if not _COMPUTED.search(name) and not values.is_mask(
                array := storage.bits(file.tensors[name])
            ):
                key = array.shape, values.digest(array)
                is_turned = key not in groups and array.ndim == 2 and bool(groups)
                if is_turned and (turned := (array.T.shape, values.digest(array.T))) in groups:
                    groups[turned][name] = True
                else:
                    groups.setdefault(key, {})[name] = False
        needs = set(file.architecture.needs)
        for group in groups.values():
            copies = len(
                {getattr(file.tensors[name].load, "storage", None) or name for name in group}
            )
            # A config ties all of its names or none, so it cannot tie only some of them.
            if copies > 1 and not set(group) < needs:
                wasted = storage.nbytes(file.tensors[next(iter(group))]) * (copies - 1)
                yield Duplicate(list(group), [name for name in group if group[name]], wasted)


def scan(
    file: Checkpoint, names: Iterable[str], progress: Progress | None
) -> Iterator[tuple[str, list[Finding], object]]:
    """Per readable tensor: its name, any `non-finite` finding, and a sample of its values."""
    tensors = {n: file.tensors[n] for n in names if storage.is_readable(file.tensors[n])}

    def look(name: str) -> tuple[str, list[Finding], object]:
        stored = tensors[name]
        bits = storage.bits(stored)
        sample = storage.dtype_name(stored), _sample(bits) if bits.size > 1 else None
        found = _non_finite(name, stored, bits)
        storage.release(bits)
        return name, found, sample

    # Only mapped tensors take no memory, and can be read side by side.
    are_mapped = all(isinstance(stored.load, storage.Viewer) for stored in tensors.values())
    done, total = 0, sum(map(storage.nbytes, tensors.values()))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for result in pool.map(look, tensors) if are_mapped else map(look, tensors):
            done += storage.nbytes(tensors[result[0]])
            if progress:
                progress("Reading values", done, total)
            yield result


def _non_finite(name: str, stored: Stored, bits: Array) -> list[Finding]:
    """The finding for NaN or infinity in a tensor, unless it is a mask or a bound."""
    dtype = storage.dtype_name(stored)
    if "float" not in dtype or not values.may_be_non_finite(bits, dtype):
        return []
    array = bits.view(stored.dtype)
    bad = sum(np.count_nonzero(~np.isfinite(block)) for block in storage.blocks(array))
    if not bad:
        return []
    if not array.ndim and _BOUND.search(name) and np.isinf(array):
        return []
    is_square = array.ndim > 1 and array.shape[-1] == array.shape[-2]
    if ("mask" in name.lower() or not array.ndim or (is_square and bad > 1)) and all(
        ((block == 0) | (block == -np.inf)).all() for block in storage.blocks(array)
    ):
        return []
    message = (
        f"{name!r} has NaN or infinity in {bad:,} of its {array.size:,} values, which spread to "
        "every output that depends on them. No repair can help: use an earlier checkpoint."
    )
    return [Finding("non-finite", [name], message)]


def _is_zero(stored: Stored) -> bool:
    array = storage.comparable(stored)
    return array is not None and array.dtype.kind not in "OSU" and values.is_zero(array)


def _sample(array: Array) -> object:
    """A few values, which are the same for an array, its copies and their transposes."""
    places = [[0, dim // 2, dim - 1] for dim in array.shape]
    return tuple(sorted(array.shape)), array[tuple(places)].tobytes()
