"""Operator arguments: from what a user or a file gave to the declared Python type."""

import operator
import types
import typing
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from paramreg.arrays import CAFFE2_CODES, as_dtype
from paramreg.graph import Graph

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]
#: A dtype as nets store it: Caffe2's number, or numpy's name where Caffe2 has no number.
#: `as_dtype` turns it into a dtype.
DTypeCode = typing.Annotated[Any, "dtype"]

Reader: TypeAlias = Callable[[Any], Any]


def dtype_code(value: Any) -> int | str:
    """How a net stores this dtype."""
    dtype = as_dtype(value)
    return CAFFE2_CODES.get(dtype) or dtype.name


def _int(value: Any) -> int:
    number = int(value) if isinstance(value, np.bool_) else operator.index(value)
    if not -(2**63) <= number < 2**63:
        raise ValueError
    return int(number)


def _bool(value: Any) -> bool:
    return bool(_int(value))


def _float(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError
    return float(value)


def _str(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else "" + value


def _graph(value: Any) -> Graph:
    if not isinstance(value, Graph):
        raise TypeError
    return value


def _many(read: Reader) -> Reader:
    def read_all(value: Any) -> tuple[Any, ...]:
        listed = isinstance(value, list | tuple | range) or np.ndim(value) > 0
        return tuple(map(read, value)) if listed else (read(value),)

    return read_all


_KINDS: dict[Any, tuple[Reader, str]] = {
    int: (_int, "an integer"),
    bool: (_bool, "true or false"),
    float: (_float, "a number"),
    str: (_str, "a string"),
    Ints: (_many(_int), "a list of integers"),
    Floats: (_many(_float), "a list of numbers"),
    Strings: (_many(_str), "a list of strings"),
    Graph: (_graph, "a net"),
    DTypeCode: (dtype_code, "a dtype"),
}


def reader_for(annotation: Any) -> tuple[Reader, str]:
    """How to read an argument with this annotation, and what to call it in a message.

    Annotations other than the kinds above, such as `Any`, take the value as it is.
    """
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        options = [kind for kind in typing.get_args(annotation) if kind is not type(None)]
        if len(options) == 1:
            annotation = options[0]
    if typing.get_origin(annotation) is typing.Literal:
        choices = typing.get_args(annotation)
        plain = _KINDS[type(choices[0])][0]
        return lambda value: choices[choices.index(plain(value))], " or ".join(map(repr, choices))
    return _KINDS.get(annotation, (lambda value: value, "any value"))
