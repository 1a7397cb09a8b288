"""Caffe2's `Net`: copies, gradients and settings, on top of the builder."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from paramreg.caffe2.errors import Caffe2AssertionError, Caffe2ValueError
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python._absent import absent
from paramreg.caffe2.python._backward import backward_pass, gradient_map
from paramreg.caffe2.python._blobs import (
    BlobReference,
    GradientSlice,
    blob_name,
)
from paramreg.caffe2.python._body import Body
from paramreg.caffe2.python._builder import Builder
from paramreg.caffe2.python._operators import (
    argument_value,
)
from paramreg.errors import UnknownNameError
from paramreg.graph import Graph, Op, TensorType, Versions
from paramreg.graph.collector import collector_paused
from paramreg.graph.streams import stream_key
from paramreg.graph.versions import read_from_outside
from paramreg.passes.partial import clone_partial
from paramreg.proto import convert, schema

#: Each net name in use, with the last suffix that it was given.
_suffixes: dict[str, int] = {}


def _unique_name(base: str) -> str:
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


class Net(Builder):
    """A list of operators. `net.Relu(inputs, outputs, **arguments)` adds one."""

    input_record = set_input_record = absent("Net.input_record", "schema")
    output_record = set_output_record = absent("Net.output_record", "schema")

    def __init__(self, name_or_proto: Any, inplace: bool = False) -> None:
        source = name_or_proto
        if isinstance(source, Body):
            body = source
        elif isinstance(source, str):
            body = Body(Graph(_unique_name(source)))
        elif inplace:
            body = Body(Graph(""))
            body.proto = source
            source.name = _unique_name(source.name)
        else:
            graph = as_graph(source)
            body = Body(replace(graph, name=_unique_name(graph.name)))
        super().__init__(body)
        self._attributes: dict[str, list[Any]] = {}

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
        from paramreg.caffe2.python._callbacks import token_for

        return functools.partial(
            self._CreateAndAddToSelf,
            "Python",
            token=token_for(f, grad_f, pass_workspace),
            grad_output_indices=grad_output_indices,
            grad_input_indices=grad_input_indices,
        )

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
        ops = _remapped([op.renamed(names) for op in chosen], remap_funcs, name, names)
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
        ops = _remapped(part, remap_funcs, name, given)
        needs = tuple(dict.fromkeys([*given.values(), *read_from_outside(ops)]))
        settings = graph.args, graph.seed, graph.rest
        net = Net(Body(Graph(_unique_name(name), ops, needs, tuple(results), *settings)))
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
                present, placed = set(map(id, ops)), enumerate(result.forward, skip)
                self._body.insert(pair for pair in placed if id(pair[1]) not in present)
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
