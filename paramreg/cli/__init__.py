"""The `paramreg` command."""

import os
import warnings
from collections.abc import Sequence

from paramreg.cli import terminal
from paramreg.cli.commands import app
from paramreg.errors import ParamregError, ParamregWarning

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: 0 if all is well, 1 with findings or differences, 2 on an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", ParamregWarning)
        warnings.showwarning = lambda message, *_, **__: terminal.complain("warning", str(message))
        try:
            app(arguments, prog_name="paramreg")
        except Exception as error:
            if os.environ.get("PARAMREG_TRACEBACK"):
                raise
            terminal.complain("error", _explained(error))
            raise SystemExit(2) from None


def _explained(error: Exception) -> str:
    if isinstance(error, ParamregError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"There is not enough memory. {error}"
    return f"Unexpected {type(error).__name__}: {error}. PARAMREG_TRACEBACK=1 shows where."
