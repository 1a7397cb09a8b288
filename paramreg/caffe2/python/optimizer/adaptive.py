"""The optimizers that scale each element's step by its past gradients."""

from typing import Any

from paramreg.caffe2.errors import require
from paramreg.caffe2.python import core
from paramreg.caffe2.python.modeling.parameter_info import ParameterInfo
from paramreg.caffe2.python.optimizer.base import (
    Optimizer,
    device_constant,
    is_sparse,
    refuse_options,
    shape_of,
)


class _Adaptive(Optimizer):
    _rate_attribute = "alpha"

    def __init__(
        self,
        alpha: float,
        epsilon: float,
        policy: str,
        aggregator: str | None,
        engine: str,
        kwargs: dict[str, Any],
    ) -> None:
        super().__init__()
        self.alpha = alpha
        self.epsilon = epsilon
        self.policy = policy
        self.sparse_dedup_aggregator = aggregator
        self.engine = engine
        self.init_kwargs = kwargs

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        if self.alpha != 0:
            self._update(net, param_init_net, param_info)

    def _update(self, net: core.Net, init_net: core.Net, info: ParameterInfo) -> None:
        raise NotImplementedError

    def _floats(self, *names: str) -> dict[str, float]:
        """These settings, as an operator's arguments."""
        return {name: float(getattr(self, name)) for name in names}


def _variant(net: core.Net, kind: str, info: ParameterInfo, row_wise: bool = False) -> Any:
    """The builder of the operator `kind` that suits the gradient."""
    return getattr(net, "RowWise" * bool(row_wise) + "Sparse" * is_sparse(info) + kind)


class AdagradOptimizer(_Adaptive):
    """Adagrad. Its `weight_decay` spares parameters with one axis."""

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1,
        weight_decay: float = 0.0,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        lars: float | None = None,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        pruning_options: Any = None,
        swa_options: Any = None,
        ema_options: Any = None,
        weight_scale: Any = None,
        counter_halflife: int = -1,
        **kwargs: Any,
    ) -> None:
        refuse_options(
            pruning_options=pruning_options,
            swa_options=swa_options,
            ema_options=ema_options,
            weight_scale=weight_scale,
            counter_halflife=counter_halflife > 0,
        )
        require(
            lars is None or not weight_decay, "Adagrad takes 'lars' or 'weight_decay', not both."
        )
        super().__init__(alpha, epsilon, policy, sparse_dedup_aggregator, engine, kwargs)
        self.decay = decay
        self.weight_decay = weight_decay
        self.rowWise = rowWise
        self.lars = lars
        self.output_effective_lr = output_effective_lr
        self.output_effective_lr_and_update = output_effective_lr_and_update

    def _update(self, net: core.Net, init_net: core.Net, info: ParameterInfo) -> None:
        args, extras = self._floats("epsilon"), []
        if is_sparse(info):
            require(
                self.decay == 1, f"'decay' cannot apply to {info.name!r}: its gradient is sparse."
            )
        else:
            args |= self._floats("decay")
            if self.output_effective_lr or self.output_effective_lr_and_update:
                extras.append(f"{info.name}_effective_lr")
            if self.output_effective_lr_and_update:
                extras.append(f"{info.name}_update")
        if self.weight_decay and len(shape_of(init_net, info) or ()) != 1:
            args |= self._floats("weight_decay")
        if self.rowWise:
            moment = self._row_zeros(init_net, info, f"{info.name}_avg_squared_sum")
        else:
            moment = self._zeros(init_net, info.blob, f"{info.name}_squared_sum")
        self._use_lars(net, init_net, info, self.lars)
        lr, _ = self._rate(net, init_net)
        inputs = [info.blob, moment, *self._gradient(net, init_net, info), lr]
        _variant(net, "Adagrad", info, self.rowWise)(inputs, [info.blob, moment, *extras], **args)


class AdadeltaOptimizer(_Adaptive):
    """Adadelta."""

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 0.95,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, epsilon, policy, sparse_dedup_aggregator, engine, kwargs)
        self.decay = decay

    def _update(self, net: core.Net, init_net: core.Net, info: ParameterInfo) -> None:
        lr, _ = self._rate(net, init_net)
        state = [info.blob]
        for suffix in ("_squared_moment", "_squared_moment_update"):
            state.append(self._zeros(init_net, info.blob, info.name + suffix))
        inputs = [*state, *self._gradient(net, init_net, info), lr]
        _variant(net, "Adadelta", info)(inputs, state, **self._floats("epsilon", "decay"))


class AdamOptimizer(_Adaptive):
    """Adam. As in Caffe2, the first update corrects the bias as if it were the second."""

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = "fixed",
        use_lr_adaption: bool = False,
        lr_alpha: float = 0.01,
        normalized_lr_adaption: bool = True,
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        enableRAdam: bool = False,
        use_smart_decay: bool = False,
        **kwargs: Any,
    ) -> None:
        refuse_options(use_smart_decay=use_smart_decay)
        super().__init__(alpha, epsilon, policy, sparse_dedup_aggregator, engine, kwargs)
        self.beta1 = beta1
        self.beta2 = beta2
        self.use_lr_adaption = use_lr_adaption
        self.lr_alpha = lr_alpha
        self.normalized_lr_adaption = normalized_lr_adaption
        self.rowWise = rowWise
        self.enableRAdam = enableRAdam

    def _update(self, net: core.Net, init_net: core.Net, info: ParameterInfo) -> None:
        param = info.blob
        state = [param, self._zeros(init_net, param, param + "_first_moment")]
        if self.rowWise:
            state.append(self._row_zeros(init_net, info, param + "_avg_second_moment"))
        else:
            state.append(self._zeros(init_net, param, param + "_second_moment"))
        lr, iteration = self._rate(net, init_net)
        self._aux_params.shared.append(iteration)
        args: dict[str, Any] = self._floats("beta1", "beta2", "epsilon")
        if is_sparse(info) and not self.rowWise:
            args["enableRAdam"] = int(self.enableRAdam)
        grad = self._gradient(net, init_net, info)
        extras = [f"{param}_effective_grad"] if self.use_lr_adaption else []
        update = _variant(net, "Adam", info, self.rowWise)
        outputs = update([*state, *grad, lr, iteration], [*state, *extras], **args)
        if self.use_lr_adaption:
            net.LearningRateAdaption(
                [lr, grad[-1], outputs[-1]],
                [lr],
                lr_alpha=float(self.lr_alpha),
                normalized_lr_adaption=int(self.normalized_lr_adaption),
            )


class RmsPropOptimizer(_Adaptive):
    """RMSProp, for dense gradients."""

    def __init__(
        self,
        alpha: float = 0.01,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-5,
        policy: str = "fixed",
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, epsilon, policy, None, engine, kwargs)
        self.decay = decay
        self.momentum = momentum

    def _update(self, net: core.Net, init_net: core.Net, info: ParameterInfo) -> None:
        require(not is_sparse(info), f"RMSProp cannot use the sparse gradient of {info.name!r}.")
        param, one = info.blob, device_constant(init_net, "ONE", 1)
        lr, _ = self._rate(net, init_net, -1)
        step = init_net.ConstantFill([param], f"{param}_grad_o", value=0.0)
        squares = self._zeros(init_net, param, f"{param}_mean_squares")
        moment = self._zeros(init_net, param, f"{param}_momentum")
        inputs = [*self._gradient(net, init_net, info), squares, moment, one]
        net.RmsProp(inputs, [step, squares, moment], **self._floats("decay", "momentum", "epsilon"))
        net.MomentumSGDUpdate([step, moment, lr, param], [step, moment, param])
