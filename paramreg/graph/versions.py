"""Blob versions: which write each read sees, in nets that reuse names."""

from collections.abc import Container, Iterable, Iterator, Sequence

from paramreg.graph.nodes import Op


class Versions:
    """Numbers every value of a list of operators.

    A value is one write of a name, or what the name held before the first operator.
    """

    def __init__(self, ops: Iterable[Op]) -> None:
        self.ops: Sequence[Op] = tuple(ops)
        #: Per value: its blob's name, and the index of its operator (-1 if it comes from outside).
        self.names: list[str] = []
        self.producers: list[int] = []
        #: Per operator: the values that it reads and writes.
        self.reads: list[tuple[int, ...]] = []
        self.writes: list[tuple[int, ...]] = []
        #: Per name: the value that comes from outside, if one is read, and the last value.
        self.external: dict[str, int] = {}
        self.final: dict[str, int] = {}

        names, producers, final = self.names, self.producers, self.final
        for index, op in enumerate(self.ops):
            reads = []
            for name in op.inputs:
                if name not in final:
                    final[name] = self.external[name] = len(names)
                    names.append(name)
                    producers.append(-1)
                reads.append(final[name])
            self.reads.append(tuple(reads))
            first = len(names)
            for name in op.outputs:
                final[name] = len(names)
                names.append(name)
                producers.append(index)
            self.writes.append(tuple(range(first, len(names))))

    def is_written(self, name: str) -> bool:
        """Whether some operator writes the blob."""
        return self.final.get(name) != self.external.get(name)

    def ancestors(self, values: Iterable[int], given: Container[int] = ()) -> list[int]:
        """In order, the operators that `values` need, looking no further back than `given`."""
        found: set[int] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            index = self.producers[value]
            if index >= 0 and index not in found and value not in given:
                found.add(index)
                pending.extend(self.reads[index])
        return sorted(found)


def read_from_outside(ops: Iterable[Op], outputs: Iterable[str] = ()) -> dict[str, None]:
    """In order, the blobs that `ops` read before they write them, or `outputs` that none writes."""
    read: dict[str, None] = {}
    written: set[str] = set()
    for op in ops:
        for name in op.inputs:
            if name not in written:
                read[name] = None
        written.update(op.outputs)
    return read | dict.fromkeys(name for name in outputs if name not in written)


def written_by(ops: Iterable[Op]) -> Iterator[str]:
    """The outputs of each operator in turn."""
    return (name for op in ops for name in op.outputs)
