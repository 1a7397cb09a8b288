"""Sparing the garbage collector work that cannot find anything."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


class collector_paused:
    """For a pass that makes many small objects and no cycles: collecting would double its time."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            gc.enable()


def without_collector(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Run a whole function under `collector_paused`."""

    @functools.wraps(function)
    def paused(*args: _P.args, **keywords: _P.kwargs) -> _Result:
        with collector_paused():
            return function(*args, **keywords)

    return paused
