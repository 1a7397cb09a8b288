"""`core.C.create_db`: a minidb, read or written record by record."""

import enum
import os
import weakref

from paramreg.caffe2.errors import Caffe2RuntimeError
from paramreg.checkpoints import files
from paramreg.checkpoints.records import require_minidb, scan, write_record


class Mode(enum.IntEnum):
    """How a database is opened. `write` appends, and `new` starts afresh."""

    read = 0
    write = 1
    new = 2


class Cursor:
    """A place among the records."""

    def __init__(self, path: files.PathLike) -> None:
        with files.reading(path):
            self._data = files.mapped(path) if os.path.getsize(path) else b""
            self._records = list(scan(self._data)) if self._data else []
        self._place = 0

    def supports_seek(self) -> bool:
        """False: a minidb has no index of keys."""
        return False

    def seek_to_first(self) -> None:
        """Go back to the first record."""
        self._place = 0

    def next(self) -> None:
        """Go on to the next record."""
        self._place += 1

    def valid(self) -> bool:
        """Whether there is a record here."""
        return self._place < len(self._records)

    def key(self) -> bytes:
        """This record's key."""
        return self._record()[0]

    def value(self) -> bytes:
        """This record's value."""
        return self._data[self._record()[1]]

    def _record(self) -> tuple[bytes, slice]:
        if not self.valid():
            raise Caffe2RuntimeError("The cursor is past the last record.")
        return self._records[self._place]


class Transaction:
    """Appends records."""

    def __init__(self, path: files.PathLike) -> None:
        self._path = path
        with files.writing(path):
            self._file = open(path, "ab")  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self._file.close)

    def put(self, key: str | bytes, value: str | bytes) -> None:
        """Append one record. Readers see it at once, since programs often never commit."""
        key, value = (part.encode() if isinstance(part, str) else part for part in (key, value))
        with files.writing(self._path):
            write_record(self._file, key, value)
            self._file.flush()

    def commit(self) -> None:
        """Wait until the records are on disk."""
        with files.writing(self._path):
            os.fsync(self._file.fileno())


class DB:
    """An open minidb."""

    def __init__(self, path: files.PathLike, mode: Mode) -> None:
        self._path, self._mode = os.path.abspath(path), mode
        if mode == Mode.read:
            with files.reading(path):
                os.stat(path)
        elif mode == Mode.new or not os.path.exists(path):
            with files.replacing(path):
                pass

    def new_cursor(self) -> Cursor:
        """A cursor at the first record."""
        return Cursor(self._path)

    def new_transaction(self) -> Transaction:
        """A writer at the end of the file."""
        if self._mode == Mode.read:
            raise Caffe2RuntimeError(f"{self._path} is not open for writing.")
        return Transaction(self._path)

    def close(self) -> None:
        """Allow no more transactions."""
        self._mode = Mode.read


def create_db(db_type: str, source: files.PathLike, mode: Mode) -> DB:
    """Open a database, which must be a minidb."""
    require_minidb(db_type)
    return DB(source, mode)
