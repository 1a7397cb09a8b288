"""Checking a user's call of an operator, once for each distinct call."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import TensorType
from paramreg.ops import OPERATORS, Operator, lookup
from paramreg.ops.base import check_argument_names
from paramreg.passes.shapes import args_key

T = TypeVar("T")
_REMEMBERED = 1 << 12
_checked: dict[object, Operator] = {}


class Outcome(NamedTuple):
    """What came of a call that read only activations, and left it to the net to name new ones."""

    args: Mapping[str, Any]
    results: tuple[TensorType, ...]
    #: How many of them the caller got.
    returned: int


#: By operator, arguments and input types.
outcomes: dict[object, Outcome] = {}


def remember(table: dict[object, T], key: object, value: T) -> None:
    """Add to a table that must not grow without end."""
    if len(table) >= _REMEMBERED:
        table.clear()
    table[key] = value


def checked_call(kind: str, args: Mapping[str, Any], n_inputs: int, n_outputs: int) -> Operator:
    """The operator with these arguments. Its `args` are in their declared types, and shared."""
    definition = OPERATORS.get(kind) or lookup(kind)
    key: object = (definition, n_inputs, n_outputs)
    if args:
        args = {name: _frozen(value) for name, value in args.items() if value is not None}
        key = (key, args_key(args))
    try:
        operator = _checked.get(key)
    except TypeError:  # An argument is an array.
        operator = key = None
    if operator is None:
        check_argument_names(definition, args)
        try:
            if not n_outputs:
                n_outputs = definition(args, n_inputs, 1).default_outputs()
            operator = definition(args, n_inputs, n_outputs)
        except ParamregError as error:
            raise type(error)(f"{kind}: {str(error).rstrip('.')}.") from None
        if key is not None:
            remember(_checked, key, operator)
    return operator


def _frozen(value: Any) -> Any:
    """`value` in a form that the caller cannot change later."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return tuple(value) if isinstance(value, list) else value
