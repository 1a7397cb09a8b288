"""Stand-ins for the parts of Caffe2 that are out of scope. They import, and refuse any use."""

from collections.abc import Callable
from typing import Any, NoReturn

from paramreg.caffe2.errors import out_of_scope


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


def members(module: str, area: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module whose every member is out of scope."""

    def member(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return absent(f"{module.rpartition('.')[2]}.{name}", area)

    return member
