"""Gradient descent in full and half precision, and weight decay."""

from typing import Any

from paramreg.caffe2.errors import Caffe2ValueError, require
from paramreg.caffe2.python import core
from paramreg.caffe2.python.modeling.parameter_info import ParameterInfo, master_copy
from paramreg.caffe2.python.optimizer.base import Optimizer, device_constant, is_sparse


def _require_dense(info: ParameterInfo, optimizer: Optimizer) -> None:
    kind = type(optimizer).__name__
    require(not is_sparse(info), f"{kind} cannot use the sparse gradient of {info.name!r}.")


class SgdOptimizer(Optimizer):
    """Gradient descent. With momentum it is Nesterov's, unless told otherwise."""

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.base_learning_rate = base_learning_rate
        self.policy = policy
        self.momentum = momentum
        self.nesterov = nesterov
        self.sparse_dedup_aggregator = sparse_dedup_aggregator
        self.lars = lars
        self.init_kwargs = kwargs

    def _momentum_args(self) -> dict[str, Any]:
        return {"momentum": float(self.momentum), "nesterov": int(self.nesterov)}

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        if self.base_learning_rate == 0:
            return
        param = param_info.blob
        self._use_lars(net, param_init_net, param_info, self.lars)
        lr, _ = self._rate(net, param_init_net, -1 if self.momentum > 0 else 1)
        one = device_constant(param_init_net, "ONE", 1)
        self._aux_params.shared.append(one)
        *ids, grad = self._gradient(net, param_init_net, param_info)
        if self.momentum > 0:
            moment = self._zeros(param_init_net, param, f"{param}_momentum")
            update = net.SparseMomentumSGDUpdate if ids else net.MomentumSGDUpdate
            update([grad, moment, lr, param, *ids], [grad, moment, param], **self._momentum_args())
        else:
            update = net.ScatterWeightedSum if ids else net.WeightedSum
            update([param, one, *ids, grad, lr], param)


class MultiPrecisionSgdOptimizer(SgdOptimizer):
    """Updates the float32 copy of a float16 parameter, and rounds that into the parameter."""

    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: str = "fixed",
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            base_learning_rate, policy, momentum, nesterov, sparse_dedup_aggregator, **kwargs
        )

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        master = master_copy(param_info)
        if master is None or self.base_learning_rate == 0:
            super()._run(net, param_init_net, param_info)
            return
        _require_dense(param_info, self)
        lr, _ = self._rate(net, param_init_net, -1)
        moment = self._zeros(param_init_net, master, f"{param_info.name}_momentum")
        widened = net.HalfToFloat(param_info.grad, param_info.grad + "_fp32")
        [grad] = self._gradient(net, param_init_net, ParameterInfo(None, master, grad=widened))
        net.MomentumSGDUpdate(
            [grad, moment, lr, master], [grad, moment, master], **self._momentum_args()
        )
        net.FloatToHalf(master, param_info.blob)


class FP16SgdOptimizer(SgdOptimizer):
    """Momentum and weight decay, on float16 parameters themselves."""

    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: str = "fixed",
        nesterov: bool = True,
        weight_decay: float = 0.0001,
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            base_learning_rate, policy, momentum, nesterov, sparse_dedup_aggregator, **kwargs
        )
        self.weight_decay = weight_decay

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        if self.base_learning_rate == 0:
            return
        _require_dense(param_info, self)
        param, grad, master = param_info.blob, param_info.grad, master_copy(param_info)
        lr, _ = self._rate(net, param_init_net, -1)
        moment = param_init_net.ConstantFill([param], f"{param}_momentum_fp32", value=0.0)
        halved = param_init_net.FloatToHalf(moment, f"{param}_momentum")
        update = net.FP32MomentumSGDUpdate
        if master is not None:
            update, moment = net.FP16MomentumSGDUpdate, halved
        self._aux_params.local.append(moment)
        args = {**self._momentum_args(), "weight_decay": float(self.weight_decay)}
        update([grad, moment, lr, param], [grad, moment, param], **args)


class WeightDecayBuilder(Optimizer):
    """Adds `weight_decay` times the parameter to its gradient."""

    def __init__(self, weight_decay: float) -> None:
        super().__init__()
        self.weight_decay = weight_decay

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        if is_sparse(param_info):
            raise Caffe2ValueError(
                f"Weight decay needs a dense gradient, but {param_info.name!r} has a sparse one."
            )
        one = device_constant(param_init_net, "ONE", 1)
        decay = device_constant(param_init_net, "wd", self.weight_decay)
        net.WeightedSum([param_info.grad, one, param_info.blob, decay], param_info.grad)
