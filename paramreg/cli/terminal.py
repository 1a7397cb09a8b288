"""Printing. Text from files is never read as markup, and cannot steer the terminal."""

import json
import math
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TextIO, TypeVar

from rich import progress
from rich.console import Console
from rich.text import Text

from paramreg.model.table import aligned, printable

_Item = TypeVar("_Item")
#: The library's messages name keywords, which are options here.
_OPTIONS = {
    "verify=False": "--no-verify",
    "allow_files=True": "--allow-files",
    "`max_memory`": "--max-memory",
    "input_shapes=": "--input",
}


def say(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Print lines, escaping control characters and what the stream cannot encode."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def complain(level: str, message: str) -> None:
    """Print a warning or an error to standard error."""
    for keyword, option in _OPTIONS.items():
        message = message.replace(keyword, option)
    say(f"{level}: {message}".split("\n"), sys.stderr)


def say_json(report: Any) -> None:
    """Print strict JSON, in which NaN and the infinities are strings."""
    print(json.dumps(_finite(report), indent=2, default=str))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    """Rows as indented lines, in columns."""
    return [f"  {line}" for line in aligned([printable(cell) for cell in row] for row in rows)]


def counted(number: int, noun: str) -> str:
    """Such as '1 value' or '1,024 values'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def working(what: str) -> AbstractContextManager[object]:
    """A spinner while the block runs, if standard error is a terminal."""
    return Console(stderr=True).status(Text(printable(what)))


def tracked(items: Collection[_Item], what: str) -> Iterable[_Item]:
    """The items, with a progress bar if standard error is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        return items
    return progress.track(list(items), what, console=console, transient=True)
