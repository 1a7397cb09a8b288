"""An operator as a method of nets, with the signature and the docstring of its definition."""

import functools
import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

from paramreg.ops import Operator
from paramreg.ops.base import Slot

_MARKS = {"": "{}", "?": "[{}]", "~": "[{}]", "*": "[any number of {}]", "+": "one or more {}"}


def keywords(definition: type[Operator]) -> list[Parameter]:
    """The arguments that users may give, with their defaults."""
    return [
        Parameter(name, Parameter.KEYWORD_ONLY, default=getattr(definition, name, Parameter.empty))
        for name in definition.arguments()
        if not name.startswith("paramreg_") and name not in ("inputs", "outputs")
    ]


def blobs_line(definition: type[Operator]) -> str:
    """What it takes and gives, with optional blobs in brackets."""

    def listed(slots: Iterable[Slot]) -> str:
        return ", ".join(_MARKS[slot.mark].format(slot.label) for slot in slots) or "none"

    return "Inputs: {}. Outputs: {}.".format(*map(listed, definition.signature()))


@functools.cache
def method_for(definition: type[Operator]) -> Callable[..., Any]:
    """The function behind `net.FC`."""
    kind = definition.__name__

    def method(self: Any, /, *blobs: Any, **args: Any) -> Any:
        return self.add(kind, *blobs, **args)

    first = {"self": Parameter.empty, "inputs": (), "outputs": None}
    parameters = [Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, default=first[n]) for n in first]
    vars(method)["__signature__"] = inspect.Signature([*parameters, *keywords(definition)])
    method.__name__, method.__qualname__ = kind, f"Net.{kind}"
    method.__doc__ = f"{inspect.cleandoc(definition.__doc__ or '')}\n\n{blobs_line(definition)}"
    return method
