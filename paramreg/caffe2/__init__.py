"""Caffe2's Python API on paramreg.

Import from `paramreg.caffe2.python` in place of `caffe2.python`, or call `install()` and change
nothing.
"""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from paramreg.caffe2.native import to_native
from paramreg.errors import ParamregError

__all__ = ["install", "to_native"]


class _Alias:
    """Finds and loads `caffe2.x` as the very module `paramreg.caffe2.x`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "caffe2":
            return None
        spec = importlib.util.find_spec(f"paramreg.{name}")
        if spec is None:
            return None
        is_package = spec.submodule_search_locations is not None
        return ModuleSpec(name, _Loader(), is_package=is_package)


class _Loader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"paramreg.{module.__name__}")


_ALIAS = _Alias()


def install() -> None:
    """Make `import caffe2` give this package, for the rest of the process."""
    if sys.modules.get("caffe2", sys.modules[__name__]) is not sys.modules[__name__]:
        raise ParamregError("Another caffe2 is already imported; call install() before that.")
    if _ALIAS not in sys.meta_path:
        sys.meta_path.insert(0, _ALIAS)
