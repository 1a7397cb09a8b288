"""Training on several replicas of a model, in one net and one process.

Each replica lives in a name scope such as `cpu_0` or `gpu_1`. All start from the values of the
first and step with the sum of their gradients, so they stay equal.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from paramreg.caffe2.errors import OutOfScopeError, require
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core, model_helper, scope, workspace
from paramreg.caffe2.python._absent import stand_ins
from paramreg.caffe2.python._declarations import request_again
from paramreg.errors import warn
from paramreg.graph import Op
from paramreg.ops.control.captures import renamed

_PREFIXES = {caffe2_pb2.CUDA: "gpu", caffe2_pb2.HIP: "gpu", caffe2_pb2.IDEEP: "ideep"}
_Builder = Callable[..., Any] | None

globals().update(
    stand_ins(
        "blockwise model-update filtering",
        "Parallelize_BMUF Parallelize_CPU_BMUF Parallelize_GPU_BMUF RunWarmup",
    )
)


def Parallelize(
    model_helper_obj: Any,
    input_builder_fun: Callable[[Any], Any],
    forward_pass_builder_fun: Callable[[Any, float], Any],
    param_update_builder_fun: _Builder = None,
    optimizer_builder_fun: _Builder = None,
    post_sync_builder_fun: _Builder = None,
    pre_grad_net_transformer_fun: _Builder = None,
    net_transformer_fun: _Builder = None,
    devices: Iterable[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    net_type: str = "dag",
    broadcast_computed_params: bool = True,
    optimize_gradient_memory: bool = False,
    dynamic_memory_management: bool = False,
    blobs_to_keep: Any = None,
    use_nccl: bool = False,
    max_concurrent_distributed_ops: int = 16,
    cpu_device: bool = False,
    ideep: bool = False,
    num_threads_per_device: int = 4,
    shared_model: bool = False,
    combine_spatial_bn: bool = False,
    barrier_net_timeout_sec: float = 300,
) -> None:
    """Build a replica per device and, given a way to update them, their training step.

    The forward builder gets the factor by which to scale its losses, and returns those. Then
    either `param_update_builder_fun` is called in each replica's scope, or
    `optimizer_builder_fun` once. With `shared_model`, all replicas read the parameters of the
    first. With `combine_spatial_bn`, batch normalization takes its statistics over all replicas.
    The settings for memory, threads and transport change nothing.
    """
    model, update, optimize = model_helper_obj, param_update_builder_fun, optimizer_builder_fun
    require(isinstance(model, model_helper.ModelHelper), f"{model!r:.60} is no ModelHelper.")
    require(not (update and optimize), "Give param_update_builder_fun or optimizer_builder_fun.")
    if rendezvous is not None and rendezvous["num_shards"] > 1:
        raise OutOfScopeError(
            "A rendezvous between machines is out of scope. Convert the model of one replica with "
            "to_native, and train it over MPI with paramreg.distributed."
        )
    kind = caffe2_pb2.IDEEP if ideep else caffe2_pb2.CPU if cpu_device else caffe2_pb2.CUDA
    if devices is None:
        devices = range(1 if kind == caffe2_pb2.CUDA else os.cpu_count() or 1)
    devices = list(devices)
    require(devices and len(set(devices)) == len(devices), f"List distinct devices, not {devices}.")
    # Trainers read these attributes.
    model._devices, model._device_type = devices, kind
    model._device_prefix, model._rendezvous = _PREFIXES.get(kind, "cpu"), rendezvous
    model._optimizer, model._losses_by_gpu = None, {}

    starts = []
    for device in devices:
        starts.append(len(model.net.graph().ops))
        with _replica(model, device):
            input_builder_fun(model)
            model._losses_by_gpu[device] = forward_pass_builder_fun(model, 1 / len(devices))
    model.Validate()
    if shared_model and (update or optimize):
        _share_parameters(model)
    if combine_spatial_bn and (update or optimize):
        _combine_batch_norms(model.net, starts)
    if pre_grad_net_transformer_fun:
        pre_grad_net_transformer_fun(model)
    if update or optimize:
        _add_gradients(model)
    elif model.init_params and model.params:
        warn(
            f"The model {model.name!r} is not trained, yet its init net fills its parameters. "
            "Give it init_params=False if it is to use those of a trained one."
        )
    if net_transformer_fun:
        net_transformer_fun(model, len(devices), model._device_prefix, kind)

    if update or optimize:
        if broadcast_computed_params:
            _broadcast(model.net, _groups(model, model.GetComputedParams("")))
        _sum_gradients(model)
        _in_each_replica(model, update)
        model._optimizer = optimize and optimize(model)
        _broadcast(model.param_init_net, _groups(model, _initialized(model)))
        _in_each_replica(model, post_sync_builder_fun)
    proto = model.net.Proto()
    proto.type = proto.type or net_type
    proto.num_workers = proto.num_workers or len(devices) * num_threads_per_device


def Parallelize_CPU(*args: Any, **kwargs: Any) -> None:
    """`Parallelize` with the scopes `cpu_<device>`."""
    Parallelize(*args, **{**kwargs, "cpu_device": True})


def Parallelize_GPU(*args: Any, **kwargs: Any) -> None:
    """`Parallelize` with the scopes `gpu_<device>`. The replicas still run on the CPU."""
    Parallelize(*args, **{**kwargs, "cpu_device": False})


def Parallelize_iDeep(*args: Any, **kwargs: Any) -> None:
    """`Parallelize` with the scopes `ideep_<device>`."""
    Parallelize(*args, **{**kwargs, "ideep": True})


def _scopes(model: Any) -> list[str]:
    return [f"{model._device_prefix}_{device}/" for device in model.GetDevices()]


@contextmanager
def _replica(model: Any, device: int) -> Iterator[None]:
    option = core.DeviceOption(model._device_type, device)
    with core.DeviceScope(option), core.NameScope(f"{model._device_prefix}_{device}"):
        yield


def _in_each_replica(model: Any, build: _Builder) -> None:
    if build is not None:
        for device in model._devices:
            with _replica(model, device):
                build(model)


def _groups(model: Any, blobs: Iterable[Any]) -> list[list[core.BlobReference]]:
    """Those of `blobs` that several replicas have, grouped by their name within a replica."""
    names, scopes = dict.fromkeys(map(str, blobs)), tuple(_scopes(model))
    inner = dict.fromkeys(stripBlobName(name) for name in names if name.startswith(scopes))
    groups = ([core.BlobReference(s + name) for s in scopes if s + name in names] for name in inner)
    return [group for group in groups if len(group) > 1]


def _everywhere(model: Any, names: Iterable[str]) -> list[list[core.BlobReference]]:
    return _groups(model, [prefix + name for name in names for prefix in _scopes(model)])


def _broadcast(net: core.Net, groups: Iterable[Sequence[core.BlobReference]]) -> None:
    for first, *others in groups:
        for other in others:
            net.Copy(first, other)


def _initialized(model: Any) -> list[str]:
    """The parameters, and the other tensors that the init net makes, such as moments."""
    ops = model.param_init_net.graph().ops
    made = [name for op in ops if not op.type.startswith("Create") for name in op.outputs]
    return list(dict.fromkeys([*made, *map(str, model.GetAllParams(""))]))


def _add_gradients(model: Any) -> None:
    heads: dict[Any, Any] = {}
    for device, losses in model._losses_by_gpu.items():
        is_list = isinstance(losses, list)
        require(
            is_list and all(isinstance(loss, core.BlobReference) for loss in losses),
            f"forward_pass_builder_fun must return a list of loss blobs, not {losses!r:.60}.",
        )
        with _replica(model, device):
            heads |= {y: model.net.ConstantFill(y, y + "_grad", value=1.0) for y in losses}
    model.AddGradientOperators(heads)


def _sum_gradients(model: Any) -> None:
    """Give each replica of a parameter the gradients of all: their sum, or all their rows."""
    net = model.net
    for group in _groups(model, model.param_to_grad):
        grads = [model.param_to_grad[param] for param in group]
        if not isinstance(grads[0], core.GradientSlice):
            net.Sum(grads, grads[0])
            _broadcast(net, [grads])
            continue
        joined = []
        for field, parts in zip(core.GradientSlice._fields, zip(*grads)):
            names = [group[0] + f"_all_{field}", group[0] + f"_all_{field}_sizes"]
            joined.append(net.Concat(parts, names, axis=0)[0])
        for param in group:  # Each has its own values, since some updates overwrite them.
            grad = core.GradientSlice(joined[0], net.Copy(joined[1], param + "_grad_all_values"))
            model.param_to_grad[param] = model.grad_map[param] = grad
            model.get_param_info(param).grad = grad


def _share_parameters(model: Any) -> None:
    """Make every replica read the trained parameters of the first, and drop the others."""
    groups = _groups(model, model.params)
    names = {str(other): str(first) for first, *others in groups for other in others}
    for net in (model.net, model.param_init_net):
        ops = net.graph().ops
        net.replace_ops(renamed(op, names) for op in ops if names.keys().isdisjoint(op.outputs))
    for other, first in names.items():
        if other in model.registry.blobs and first in model.registry.blobs:
            model.registry.remove(other)
            request_again(model.registry, first, other)
    inputs = model.net.Proto().external_input
    inputs[:] = [name for name in inputs if name not in names]
    for listed in (model.params, model.weights, model.biases):
        listed[:] = [param for param in listed if str(param) not in names]


def _combine_batch_norms(net: core.Net, starts: Sequence[int]) -> None:
    """Let each replica's batch norms see the batches of all, and keep their own rows."""
    ops = net.graph().ops
    replicas = [ops[start:stop] for start, stop in zip(starts, [*starts[1:], None])]
    kinds = {tuple(op.type for op in replica) for replica in replicas}
    require(len(kinds) == 1, "combine_spatial_bn needs the same operators in every replica.")
    combined = list(ops[: starts[0]])
    for group in zip(*replicas):
        if group[0].type != "SpatialBN" or group[0].args.get("is_test"):
            combined += group
            continue
        x, sizes = (f"{group[0].outputs[0]}_all_{part}" for part in ("inputs", "sizes"))
        combined.append(Op("Concat", tuple(op.inputs[0] for op in group), (x, sizes), {"axis": 0}))
        for op in group:
            y = f"{op.outputs[0]}_all"
            rows = [op.outputs[0] if other is op else f"{y}_{i}" for i, other in enumerate(group)]
            combined.append(op._replace(inputs=(x, *op.inputs[1:]), outputs=(y, *op.outputs[1:])))
            combined.append(Op("Split", (y, sizes), tuple(rows), {"axis": 0}))
    net.replace_ops(combined)


def stripBlobName(param: Any) -> str:
    """A blob's name within its replica."""
    if isinstance(param, core.GradientSlice):
        return ":".join(map(stripBlobName, param))
    require("/" in str(param), f"The blob {str(param)!r} belongs to no replica.")
    return str(param).partition("/")[2]


def GetCheckpointParams(model: Any) -> set[Any]:
    """What a checkpoint must hold: the first replica's parameters and state, and the counters."""
    scopes = tuple(_scopes(model))
    counters = {op.outputs[0] for op in model.net.graph().ops if op.type in ("Iter", "AtomicIter")}
    first = {core.BlobReference(name) for name in _initialized(model) if name.startswith(scopes[0])}
    return first | {name for name in counters if not name.startswith(scopes)}


def FinalizeAfterCheckpoint(model: Any, blobs: Any = None, cpu_mode: bool = False) -> None:
    """Copy the first replica's parameters and state, or only `blobs`, to the others."""
    net = core.Net("checkpoint_sync_net")
    if blobs is None:
        _broadcast(net, _groups(model, _initialized(model)))
    else:
        _broadcast(net, _everywhere(model, [stripBlobName(b) for b in blobs if "/" in str(b)]))
    workspace.RunNetOnce(net)


def AddBlobSync(model: Any, blobs: Sequence[str], net: core.Net | None = None) -> None:
    """Copy blobs, named within a replica, from the first replica to the others in each run."""
    scoped = [name for name in blobs if name.startswith(tuple(_scopes(model)))]
    require(not scoped, f"Name these blobs without their replica's scope: {scoped}.")
    _broadcast(net or model.net, _everywhere(model, blobs))


def GetLearningRateBlobNames(model: Any) -> list[str]:
    """The blobs that hold the learning rates."""
    if model._optimizer is None:
        return [op.outputs[0] for op in model.net.graph().ops if op.type == "LearningRate"]
    if core.IsGPUDeviceType(model._device_type):
        return [model._optimizer.get_gpu_blob_name("lr", gpu, "") for gpu in model._devices]
    return [model._optimizer.get_cpu_blob_name("lr")]


def ExtractPredictorNet(
    model: Any, inputs: Sequence[Any], outputs: Sequence[Any], device: Any
) -> tuple[core.Net, list[str]]:
    """The first replica's predict net, with unscoped inputs and outputs, and its parameters."""
    ends = [[_scopes(model)[0] + str(blob) for blob in blobs] for blobs in (inputs, outputs)]
    renames = {name: stripBlobName(name) for names in ends for name in names}
    return model_helper.ExtractPredictorNet(model.net.Proto(), ends[0], ends[1], device, renames)


def ConvertNetForDevice(net: core.Net, device: Any = None) -> core.Net:
    """A copy of a net for the replica of a device, by default the current one."""
    device = device or scope.CurrentDeviceScope()
    require(device is not None, "ConvertNetForDevice needs a device, or a device scope.")
    prefix = f"{_PREFIXES.get(device.device_type, 'cpu')}_{device.device_id}/"
    clone = net.Clone(net.Name(), {name: prefix + name for name in net.UsedBlobNames()})
    for op in clone.Proto().op:
        op.device_option.CopyFrom(device)
    return clone


def CreateNet(model: Any, overwrite: bool = False) -> None:
    """Create the model's net."""
    workspace.CreateNet(model.net, overwrite)


def RunInitNet(model: Any) -> None:
    """Run the model's init net, and create its net."""
    workspace.RunNetOnce(model.param_init_net)
    CreateNet(model)


def RunNet(model: Any, num_iterations: int) -> None:
    """Run the model's created net."""
    workspace.RunNet(model.net, num_iterations)


def _nothing_to_do(model: Any, *args: Any, **kwargs: Any) -> None:
    """Does nothing: there is no other machine to meet, and the plan of a net frees its memory."""


Synchronize = AddDistributedBlobSync = OptimizeGradientMemory = _nothing_to_do
