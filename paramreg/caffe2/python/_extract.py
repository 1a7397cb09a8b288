"""Cutting the part that predicts out of a training net."""

from collections.abc import Iterable, Mapping
from typing import Any

from paramreg.caffe2.errors import Caffe2ValueError
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core
from paramreg.errors import listing

_STEP_BLOB_ARGUMENTS = ("link_internal", "link_external", "alias_dst")


def ExtractPredictorNet(
    net_proto: Any,
    input_blobs: Iterable[Any],
    output_blobs: Iterable[Any],
    device: Any = None,
    renames: Mapping[Any, Any] | None = None,
    disabled_inputs: Iterable[Any] | None = None,
) -> tuple[core.Net, list[str]]:
    """The operators from the first that reads an input to the last that writes an output.

    Those that need any other data, or one of `disabled_inputs`, are left out. Returns a new net
    and the other blobs that it reads, which are its parameters.
    """
    inputs, outputs = list(map(str, input_blobs)), list(map(str, output_blobs))
    names = {str(old): str(new) for old, new in (renames or {}).items()}
    external, declared = set(net_proto.external_input), set(net_proto.external_output)
    known = external.union(inputs).difference(map(str, disabled_inputs or ()))

    proto = caffe2_pb2.NetDef(name=net_proto.name + "_predict")
    needed, given = dict.fromkeys(inputs), dict.fromkeys(outputs)
    for op in _span(list(net_proto.op), set(inputs), set(outputs)):
        if known.issuperset(op.input):
            known.update(op.output)
            needed.update({name: None for name in op.input if name in external})
            given.update({name: None for name in op.output if name in declared})
            proto.op.append(op)
    proto.external_input.extend(needed)
    proto.external_output.extend(given)
    _adapt(proto, names, device)
    return core.Net(proto), list(proto.external_input[len(set(inputs)) :])


def _span(ops: list[Any], inputs: set[str], outputs: set[str]) -> list[Any]:
    readers = [i for i, op in enumerate(ops) if op.type != "StopGradient" and inputs & {*op.input}]
    writers = [i for i, op in enumerate(ops) if outputs & {*op.output}]
    if not readers:
        raise Caffe2ValueError(f"No operator reads {listing(sorted(inputs))}.")
    if not writers:
        raise Caffe2ValueError(f"No operator writes {listing(sorted(outputs))}.")
    return ops[readers[0] : writers[-1] + 1]


def _adapt(net: Any, names: Mapping[str, str], device: Any) -> None:
    """Rename blobs and set the device, in nested nets too."""
    blob_lists = [net.external_input, net.external_output]
    for op in net.op:
        blob_lists += [op.input, op.output]
        if device is not None:
            op.device_option.device_type = device.device_type
            op.device_option.device_id = device.device_id
        for arg in list(op.arg):
            if arg.name == "is_test" and not arg.i:
                raise Caffe2ValueError(
                    f"{op.type} -> {listing(op.output)} has is_test=0. Extract the predictor "
                    "from a model that was built for testing."
                )
            if arg.name == "backward_step_net":
                op.arg.remove(arg)
            elif arg.HasField("n") and op.type != "Do":  # That has names of its own.
                _adapt(arg.n, names, device)
            elif arg.name in _STEP_BLOB_ARGUMENTS:
                arg.strings[:] = [names.get(s.decode(), s.decode()).encode() for s in arg.strings]
    for blobs in blob_lists:
        blobs[:] = [names.get(name, name) for name in blobs]
