"""Rewrites of a compiled net that use what is shared. They change results only by rounding."""

from collections.abc import Callable

from paramreg.passes.flow import Flow

REWRITES: tuple[Callable[[Flow], None], ...] = ()
