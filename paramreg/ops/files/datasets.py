"""A minidb or LMDB of training examples, and the operators that read it in batches."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from paramreg.checkpoints import files
from paramreg.checkpoints.records import require_minidb, scan
from paramreg.checkpoints.tensors import decode_chunks
from paramreg.errors import FormatError, ParamregError
from paramreg.graph import UNKNOWN, Array, TensorType
from paramreg.ops.base import Operator, register_op
from paramreg.ops.context import Context, require_room
from paramreg.ops.shapes import require
from paramreg.proto.schema import message_class

_PackedTensors = message_class("paramreg.PackedTensors")
#: The lmdb package refuses to open a database twice in one process.
_one_lmdb_at_a_time = threading.Lock()


@contextmanager
def _opened_lmdb(path: str) -> Iterator[Any]:
    """A read transaction. Between two of them, the program is free to open the database."""
    if find_spec("lmdb") is None:
        raise ParamregError("Reading an LMDB needs the lmdb package: pip install lmdb")
    import lmdb

    os.stat(path)
    try:
        with (
            _one_lmdb_at_a_time,
            lmdb.open(path, subdir=os.path.isdir(path), readonly=True, lock=False) as database,
            database.begin() as transaction,
        ):
            yield transaction
    except lmdb.Error as error:
        raise FormatError(f"It does not open as an LMDB: {error}") from None


class Reader:
    """A place in a database, or in one shard of it, that wraps round at the end."""

    def __init__(self, path: str, db_type: str, num_shards: int = 1, shard_id: int = 0) -> None:
        self.path, self.db_type = path, db_type.lower()
        #: Each record's key and, in a minidb, where its value lies.
        records: list[tuple[bytes, Any]]
        if self.db_type == "lmdb":
            self._folder = os.path.abspath(path)
            with files.reading(path), _opened_lmdb(self._folder) as transaction:
                records = [(key, None) for key in transaction.cursor().iternext(values=False)]
        else:
            require_minidb(db_type)
            self._data = files.mapped(path)
            with files.reading(path):
                records = list(scan(self._data))
        self._records = records[shard_id::num_shards]
        if not self._records:
            raise files.located(path, f"It has too few records for shard {shard_id}.")
        self._next, self._lock = 0, threading.Lock()

    def read(self, count: int, fields: int) -> tuple[Array, ...]:
        """The next `count` examples, stacked field by field. A refusal keeps the place."""
        with self._lock, files.reading(self.path), self._values() as value_of:

            def example(row: int, like: Sequence[Array] = ()) -> list[Array]:
                key, place = self._records[(self._next + row) % len(self._records)]
                return _example(key, value_of(key, place), fields, like)

            first = example(0)
            require_room(f"A batch of {count}", count * sum(field.nbytes for field in first))
            batch = tuple(np.empty((count, *field.shape), field.dtype) for field in first)
            for row in range(count):
                for column, field in zip(batch, example(row, first) if row else first):
                    column[row, ...] = field
            self._next += count
        return batch

    @contextmanager
    def _values(self) -> Iterator[Callable[[bytes, Any], bytes]]:
        if self.db_type == "lmdb":
            with _opened_lmdb(self._folder) as transaction:
                yield lambda key, _: transaction.get(key, b"")
        else:
            yield lambda _, place: self._data[place]


def _example(key: bytes, value: bytes, fields: int, like: Sequence[Array]) -> list[Array]:
    tensors = _PackedTensors.FromString(value).protos
    try:
        require(len(tensors) == fields, f"it holds {len(tensors)} tensors, not {fields}")
        example = [decode_chunks([tensor]) for tensor in tensors]
        for got, wanted in zip(map(TensorType.of, example), map(TensorType.of, like)):
            if got != wanted:
                raise FormatError(f"it holds {got}, but its batch holds {wanted}")
    except ParamregError as error:
        name = key[:60].decode(errors="replace")
        raise FormatError(f"The record {name!r}: {str(error).rstrip('.')}.") from None
    return example


def as_reader(blob: object) -> Reader:
    """The blob, which must come from CreateDB."""
    if not isinstance(blob, Reader):
        raise ParamregError("its input must be a reader made by CreateDB")
    return blob


@register_op
class CreateDB(Operator):
    """A reader of the minidb or LMDB `db`: of every `num_shards`-th record from `shard_id` on."""

    inputs = ""
    outputs = "reader"
    stops_gradient = takes_context = checks_values = True
    db: str
    db_type: str = "leveldb"
    num_shards: int = 1
    shard_id: int = 0

    def setup(self) -> None:
        require(0 <= self.shard_id < self.num_shards, "needs 0 <= shard_id < num_shards")

    def infer(self) -> list[TensorType]:
        return [UNKNOWN]

    def run(self, context: Context) -> Reader:
        context.require_files(self.db)
        return Reader(self.db, self.db_type, self.num_shards, self.shard_id)


@register_op
class TensorProtosDBInput(Operator):
    """The reader's next `batch_size` examples, an output for each field; with 0, one unstacked."""

    inputs = "reader"
    outputs = "fields+"
    stops_gradient = has_effects = checks_values = True
    batch_size: int = 0

    def setup(self) -> None:
        require(self.batch_size >= 0, f"batch_size must not be negative, unlike {self.batch_size}")

    def infer(self, reader: Any) -> list[TensorType]:
        return [UNKNOWN]

    def run(self, reader: object) -> tuple[Array, ...]:
        batch = as_reader(reader).read(max(self.batch_size, 1), self.n_outputs)
        return batch if self.batch_size else tuple(column[0, ...] for column in batch)
