"""A net as data flow: nodes on numbered values, which passes may drop, add and reorder."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from paramreg.arrays import count
from paramreg.graph import Op, TensorType, Versions
from paramreg.graph.streams import STREAM_ARGUMENT
from paramreg.ops import OPERATORS, Operator
from paramreg.ops.control.subnets import has_effects
from paramreg.passes.shapes import infer_op


class Node(NamedTuple):
    """An operator on values. The blob names in `op` serve only messages."""

    op: Op
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    #: The place of `op` in the net, which keys its random numbers.
    origin: int
    #: If it stands for a run of nodes, those.
    parts: tuple["Node", ...] = ()

    @property
    def definition(self) -> type[Operator]:
        """The operator's class."""
        return OPERATORS[self.op.type]

    @property
    def is_random(self) -> bool:
        """Whether it draws from the run's random state."""
        args = self.op.args
        return self.definition.is_random and not args.get("is_test") and STREAM_ARGUMENT not in args

    @property
    def is_gradient(self) -> bool:
        """Whether it is part of a backward pass. Old files do not flag such operators."""
        return self.op.is_gradient or self.op.type.endswith("Gradient")


@dataclass
class Flow:
    """What one run has to compute."""

    nodes: list[Node]
    #: The values that come from outside, and those that the caller wants, by name.
    inputs: dict[str, int]
    results: dict[str, int]
    #: The values that are writes to persistent blobs, with their names.
    stores: dict[int, str]
    value_count: int
    #: Per value, as far as it is known; empty until `typed` is called.
    types: list[TensorType] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    #: Whether its products are left to BLAS, even with the `fast` extra, and if tapes would pay.
    suits_blas: bool = False
    suits_tapes: bool = False

    @classmethod
    def of(cls, versions: Versions, keep: Iterable[str], persistent: Container[str]) -> "Flow":
        """The nodes that the blobs `keep`, the writes to `persistent` and all effects need."""
        rows = zip(versions.ops, versions.reads, versions.writes)
        flow = cls(
            [Node(*row, origin) for origin, row in enumerate(rows)],
            dict(versions.external),
            {name: versions.final[name] for name in keep},
            {
                value: name
                for value, name in enumerate(versions.names)
                if name in persistent and versions.producers[value] >= 0
            },
            len(versions.names),
        )
        flow.prune()
        return flow

    def roots(self) -> set[int]:
        """The values that matter beyond the run."""
        return {*self.results.values(), *self.stores}

    def prune(self) -> None:
        """Drop the nodes and inputs that nothing needs."""
        needed, kept = self.roots(), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.writes) or has_effects(node.op):
                needed.update(node.reads)
                kept.append(node)
        self.nodes = kept[::-1]
        self.inputs = {name: value for name, value in self.inputs.items() if value in needed}

    def infer(
        self, inputs: Mapping[str, TensorType], earlier: Sequence[TensorType] = ()
    ) -> list[TensorType]:
        """The type of every value, given those of the inputs. Raises what does not fit.

        An `earlier` result spares the nodes whose inputs are as they were then.
        """
        types = list(earlier) or [TensorType(None, None)] * self.value_count
        changed = {v for name, v in self.inputs.items() if types[v] != inputs[name]}
        for name, value in self.inputs.items():
            types[value] = inputs[name]
        for op, reads, writes, _, _ in self.nodes:
            if earlier and changed.isdisjoint(reads):
                continue
            for value, kind in zip(writes, infer_op(op, tuple([types[read] for read in reads]))):
                old, types[value] = types[value], kind
                if kind.shape != old.shape or kind.dtype is not old.dtype:
                    changed.add(value)
        return types

    def emit(self, op: Op, reads: Sequence[int], origin: int) -> Node:
        """A node that writes new values. The caller gives it its place."""
        writes = range(self.value_count, self.value_count + len(op.outputs))
        self.value_count = writes.stop
        self.types.extend(infer_op(op, tuple([self.types[read] for read in reads])))
        self.sizes.extend(map(_size, self.types[writes.start :]))
        if op.type == "Concat":  # Its own size does not follow from the rounded ones.
            self.sizes[writes.start] = sum(map(self.size, reads))
        return Node(op, tuple(reads), tuple(writes), origin)

    def typed(self, types: list[TensorType]) -> "Flow":
        """A copy for passes to change, with the types that `infer` gave."""
        sizes = list(map(_size, types))
        return replace(self, nodes=list(self.nodes), types=list(types), sizes=sizes)

    def size(self, value: int) -> int:
        """A value's elements, rounded up to a power of two, or 0 if they are unknown.

        Passes choose by these alone, so runs with equal `sizes` can share one plan, and none
        rounds differently for what ran before it.
        """
        return self.sizes[value]

    def readers(self) -> dict[int, list[int]]:
        """Per value, the places of the nodes that read it, once for each read."""
        readers: dict[int, list[int]] = {}
        for place, node in enumerate(self.nodes):
            for value in node.reads:
                readers.setdefault(value, []).append(place)
        return readers

    def producers(self) -> dict[int, int]:
        """Per value that a node writes, that node's place."""
        return {value: place for place, node in enumerate(self.nodes) for value in node.writes}


def _size(kind: TensorType) -> int:
    size = kind.shape is not None and count(kind.shape)
    return 1 << (size - 1).bit_length() if size else 0


def in_place(node: Node, stores: Collection[int]) -> bool:
    """Whether the node changes a persistent blob's buffer."""
    pairs = node.definition.updates
    return any(target < len(node.writes) and node.writes[target] in stores for _, target in pairs)
