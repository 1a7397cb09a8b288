"""Reading files with errors that name them, and writing them atomically."""

import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from paramreg.errors import FormatError, ParamregError, expect, listing

PathLike: TypeAlias = str | os.PathLike[str]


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
        start = file.read(256)
        if not start:
            raise FormatError("The file is empty.")
        if start.startswith(b"version https://git-lfs"):
            raise FormatError("This is a Git LFS pointer, not the model. Run 'git lfs pull'.")
        markup = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if markup.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
            raise FormatError("This is an HTML page, not a model. Download the raw file.")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@contextmanager
def replacing(path: PathLike, *, shown_as: PathLike | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, whole and durably, when the block ends.

    If the block or the process fails, `path` is as it was. Whoever has the old file mapped keeps
    its bytes. Missing folders are made.
    """
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    with writing(shown_as or path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temporary, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            rename(temporary, target)
        finally:
            with suppress(FileNotFoundError):
                temporary.unlink()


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
    """Rename atomically, and wait until the folder is on disk."""
    os.replace(source, target)
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
