"""Write the operators' methods for editors and type checkers: `operator_stub.py STUB`."""

import inspect
import sys
import typing
from collections.abc import Iterator
from pathlib import Path

from paramreg.model.methods import blobs_line, keywords
from paramreg.ops import OPERATORS, Operator, arguments

HEADER = """\
# `make docs` writes this file from the operators' definitions. Python never imports it.
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, overload

from numpy.typing import NDArray

from paramreg.model.blob import BlobReference

Blobs: TypeAlias = str | Sequence[str]
Outputs: TypeAlias = Blobs | int | None
Flag: TypeAlias = bool | int
Ints: TypeAlias = int | Sequence[int] | NDArray[Any]
Floats: TypeAlias = float | Sequence[float] | NDArray[Any]

class Operators:"""
TYPES = {
    bool: "Flag",
    int: "int",
    float: "float",
    str: "str",
    arguments.Ints: "Ints",
    arguments.Floats: "Floats",
    arguments.Strings: "str | Sequence[str]",
}


def spelled(hint: object) -> str:
    """The type of what the builder takes for an argument that is declared as `hint`."""
    options = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Literal:
        return f"Literal{list(options)}"
    if len(options) == 2 and options[1] is type(None):
        return spelled(options[0])
    return TYPES.get(hint, "Any")


def typed_keywords(definition: type[Operator]) -> Iterator[str]:
    hints = typing.get_type_hints(definition, include_extras=True)
    for keyword in keywords(definition):
        kind, default = spelled(hints[keyword.name]), keyword.default
        if default is None and kind != "Any":
            kind += " | None"
        shown = "..." if "inf" in repr(default) else repr(default)
        yield f"{keyword.name}: {kind}" + ("" if default is keyword.empty else f" = {shown}")


def results(definition: type[Operator]) -> dict[str, str]:
    """What comes back for each type of `outputs`. A list or a count may mean one or several."""
    marks = [slot.mark for slot in definition.signature()[1]]
    is_open = definition.default_outputs is not Operator.default_outputs or {"+", "*"} & {*marks}
    if is_open or "" not in marks:
        return {"Outputs = None": "Any"}
    if marks == [""]:
        return {"Outputs = None": "BlobReference"}
    if marks.count("") == 1:
        return {"str | None = None": "BlobReference", "Outputs = ...": "Any"}
    usual = ", ".join(["BlobReference"] * marks.count(""))
    return {"None = None": f"tuple[{usual}]", "Outputs = ...": "Any"}


def method(name: str, definition: type[Operator]) -> Iterator[str]:
    if name.endswith(("Gradient", "Grad")) and name != "StopGradient":
        yield f"{name}: Callable[..., Any]"
        return
    named, forms = "".join(f", {k}" for k in typed_keywords(definition)), results(definition)
    is_needed = any(slot.mark in ("", "+") for slot in definition.signature()[0])
    text = " ".join([*inspect.cleandoc(definition.__doc__ or "").split(), blobs_line(definition)])
    for outputs, result in forms.items():
        yield from ["@overload"] * (len(forms) > 1)
        blobs = f"inputs: Blobs{'' if is_needed else ' = ()'}, outputs: {outputs}"
        yield f"def {name}(self, {blobs}{', *' * bool(named)}{named}) -> {result}:"
        yield f'    """{text}"""'


if __name__ == "__main__":
    lines = [f"    {line}" for item in sorted(OPERATORS.items()) for line in method(*item)]
    Path(sys.argv[1]).write_text("\n".join([HEADER, *lines, ""]), encoding="utf-8", newline="\n")
