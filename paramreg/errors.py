"""The exception family, and the source locations that messages point to."""

import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple


class ParamregError(Exception):
    """Base of every error that a user can cause."""


class SharingError(ParamregError):
    """Two requests, rules or stored values disagree about one parameter."""


class ShapeError(ParamregError):
    """A shape or dtype does not fit where it is used."""


class FormatError(ParamregError):
    """A file is of the wrong kind, damaged, or does not fit the model."""

    #: The file that the message starts with, where a reader has put it there.
    path: object = None


class UnknownNameError(ParamregError, KeyError):
    """No blob or parameter has this name. A `KeyError`, so that mappings behave."""

    __str__ = Exception.__str__


class UnknownOperatorError(ParamregError, AttributeError):
    """No operator has this name. An `AttributeError`, so that `hasattr` behaves."""


class ParamregWarning(UserWarning):
    """Base of every warning that paramreg gives."""


class UnusedSharingWarning(ParamregWarning):
    """A sharing rule matched no parameter, which usually means a typo."""


class Site(NamedTuple):
    """A line of the user's program or model file."""

    file: str
    line: int

    def __str__(self) -> str:
        name = os.path.basename(self.file)
        return f"{name}:{self.line}" if self.line else name


_PACKAGE = os.path.dirname(__file__) + os.sep
#: The place that `call_site` gives, if not the caller's line.
_blamed: ContextVar[Site | None] = ContextVar("_blamed", default=None)


def call_site() -> Site:
    """The innermost caller outside this package, unless `blame` names another place."""
    site = _blamed.get()
    if site is not None:
        return site
    frame = sys._getframe(2)
    while (file := frame.f_code.co_filename).startswith(_PACKAGE) and (outer := frame.f_back):
        frame = outer
    return Site(file, frame.f_lineno)


class blame:
    """Attribute everything built in this block to `site`, such as a line of a YAML file."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def __enter__(self) -> None:
        self._token = _blamed.set(self._site)

    def __exit__(self, *_: object) -> None:
        _blamed.reset(self._token)


def warn(message: str, category: type[Warning] = ParamregWarning) -> None:
    """Warn at the user's line."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def expect(value: object, kinds: Any, rule: str) -> None:
    """Refuse an argument that is not of `kinds`. `rule` tells what it should be."""
    if not isinstance(value, kinds):
        hint = f" Did you mean {value.__name__}()?" if isinstance(value, type) else ""
        shown = repr(value) if len(repr(value)) < 50 else f"a {type(value).__name__}"
        raise ParamregError(f"{rule}, not {shown}.{hint}")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest names, with a leading space, or nothing."""
    import difflib

    known = list(dict.fromkeys(known))
    lower = name.lower()
    near = [other for other in known if other.lower() == lower]
    near = near or [k for k in known if k.endswith("/" + name) or name.endswith("/" + k)][:3]
    near = near or difflib.get_close_matches(name, known, n=3)
    return f" Did you mean {' or '.join(repr(str(other)) for other in near)}?" if near else ""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quoted names for a message, cut short when there are many."""
    quoted = [repr(str(name)) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def itemized(heading: str, lines: Sequence[str], total: int | None = None) -> str:
    """A heading and a line for each problem, cut short when there are many."""
    shown = list(lines[:12])
    more = (len(lines) if total is None else total) - len(shown)
    return "\n  ".join([heading, *shown, *[f"And {more} more."] * bool(more)])
