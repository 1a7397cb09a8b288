"""The table of translators.

A translator takes the builder, the bound operator and a `Value` per input. It returns a `Value`
for each output that the operator can have. Its caller casts them to the dtypes of the shape rule
and drops the nodes that nothing reads.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from paramreg.formats.onnx.builder import Builder, Value

Results: TypeAlias = Value | Sequence[Value]
Translator: TypeAlias = Callable[..., Results]

TRANSLATORS: dict[str, Translator] = {}


def translates(names: str, *, widen: bool = False) -> Callable[[Translator], Translator]:
    """Register a translator for the operators in `names`. With `widen` it gets no half floats."""

    def register(translator: Translator) -> Translator:
        def widened(g: Builder, op: Any, *inputs: Value) -> Results:
            return translator(g, op, *[x.widened() for x in inputs])

        TRANSLATORS.update(dict.fromkeys(names.split(), widened if widen else translator))
        return translator

    return register


def family(members: Mapping[str, Any], *, widen: bool = False) -> Callable[[Translator], None]:
    """Register a translator for several operators. It first takes their entry in `members`."""

    def register(translator: Translator) -> None:
        for name, entry in members.items():
            translates(name, widen=widen)(functools.partial(translator, entry))

    return register
