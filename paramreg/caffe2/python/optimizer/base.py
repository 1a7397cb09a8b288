"""What Caffe2's optimizers share: blob names, the learning rate, state and sparse gradients."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from paramreg.caffe2.errors import Caffe2TypeError, Caffe2ValueError, out_of_scope, require
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core, scope, workspace
from paramreg.caffe2.python._operators import settings_of
from paramreg.caffe2.python.modeling.parameter_info import ParameterInfo, dimensions
from paramreg.errors import ParamregError, did_you_mean, warn
from paramreg.ops import lookup

_optimizer_instance_count: Counter[str] = Counter()


class AuxOptimizerParams(NamedTuple):
    """An optimizer's blobs: those of single parameters, and those common to all."""

    local: list[core.BlobReference]
    shared: list[core.BlobReference]


def reset_optimizer_instance_count() -> None:
    """Number the optimizers, and so their blobs, from 0 again."""
    _optimizer_instance_count.clear()


def is_sparse(info: ParameterInfo) -> bool:
    """Whether the gradient covers only some rows."""
    return isinstance(info.grad, core.GradientSlice)


def shape_of(init_net: core.Net, info: ParameterInfo) -> tuple[int, ...] | None:
    """The parameter's shape, if it is declared or follows from the init net."""
    shape = info.shape
    if shape is None:
        shape = workspace.InferShapesAndTypes([init_net])[0].get(info.name)
    return None if shape is None else dimensions(shape)


def constant(init_net: core.Net, name: str, value: float) -> Any:
    """A blob of one float32."""
    return init_net.ConstantFill([], name, shape=[1], value=float(value))


def device_constant(init_net: core.Net, prefix: str, value: float) -> Any:
    """A `constant` that is named after the current device."""
    device = _device()
    name = f"{prefix}_{device.device_type}_{device.device_id}{device.node_name}"
    return constant(init_net, name, value)


def refuse_options(**given: Any) -> None:
    """Refuse the options among `given` that are turned on."""
    for name, value in given.items():
        if value:
            raise out_of_scope(f"The optimizer option {name!r}", "experimental optimizers")


def _device() -> Any:
    return scope.CurrentDeviceScope() or caffe2_pb2.DeviceOption()


def _iteration(net: core.Net, init_net: core.Net, start: int) -> core.BlobReference:
    """The counter of steps. Each net that uses it advances it once."""
    counter = core.ScopedBlobReference("optimizer_iteration")
    mutex = core.ScopedBlobReference("iteration_mutex")
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU)):
        if not init_net.BlobIsDefined(counter):
            init_net.ConstantFill([], counter, shape=[1], value=start, dtype=core.DataType.INT64)
        if not net.BlobIsDefined(counter):
            if not init_net.BlobIsDefined(mutex):
                init_net.CreateMutex([], mutex)
            net.AtomicIter([mutex, counter], counter)
    return counter


class Optimizer:
    """Calling one adds the update of one parameter to a net. Subclasses define `_run`."""

    #: The attribute that holds the base learning rate.
    _rate_attribute: ClassVar[str] = "base_learning_rate"
    policy: str
    sparse_dedup_aggregator: str | None = None
    #: The arguments of the LearningRate operator, and perhaps `weight_decay`.
    init_kwargs: dict[str, Any]

    def __init__(self) -> None:
        self._aux_params = AuxOptimizerParams([], [])
        self._instance_num = _optimizer_instance_count[type(self).__name__]
        _optimizer_instance_count[type(self).__name__] += 1
        self._lr_multiplier: Any = None
        self._local_lr_multiplier: Any = None

    def __call__(
        self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any = None
    ) -> None:
        """`param` is a `ParameterInfo` with a gradient, or a blob whose gradient is `grad`."""
        if grad is not None:
            blob = param if isinstance(param, core.BlobReference) else core.BlobReference(param)
            param = ParameterInfo(None, blob, grad=grad)
        require(
            isinstance(param, ParameterInfo) and param.grad is not None,
            f"The parameter {str(param)!r} has no gradient to be optimized with.",
        )
        self._local_lr_multiplier = None
        self._run(net, param_init_net, param)

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        raise Caffe2TypeError(f"The optimizer {type(self).__name__} must define _run.")

    @property
    def attributes(self) -> dict[str, Any]:
        """The settings, by name."""
        return {k: copy.copy(value) for k, value in vars(self).items() if k != "_instance_num"}

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        """The blobs that this optimizer added, which a checkpoint should hold."""
        return self._aux_params

    def scale_learning_rate(self, scale: float) -> None:
        """Scale the base learning rate of the updates that are added from now on."""
        setattr(self, self._rate_attribute, getattr(self, self._rate_attribute) * scale)

    def add_lr_multiplier(self, lr_multiplier: Any) -> None:
        """Multiply the learning rate by this blob, in the updates that are added from now on."""
        self._lr_multiplier = lr_multiplier

    @contextmanager
    def multiplied(self, net: core.Net, factor: Any) -> Iterator[None]:
        """Within the block, the learning rate is also multiplied by `factor`, a blob or None."""
        own = self._lr_multiplier
        if factor is not None:
            self._lr_multiplier = factor if own is None else net.Mul([own, factor], broadcast=1)
        try:
            yield
        finally:
            self._lr_multiplier = own

    def _add_local_lr_multiplier(self, local_lr_multiplier: Any, is_gpu_blob: bool = False) -> None:
        self._local_lr_multiplier = local_lr_multiplier

    def get_cpu_blob_name(self, base_str: str, node_name: str = "") -> str:
        """The name of this optimizer's blob `base_str` on the CPU."""
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_cpu"

    def get_gpu_blob_name(self, base_str: str, gpu_id: int, node_name: str) -> str:
        """The name of this optimizer's blob `base_str` on a GPU."""
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_gpu{gpu_id}"

    def make_unique_blob_name(self, base_str: str) -> str:
        """The name of this optimizer's blob `base_str` on the current device."""
        device = _device()
        if core.IsGPUDeviceType(device.device_type):
            return self.get_gpu_blob_name(base_str, device.device_id, device.node_name)
        return self.get_cpu_blob_name(base_str, device.node_name)

    def build_lr(
        self,
        net: core.Net,
        param_init_net: core.Net,
        base_learning_rate: float,
        learning_rate_blob: Any = None,
        policy: str = "fixed",
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[core.BlobReference, core.BlobReference]:
        """The blobs of the negated learning rate, with its multipliers, and of the iteration."""
        iteration = _iteration(net, param_init_net, iter_val)
        lr = learning_rate_blob or self.make_unique_blob_name("lr")
        if not isinstance(lr, core.BlobReference):
            lr = core.ScopedBlobReference(lr)
        if not net.BlobIsDefined(lr):
            schedule = {"base_lr": -float(base_learning_rate), "policy": policy, **kwargs}
            self._check_schedule(schedule)
            net.LearningRate([iteration], lr, **schedule)
        factors = {"scaled_lr": self._lr_multiplier, "local_scaled_lr": self._local_lr_multiplier}
        for name, factor in factors.items():
            if factor is not None:
                lr = net.Mul([lr, factor], self.make_unique_blob_name(name), broadcast=1)
        return lr, iteration

    def _check_schedule(self, schedule: dict[str, Any]) -> None:
        """Refuse now what LearningRate would refuse at the first run, and warn of typos."""
        kind = type(self).__name__
        try:
            bound = lookup("LearningRate")(settings_of(dict(schedule)).args, 1, 1)
        except ParamregError as error:
            raise Caffe2ValueError(f"The learning rate of {kind}: {error}.") from None
        known = [*bound.arguments(), *vars(self), "weight_decay"]
        for name in schedule:
            if name not in known and (hint := did_you_mean(name, known)):
                warn(f"{kind} ignores {name!r}.{hint}")

    @staticmethod
    def dedup(net: core.Net, sparse_dedup_aggregator: str | None, grad: Any) -> Any:
        """A sparse gradient whose repeated rows are merged by "sum" or "mean", if one is given."""
        require(isinstance(grad, core.GradientSlice), f"The gradient {grad} is not sparse.")
        if not sparse_dedup_aggregator:
            return grad
        return net.DeduplicateGradientSlices(grad, aggregator=sparse_dedup_aggregator)

    def create_lars_inputs(
        self, param_init_net: core.Net, weight_decay: float, trust: float, lr_max: float
    ) -> tuple[Any, ...]:
        """The three constants that the Lars operator takes."""
        values = {"weight_decay": weight_decay, "trust": trust, "lr_max": lr_max}
        return tuple(constant(param_init_net, name, value) for name, value in values.items())

    def _use_lars(
        self, net: core.Net, init_net: core.Net, info: ParameterInfo, offset: float | None
    ) -> None:
        if offset is not None and not is_sparse(info):
            require(offset >= 0, f"'lars' must not be negative, but is {offset}.")
            limits = self.create_lars_inputs(init_net, 0, 1, float(np.finfo(np.float32).max))
            name = self.make_unique_blob_name(f"{info.name}_lars")
            factor = net.Lars(
                [info.blob, info.grad, *limits], name, offset=float(offset), lr_min=0.0
            )
            self._add_local_lr_multiplier(factor)

    def _rate(self, net: core.Net, init_net: core.Net, sign: int = 1) -> tuple[Any, Any]:
        """`build_lr` with this optimizer's settings. Its rate is negative unless `sign` is."""
        rate = getattr(self, self._rate_attribute)
        if rate < 0:
            raise Caffe2ValueError(f"The learning rate must not be negative, but is {rate}.")
        kwargs = {k: value for k, value in self.init_kwargs.items() if k != "weight_decay"}
        return self.build_lr(net, init_net, sign * rate, policy=self.policy, **kwargs)

    def _zeros(self, init_net: core.Net, like: Any, name: Any) -> Any:
        """A new blob of state with the shape of `like`."""
        state = init_net.ConstantFill([like], name, value=0.0)
        self._aux_params.local.append(state)
        return state

    def _row_zeros(self, init_net: core.Net, info: ParameterInfo, name: Any) -> Any:
        """A new blob of state with one number per row of the parameter."""
        require(
            is_sparse(info), f"rowWise needs a sparse gradient, but {info.name!r} has a dense one."
        )
        shape = shape_of(init_net, info)
        if shape is None:
            dims = init_net.Shape(info.blob, f"{info.name}_shape")
            rows = init_net.Slice([dims], f"{info.name}_numrows", starts=[0], ends=[1])
            state = init_net.ConstantFill(rows, name, input_as_shape=1, value=0.0)
        else:
            state = init_net.ConstantFill([], name, shape=[shape[0]], value=0.0)
        self._aux_params.local.append(state)
        return state

    def _gradient(self, net: core.Net, init_net: core.Net, info: ParameterInfo) -> list[Any]:
        """[values], or [indices, values], merged and decayed as the settings ask."""
        blobs, weights = [info.grad], info.blob
        decay = self.init_kwargs.get("weight_decay")
        if is_sparse(info):
            blobs = list(self.dedup(net, self.sparse_dedup_aggregator, info.grad))
        if decay:
            if is_sparse(info):
                weights = net.Gather([info.blob, blobs[0]], info.blob + "_decayed_rows")
            one = device_constant(init_net, "ONE", 1)
            factor = constant(init_net, self.make_unique_blob_name("weight_decay"), decay)
            blobs[-1] = net.WeightedSum(
                [blobs[-1], one, weights, factor], info.blob + "_decayed_grad"
            )
        return blobs
