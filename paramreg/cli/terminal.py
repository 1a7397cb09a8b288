"""Printing. Text from files is never read as markup, and cannot steer the terminal."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TextIO

from paramreg.arrays import human_bytes
from paramreg.registry.table import aligned, printable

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


def listed(items: Sequence[Any], noun: str, wasted: int = 0) -> Iterator[str]:
    """Findings or differences, a line each, and their count."""
    yield from (f"{item.kind}: {item.message}" for item in items)
    waste = f", {human_bytes(wasted)} wasted" if wasted else ""
    yield f"{counted(len(items), noun)}{waste}." if items else f"No {noun}s."


def working(what: str) -> AbstractContextManager[object]:
    """A spinner while the block runs, if standard error is a terminal."""
    if not sys.stderr.isatty():
        return nullcontext()
    from rich.console import Console
    from rich.text import Text

    return Console(stderr=True).status(Text(printable(what)))


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A function of an activity, what is done and the total. It moves a bar on a terminal."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("")
        yield lambda what, done, total: bar.update(
            task, description=what, completed=done, total=total
        )
