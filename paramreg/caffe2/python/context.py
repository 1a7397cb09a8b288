"""Objects that are current inside their `with` block."""

from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import TypeVar, cast

from paramreg.caffe2.errors import Caffe2AssertionError

_Self = TypeVar("_Self", bound="Managed")
_entered: ContextVar[tuple["Managed", ...]] = ContextVar("caffe2_contexts", default=())
_defaults: dict[type, "Managed"] = {}


class Managed(ContextDecorator):
    """A subclass's `current()` is its innermost instance that was entered."""

    def __enter__(self: _Self) -> _Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    @classmethod
    def _fallback(cls: type[_Self]) -> _Self | None:
        return None

    @classmethod
    def innermost(cls: type[_Self]) -> _Self | None:
        """The last instance that was entered and not left."""
        for other in _entered.get()[::-1]:
            if isinstance(other, cls):
                return other
        return None

    @classmethod
    def current(
        cls: type[_Self], value: _Self | None = None, required: bool = True
    ) -> _Self | None:
        """`value` if given, else the innermost instance."""
        if value is not None:
            return value
        found = cls.innermost() or (cls._fallback() if required else None)
        if found is None and required:
            raise Caffe2AssertionError(f"No {cls.__name__} is active. Enter one with `with`.")
        return found


class DefaultManaged(Managed):
    """Outside any `with` block, `current()` is one instance made without arguments."""

    @classmethod
    def _fallback(cls: type[_Self]) -> _Self:
        if cls not in _defaults:
            _defaults[cls] = cls()
        return cast(_Self, _defaults[cls])
