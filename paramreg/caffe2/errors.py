"""Errors that are also the built-in exception that Caffe2 raises in the same place."""

from collections.abc import Iterator
from contextlib import contextmanager

from paramreg.errors import ParamregError


class Caffe2AssertionError(ParamregError, AssertionError):
    """A mistake while building a net."""


class Caffe2RuntimeError(ParamregError, RuntimeError):
    """A mistake that shows when a net is created or run, or a blob is fetched."""


class Caffe2ValueError(ParamregError, ValueError):
    """A value that a function does not accept."""


class Caffe2TypeError(ParamregError, TypeError):
    """A type that a function does not accept."""


class Caffe2KeyError(ParamregError, KeyError):
    """A name that is not there."""

    __str__ = Exception.__str__


class OutOfScopeError(ParamregError, NotImplementedError):
    """A part of Caffe2 that paramreg leaves out."""


def require(condition: object, message: str) -> None:
    """Raise `Caffe2AssertionError` unless `condition` holds."""
    if not condition:
        raise Caffe2AssertionError(message)


def out_of_scope(what: str, area: str) -> OutOfScopeError:
    """The error for using `what`, which belongs to `area`, such as 'schema'."""
    return OutOfScopeError(f"{what} is out of scope: paramreg.caffe2 leaves out {area}.")


@contextmanager
def as_runtime_error() -> Iterator[None]:
    """Raise the block's errors as Caffe2 does when it creates or runs a net."""
    try:
        yield
    except ParamregError as error:
        raise Caffe2RuntimeError(str(error)) from None
