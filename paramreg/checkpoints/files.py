"""Reading files with errors that name them, and writing them atomically."""

import errno
import lzma
import mmap
import os
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from paramreg.errors import FormatError, ParamregError, expect, listing

PathLike: TypeAlias = str | os.PathLike[str]

#: Files that people take for a model, by how they start.
_OTHER_KINDS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model. Run 'git lfs pull'.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head|!--)": (
        "an HTML page, not a model. Download the raw file."
    ),
    rb"\x1f\x8b\x08": "a gzip file. Unpack it first.",
    rb"BZh\d1AY&SY": "a bzip2 file. Unpack it first.",
    rb"\xfd7zXZ\0": "an xz file. Unpack it first.",
    rb"\x28\xb5\x2f\xfd": "a Zstandard file. Unpack it first.",
    rb"7z\xbc\xaf\x27\x1c": "a 7-Zip archive. Unpack it first.",
    rb"Rar!\x1a\x07": "a RAR archive. Unpack it first.",
    rb"(?s).{148}[0-7]{6}[\0 0-7]{2}.{101}ustar": "a tar archive. Unpack it first.",
    rb"\x89HDF\r\n": "an HDF5 file, as Keras writes, which paramreg does not read.",
    rb"GGUF[\x01-\x09]\0": "a GGUF file, which paramreg does not read.",
    rb"(?s).{3}\0TFL3": "a TensorFlow Lite file, which paramreg does not read.",
}
#: What a system answers when a folder cannot be synced, or a file has no mode to set.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)


class Mapped(mmap.mmap):
    """A whole file, mapped read-only: its pages can be dropped at any time."""

    path: str
    status: os.stat_result

    def again(self) -> mmap.mmap | None:
        """The same file mapped copy-on-write, unless another has taken its place."""
        with suppress(OSError), open(self.path, "rb") as file:
            if os.path.samestat(os.fstat(file.fileno()), self.status):
                return mmap.mmap(file.fileno(), len(self), access=mmap.ACCESS_COPY)
        return None


class FileError(FormatError, OSError):
    """The system could not read or write a file."""


def as_path(path: PathLike) -> Path:
    """A user's path."""
    expect(path, str | os.PathLike, "Expected a path")
    if "\0" in os.fspath(path):
        raise FileError(f"{os.fspath(path)!r} is not a path.")
    return Path(path)


def located(path: PathLike, text: object) -> FormatError:
    """An error that names its file, which `reading` then leaves as it is."""
    error = FormatError(f"{path}: {text}")
    error.path = path
    return error


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn what goes wrong in the block into a `FormatError` that names the file."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except ParamregError as error:
        if getattr(error, "path", None) is not None:
            raise
        raise located(path, error) from error
    except Exception as error:
        if type(error).__name__ != "DecodeError":  # Protobuf's, which is not imported for this.
            raise
        raise located(
            path, "It is damaged or cut short; a message in it does not parse."
        ) from error


@contextmanager
def unzipping(path: PathLike, what: str, *more: type[Exception]) -> Iterator[None]:
    """`reading`, for a block that reads `what` of a zip file."""
    damage: tuple[type[Exception], ...] = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, *more)
    damage += (EOFError, RuntimeError, ValueError, OverflowError)
    with reading(path):
        try:
            yield
        except damage as error:
            raise FormatError(f"{what} is damaged or cut short: {str(error)[:120]}") from None


def is_unicode(name: str) -> bool:
    """Whether a name can be written as UTF-8, which one made from other bytes cannot."""
    return name.isascii() or not re.search("[\ud800-\udfff]", name)


def is_safetensors(data: bytes | mmap.mmap) -> bool:
    """Whether the data starts with a length and a header. The length may look like anything."""
    return data[8:9] == b"{" and not any(data[5:8])


def find(folder: Path, *patterns: str, advice: str) -> Path | None:
    """The file of the first pattern that matches any. Several are an error that gives `advice`."""
    for pattern in patterns:
        found = sorted(p for p in folder.glob(pattern) if p.is_file() and p.name[0] != ".")
        if len(found) > 1:
            raise FormatError(f"{folder} holds {listing(p.name for p in found)}. {advice}")
        if found:
            return found[0]
    return None


def mapped(path: PathLike) -> mmap.mmap:
    """A file's bytes, mapped read-only. Refuses what failed downloads leave in a model's place."""
    with reading(path), open(path, "rb") as file:
        start = file.read(512)
        if not start:
            raise FormatError("The file is empty.")
        for pattern, kind in _OTHER_KINDS.items() if not is_safetensors(start) else ():
            if re.match(pattern, start):
                raise FormatError(f"This is {kind}")
        data = Mapped(file.fileno(), 0, access=mmap.ACCESS_READ)
        data.path, data.status = os.path.abspath(path), os.fstat(file.fileno())
        return data


@contextmanager
def replacing(path: PathLike, *, shown_as: PathLike | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, whole and durably, when the block ends.

    If the block or the process fails, `path` is as it was. Whoever has the old file mapped keeps
    its bytes. Missing folders are made.
    """
    target = Path(os.path.realpath(path))
    with writing(shown_as or path):
        temporary = _beside(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temporary, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                with _where_supported():
                    temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            rename(temporary, target)
        finally:
            with suppress(FileNotFoundError):
                temporary.unlink()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A hidden folder that becomes `path` when the block ends. `path` may be an empty folder."""
    target = Path(os.path.realpath(path))
    with writing(path):
        require_vacant(path)
        temporary = _beside(target)
        temporary.mkdir(parents=True)
        try:
            yield temporary
            with suppress(FileNotFoundError):
                target.rmdir()
            rename(temporary, target)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def require_vacant(path: Path) -> None:
    """Refuse to put a folder in the place of anything but an empty one."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileError(f"Cannot write the folder {path}: it exists. Choose a new name.")


def _beside(target: Path) -> Path:
    return target.parent / f".{target.name[:40]}.{os.urandom(6).hex()}.tmp"


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn the system's errors in the block into ours."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror or error}.") from error


def rename(source: Path, target: Path) -> None:
    """Rename atomically, and wait until the folder is on disk, where a folder can be synced."""
    try:
        os.replace(source, target)
    except PermissionError as error:
        if hasattr(error, "winerror"):
            error.strerror = f"{error.strerror}. Windows cannot replace a file that is still open"
        raise
    with _where_supported():  # Windows refuses to open a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
