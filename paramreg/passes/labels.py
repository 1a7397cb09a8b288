"""Names that tell the versions of a blob apart, for the gradient pass."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from paramreg.graph import Op, TensorType, Versions, fresh_name
from paramreg.passes.shapes import infer_values


class Labels:
    """A blob's last value keeps its name. The others get new ones, and all join `taken`."""

    def __init__(self, ops: Sequence[Op], taken: set[str]) -> None:
        self.ops = ops
        self._versions = versions = Versions(ops)
        taken.update(versions.final)
        #: Per value.
        self.all = labels = list(versions.names)
        for value, name in enumerate(labels):
            if versions.final[name] != value:
                labels[value] = fresh_name(f"{name}_autosplit_v{value}", taken)
                taken.add(labels[value])
        #: Per operator, the labels of its inputs, and those of its outputs.
        self.inputs = [tuple(map(labels.__getitem__, reads)) for reads in versions.reads]
        self.outputs = [tuple(map(labels.__getitem__, writes)) for writes in versions.writes]

    def of(self, names: Collection[str]) -> dict[str, str]:
        """The label of each blob, with its name: of the value from outside, else of its last."""
        external, final = self._versions.external, self._versions.final
        return {self.all[external.get(n, final[n])] if n in final else n: n for n in names}

    def of_all(self) -> dict[str, str]:
        """`of` every blob, as in Caffe2, which names the gradient of a blob's first version."""
        first = dict(zip(reversed(self._versions.names), reversed(self.all)))
        return {first[name]: name for name in self._versions.final}

    def types(self, external: Mapping[str, TensorType]) -> Iterable[tuple[str, TensorType]]:
        """Each label with its type, given those of the blobs that come from outside."""
        return zip(self.all, infer_values(self._versions, external))

    def keeping(self, read: Iterable[str]) -> Sequence[Op]:
        """The operators, copying aside each value of `read` that one of them overwrites."""
        versions = self._versions
        stale = set(self.all).difference(versions.final).intersection(read)
        if not stale:
            return self.ops
        current = {name: self.all[value] for name, value in versions.external.items()}
        forward = []
        for op, writes in zip(self.ops, versions.writes):
            for name, value in zip(op.outputs, writes):
                if current.get(name) in stale:
                    forward.append(Op("Copy", (name,), (current[name],), site=op.site))
                current[name] = self.all[value]
            forward.append(op)
        return forward
