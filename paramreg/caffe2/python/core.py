"""Nets, blobs, operators and devices."""

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python._backward import GradientRegistry
from paramreg.caffe2.python._blobs import (
    BlobReference,
    GradientSlice,
    ScopedBlobReference,
    ScopedName,
)
from paramreg.caffe2.python._databases import Mode, create_db
from paramreg.caffe2.python._net import Net, as_graph
from paramreg.caffe2.python._operators import CreateOperator
from paramreg.caffe2.python._steps import ExecutionStep, Plan, execution_step, to_execution_step
from paramreg.caffe2.python.scope import DeviceScope, NameScope
from paramreg.ops import OPERATORS
from paramreg.ops.control.python import register_functions

#: What programs use of Caffe2's extension module through `core`.
C = SimpleNamespace(Mode=Mode, create_db=create_db)

#: The numbers of the element types, such as `DataType.FLOAT`.
DataType: Any = type("DataType", (), dict(caffe2_pb2.TensorProto.DataType.items()))

_Versioned = list[tuple[str, int]]
_init_args: list[str] = []


def GlobalInit(args: Sequence[str]) -> None:
    """Take Caffe2's command-line flags. None of them has an effect here."""
    _init_args.extend(args[1:])


def GetGlobalInitArgs() -> list[str]:
    """The flags given to `GlobalInit`."""
    return list(_init_args)


def CreatePythonOperator(
    f: Any,
    inputs: Any,
    outputs: Any,
    grad_f: Any = None,
    pass_workspace: bool = False,
    python_func_type: str | None = None,
    **kwargs: Any,
) -> Any:
    """The `OperatorDef` of what `Net.Python` adds. A factory of a function is called now."""
    f, grad_f = (g[0](*g[1], **g[2]) if isinstance(g, tuple) else g for g in (f, grad_f))
    token = register_functions(f, grad_f, pass_workspace)
    return CreateOperator("Python", inputs, outputs, token=token, **kwargs)


def IsOperator(op_type: str) -> bool:
    """Whether there is an operator of this type."""
    return op_type in OPERATORS


def IsOperatorWithEngine(op_type: str, engine: str) -> bool:
    """Whether the operator has a kernel for `engine`. There is only the default engine."""
    return engine in ("", "DEFAULT") and IsOperator(op_type)


def IsGPUDeviceType(device_type: int) -> bool:
    """Whether the device type is CUDA or HIP."""
    return device_type in (caffe2_pb2.CUDA, caffe2_pb2.HIP)


def DeviceOption(
    device_type: int,
    device_id: int = 0,
    random_seed: int | None = None,
    node_name: str | None = None,
    numa_node_id: int | None = None,
    extra_info: Iterable[str] | None = None,
) -> Any:
    """A `DeviceOption` message. Only its seed changes what an operator does."""
    return caffe2_pb2.DeviceOption(
        device_type=device_type,
        device_id=device_id,
        random_seed=random_seed,
        node_name=node_name,
        numa_node_id=numa_node_id,
        extra_info=extra_info,
    )


def device_option_equal(
    opt1: Any, opt2: Any, ignore_node_name: bool = True, ignore_random_seed: bool = True
) -> bool:
    """Whether two options name the same device."""
    if opt1 is None or opt2 is None:
        return opt1 is opt2
    fields = ["device_type", "device_id"] if opt1.device_type else ["device_type"]
    fields += [] if ignore_node_name else ["node_name"]
    fields += [] if ignore_random_seed else ["random_seed"]
    return all(getattr(opt1, field) == getattr(opt2, field) for field in fields)


def InferOpBlobDevices(op: Any) -> tuple[list[Any], list[Any]]:
    """The devices of an operator's inputs and outputs: its own."""
    return [op.device_option] * len(op.input), [op.device_option] * len(op.output)


def InferOpBlobDevicesAsDict(op: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """`InferOpBlobDevices`, by the blobs' names."""
    return dict.fromkeys(op.input, op.device_option), dict.fromkeys(op.output, op.device_option)


def InferBlobDevices(net: Net) -> dict[str, Any]:
    """Each written blob's device: that of the last operator that writes it."""
    return {name: op.device_option for op in net.Proto().op for name in op.output}


def get_net_name(netlike: Any) -> str:
    """The name of a net, given as itself, its `NetDef`, its model or its name."""
    if isinstance(netlike, str | Net):
        return str(netlike)
    if isinstance(netlike, caffe2_pb2.NetDef):
        return str(netlike.name)
    return str(netlike.net) if hasattr(netlike, "net") else as_graph(netlike).name


def output_to_list(op_output: Any) -> list[BlobReference]:
    """What adding an operator returned, as a list."""
    return [op_output] if isinstance(op_output, BlobReference) else list(op_output)


def get_ssa(
    net: Any, blob_versions: dict[str, int] | None = None
) -> tuple[list[tuple[_Versioned, _Versioned]], dict[str, int]]:
    """Each operator's inputs and outputs as (name, version), and each blob's last version.

    Version 0 comes from outside.
    """
    versions = {} if blob_versions is None else blob_versions
    graph, ssa = as_graph(net), []
    for name in graph.inputs:
        versions.setdefault(name, 0)
    for op in graph.ops:
        reads = [(name, versions.setdefault(name, 0)) for name in op.inputs]
        for name in op.outputs:
            versions[name] = versions.get(name, 0) + 1
        ssa.append((reads, [(name, versions[name]) for name in op.outputs]))
    return ssa, versions


def get_undefined_blobs(ssa: Iterable[tuple[_Versioned, _Versioned]]) -> set[str]:
    """The blobs that are read before they are written."""
    return {name for reads, _ in ssa for name, version in reads if version == 0}


def get_output_producers(
    ssa: Iterable[tuple[_Versioned, _Versioned]],
) -> Mapping[tuple[str, int], int]:
    """The place of the operator that writes each (name, version)."""
    return {blob: place for place, (_, writes) in enumerate(ssa) for blob in writes}
