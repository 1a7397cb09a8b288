"""`python -m paramreg.caffe2`: run a program with `caffe2.*` aliased, as python would run it."""

import importlib.util
import os
import runpy
import sys

from paramreg.caffe2 import install

USAGE = """\
usage: python -m paramreg.caffe2 SCRIPT [ARGS...]
       python -m paramreg.caffe2 -m MODULE [ARGS...]

Runs a Caffe2 program on paramreg, unchanged."""


def main(arguments: list[str]) -> int:
    """Run the program that `arguments` name. Its own exit passes through."""
    install()
    match arguments:
        case ["-h" | "--help", *_]:
            print(USAGE)
        case ["-m", module, *rest]:
            if importlib.util.find_spec(module.partition(".")[0]) is None:
                return _refuse(f"paramreg.caffe2: there is no module {module!r}.")
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                return _refuse(f"paramreg.caffe2: there is no file {script!r}.")
            sys.argv = arguments
            if not getattr(sys.flags, "safe_path", sys.flags.isolated):
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            runpy.run_path(script, run_name="__main__")
        case _:
            return _refuse(USAGE)
    return 0


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
