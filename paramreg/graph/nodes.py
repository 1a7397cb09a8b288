"""Operators and graphs."""

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paramreg.errors import Site

NO_ARGS: Mapping[str, Any] = {}


@dataclass(frozen=True)
class RawArgument:
    """A serialized `Argument` of a kind that no operator here reads, kept for re-saving."""

    data: bytes


class Op(NamedTuple):
    """One operator of a net.

    An argument is a number, a string, a tuple of those, an array of bulk values, a nested
    `Graph` or a `RawArgument`. Operators share their `args`, so nothing may change them.
    """

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    args: Mapping[str, Any] = NO_ARGS
    site: Site | None = None
    is_gradient: bool = False
    #: Caffe2's `device_option.random_seed`.
    seed: int | None = None
    #: The rest of the `OperatorDef`, serialized: name, engine, device, unknown fields.
    rest: bytes = b""
    #: The inputs as they were requested, if any was an alias. Untying follows these.
    via: tuple[str, ...] = ()

    def renamed(self, names: Mapping[str, str]) -> "Op":
        """The same operator on other blobs."""
        inputs = tuple(map(names.get, self.inputs, self.inputs))
        outputs = tuple(map(names.get, self.outputs, self.outputs))
        return op_of((self.type, inputs, outputs, *self[3:]))

    def __str__(self) -> str:
        inputs, outputs = (
            ", ".join(map(repr, names[:6])) + (", ..." if len(names) > 6 else "")
            for names in (self.inputs, self.outputs)
        )
        where = f" at {self.site}" if self.site else ""
        return f"{self.type}({inputs}) -> {outputs or 'nothing'}{where}"


#: An `Op` from a tuple of all its fields, in half the time, for code that makes one per operator.
op_of: Callable[[tuple[Any, ...]], Op] = functools.partial(tuple.__new__, Op)


@dataclass(frozen=True, eq=False)
class Graph:
    """A net: operators in the order in which they run."""

    name: str
    ops: tuple[Op, ...] = ()
    #: Caffe2's `external_input` and `external_output`.
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    args: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    #: The rest of the `NetDef`, serialized.
    rest: bytes = b""

    def holding(self, ops: tuple[Op, ...], inputs: tuple[str, ...] | None = None) -> "Graph":
        """The same net with other operators, and perhaps other inputs."""
        inputs = self.inputs if inputs is None else inputs
        return Graph(self.name, ops, inputs, self.outputs, self.args, self.seed, self.rest)


class GradientSlice(NamedTuple):
    """A sparse gradient: the blob `values` holds the rows that the blob `indices` names."""

    indices: str
    values: str


def fresh_name(base: str, *taken: Container[str]) -> str:
    """`base`, or the first of `base_2`, `base_3`, ... that none of `taken` holds."""
    name, number = base, 1
    while True:
        for names in taken:
            if name in names:
                break
        else:
            return name
        number += 1
        name = f"{base}_{number}"
