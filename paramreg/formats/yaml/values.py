"""Reading a node as what its place expects, so that `no` can be a name and `1e-3` a number."""

import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

from paramreg import init
from paramreg.errors import did_you_mean, listing
from paramreg.formats.yaml.nodes import Node
from paramreg.init import Initializer
from paramreg.ops import OPERATORS, Operator
from paramreg.ops.base import IGNORED_ARGUMENTS
from paramreg.registry.derived import Rows, Transposed, View

Reader: TypeAlias = Callable[[Node], Any]

INITIALIZERS = {name: getattr(init, name) for name in init.__all__ if name != "Initializer"}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def text(node: Node) -> str:
    """A name or a word, exactly as it is written."""
    if not isinstance(node.value, str) or not node.value:
        raise node.unexpected("a name")
    if re.search("[\ud800-\udfff]", node.value):
        raise node.unexpected("valid Unicode")
    return node.value


def number(node: Node) -> float:
    """A number in any usual notation."""
    if isinstance(node.value, str):
        with suppress(ValueError):
            return float(re.sub(r"\.(?=inf|nan)", "", node.value.lower()))
    raise node.unexpected("a number", _variable_hint(node))


def integer(node: Node) -> int:
    """A whole number. Leading zeros do not make it octal, and `1e3` is a thousand."""
    if isinstance(node.value, str):
        word = node.value.lower()
        with suppress(ValueError):
            return int(word, 16 if word.startswith("0x") else 10)
        with suppress(ValueError):
            if float(word).is_integer():
                return int(float(word))
    raise node.unexpected("an integer", _variable_hint(node))


def _variable_hint(node: Node) -> str:
    is_word = isinstance(node.value, str) and node.value.isidentifier()
    return " A variable starts with $." if is_word and not node.is_null else ""


def _is_truth(node: Node) -> bool:
    return isinstance(node.value, str) and node.value.lower() in _TRUTHS


def truth(node: Node) -> bool:
    """True or false, yes or no, on or off, 1 or 0."""
    if not _is_truth(node) and node.value not in ("0", "1"):
        raise node.unexpected("true or false")
    return _TRUTHS.get(text(node).lower(), node.value == "1")


def _flag_or_integer(node: Node) -> int:
    """Caffe2 declares many of its switches as integers."""
    return int(truth(node)) if _is_truth(node) else integer(node)


def anything(node: Node) -> Any:
    """A value whose place does not tell its type: what it looks like, or text if quoted."""
    if isinstance(node.value, tuple):
        return [anything(item) for item in node.value]
    if isinstance(node.value, dict):
        raise node.unexpected("a value or a list")
    if not node.quoted:
        if _is_truth(node):
            return truth(node)
        with suppress(ValueError):
            return int(node.value)
        if re.fullmatch(r"[-+]?(\.?inf|\.?nan|[\d_]*\.?[\d_]*(e[-+]?\d+)?)", node.value, re.I):
            return number(node)
    return text(node)


def texts(node: Node) -> list[str]:
    """One name or several."""
    return [text(item) for item in node.items()]


def shape(node: Node) -> list[int | None]:
    """Dimensions, with null for a free one."""
    return [None if item.is_null and item.value else integer(item) for item in node.items()]


def target(node: Node) -> str | View:
    """A rule's target: a name, `{transposed: TARGET}` or `{rows: TARGET, start: 0, stop: 8}`."""
    if not isinstance(node.value, Mapping):
        if re.match(r"(derive\.)?(Transposed|Rows)\(", name := text(node)):
            raise node.error(
                "In YAML, a view is {transposed: NAME} or {rows: NAME, start: 0, stop: 8}."
            )
        return name
    keys = ("rows", "start", "stop") if "rows" in node.entries() else ("transposed",)
    source, *limits = map(node.fields("A view", keys, keys).__getitem__, keys)
    with node.blamed():
        return Rows(target(source), *map(integer, limits)) if limits else Transposed(target(source))


def initializer(node: Node) -> Initializer:
    """`Xavier`, `{Gaussian: {std: 0.1}}`, `{Constant: 1}`, or a fill and the operators after it."""
    if not node.items():
        raise node.unexpected("an initializer")
    (key, body), *others = map(call, node.items())
    kind = text(key)
    if kind in INITIALIZERS:
        maker = INITIALIZERS[kind]
        readers, required = signature(maker.__init__, 1)
        if isinstance(body.value, dict) and kind != "Half":
            args = arguments(body.fields(kind, readers, required), readers)
        elif body.is_null and not required:
            args = {}
        elif len(readers) == 1:
            args = arguments(dict.fromkeys(readers, body), readers)
        else:
            raise body.unexpected(f"a mapping of {listing(readers) or 'nothing'}")
        if any(isinstance(value, str) for value in args.values()) or len(args) < len(required):
            raise body.unexpected(f"a value for {kind}")
        with key.blamed():
            made: Initializer = maker(**args)
    elif kind in OPERATORS:
        with key.blamed():
            made = Initializer(kind, **_operator_arguments(key, body))
    else:
        hint = did_you_mean(kind, INITIALIZERS) or f" There are {listing(INITIALIZERS, 24)}."
        raise key.error(f"There is no initializer {key}.{hint}")
    for key, body in others:
        with key.blamed():
            made = made.then(text(key), **_operator_arguments(key, body))
    return made


def _operator_arguments(key: Node, body: Node) -> dict[str, Any]:
    if text(key) not in OPERATORS:
        raise key.error(f"There is no operator {key}.{did_you_mean(text(key), OPERATORS)}")
    readers = operator_readers(text(key))
    return arguments(body.fields(text(key), readers), readers)


def call(node: Node) -> tuple[Node, Node]:
    """The name and the settings in `name` or `{name: settings}`."""
    if isinstance(node.value, str):
        return node, Node(node.site, "")
    entries = list(node.entries().values())
    if len(entries) != 1:
        keys = listing(node.entries()) or "none"
        raise node.error(
            f"Expected one name with its settings, like 'fc: {{name: fc1, dim_out: 8}}', but the "
            f"keys are {keys}. Indent the settings under the name."
        )
    return entries[0]


def arguments(fields: Mapping[str, Node], readers: Mapping[str, Reader]) -> dict[str, Any]:
    """The fields that have a reader. Null leaves one at its default, unless it is text."""
    return {
        name: readers[name](node)
        for name, node in fields.items()
        if name in readers and (not node.is_null or (readers[name] is text and node.value))
    }


_READERS: dict[Any, Reader] = {
    int: integer,
    float: number,
    bool: truth,
    str: text,
    Initializer: initializer,
}


def reader_for(annotation: Any, integers: Reader = integer) -> Reader:
    """How to read a value that Python code annotates so."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return reader_for([part for part in parts if part is not type(None)][-1], integers)
    if origin is typing.Literal:
        return reader_for(type(parts[0]), integers)
    if origin in (tuple, Sequence):
        read = reader_for(parts[0])
        return lambda node: [read(item) for item in node.items()]
    return integers if annotation is int else _READERS.get(annotation, anything)


@cache
def signature(function: Callable[..., Any], skip: int) -> tuple[dict[str, Reader], list[str]]:
    """A reader for each parameter after the first `skip`, and the names of the required ones."""
    hints = typing.get_type_hints(function)
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    readers = {p.name: reader_for(hints[p.name]) for p in parameters}
    if function is init.Constant.__init__:  # An integer parameter takes an integer.
        readers["value"] = anything
    return readers, [p.name for p in parameters if p.default is p.empty]


def operator_readers(kind: str) -> dict[str, Reader]:
    """A reader for each argument of an operator."""
    definition: type = OPERATORS[kind]
    return _argument_readers(definition)


@cache
def _argument_readers(definition: type[Operator]) -> dict[str, Reader]:
    hints = typing.get_type_hints(definition)
    declared = {name: reader_for(hints[name], _flag_or_integer) for name in definition.arguments()}
    return declared | dict.fromkeys(sorted(IGNORED_ARGUMENTS - declared.keys()), anything)
