"""Caffe2's optimizers. They add update operators to a net, and their state to its init net."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from paramreg.caffe2.errors import Caffe2ValueError, require
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core, scope, workspace
from paramreg.caffe2.python._absent import stand_ins
from paramreg.caffe2.python.modeling.parameter_info import ParameterInfo, master_copy
from paramreg.caffe2.python.optimizer.adaptive import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    RmsPropOptimizer,
)
from paramreg.caffe2.python.optimizer.base import (
    AuxOptimizerParams,
    Optimizer,
    _optimizer_instance_count,
    constant,
    is_sparse,
    reset_optimizer_instance_count,
)
from paramreg.caffe2.python.optimizer.sgd import (
    FP16SgdOptimizer,
    MultiPrecisionSgdOptimizer,
    SgdOptimizer,
    WeightDecayBuilder,
)

globals().update(
    stand_ins(
        "experimental optimizers",
        "DecayAdagradOptimizer FtrlOptimizer GFtrlOptimizer StormOptimizer WngradOptimizer "
        "YellowFinOptimizer build_decay_adagrad build_ftrl build_gftrl build_storm build_wngrad "
        "build_yellowfin",
    )
)

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)
_INJECTION = "lr_injection"


def get_lr_injection() -> Any:
    """The factor on the learning rates of models built with `allow_lr_injection`."""
    return workspace.FetchBlob(_INJECTION)


def set_lr_injection(lr_injection_value: float) -> None:
    """Set that factor for the next runs."""
    workspace.FeedBlob(_INJECTION, np.array([lr_injection_value], np.float32))


def get_param_device(
    param_name: str,
    grad: Any,
    param_to_device: Mapping[str, Any] | None = None,
    default_device: Any = None,
) -> Any:
    """The device of the parameter, else of its gradient, else the default."""
    devices = param_to_device or {}
    names = [param_name, *(reversed(grad) if isinstance(grad, core.GradientSlice) else [grad])]
    device = next((devices[str(name)] for name in names if str(name) in devices), default_device)
    require(device is not None, f"The device of the parameter {param_name!r} is unknown.")
    return device


def _get_param_to_device(model: Any) -> dict[str, Any]:
    """The device of each blob of the init net. It decides the names of some blobs."""
    ops = model.param_init_net.graph().ops
    read = caffe2_pb2.OperatorDef.FromString
    devices = {rest: read(rest).device_option for rest in {op.rest for op in ops}}
    return {blob: devices[op.rest] for op in ops for blob in op.outputs}


def _norm_ratio(model: Any, params: Sequence[ParameterInfo], limit: float) -> Any:
    """The factor that brings the norm of all gradients together down to `limit`."""
    net = model.net
    with core.NameScope("norm_clipped_grad_update"):
        squares = []
        for i, info in enumerate(params):
            grad = info.grad.values if is_sparse(info) else info.grad
            if master_copy(info) is not None:
                grad = net.HalfToFloat(grad, f"grad_{i}_fp32")
            squares.append(net.SumSqrElements(grad, f"grad_{i}_squared_sum"))
        norm = net.Pow(net.Sum(squares, "grad_squared_full_sum"), "global_norm", exponent=0.5)
        most = model.param_init_net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
        return net.Div([most, net.Max([norm, most], "max_norm")], "norm_ratio")


def _multiplier(
    model: Any, params: Sequence[ParameterInfo], max_norm: float | None, injects: bool
) -> Any:
    """The factor on every learning rate, or None."""
    ratio = None
    if max_norm is not None and params:
        if not max_norm > 0:
            raise Caffe2ValueError(f"max_gradient_norm must be positive, not {max_norm}.")
        ratio = _norm_ratio(model, params, max_norm)
    if not injects:
        return ratio
    injected = constant(model.param_init_net, _INJECTION, 1)
    if ratio is None:
        return injected
    return model.net.Mul([ratio, injected], "lr_multiplier", broadcast=1)


def _selected(model: Any, parameters: Iterable[Any] | None) -> list[ParameterInfo]:
    infos: list[ParameterInfo] = list(model.GetOptimizationParamInfo())
    if parameters is None:
        return infos
    names = set(map(str, parameters))
    unknown = names - set(map(str, model.params))
    if unknown:
        raise Caffe2ValueError(f"The model has no parameter {min(unknown)!r} to optimize.")
    return [info for info in infos if info.name in names]


def _build(
    model: Any,
    optimizer: _Optimizer,
    weights_only: bool = False,
    use_param_info_optim: bool = True,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    parameters: Iterable[Any] | None = None,
) -> _Optimizer:
    """Add the update of each parameter that has a gradient, by its own optimizer if it has one."""
    model.Validate()
    params = _selected(model, parameters)
    if weights_only:
        weights = set(map(str, model.weights))
        params = [info for info in params if info.name in weights]

    devices = _get_param_to_device(model)
    default = scope.CurrentDeviceScope() or caffe2_pb2.DeviceOption()
    with model.net.all_or_nothing(), model.param_init_net.all_or_nothing():
        multiplier = _multiplier(model, params, max_gradient_norm, allow_lr_injection)
        optimizer.add_lr_multiplier(multiplier)
        for info in params:
            chosen = info.optimizer if use_param_info_optim and info.optimizer else optimizer
            device = get_param_device(info.name, info.grad, devices, default)
            factor = None if chosen is optimizer else multiplier
            with core.DeviceScope(device), chosen.multiplied(model.net, factor):
                chosen(model.net, model.param_init_net, info)
    return optimizer


def add_weight_decay(model: Any, weight_decay: float) -> None:
    """Add `weight_decay` times each weight to its gradient. Call it before the optimizer."""
    decay = WeightDecayBuilder(weight_decay)
    _build(model, decay, weights_only=True, use_param_info_optim=False)


def _builder(kind: Callable[..., _Optimizer], *positional: str) -> Callable[..., _Optimizer]:
    """The function `build_*` of an optimizer. `positional` orders its optional arguments."""

    def build(model: Any, base_learning_rate: float, *args: Any, **kwargs: Any) -> _Optimizer:
        """Add this optimizer to `model`, and return it.

        `parameters`, `max_gradient_norm` and `allow_lr_injection` are for the model as a whole.
        The optimizer's class takes the other arguments.
        """
        require(len(args) <= len(positional), "Pass the optimizer's settings by name.")
        options = dict(zip(positional, args))
        options |= {name: kwargs.pop(name) for name in _SELECTING if name in kwargs}
        return _build(model, kind(base_learning_rate, **kwargs), **options)

    return build


_SCALING = ("max_gradient_norm", "allow_lr_injection")
_SELECTING = ("parameters", *_SCALING)
build_sgd = _builder(SgdOptimizer, *_SCALING)
build_multi_precision_sgd = _builder(MultiPrecisionSgdOptimizer, *_SCALING)
build_fp16_sgd = _builder(FP16SgdOptimizer)
build_adagrad = _builder(AdagradOptimizer, *_SELECTING)
build_adadelta = _builder(AdadeltaOptimizer, *_SELECTING)
build_adam = _builder(AdamOptimizer, *_SCALING)
build_rms_prop = _builder(RmsPropOptimizer, *_SCALING)
