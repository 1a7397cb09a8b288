"""Write the page of operators from their definitions: `generate_operators.py PAGE`."""

import inspect
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from paramreg.formats.onnx import exportable_operators
from paramreg.ops import OPERATORS, Operator
from paramreg.ops.base import Slot

INTRODUCTION = """\
# Operators

<!-- `make docs` writes this page. Edit the definitions or docs/generate_operators.py. -->

An operator is a CamelCase attribute of a net, with Caffe2's inputs, outputs and arguments:
`net.FC([x, w, b], "y", axis=1)`. [Sharing](sharing.md#the-builder) has the builder's conventions,
and [architecture](architecture.md) shows how to add an operator.

There are {count} operators, and {gradients} [gradient operators](#gradient-operators) besides.

| column | meaning |
|---|---|
| inputs, outputs | `?` is optional, `*` any number, `+` one or more, and `~` bookkeeping. \
After a colon stands the input's role, from which [foreign files](files.md#other-peoples-nets) \
get their tags. |
| arguments | Each with its default. One without a default is required; `None` means unset. |
| gradient | `yes`: it has a rule. `stops`: its outputs count as constants. \
`no`: differentiating through it is an error. |
| Caffe2 | Whether real Caffe2 has it. |
| ONNX | Whether [`export_onnx`](files.md#onnx) translates it. |
"""
COLUMNS = ("operator", "inputs", "outputs", "arguments", "summary", "gradient", "Caffe2", "ONNX")
EXPORTABLE = frozenset(exportable_operators())


def is_gradient(name: str) -> bool:
    return name.endswith(("Gradient", "Grad")) and name != "StopGradient"


def line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def prose(text: str) -> str:
    """A docstring's text, in which only backticks are Markdown."""
    return re.sub(r"(`[^`]*`)|([*<])", lambda found: found[1] or "\\" + found[2], text)


def slots(side: Iterable[Slot]) -> str:
    return code(f"{label}{':' * bool(role)}{role}{mark}" for label, role, mark in side)


def arguments(definition: type[Operator]) -> str:
    names = [name for name in definition.arguments() if not name.startswith("paramreg_")]
    return code(f"{n}={getattr(definition, n)!r}" if hasattr(definition, n) else n for n in names)


def gradient(definition: type[Operator]) -> str:
    if definition.stops_gradient:
        return "stops"
    return "no" if definition.gradient is Operator.gradient else "yes"


def row(name: str) -> str:
    definition = OPERATORS[name]
    return line(
        [
            f"`{name}`",
            *map(slots, definition.signature()),
            arguments(definition),
            prose(definition.summary()),
            gradient(definition),
            *("yes" if has else "no" for has in (definition.in_caffe2, name in EXPORTABLE)),
        ]
    )


def family(module: str, names: Iterable[str]) -> str:
    """The section of one module's operators."""
    summary = " ".join((inspect.getdoc(sys.modules[module]) or "").split("\n\n")[0].split())
    title = module.removeprefix("paramreg.").removeprefix("ops.")
    table = [line(COLUMNS), "|---" * len(COLUMNS) + "|", *map(row, names)]
    return "\n".join([f"## `{title}`", "", prose(summary), "", *table, ""])


def page() -> str:
    gradients = sorted(filter(is_gradient, OPERATORS))
    families: dict[str, list[str]] = {}
    for name in sorted(OPERATORS.keys() - gradients):
        families.setdefault(OPERATORS[name].__module__, []).append(name)
    order = sorted(families, key=lambda module: (not module.startswith("paramreg.ops."), module))
    return "\n".join(
        [
            INTRODUCTION.format(count=len(OPERATORS) - len(gradients), gradients=len(gradients)),
            *(family(module, families[module]) for module in order),
            "## Gradient operators\n",
            "`add_gradients` and `minimize` add these, and Caffe2's training nets hold them.\n",
            code(gradients) + "\n",
        ]
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8", newline="\n")
