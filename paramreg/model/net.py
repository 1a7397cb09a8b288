"""Nets, as users build them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, as_dtype, as_shape, convert
from paramreg.collector import collector_paused
from paramreg.errors import ParamregError, ShapeError, call_site, warn
from paramreg.graph import UNKNOWN, DType, Graph, Op, TensorType, Versions
from paramreg.graph.versions import read_from_outside
from paramreg.model import branches, manifest
from paramreg.model.blob import BlobReference, as_names, full_name, name_in
from paramreg.model.builder import NetBuilder
from paramreg.model.operators import Operators
from paramreg.ops import Operator, lookup
from paramreg.ops.base import check_argument_names
from paramreg.ops.control.captures import with_captures
from paramreg.ops.fills.given import given_ops
from paramreg.passes import partial
from paramreg.proto import schema
from paramreg.proto.convert import graph_from_proto, graph_to_proto

Blobs = str | Iterable[str]


class Net(Operators):
    """A list of operators. CamelCase attributes add one: `net.FC([x, w, b], "y")`.

    Shapes and dtypes are checked as operators are added. A model's net knows all its blobs; a
    net on its own takes any blob that it has not seen as an input.
    """

    def __init__(self, name: str = "net") -> None:
        if not isinstance(name, str):
            raise ParamregError(f"A name is a string, not {name!r}.")
        #: Internal: what the net holds while it is built.
        self.builder = NetBuilder(name, None)

    @property
    def name(self) -> str:
        """The net's name."""
        return self.builder.header.name

    @property
    def ops(self) -> tuple[Op, ...]:
        """The operators in order, each with its `type`, `inputs`, `outputs` and `args`."""
        return self.builder.graph().ops

    @property
    def input_types(self) -> Mapping[str, TensorType]:
        """Internal: the blobs that are fed."""
        return self.builder.input_types

    def stored_types(self) -> dict[str, TensorType]:
        """Internal: the registered blobs that it uses, by their canonical names."""
        return self.builder.stored_types()

    def computed_types(self) -> Mapping[str, TensorType]:
        """Internal: the inputs, and each activation as it is at the end."""
        return self.builder.types

    def type_of(self, blob: str) -> TensorType:
        """Internal: the shape and dtype of any blob that it knows."""
        return self.builder.type_of(blob)

    def graph(self) -> Graph:
        """Internal: the net as it runs, with views and reparameterizations spelled out."""
        return self.builder.graph()

    def plain_graph(self) -> Graph:
        """Internal: the net as files hold it, with one definition for each derived tie."""
        return self.builder.exported()[0]

    def versions(self) -> Versions:
        """Internal: which write each read of `graph()` sees."""
        return self.builder.versions()

    def unused_name(self, base: str) -> str:
        """Internal: `base`, numbered if the net or its registry already has such a blob."""
        return self.builder.unused_name(base)

    def op_count(self) -> int:
        """Internal: how many operators were added."""
        return len(self.builder.ops)

    def __getstate__(self) -> dict[str, Any]:
        return {"builder": self.builder}

    def __repr__(self) -> str:
        return f"<Net {self.name!r} of {len(self.ops)} operators>"

    def __str__(self) -> str:
        return "\n".join([repr(self), *(f"  {op}" for op in self.ops)])

    def add(
        self,
        kind: str | type[Operator],
        inputs: Blobs = (),
        outputs: Blobs | int | None = None,
        /,
        *surplus: object,
        **args: Any,
    ) -> Any:
        """Add the operator `kind`. Returns one reference, or a tuple for several outputs.

        `outputs` holds names, or their number. Outputs that are only bookkeeping, such as the
        second one of Concat, are returned only if they are asked for. An operator of your own
        may be given as its class, which a type checker knows.
        """
        kind = kind if isinstance(kind, str) else kind.__name__
        if surplus:
            raise ParamregError(
                f"{kind} takes its inputs in one list, then its outputs, then keywords: "
                f"net.{kind}([a, b], 'y', key=value)."
            )
        inputs, outputs = args.pop("inputs", inputs), args.pop("outputs", outputs)
        builder = self.builder
        types = builder.types
        asked = tuple([name_in(self, blob) for blob in _listed(inputs)])
        sources = tuple([name if name in types else builder.outside(name) for name in asked])
        targets: list[Any]
        if outputs is None or isinstance(outputs, int):
            operator = _checked(kind, args, len(asked), outputs or 0)
            targets = [None] * operator.n_outputs
        else:
            names = map(full_name, _listed(outputs))
            targets = [name if name in types else builder.meaning(name) for name in names]
            operator = _checked(kind, args, len(asked), len(targets))
            if isinstance(inputs, str) and isinstance(outputs, BlobReference):
                self._warn_of_lost_list(operator, sources[0], targets[0])

        listed = operator.complete_outputs(sources, targets)
        written = tuple([name or builder.fresh(kind, place) for place, name in enumerate(listed)])
        via = () if sources == asked else asked
        builder.append(Op(kind, sources, written, operator.args, call_site(), via=via))
        if len(targets) == 1:
            return BlobReference(written[0], self)
        return tuple([BlobReference(name, self) for name in written[: len(targets)]])

    def _warn_of_lost_list(self, operator: Operator, source: str, target: str) -> None:
        slots = operator.signature()[0]
        exists = target in self.builder.types or self.builder.holds_parameter(target)
        if exists and source != target and slots and slots[0].mark in ("+", "*"):
            kind = type(operator).__name__
            warn(
                f"{kind}({source}, {target}) has one input, and overwrites {target!r} with the "
                f"result. For two inputs, write {kind}([{source}, {target}]); to overwrite, "
                f"{kind}([{source}], [{target}])."
            )

    def input(self, name: str, shape: Any, dtype: Any = "float32") -> BlobReference:
        """Declare a blob that is fed. `None` is a free dimension, or in place of `shape` any."""
        name, builder = full_name(name), self.builder
        dims = None if shape is None else as_shape(shape, free=True)
        declared = TensorType(dims, None if dtype is None else as_dtype(dtype))
        earlier = builder.input_types.get(name)
        if earlier != declared:
            if builder.unused_name(name) != name:
                what = f"an input, {earlier}" if earlier else "a blob"
                raise ShapeError(f"Cannot declare the input {name!r}: it already is {what}.")
            builder.declare_input(name, declared)
        return BlobReference(name, self)

    def constant(self, value: Any, dtype: DType | str | None = None) -> BlobReference:
        """A blob that holds `value`. Python numbers become float32 unless `dtype` is given."""
        if dtype is None and not hasattr(value, "dtype"):
            dtype = FLOAT32
        wanted = TensorType(None, None if dtype is None else as_dtype(dtype))
        array = convert(value, wanted, "a constant").copy()
        name, site = self.builder.fresh("Constant", 0), call_site()
        for op in given_ops(name, array, self.builder.fresh("Constant", 1)):
            self.builder.append(op._replace(site=site))
        return BlobReference(name, self)

    def cond(self, flag: str, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """What `then` builds if the bool `flag` is true when the net runs, else `otherwise`.

        Both functions are called once, now. They return a blob, or a tuple of blobs, alike in
        dtype and shape. Their other blobs exist only inside their branch.
        """
        return branches.cond(self, flag, then, otherwise)

    def clone_partial(
        self, name: str, inputs: Blobs | Mapping[str, str], outputs: Blobs
    ) -> tuple["Net", list[BlobReference]]:
        """A net of just the operators between `inputs` and `outputs`, and its outputs.

        `inputs` lists blobs, or maps them to the names that replace them. The clone's own blobs
        are prefixed with `name`, so running it changes nothing of this net.
        """
        builder, versions = self.builder, self.builder.versions(lowered=False)
        given = as_names(inputs)
        targets = as_names(inputs.values()) if isinstance(inputs, Mapping) else given
        sources, wanted = (
            [blob if blob in versions.final else builder.meaning(blob) for blob in names]
            for names in (given, as_names(outputs))
        )
        ops, results = partial.clone_partial(
            versions, name, dict(zip(sources, targets)), wanted, builder.registry or ()
        )
        outside = read_from_outside(ops, results)
        part = NetBuilder(
            name, builder.registry if any(map(builder.holds_parameter, outside)) else None
        )
        clone, stands_for = net_of(part), dict(zip(targets, sources))
        part.header = Graph(name, outputs=tuple(results), seed=builder.header.seed)
        for blob in outside:
            if builder.holds_parameter(blob):
                part.requested[blob] = None
            else:
                source = stands_for.get(blob, blob)
                part.declare_input(blob, builder.input_types.get(source) or builder.type_of(source))
        part.extend(ops)
        return clone, [BlobReference(result, clone) for result in results]

    def to_proto(self) -> Any:
        """The net as a Caffe2 `NetDef`. Its parameters' tags and ties travel in an argument."""
        with collector_paused():
            return graph_to_proto(manifest.attached(*self.builder.exported()))

    @staticmethod
    def from_proto(proto: Any) -> "Net":
        """The net of a `NetDef`, ours or real Caffe2's, or of its bytes.

        It belongs to no registry: a workspace runs it on the parameters that it names.
        """
        graph = graph_from_proto(schema.as_net_def(proto))
        described = manifest.read(graph)
        known = {} if described is None else manifest.types(described)
        net = Net(graph.name)
        net.builder.header = replace(graph, ops=())
        ops = with_captures(graph.ops, graph.inputs)
        for name in (*graph.inputs, *read_from_outside(ops)):
            net.builder.declare_input(name, known.get(name, UNKNOWN))
        net.builder.extend(ops)
        return net


def _listed(blobs: Any) -> Sequence[Any]:
    return blobs if isinstance(blobs, list | tuple) else (blobs,)


def _checked(kind: str, args: Mapping[str, Any], n_inputs: int, n_outputs: int) -> Operator:
    """The operator with these arguments, copied so that the caller cannot change them later."""
    definition = lookup(kind)
    if args:
        args = {name: _frozen(value) for name, value in args.items() if value is not None}
        check_argument_names(definition, args)
    try:
        operator = definition(args, n_inputs, n_outputs or 1)
        if not n_outputs and (usual := operator.default_outputs()) != 1:
            operator = definition(args, n_inputs, usual)
    except ParamregError as error:
        raise type(error)(f"{kind}: {str(error).rstrip('.')}.") from None
    return operator


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    return tuple(value) if isinstance(value, list) else value


def net_of(builder: NetBuilder) -> Net:
    """The net around a builder."""
    net = Net.__new__(Net)
    net.builder = builder
    return net
