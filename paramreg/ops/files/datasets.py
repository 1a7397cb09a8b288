"""A minidb of training examples, and the operators that read it in batches."""

import threading
from collections.abc import Sequence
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


class Reader:
    """A place in a minidb, or in one shard of it, that wraps round at the end."""

    def __init__(self, path: str, num_shards: int = 1, shard_id: int = 0) -> None:
        self.path, self._data = path, files.mapped(path)
        with files.reading(path):
            self._records = list(scan(self._data))[shard_id::num_shards]
            if not self._records:
                raise FormatError(f"It has too few records for shard {shard_id}.")
        self._next, self._lock = 0, threading.Lock()

    def read(self, count: int, fields: int) -> tuple[Array, ...]:
        """The next `count` examples, stacked field by field. A refusal keeps the place."""
        with self._lock, files.reading(self.path):
            first = self._example(self._next, fields)
            require_room(f"A batch of {count}", count * sum(field.nbytes for field in first))
            batch = tuple(np.empty((count, *field.shape), field.dtype) for field in first)
            for row in range(count):
                example = self._example(self._next + row, fields, first) if row else first
                for column, field in zip(batch, example):
                    column[row, ...] = field
            self._next += count
        return batch

    def _example(self, number: int, fields: int, like: Sequence[Array] = ()) -> list[Array]:
        key, place = self._records[number % len(self._records)]
        tensors = _PackedTensors.FromString(self._data[place]).protos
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
    """A reader of the minidb `db`, or of every `num_shards`-th record from `shard_id` on."""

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
        require_minidb(self.db_type)
        context.require_files(self.db)
        return Reader(self.db, self.num_shards, self.shard_id)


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
