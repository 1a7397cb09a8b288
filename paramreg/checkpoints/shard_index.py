"""Hugging Face's shards: several files, and a JSON index that tells which one holds each name."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paramreg.checkpoints import files, storage
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError

#: The number in the name of a shard, as in `model-00001-of-00002.safetensors`.
NUMBER = re.compile(r"-\d+(?=-of-\d+\.)")
Contents = tuple[dict[str, Stored], Table]


class Index:
    """An index and the shards beside it, which may disagree."""

    def __init__(
        self, path: Path, document: dict[str, Any], read: Callable[[Path], Contents], mending: bool
    ) -> None:
        """With `mending`, shards that are absent or that the index forgot are allowed for."""
        self.path, self.document = path, document
        listed: Any = document.get("weight_map")
        if not isinstance(listed, dict) or not all(isinstance(f, str) for f in listed.values()):
            raise FormatError(
                "It is JSON, but not an index of shards. For a model, give its folder."
            )
        self.listed: dict[str, str] = listed
        names = dict.fromkeys(listed.values())
        for shard in names:
            if Path(shard).name != shard or "\0" in shard or shard in ("", ".."):
                raise FormatError(f"It lists {shard!r}, which is not a file beside it.")
        self.absent: list[str] = []
        if mending:
            series = {NUMBER.sub("-*", shard) for shard in names}
            beside = sorted(file.name for file in path.parent.iterdir())
            names |= dict.fromkeys(name for name in beside if NUMBER.sub("-*", name) in series)
            self.absent = [shard for shard in names if not path.with_name(shard).exists()]
        self.shards = {n: read(path.with_name(n)) for n in names if n not in self.absent}
        #: Per name, the shards that hold it. The one that the index names is first.
        self.holders: dict[str, list[str]] = {}
        for shard, (tensors, _) in self.shards.items():
            for name in tensors:
                holders = self.holders.setdefault(name, [])
                holders.insert(0 if listed.get(name) == shard else len(holders), shard)
        self.aliases = {a: n for _, t in self.shards.values() for a, n in t.aliases.items()}

    def contents(self) -> Contents:
        """The tensors of all shards."""
        tensors = {name: self.shards[held[0]][0][name] for name, held in self.holders.items()}
        return tensors, Table(dict(self.aliases))

    def dangling(self) -> list[str]:
        """The names that the index lists, and no shard has."""
        return [n for n in self.listed if n not in self.holders and n not in self.aliases]

    def faults(self) -> Iterator[tuple[list[str], str]]:
        """The names on which the index and the shards disagree, and how."""
        dangling = self.dangling()
        for shard in self.absent:
            names = [name for name in self.listed if self.listed[name] == shard]
            yield names, f"lists {names[0]!r} in {shard}, but there is no such file"
        for name in dangling:
            if self.listed[name] not in self.absent:
                yield [name], f"lists {name!r}, but {self.listed[name]} does not hold that"
        for name, (shard, *others) in self.holders.items():
            if name not in self.listed:
                yield [name], f"does not list {name!r}, which {shard} holds"
            elif self.listed[name] not in (shard, *self.absent):
                yield [name], f"lists {name!r} in {self.listed[name]}, but {shard} holds it"
            elif others:
                yield [name], f"lists {name!r} in {shard}, but {others[0]} holds it too"

    def write(self, path: Path, shards: Mapping[str, Contents]) -> None:
        """Write the index of other shards, with the rest of this one's entries."""
        held = [stored for tensors, _ in shards.values() for stored in tensors.values()]
        metadata = self.document.get("metadata")
        metadata = dict(metadata) if isinstance(metadata, dict) else {}
        metadata["total_size"] = sum(map(storage.nbytes, held))
        if "total_parameters" in metadata:
            metadata["total_parameters"] = sum(math.prod(stored.shape) for stored in held)
        places = {
            name: shard
            for shard, (tensors, table) in shards.items()
            # Every reader of a torch.save file sees its aliases as tensors.
            for name in (*tensors, *(() if shard.endswith(".safetensors") else table.aliases))
        }
        document = self.document | {
            "metadata": metadata,
            "weight_map": dict(sorted(places.items())),
        }
        with files.replacing(path) as file:
            file.write(json.dumps(document, indent=2).encode() + b"\n")
