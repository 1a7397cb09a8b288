"""Nets, as users build them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from paramreg.errors import ParamregError, ShapeError, call_site, did_you_mean
from paramreg.graph import UNKNOWN, DType, Graph, Op, TensorType
from paramreg.graph.collector import collector_paused
from paramreg.graph.nodes import op_of
from paramreg.graph.types import FLOAT32, as_dtype, as_shape, convert, shared_type
from paramreg.graph.versions import read_from_outside
from paramreg.model import manifest
from paramreg.model.blob import BlobReference, as_names, full_name, name_in, reference
from paramreg.model.calls import Outcome, checked_call, outcomes, remember
from paramreg.model.draft import Draft
from paramreg.ops import OPERATORS, lookup
from paramreg.ops.fills.given import given_ops
from paramreg.passes import partial
from paramreg.passes.shapes import args_key
from paramreg.proto import schema
from paramreg.proto.convert import graph_from_proto

Blobs = str | Iterable[str]
_LISTS = (list, tuple)


class Net:
    """A list of operators. CamelCase attributes add one: `net.FC([x, w, b], "y")`.

    Shapes and dtypes are checked as operators are added. A model's net knows all its blobs; a
    net on its own takes any blob that it has not seen as an input.
    """

    def __init__(self, name: str = "net") -> None:
        if not isinstance(name, str):
            raise ParamregError(f"A name is a string, not {name!r}.")
        #: Internal: what the library's other parts work on.
        self.draft = Draft(name, None)

    @property
    def name(self) -> str:
        """The net's name."""
        return self.draft.header.name

    @property
    def ops(self) -> tuple[Op, ...]:
        """The operators in order, each with its `type`, `inputs`, `outputs` and `args`."""
        return self.draft.graph().ops

    def __getstate__(self) -> dict[str, Any]:
        return {"draft": self.draft}

    def __repr__(self) -> str:
        return f"<Net {self.name!r} of {len(self.ops)} operators>"

    def __str__(self) -> str:
        return "\n".join([repr(self), *(f"  {op}" for op in self.ops)])

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if not kind[0].isupper():
            hint = "" if kind[0] == "_" else did_you_mean(kind, [*OPERATORS, *dir(self)])
            raise AttributeError(f"A net has no attribute {kind!r}.{hint}")
        lookup(kind)
        method = vars(self)[kind] = functools.partial(self.add, kind)
        return method

    def add(
        self,
        kind: str,
        inputs: Blobs = (),
        outputs: Blobs | int | None = None,
        /,
        *surplus: object,
        **args: Any,
    ) -> Any:
        """Add the operator `kind`. Returns one reference, or a tuple for several outputs.

        `outputs` holds names, or their number. Outputs that are only bookkeeping, such as the
        second one of Concat, are returned only if they are asked for.
        """
        if surplus:
            raise ParamregError(
                f"{kind} takes its inputs in one list, then its outputs, then keywords: "
                f"net.{kind}([a, b], 'y', key=value)."
            )
        if args:
            inputs, outputs = args.pop("inputs", inputs), args.pop("outputs", outputs)
        draft = self.draft
        types = draft.types
        asked, given = [], []
        for blob in inputs if isinstance(inputs, _LISTS) else (inputs,):
            is_own = type(blob) is BlobReference and blob.net is self
            asked.append(name := blob.asked if is_own else name_in(self, blob))
            given.append(types.get(name))
        key: object = (OPERATORS.get(kind), args_key(args) if args else (), *given)
        try:
            earlier = outcomes.get(key) if outputs is None else None
        except TypeError:  # An argument is a list or an array.
            earlier = key = None

        if earlier is None:
            op, count = self._checked(kind, asked, outputs, args)
            written: Sequence[str] = op.outputs
            is_local = asked and None not in given and not any(map(types.get, written))
            draft.append(op)
            if key and outputs is None and is_local:
                results = tuple(map(types.__getitem__, written))
                remember(outcomes, key, Outcome(op.args, results, count))
        else:  # A loop's calls differ only in their names, so they need no more checks.
            shared, results, count = earlier
            written = ()
            for result in results:
                types[name := draft.fresh(kind, len(written))] = result
                written += (name,)
            draft.added.add(kind, asked, written, shared, call_site())
        if count == 1:
            return reference(written[0], self)
        return tuple([reference(name, self) for name in written[:count]])

    def _checked(
        self, kind: str, asked: list[str], outputs: Blobs | int | None, args: Mapping[str, Any]
    ) -> tuple[Op, int]:
        """The operator of a call, on canonical names, and how many outputs the caller gets."""
        draft = self.draft
        types = draft.types
        sources = [name if name in types else draft.outside(name) for name in asked]
        if outputs is None or isinstance(outputs, int):
            operator = checked_call(kind, args, len(asked), outputs or 0)
            targets: list[Any] = [None] * operator.n_outputs
        else:
            names = map(full_name, outputs if isinstance(outputs, _LISTS) else (outputs,))
            targets = [name if name in types else draft.canonical(name) for name in names]
            operator = checked_call(kind, args, len(asked), len(targets))

        listed = targets if operator.is_complete else operator.complete_outputs(sources, targets)
        written = [name or draft.fresh(kind, position) for position, name in enumerate(listed)]
        via = () if sources == asked else tuple(asked)
        reads, writes, site = tuple(sources), tuple(written), call_site()
        op = op_of((kind, reads, writes, operator.args, site, False, None, b"", via))
        return op, len(targets)

    def input(self, name: str, shape: Any, dtype: Any = "float32") -> BlobReference:
        """Declare a blob that is fed. `None` is a free dimension, or in place of `shape` any."""
        name, draft = full_name(name), self.draft
        dims = None if shape is None else as_shape(shape, free=True)
        declared = shared_type(dims, None if dtype is None else as_dtype(dtype))
        earlier = draft.input_types.get(name)
        if earlier != declared:
            if draft.unused_name(name) != name:
                what = f"an input, {earlier}" if earlier else "a blob"
                raise ShapeError(f"Cannot declare the input {name!r}: it already is {what}.")
            draft.declare_input(name, declared)
        return reference(name, self)

    def constant(self, value: Any, dtype: DType | str | None = None) -> BlobReference:
        """A blob that holds `value`. Python numbers become float32 unless `dtype` is given."""
        if dtype is None and not hasattr(value, "dtype"):
            dtype = FLOAT32
        wanted = TensorType(None, None if dtype is None else as_dtype(dtype))
        array = convert(value, wanted, "a constant").copy()
        name, site = self.draft.fresh("Constant", 0), call_site()
        for op in given_ops(name, array, self.draft.fresh("Constant", 1)):
            self.draft.append(op._replace(site=site))
        return BlobReference(name, self)

    def clone_partial(
        self, name: str, inputs: Blobs | Mapping[str, str], outputs: Blobs
    ) -> tuple["Net", list[BlobReference]]:
        """A net of just the operators between `inputs` and `outputs`, and its outputs.

        `inputs` lists blobs, or maps them to the names that replace them. The clone's own blobs
        are prefixed with `name`, so running it changes nothing of this net.
        """
        draft, versions = self.draft, self.draft.versions()
        given = as_names(inputs)
        targets = as_names(inputs.values()) if isinstance(inputs, Mapping) else given
        sources, wanted = (
            [blob if blob in versions.final else draft.canonical(blob) for blob in names]
            for names in (given, as_names(outputs))
        )
        ops, results = partial.clone_partial(
            versions, name, dict(zip(sources, targets)), wanted, draft.registry or ()
        )
        clone = Net(name)
        part, stands_for = clone.draft, dict(zip(targets, sources))
        part.header = Graph(name, outputs=tuple(results), seed=draft.header.seed)
        for blob in read_from_outside(ops, results):
            if draft.holds_parameter(blob):
                part.requested[blob] = None
            else:
                source = stands_for.get(blob, blob)
                part.declare_input(blob, draft.input_types.get(source) or draft.type_of(source))
        part.registry = draft.registry if part.requested else None
        part.extend(ops)
        return clone, [BlobReference(result, clone) for result in results]

    def to_proto(self) -> Any:
        """The net as a Caffe2 `NetDef`. Its parameters' tags and ties travel in an argument."""
        with collector_paused():
            return self.draft.to_proto()

    @staticmethod
    def from_proto(proto: Any) -> "Net":
        """The net of a `NetDef`, ours or real Caffe2's, or of its bytes.

        It belongs to no registry: a workspace runs it on the parameters that it names.
        """
        graph = graph_from_proto(schema.as_net_def(proto))
        described = manifest.read(graph)
        known = {} if described is None else manifest.types(described)
        net = Net(graph.name)
        net.draft.header = replace(graph, ops=())
        for name in (*graph.inputs, *read_from_outside(graph.ops)):
            net.draft.declare_input(name, known.get(name, UNKNOWN))
        net.draft.extend(graph.ops)
        return net


def net_of(draft: Draft) -> Net:
    """The net around a draft."""
    net = Net.__new__(Net)
    net.draft = draft
    return net
