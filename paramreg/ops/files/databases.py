"""The operators that save blobs to a minidb and load them back."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import BOOL
from paramreg.checkpoints import files, minidb
from paramreg.checkpoints.records import require_minidb
from paramreg.checkpoints.tensors import CHUNK_SIZE
from paramreg.errors import FormatError, ParamregError, ShapeError, did_you_mean, listing, warn
from paramreg.graph import Array, TensorType
from paramreg.ops.arguments import Strings
from paramreg.ops.base import Operator, register_op
from paramreg.ops.context import Context
from paramreg.ops.control.counters import Mutex
from paramreg.ops.files.datasets import Reader, as_reader
from paramreg.ops.shapes import require
from paramreg.proto.schema import message_class

_DBReaderProto = message_class("caffe2.DBReaderProto")
_MUTEX = minidb.Opaque("std::unique_ptr<std::mutex>")
_NOTHING = minidb.Opaque("nullptr (uninitialized)")
_READER_TYPE = "DBReader"
_ITERATION = re.compile(r"%(0?\d{0,2})l{0,2}[diu]")


class _FileOperator(Operator):
    """An operator on a database under the workspace's root folder."""

    stops_gradient = takes_context = has_effects = checks_values = True
    absolute_path: bool = False
    db_type: str = ""

    def locate(self, context: Context, name: str) -> str:
        """The path of a database, once the workspace allows files."""
        require(name, "needs the name of a database")
        require_minidb(self.db_type)
        path = name if self.absolute_path else os.path.join(context.environment.root_folder, name)
        context.require_files(path)
        return path

    def infer(self, *inputs: Any) -> Sequence[TensorType]:
        return []


def _after(prefix: str, name: str) -> str:
    """What follows the first `prefix` in `name`, or all of it."""
    return name.split(prefix, 1)[-1] if prefix else name


@register_op
class Save(_FileOperator):
    """Writes its inputs to the minidb `db`, which is replaced whole or not at all."""

    inputs = "blobs+"
    outputs = ""
    db: str
    strip_prefix: str = ""
    blob_name_overrides: Strings = ()
    chunk_size: int = -1

    def setup(self) -> None:
        if self.blob_name_overrides:
            given = len(self.blob_name_overrides)
            require(given == self.n_inputs, f"has {given} names for {self.n_inputs} inputs")
            require(not self.strip_prefix, "takes strip_prefix or blob_name_overrides, not both")

    def run(self, context: Context, *blobs: Any) -> tuple[()]:
        return self.save(context, self.db, blobs)

    def save(self, context: Context, db: str, blobs: Sequence[Any]) -> tuple[()]:
        """Write the node's inputs to `db`."""
        path = self.locate(context, db)
        names = self.blob_name_overrides or [
            _after(self.strip_prefix, name) for name in context.op.inputs
        ]
        items = zip(names, map(_stored, names, blobs))
        minidb.write_tensors(path, items, self.chunk_size if self.chunk_size > 0 else CHUNK_SIZE)
        return ()


@register_op
class Checkpoint(Save):
    """Saves its inputs when `every` divides the first, which takes the place of '%d' in `db`."""

    inputs = "iter blobs*"
    every: int = 1

    def setup(self) -> None:
        super().setup()
        require(self.every > 0, f"'every' must be positive, not {self.every}")

    def run(self, context: Context, *blobs: Any) -> tuple[()]:
        counter = np.asarray(blobs[0])
        require(counter.size == 1 and counter.dtype.kind == "i", "iter must hold one integer")
        iteration = counter.item()
        if iteration % self.every:
            return ()
        db = _ITERATION.sub(lambda found: format(iteration, found[1]), self.db)
        return self.save(context, db, blobs)


def _stored(name: str, blob: Any) -> minidb.Blob:
    if isinstance(blob, Mutex):
        return _MUTEX
    if isinstance(blob, Reader):
        saved = _DBReaderProto(name=name, source=blob.path, db_type=blob.db_type)
        return minidb.Opaque(_READER_TYPE, saved.SerializeToString())
    if isinstance(blob, bytes | minidb.Opaque):
        return blob
    if isinstance(blob, np.ndarray | np.generic):
        return np.asarray(blob)
    raise ParamregError(f"cannot save {name!r}, which is a {type(blob).__name__}")


def _restored(blob: minidb.Blob) -> Any:
    if not isinstance(blob, minidb.Opaque):
        return blob
    if blob.type == _READER_TYPE:
        with files.reading("A saved reader"):
            saved = _DBReaderProto.FromString(blob.content)
        return Reader(saved.source, saved.db_type)
    return Mutex() if blob == _MUTEX else blob


@register_op
class Load(_FileOperator):
    """Reads its outputs, or with `load_all` every blob, from `db`, `dbs` or readers."""

    inputs = "readers*"
    outputs = "blobs*"
    db: str = ""
    dbs: Strings = ()
    add_prefix: str = ""
    strip_prefix: str = ""
    source_blob_names: Strings = ()
    load_all: bool = False
    allow_incomplete: bool = False
    #: Every device is the CPU, so this changes nothing.
    keep_device: bool = False

    def setup(self) -> None:
        if self.source_blob_names:
            given = len(self.source_blob_names)
            require(given == self.n_outputs, f"has {given} names for {self.n_outputs} outputs")
            alone = not (self.strip_prefix or self.load_all)
            require(alone, "takes source_blob_names without strip_prefix and load_all")

    def run(self, context: Context, *readers: Any) -> tuple[Any, ...]:
        for reader in readers:
            require_minidb(as_reader(reader).db_type)
        paths = [reader.path for reader in readers]
        paths = paths or [self.locate(context, db) for db in self.dbs or [self.db]]
        found = self._index(paths)
        outputs, live = context.op.outputs, context.environment.blobs
        if self.load_all and live is None:
            raise ParamregError("load_all needs a workspace of paramreg.caffe2; name the outputs")
        sources = {name: name for name in found} if self.load_all else {}
        sources.update(zip(outputs, self.source_blob_names or outputs))
        missing = [source for source in sources.values() if source not in found]
        if missing and not self.allow_incomplete:
            hint = did_you_mean(missing[0], found)
            raise FormatError(f"found no {listing(missing)} in {listing(paths)}.{hint}")

        loaded = {}
        for name, source in sources.items():
            if source in found:
                (blobs, key), *others = found[source]
                if others:
                    raise FormatError(f"found {source!r} more than once in {listing(paths)}")
                loaded[name] = _restored(blobs[key])
        if live is not None and not readers:
            self._check_shapes(loaded, live, paths)
        if live is not None and self.load_all:
            live.update({name: blob for name, blob in loaded.items() if name not in outputs})
        return tuple(
            loaded[name] if name in loaded else (live or {}).get(name, _NOTHING) for name in outputs
        )

    def _index(self, paths: Sequence[str]) -> dict[str, list[tuple[minidb.Blobs, str]]]:
        """Where each blob is, by the name that the prefixes give it."""
        found: dict[str, list[tuple[minidb.Blobs, str]]] = {}
        for blobs in map(minidb.Blobs, paths):
            for key in blobs:
                name = self.add_prefix + _after(self.strip_prefix, key)
                found.setdefault(name, []).append((blobs, key))
        return found

    def _check_shapes(
        self, loaded: Mapping[str, Any], live: Mapping[str, Any], paths: Sequence[str]
    ) -> None:
        """Blobs of at most one element are placeholders, and may take any shape."""
        for name, blob in loaded.items():
            old, new = TensorType.of(live.get(name)), TensorType.of(blob)
            if old.shape and old.shape != new.shape and live[name].size > 1:
                message = f"{name!r} is {old} in the workspace, but {new} in {listing(paths)}"
                if not self.load_all:
                    raise ShapeError(message)
                warn(f"{message}.")  # It may be an activation, saved at another batch size.


@register_op
class DBExists(_FileOperator):
    """Whether the database `db_name` exists."""

    inputs = ""
    outputs = "exists"
    db_name: str

    def infer(self, *inputs: Any) -> Sequence[TensorType]:
        return [TensorType((), BOOL)]

    def run(self, context: Context) -> Array:
        return np.array(os.path.isfile(self.locate(context, self.db_name)))
