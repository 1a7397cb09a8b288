"""Feeding, fetching and running, in the current one of several named workspaces."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from paramreg.arrays import CAFFE2_CODES, as_dtype
from paramreg.caffe2.errors import Caffe2KeyError, Caffe2RuntimeError, as_runtime_error
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import _predictor, core, scope, utils
from paramreg.caffe2.python._absent import stand_ins
from paramreg.caffe2.python._blobs import blob_name
from paramreg.caffe2.python._steps import as_plan_def
from paramreg.caffe2.python._workspace import EMPTY, CreatedNet
from paramreg.caffe2.python._workspace import Workspace as Workspace
from paramreg.errors import FormatError, did_you_mean, warn
from paramreg.graph import TensorType
from paramreg.ops import OPERATORS
from paramreg.ops.control.captures import with_captures
from paramreg.ops.emit import is_temporary
from paramreg.passes.shapes import infer_blobs

has_gpu_support = has_cuda_support = has_hip_support = is_asan = False
GpuDeviceType = caffe2_pb2.CUDA

GlobalInit = core.GlobalInit
GetNameScope = scope.CurrentNameScope
GetNetName = StringifyNetName = core.get_net_name
StringifyBlobName = blob_name

globals().update(
    **stand_ins("plans and tasks", "RunPlanInBackground"),
    **stand_ins("int8 quantization", "FetchInt8Blob FetchInt8BlobRealVal"),
    **stand_ins("immediate mode", "FeedImmediate FetchImmediate StartImmediate StopImmediate"),
    **stand_ins("Caffe2's own tools", "ApplyTransform FetchTorch GetOperatorCost StartMint"),
)

_STRING = "std::string"
_workspaces = {"default": Workspace()}
_current = "default"


def current() -> Workspace:
    """The current workspace. Its `values` give the blobs without copying them."""
    return _workspaces[_current]


def CurrentWorkspace() -> str:
    """The name of the current workspace."""
    return _current


def Workspaces() -> list[str]:
    """The names of all workspaces."""
    return sorted(_workspaces)


def SwitchWorkspace(name: str, create_if_missing: bool | None = None) -> None:
    """Make another workspace the current one."""
    global _current
    if name not in _workspaces:
        if not create_if_missing:
            raise Caffe2RuntimeError(f"There is no workspace {name!r}; pass True to create it.")
        _workspaces[name] = Workspace()
    _current = name


@contextmanager
def WorkspaceGuard(workspace_name: str) -> Iterator[None]:
    """Work in another workspace, which is created if needed."""
    outer = _current
    SwitchWorkspace(workspace_name, True)
    try:
        yield
    finally:
        SwitchWorkspace(outer)


def ResetWorkspace(root_folder: str | None = None) -> bool:
    """Drop all blobs and nets. A new root folder is created if needed."""
    if root_folder is not None:
        os.makedirs(root_folder, exist_ok=True)
    current().reset(RootFolder() if root_folder is None else os.fspath(root_folder))
    return True


def RootFolder() -> str:
    """The folder in which file operators take paths that are not absolute."""
    return current().root_folder


def Blobs() -> list[str]:
    """The names of all blobs, sorted."""
    return sorted(current().store.cells)


def HasBlob(name: object) -> bool:
    """Whether the blob exists."""
    return current().has_blob(name)


def CreateBlob(name: object) -> bool:
    """Make the blob exist, without a value."""
    current().create_blob(name)
    return True


def ResetBlob(name: object) -> None:
    """Drop the blob's value."""
    with current().lock:
        current().store.cells[blob_name(name)] = EMPTY


def FeedBlob(name: object, arr: Any, device_option: Any = None) -> bool:
    """Copy an array, a string or a `TensorProto` into the blob of this full name."""
    return current().feed_blob(name, arr, device_option or scope.CurrentDeviceScope())


def FetchBlob(name: object) -> Any:
    """A copy of the blob of this full name."""
    return current().fetch_blob(name)


def FetchBlobs(names: Iterable[object]) -> list[Any]:
    """A copy of each blob, all from between the same two runs."""
    with current().lock:
        return list(map(FetchBlob, names))


def SerializeBlob(name: object) -> bytes:
    """The bytes of the blob's `BlobProto`."""
    key, value = blob_name(name), FetchBlob(name)
    if isinstance(value, bytes):
        blob = caffe2_pb2.BlobProto(name=key, type=_STRING, content=value)
    elif isinstance(value, np.ndarray):
        tensor = utils.NumpyArrayToCaffe2Tensor(value, key)
        tensor.segment.begin, tensor.segment.end = 0, value.size
        blob = caffe2_pb2.BlobProto(name=key, type="Tensor", tensor=tensor)
    else:
        raise Caffe2RuntimeError(f"The blob {key!r} holds neither a tensor nor a string.")
    return bytes(blob.SerializeToString())


def DeserializeBlob(name: object, content: bytes) -> None:
    """Feed the blob with what `SerializeBlob` gave."""
    try:
        blob = caffe2_pb2.BlobProto.FromString(content)
        if blob.type != _STRING and not blob.HasField("tensor"):
            raise FormatError("It holds neither a tensor nor a string.")
        FeedBlob(name, blob.content if blob.type == _STRING else blob.tensor)
    except (DecodeError, FormatError, TypeError) as error:
        raise Caffe2RuntimeError(
            f"The content for {str(name)!r} is no saved blob. {error}"
        ) from None


class _Blobs(MutableMapping[Any, Any]):
    """The current workspace as a mapping: reading fetches, and writing feeds."""

    def __getitem__(self, name: object) -> Any:
        if not HasBlob(name):
            raise Caffe2KeyError(f"There is no blob {str(name)!r}.{did_you_mean(str(name), self)}")
        return FetchBlob(name)

    def __setitem__(self, name: object, value: Any) -> None:
        FeedBlob(name, value)

    def __delitem__(self, name: object) -> None:
        if not current().remove_blob(name):
            raise Caffe2KeyError(f"There is no blob {str(name)!r}.")

    def __contains__(self, name: object) -> bool:
        return HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(current().store.cells)


blobs = _Blobs()


def Nets() -> list[str]:
    """The names of the created nets, sorted."""
    return sorted(current().nets)


def CreateNet(net: Any, overwrite: bool = False, input_blobs: Iterable[Any] | None = None) -> bool:
    """Compile a net for `RunNet`. `input_blobs` are inputs that will be fed later."""
    for name in input_blobs or ():
        CreateBlob(name)
    current().create_net(net, overwrite)
    return True


def _created(net: Any) -> CreatedNet:
    name, nets = core.get_net_name(net), current().nets
    if name not in nets:
        hint = did_you_mean(name, nets)
        raise Caffe2RuntimeError(f"Can't find net {name!r}; call CreateNet first.{hint}")
    return nets[name]


def RunNet(name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Run a created net. With `allow_fail`, an error gives a warning and False."""
    net = _created(name)
    try:
        for _ in range(num_iter):
            net.run()
    except Caffe2RuntimeError as error:
        if not allow_fail:
            raise
        warn(str(error))
        return False
    return True


def RunNetOnce(net: Any) -> bool:
    """Run a net without keeping it."""
    current().run(net)
    return True


def RunOperatorOnce(operator: Any) -> bool:
    """Run an `OperatorDef`, which may be serialized."""
    is_serialized = isinstance(operator, bytes)
    return RunNetOnce(caffe2_pb2.OperatorDef.FromString(operator) if is_serialized else operator)


def RunOperatorsOnce(operators: Iterable[Any]) -> bool:
    """Run operators in turn."""
    return all(map(RunOperatorOnce, operators))


def RunOperatorMultiple(operator: Any, num_runs: int) -> bool:
    """Run an operator several times."""
    return RunOperatorsOnce([operator] * num_runs)


def RunPlan(plan_or_step: Any) -> bool:
    """Run a plan, its `PlanDef` or a step. Each net is created when its turn first comes."""
    current().run(as_plan_def(plan_or_step))
    return True


def BenchmarkNet(name: Any, warmup_runs: int, main_runs: int, run_individual: bool) -> list[float]:
    """A list of one number: the milliseconds that a run of a created net takes."""
    RunNet(name, warmup_runs)
    start = time.perf_counter()
    RunNet(name, main_runs)
    return [1000 * (time.perf_counter() - start) / max(main_runs, 1)]


def Predictor(init_net: Any, predict_net: Any) -> _predictor.Predictor:
    """Runs the init net now, and the predict net on each call of its `run`."""
    return _predictor.Predictor(init_net, predict_net, current())


def InferShapesAndTypes(
    nets: Iterable[Any],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """The shape and `DataType` of each blob that can be known without running the nets.

    The inputs are those of `blob_dimensions`, float32 by default, or else the workspace's.
    """
    if blob_dimensions is None:
        with current().lock:
            given = {name: TensorType.of(value) for name, value in current().values.items()}
    else:
        given = {
            blob_name(name): TensorType(tuple(dims), as_dtype((blob_types or {}).get(name, "f")))
            for name, dims in blob_dimensions.items()
        }
    with as_runtime_error():
        ops = [op for net in nets for op in core.as_graph(net).ops]
        known = infer_blobs(with_captures(ops, given), given)
    shapes, types = {}, {}
    for name, (shape, dtype) in known.items():
        if shape is None or None in shape or dtype is None or is_temporary(name):
            continue
        shapes[name], types[name] = [int(dim or 0) for dim in shape], CAFFE2_CODES.get(dtype, 0)
    return shapes, types


def StringifyProto(obj: Any) -> bytes:
    """The bytes of a message or a net."""
    if isinstance(obj, bytes):
        return obj
    return bytes((obj if hasattr(obj, "SerializeToString") else obj.Proto()).SerializeToString())


def RegisteredOperators() -> list[str]:
    """The names of all operators."""
    return sorted(OPERATORS)


def NumGpuDevices() -> int:
    """Zero: paramreg runs on the CPU."""
    return 0


NumCudaDevices = GetCUDAVersion = GetCuDNNVersion = NumGpuDevices

#: What programs use of Caffe2's extension module.
C = SimpleNamespace(
    **vars(core.C),
    Workspace=Workspace,
    Predictor=Predictor,
    blobs=Blobs,
    create_blob=CreateBlob,
    create_net=CreateNet,
    feed_blob=FeedBlob,
    fetch_blob=FetchBlob,
    has_blob=HasBlob,
    has_gpu_support=has_gpu_support,
    nets=Nets,
    registered_dbs=lambda: ["minidb"],
    registered_operators=RegisteredOperators,
    reset_blob=ResetBlob,
    run_net=RunNet,
    run_net_once=RunNetOnce,
    run_operator_once=RunOperatorOnce,
)
