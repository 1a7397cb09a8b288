"""The public API is the one in public_api.txt, and all of it has docstrings.

After a deliberate change: python -m tests.test_public_api > tests/public_api.txt
"""

import functools
import importlib
import importlib.util
import inspect
from pathlib import Path

SUBMODULES = ("derive", "init", "layers", "optim", "visit", "distributed", "caffe2")
SUBMODULES += ("torch",) if importlib.util.find_spec("torch") else ()
MODULES = ("paramreg", *(f"paramreg.{name}" for name in SUBMODULES))
PROPERTIES = (property, functools.cached_property)

EXPORTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in sorted(module.__all__)
}


def members(cls):
    """The public attributes of a class, but for those of a base that is public itself."""
    covered = {
        base for other in cls.__mro__[1:] if other in EXPORTS.values() for base in other.mro()
    }
    ours = [base for base in cls.__mro__ if base.__module__.startswith("paramreg")]
    names = {name for base in ours if base not in covered for name in vars(base)}
    shown = (name for name in sorted(names) if name[0] != "_" and not is_internal(cls, name))
    return {name: getattr(cls, name) for name in shown}


def is_internal(cls, name):
    """Whether the library's parts share it, but users are not promised it."""
    docs = (getattr(getattr(base, name, None), "__doc__", None) or "" for base in cls.__mro__)
    return name in ("asked", "master") or any(doc.startswith("Internal:") for doc in docs)


def public():
    """Every public name, with what it stands for."""
    for name, value in EXPORTS.items():
        yield name, value
        if inspect.isclass(value):
            yield from ((f"{name}.{key}", member) for key, member in members(value).items())


def parameters(function):
    """A signature without its annotations, which each version of Python spells in its own way."""
    plain = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(plain))


def describe(name, value):
    if inspect.isclass(value):
        makers = [inspect.getattr_static(value, key) for key in ("__init__", "__new__")]
        is_ours = any(str(getattr(m, "__module__", "")).startswith("paramreg") for m in makers)
        bases = [base.__name__ for base in value.__mro__[1:] if base in EXPORTS.values()]
        return f"class {name}{parameters(value) if is_ours else ''}" + "".join(
            f" < {base}" for base in bases
        )
    if inspect.isroutine(value) and callable(value):
        return name + parameters(value)
    return name


def listing():
    return [describe(name, value) for name, value in public()]


def is_documented(value):
    if inspect.isclass(value):  # Dataclasses and named tuples make one up from their fields.
        return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")
    needs_one = callable(value) or inspect.ismodule(value) or isinstance(value, PROPERTIES)
    return not needs_one or bool(inspect.getdoc(value))


def test_the_api_is_as_pinned():
    pinned = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    has_torch = "torch" in SUBMODULES
    assert listing() == [line for line in pinned if has_torch or "paramreg.torch." not in line]


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public() if not is_documented(value)] == []


if __name__ == "__main__":
    print(*listing(), sep="\n")
