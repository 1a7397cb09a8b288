"""What the names in a model file refer to."""

from paramreg.errors import did_you_mean
from paramreg.formats.yaml import values
from paramreg.formats.yaml.nodes import Node
from paramreg.model import BlobReference, ModelHelper
from paramreg.registry.rules import current_scope


class Blobs:
    """Finds a name in the current scope, then in each enclosing one."""

    def __init__(self, model: ModelHelper) -> None:
        self._model = model
        #: Full names that stand for a blob of another name. None is a state with no value yet.
        self.labels: dict[str, BlobReference | None] = {}
        #: The results of the step before. The next step reads the first, unless it says otherwise.
        self.previous: tuple[BlobReference, ...] = ()
        #: For a result of a layer, a block or a group, the latest label that `out` gave it.
        self.out_names: dict[str, str] = {}
        #: What `unroll` gives besides its outputs.
        self.last_states: set[str] = set()

    def label(self, name: str, blob: BlobReference | None) -> None:
        """Let `name`, in the current scope, stand for `blob`."""
        self.labels[current_scope() + name] = blob

    def state(self, node: Node) -> BlobReference | None:
        """The blob that a node names, or None for a carried state that has no value yet."""
        name, net = values.text(node), self._model.net
        if name == "_":
            return self.last(node)
        scopes = [] if name.startswith("/") else current_scope().split("/")[:-1]
        for depth in range(len(scopes), -1, -1):
            full = "/".join([*scopes[:depth], name.removeprefix("/")])
            if full in self.labels:
                return self.labels[full]
            if full in net.computed_types() or full in self._model.registry:
                return BlobReference(full, net)
        hint = did_you_mean(
            name, [*self.labels, *net.computed_types(), *self._model.registry.names]
        )
        hint = hint or " Declare it under 'inputs', or name a result with 'out'."
        raise node.error(f"There is no blob {node}.{hint}")

    def one(self, node: Node) -> BlobReference:
        """The blob that a node names."""
        blob = self.state(node)
        if blob is None:
            raise node.error(f"{node} has no first value. Give it one: 'carry: {{name: blob}}'.")
        return blob

    def several(self, node: Node) -> tuple[BlobReference, ...]:
        """The blobs that a name or a list names."""
        return tuple(map(self.one, node.items()))

    def last(self, reader: Node) -> BlobReference:
        """The result of the step before `reader`."""
        if not self.previous:
            raise reader.error(f"{reader} has no step before it. Name its input with 'in'.")
        return self.previous[0]

    def set_outputs(self, node: Node) -> None:
        """Make the blobs that a name or a list names the model's outputs."""
        self._model.outputs = [self._as(values.text(item), self.one(item)) for item in node.items()]

    def set_default_outputs(self) -> None:
        """Name the unread results as `out` did, and leave out last states that it did not name."""
        unread = self._model.outputs
        outputs = [
            self._as(self.out_names.get(name, name), BlobReference(name, self._model.net))
            for name in unread
            if name in self.out_names or name not in self.last_states
        ]
        if outputs != unread:
            self._model.outputs = outputs

    def _as(self, label: str, blob: BlobReference) -> BlobReference:
        """`blob`, under the name `label` if that stands for it and no other blob has it."""
        net = self._model.net
        if self.labels.get(label) == blob and net.unused_name(label) == label:
            blob = net.Alias(blob, label)
        return blob
