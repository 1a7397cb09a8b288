"""Caffe2's `Net`: adding operators, naming blobs, copies, gradients and settings."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.caffe2.errors import Caffe2AssertionError, Caffe2KeyError, Caffe2ValueError, require
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python._absent import absent
from paramreg.caffe2.python._backward import backward_pass, gradient_map
from paramreg.caffe2.python._blobs import (
    BlobReference,
    GradientSlice,
    ScopedName,
    blob_name,
    scoped_names,
)
from paramreg.caffe2.python._body import Body
from paramreg.caffe2.python._operators import argument_value, require_in_scope, settings_of
from paramreg.collector import collector_paused
from paramreg.errors import UnknownNameError, call_site, did_you_mean
from paramreg.graph import Graph, Op, TensorType, Versions
from paramreg.graph.streams import stream_key
from paramreg.graph.versions import read_from_outside
from paramreg.ops import OPERATORS, lookup
from paramreg.ops.control.captures import renamed, with_captures, without_captures
from paramreg.ops.control.python import register_functions
from paramreg.passes.partial import clone_partial
from paramreg.proto import convert, schema

_CONSTANTS = {
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
    "bool": "GivenTensorBoolFill",
}
#: Each net name in use, with the last suffix that it was given.
_suffixes: dict[str, int] = {}
_naming = threading.Lock()


def _unique_name(base: str) -> str:
    with _naming:
        name = base
        while name in _suffixes:
            _suffixes[base] += 1
            name = f"{base}_{_suffixes[base]}"
        _suffixes[name] = 0
    return name


def as_graph(net: Any) -> Graph:
    """The graph of a `Net`, a model, a `NetDef` or its bytes."""
    if isinstance(net, Graph):
        return net
    if isinstance(net, Net):
        return net.graph()
    if isinstance(getattr(net, "net", None), Net):
        return as_graph(net.net)
    return convert.graph_from_proto(
        schema.as_net_def(net.Proto() if hasattr(net, "Proto") else net)
    )


class Net:
    """A list of operators. `net.Relu(inputs, outputs, **arguments)` adds one."""

    input_record = set_input_record = absent("Net.input_record", "schema")
    output_record = set_output_record = absent("Net.output_record", "schema")

    def __init__(self, name_or_proto: Any, inplace: bool = False) -> None:
        source = name_or_proto
        if inplace and not isinstance(source, str):
            source.name = _unique_name(source.name)
            self._body = Body(Graph(""), source)
        else:
            graph = Graph(source) if isinstance(source, str) else as_graph(source)
            self._body = Body(replace(graph, name=_unique_name(graph.name)))
        self._attributes: dict[str, list[Any]] = {}
        self._reserved: set[str] = set()
        self._last_suffix: dict[str, int] = {}

    def Name(self) -> str:
        """The net's name, which no other net has."""
        return self._body.name

    __str__ = Name

    def Proto(self) -> Any:
        """The `NetDef`. From now on it is the net, so edits to it count."""
        return self._body.to_proto()

    def all_or_nothing(self) -> AbstractContextManager[None]:
        """A block whose operators are taken out of the net again if it fails."""
        return self._body.all_or_nothing()

    _net = property(Proto)

    def graph(self) -> Graph:
        """The net as it is now, for reading."""
        return self._body.graph()

    def made_by(self, blob: str) -> list[Op]:
        """The operators that make a blob from nothing, if any do."""
        return self._body.made_by(blob)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(f"A Net has no attribute {op_type!r}.")
        if op_type not in OPERATORS:
            require_in_scope(op_type)
            lookup(op_type)
        add = vars(self)[op_type] = functools.partial(self._CreateAndAddToSelf, op_type)
        return add

    def _CreateAndAddToSelf(
        self, op_type: str, /, inputs: Any, outputs: Any = None, **kwargs: Any
    ) -> Any:
        """Add an operator. `outputs` is their names, their number, or None for one."""
        if outputs is None:
            outputs = self.NextName(op_type)
        elif type(outputs) is int:
            outputs = [self.NextName(op_type, place) for place in range(outputs)]
        names = scoped_names(outputs)
        args, seed, rest = settings_of(kwargs)
        self._body.add(
            Op(op_type, scoped_names(inputs), names, args, call_site(), False, seed, rest)
        )
        if len(names) == 1:
            return BlobReference(names[0], self)
        return tuple([BlobReference(name, self) for name in names]) or None

    def extend_ops(self, new_ops: Iterable[Any]) -> None:
        """Append operators, each an `OperatorDef` or an `Op`."""
        self._body.extend([o if isinstance(o, Op) else convert.op_from_proto(o) for o in new_ops])

    _ExtendOps = extend_ops

    def replace_ops(self, new_ops: Iterable[Op]) -> None:
        """Put other operators in the place of all."""
        self._body.replace_ops(list(new_ops))

    def insert_op_at_idx(self, op: Any, op_idx: int) -> None:
        """Insert an `OperatorDef`, and declare its blobs as external."""
        self._body.insert(op_idx, convert.op_from_proto(op))
        self._body.inputs.extend(op.input)
        self._body.outputs.extend(op.output)

    def Const(self, array: Any, blob_out: Any = None, dtype: Any = None) -> Any:
        """A blob with the given value. Floats become float32."""
        outputs = blob_out or 1
        if isinstance(array, bool):
            return self.ConstantFill([], outputs, dtype=caffe2_pb2.TensorProto.BOOL, value=array)
        value = np.array(array, dtype)
        kind = _CONSTANTS.get(value.dtype.name, "GivenTensorFill")
        if value.dtype.kind in "USO":
            kind = "GivenTensorStringFill"
        elif kind == "GivenTensorFill":
            value = value.astype(np.float32)
        return self._CreateAndAddToSelf(kind, [], outputs, shape=value.shape, values=value)

    def Python(
        self,
        f: Any,
        grad_f: Any = None,
        python_func_type: str | None = None,
        pass_workspace: bool = False,
        grad_output_indices: Sequence[int] | None = None,
        grad_input_indices: Sequence[int] | None = None,
    ) -> Callable[..., Any]:
        """What adds an operator that calls `f(inputs, outputs)`, with `grad_f` as its gradient.

        `grad_f` gets the inputs, the outputs and the gradients of those at `grad_output_indices`,
        and fills in the gradients of the inputs at `grad_input_indices`; by default, of all.
        """
        return functools.partial(
            self._CreateAndAddToSelf,
            "Python",
            token=register_functions(f, grad_f, pass_workspace),
            grad_output_indices=grad_output_indices,
            grad_input_indices=grad_input_indices,
        )

    # Blobs and their names.

    def BlobIsDefined(self, blob: object) -> bool:
        """Whether the blob is an external input or an operator's output."""
        return blob_name(blob) in self._body.defined()

    def UsesBlob(self, blob: object) -> bool:
        """Whether the blob is an external input or an operator's input."""
        name = blob_name(blob)
        return name in self._body.inputs or any(name in op.inputs for op in self.graph().ops)

    def UsedBlobNames(self) -> set[str]:
        """Every blob that the net mentions."""
        used = {name for op in self.graph().ops for name in op.inputs + op.outputs}
        return {*used, *self._body.inputs, *self._body.outputs}

    def GetBlobRef(self, blob_name: object) -> BlobReference:
        """A reference to a blob that the net defines."""
        if not self.BlobIsDefined(blob_name):
            hint = did_you_mean(str(blob_name), sorted(self._body.defined()))
            raise Caffe2KeyError(f"The net {self} has no blob {str(blob_name)!r}.{hint}")
        return BlobReference(blob_name, self)

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        """A name that no blob has in the current name scope, without that scope."""
        defined = self._body.defined()
        if not prefix:
            base = f"{self}_blob_"
            number = self._last_suffix.get(base, -1) + 1
            number = next(
                n for n in itertools.count(number) if ScopedName(f"{base}{n}") not in defined
            )
            self._last_suffix[base] = number
            return f"{base}{number}"
        base, tail = f"{self}/{prefix}", "" if output_id is None else f":{output_id}"
        name = base + tail
        first = ScopedName(name)
        if first in defined:
            number = self._last_suffix.get(first, 2)
            while ScopedName(name := f"{base}_{number}{tail}") in defined:
                number += 1
            self._last_suffix[first] = number
        return name

    def NextBlob(self, prefix: object = "unnamed") -> BlobReference:
        """A reference that no blob has and no earlier call gave. It takes no name scope."""
        name = base = blob_name(prefix)
        numbers, defined = itertools.count(), self._body.defined()
        while name in self._reserved or name in defined:
            name = f"{base}_auto_{next(numbers)}"
        self._reserved.add(name)
        return BlobReference(name)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        """`NextBlob` inside the current name scope."""
        return self.NextBlob(ScopedName(prefix))

    # External inputs and outputs.

    def AddExternalInput(self, *inputs: object) -> Any:
        """Declare inputs by their full names. Gives one reference, or a list of several."""
        names, body = list(map(blob_name, inputs)), self._body
        require(names, "AddExternalInput needs at least one blob.")
        defined = body.defined()
        for name in names:
            if name in defined and name in body.inputs:
                raise Caffe2AssertionError(f"The net {self} already has the input {name!r}.")
        body.inputs.extend(names)
        defined.update(names)
        references = [BlobReference(name, self) for name in names]
        return references[0] if len(references) == 1 else references

    def AddExternalOutput(self, *outputs: object) -> None:
        """Declare outputs by their full names."""
        for blob in outputs:
            require(self.BlobIsDefined(blob), f"The net {self} has no blob {str(blob)!r}.")
        self._body.outputs.extend(list(map(blob_name, outputs)))

    AddExternalInputs, AddExternalOutputs = AddExternalInput, AddExternalOutput

    def AddScopedExternalInputs(self, *inputs: str) -> Any:
        """Declare inputs inside the current name scope."""
        return self.AddExternalInput(*map(ScopedName, inputs))

    def AddScopedExternalOutputs(self, *outputs: str) -> None:
        """Declare outputs inside the current name scope."""
        self.AddExternalOutput(*map(ScopedName, outputs))

    @property
    def external_inputs(self) -> list[BlobReference]:
        """The declared inputs."""
        return [BlobReference(name, self) for name in self._body.inputs]

    @property
    def external_outputs(self) -> list[BlobReference]:
        """The declared outputs."""
        return [BlobReference(name, self) for name in self._body.outputs]

    def is_external_input(self, blob: object) -> bool:
        """Whether the blob is a declared input."""
        return blob_name(blob) in self._body.inputs

    # Nets from nets.

    def AppendNet(self, net: "Net", device_option: Any = None) -> "Net":
        """Append another net's operators, inputs and outputs."""
        other, body = as_graph(net), self._body
        ops, defined = other.ops, body.defined()
        if device_option is not None:
            ops = tuple(
                _edited(op, lambda m: m.device_option.CopyFrom(device_option)) for op in ops
            )
        body.inputs.extend([name for name in dict.fromkeys(other.inputs) if name not in defined])
        body.outputs.extend([name for name in other.outputs if name not in body.outputs])
        body.extend(ops)
        return self

    def Clone(
        self,
        name: str,
        blob_remap: Mapping[Any, Any] | None = None,
        op_id_mask: Iterable[int] | None = None,
        remap_funcs: Mapping[str, Callable[..., None]] | None = None,
        keep_schema: bool = True,
        update_external_list: bool = False,
    ) -> "Net":
        """A copy with renamed blobs, and only the operators at the places `op_id_mask`."""
        graph = self.graph()
        names = {blob_name(old): blob_name(new) for old, new in (blob_remap or {}).items()}
        chosen = graph.ops if op_id_mask is None else [graph.ops[place] for place in op_id_mask]
        ops = _remapped([renamed(op, names) for op in chosen], remap_funcs, name, names)
        inputs, outputs = ([names.get(b, b) for b in bs] for bs in (graph.inputs, graph.outputs))
        if update_external_list:
            versions = Versions(ops)
            inputs = list(versions.external)
            read = {blob for op in ops for blob in op.inputs}
            written = dict.fromkeys(blob for op in ops for blob in op.outputs)
            outputs = [blob for blob in written if blob in outputs or blob not in read]
        return Net(replace(graph, name=name, ops=ops, inputs=tuple(inputs), outputs=tuple(outputs)))

    def ClonePartial(
        self,
        name: str,
        inputs: Any,
        outputs: Iterable[object],
        remap_funcs: Mapping[str, Callable[..., None]] | None = None,
    ) -> tuple["Net", list[BlobReference]]:
        """The part between `inputs` and `outputs`, writing blobs under `name`, and its outputs.

        `inputs` lists blobs, or pairs them with the blobs that replace them.
        """
        versions, graph, given, used = self._body.versions(), self.graph(), {}, {}
        for pair in inputs.items() if hasattr(inputs, "items") else inputs:
            old, new = map(blob_name, pair if isinstance(pair, tuple) else (pair, pair))
            given[old] = new
            if old in versions.final or not self.BlobIsDefined(old):
                used[old] = new
        try:
            part, results = clone_partial(versions, name, used, list(map(blob_name, outputs)))
        except UnknownNameError as error:
            raise Caffe2AssertionError(str(error)) from None
        ops = _remapped(without_captures(part, results), remap_funcs, name, given)
        needs = tuple(dict.fromkeys([*given.values(), *read_from_outside(with_captures(ops))]))
        net = Net(replace(graph, name=name, ops=ops, inputs=needs, outputs=tuple(results)))
        return net, net.external_outputs

    # Gradients.

    def AddGradientOperators(
        self, ys: Any, skip: int = 0, *, types: Mapping[str, TensorType] | None = None
    ) -> dict[BlobReference, Any]:
        """Append the backward pass of all but the first `skip` operators; map blobs to gradients.

        `ys` lists the losses, or maps them to their own gradients. `types` is what the caller
        knows of the inputs.
        """
        ops = self.graph().ops[skip:]
        with collector_paused():
            result = backward_pass(ops, ys, types)
            if result.forward is not ops:
                present = set(map(id, ops))
                for place, op in enumerate(result.forward, skip):
                    if id(op) not in present:
                        self._body.insert(place, op)
            self._body.extend(result.backward)
            return gradient_map(result)

    def DeduplicateGradientSlices(self, g: GradientSlice, aggregator: str = "sum") -> GradientSlice:
        """A sparse gradient with each row once: the sum or the mean of its repeats."""
        if aggregator.lower() not in ("sum", "mean"):
            raise Caffe2ValueError(f"The aggregator is 'sum' or 'mean', not {aggregator!r}.")
        rows, places = self.Unique([g.indices], 2)
        values = self.UnsortedSegmentSum([g.values, places], 1)
        if aggregator.lower() == "mean":
            ones = self.ConstantFill([g.values], 1, value=1.0)
            values = self.Div([values, self.UnsortedSegmentSum([ones, places], 1)], 1)
        return GradientSlice(rows, values)

    # Settings.

    def AddArgument(self, arg_name: str, arg_value: Any) -> None:
        """Add an argument to the net itself."""
        value = argument_value(arg_name, arg_value)
        convert.write_argument(self.Proto().arg.add(), arg_name, value)

    def add_attribute(self, name: str, obj: object) -> None:
        """Attach any object to the net, under a name that several may share."""
        self._attributes.setdefault(name, []).append(obj)

    def get_attributes(self, name: str) -> list[Any]:
        """The objects attached under `name`."""
        return self._attributes.get(name, [])

    def set_rand_seed(
        self, seed: int = 100, sequence_seed: bool = True, seed_on_op_def: bool = False
    ) -> None:
        """Seed every operator: by its place, by its content, or all alike."""
        for place, op in enumerate(self.Proto().op):
            if sequence_seed:
                op.device_option.random_seed = seed + place
            else:
                own = stream_key(seed, str(op)) % 2**32 if seed_on_op_def else seed
                op.device_option.random_seed = own

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        """Mark the net for a GPU. It runs on the CPU all the same."""
        proto = self.Proto()
        proto.device_option.device_type, proto.device_option.device_id = caffe2_pb2.CUDA, gpu_id
        for op in proto.op if use_cudnn else ():
            op.engine = "CUDNN"

    def RunAllOnMKL(self) -> None:
        """Mark the net for MKL-DNN, which changes nothing here."""
        self.Proto().device_option.device_type = caffe2_pb2.MKLDNN

    def RunAllOnIDEEP(self) -> None:
        """Mark the net for IDEEP, which changes nothing here."""
        self.Proto().device_option.device_type = caffe2_pb2.IDEEP


def _edited(op: Op, edit: Callable[[Any], None]) -> Op:
    """An operator after `edit` changed its `OperatorDef`."""
    message = convert.op_to_proto(op)
    edit(message)
    return convert.op_from_proto(message)._replace(site=op.site)


def _remapped(
    ops: Iterable[Op],
    functions: Mapping[str, Callable[..., None]] | None,
    net_name: str,
    names: Mapping[str, str],
) -> tuple[Op, ...]:
    """Cloned operators, after the program's function for each one's type has edited it."""
    if not functions:
        return tuple(ops)
    prefix = f"{net_name}/" if net_name else ""
    return tuple(
        _edited(op, lambda m: functions[m.type](m, prefix, names)) if op.type in functions else op
        for op in ops
    )
