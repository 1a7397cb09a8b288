"""Operators and graphs."""

from collections.abc import Mapping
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
    #: Whether it reads a reparameterized weight as it is stored, being part of what its uses read.
    reads_stored: bool = False

    def renamed(self, names: Mapping[str, str]) -> "Op":
        """The same operator on other blobs."""
        inputs = tuple(map(names.get, self.inputs, self.inputs))
        outputs = tuple(map(names.get, self.outputs, self.outputs))
        return Op(self.type, inputs, outputs, *self[3:])

    def __str__(self) -> str:
        inputs, outputs = (
            ", ".join(map(repr, names[:6])) + (", ..." if len(names) > 6 else "")
            for names in (self.inputs, self.outputs)
        )
        where = f" at {self.site}" if self.site else ""
        return f"{self.type}({inputs}) -> {outputs or 'nothing'}{where}"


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
