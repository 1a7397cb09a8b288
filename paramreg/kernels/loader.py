"""Importing numba when there first is work for it, and doing without it if it fails."""

import functools
import importlib.util
import os
from collections.abc import Callable

from paramreg.errors import warn
from paramreg.graph.interrupts import interrupt_deferred

_has_failed = _has_warned = False


class CompileError(Exception):
    """numba could not compile a loop. The cause tells why."""


@functools.cache
def _is_installed() -> bool:
    return os.environ.get("PARAMREG_FAST") != "0" and importlib.util.find_spec("numba") is not None


def is_enabled() -> bool:
    """Whether numba is installed, has not failed, and is not turned off by PARAMREG_FAST=0."""
    return not _has_failed and _is_installed()


@functools.cache
def load(import_loops: Callable[[], object]) -> bool:
    """Import numba, and then the modules that need it. False if they cannot be used."""
    global _has_failed
    try:
        with interrupt_deferred():  # A package that is half imported stays broken.
            import numba

            if numba.config.DISABLE_JIT:  # The loops cannot run as plain Python.
                _has_failed = True
            else:
                import_loops()
    except Exception as error:
        give_up(error)
    return not _has_failed


def give_up(cause: BaseException | None) -> None:
    """Leave all further work to numpy."""
    global _has_failed
    _has_failed = True
    reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
    warn_once(
        f"numba does not work here ({reason}), so paramreg computes with numpy, which is slower. "
        "Set PARAMREG_FAST=0 to choose that without this warning."
    )


def warn_once(message: str) -> None:
    """Warn, unless this process has already been warned about numba."""
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warn(message)
