"""Stand-ins for the parts of Caffe2 that are out of scope. They import, and refuse any use."""

import importlib.abc
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from paramreg.caffe2.errors import out_of_scope

_MODULES = {
    "plans and tasks": "checkpoint dataio dataset pipeline queue_util session task",
    "control flow by plans": "control",
    "gradient makers": "control_ops_grad",
    "layers": "layer_model_helper layer_model_instantiator layer_parameter_sharing layers",
    "schema": "db_file_reader record_queue schema text_file_reader",
    "threads that feed data": "data_workers parallel_workers",
    "the normalizers of layers": "normalizer normalizer_context",
    "the regularizers of layers": "regularizer_context",
    "Caffe2's model zoo and ready-made networks": "attention crf hsm_util models",
    "Caffe2's own tools": (
        "caffe_translator device_checker functional gradient_checker net_printer "
        "onnx transformations"
    ),
}
_AREAS = {module: area for area, modules in _MODULES.items() for module in modules.split()}


class _Refusing(type):
    """The type of a stand-in. As a class it also serves in `isinstance` and as a base."""

    area: str

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise out_of_scope(cls.__name__, cls.area)

    def __getattr__(cls, name: str) -> Any:
        return members(cls.__name__, cls.area)(name)


def absent(name: str, area: str) -> Any:
    """A stand-in for the class or function `name`, which belongs to `area`."""
    return _Refusing(name, (), {"area": area})


def stand_ins(area: str, names: str) -> dict[str, Any]:
    """A stand-in for each of the words in `names`, to add to a module."""
    return {name: absent(name, area) for name in names.split()}


def members(module: str, area: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module whose every member is out of scope."""

    def member(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return absent(f"{module.rpartition('.')[2]}.{name}", area)

    return member


class AbsentModules(importlib.abc.Loader):
    """Finds and loads the modules that are out of scope, and anything below them."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _area(name) else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = members(module.__name__, _area(module.__name__))


def _area(module: str) -> str:
    inner = module.removeprefix(f"{__package__}.")
    return "" if inner == module else _AREAS.get(inner.partition(".")[0], "")
