"""The update rules. Their settings are named and defaulted as in `torch.optim`."""

from paramreg.arrays import FLOAT32
from paramreg.errors import ParamregError
from paramreg.optim.base import Optimizer, Step
from paramreg.optim.schedules import Rate
from paramreg.optim.selection import Settings
from paramreg.optim.updates import working_dtype


class SGD(Optimizer):
    """Gradient descent, with momentum if asked. Real Caffe2 can run its training net."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings["nesterov"] and (not settings["momentum"] or settings["dampening"]):
            raise ParamregError("nesterov needs a momentum, and no dampening.")

    def apply(self, step: Step) -> None:
        emit, momentum, dampening = step.emit, step.settings["momentum"], step.settings["dampening"]
        direction = grad = step.decayed_grad()
        if momentum:
            # The first gradient is not dampened, so its weight is state that starts at 1.
            gain = emit.state(step.parameter, "gain", (), FLOAT32, 1) if dampening else 1
            buffer = step.state("momentum_buffer")
            direction = emit.combine((buffer, momentum), (grad, gain), in_place=True)
            if dampening:
                emit.ConstantFill([], [gain], value=1.0 - dampening)
            if step.settings["nesterov"]:
                direction = emit.combine((grad, 1), (buffer, momentum))
        emit.combine((step.value, 1), (direction, emit.negative(step.lr)), in_place=True)


class Adagrad(Optimizer):
    """Adagrad. With `row_wise`, each row keeps one sum, of the mean of its squared gradients."""

    def __init__(
        self,
        lr: Rate = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        row_wise: bool = False,
    ) -> None:
        super().__init__(
            lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            row_wise=row_wise,
        )

    def apply(self, step: Step) -> None:
        emit, value, grad = step.emit, step.value, step.decayed_grad()
        total = step.part_of(self._sum(step))
        if self._is_row_wise(step):
            axes = tuple(range(1, len(step.parameter.shape)))
            emit.Add([total, emit.ReduceMean([emit.Sqr([grad])], axes=axes, keepdims=0)], [total])
            eps = emit.converted(
                emit.number(step.settings["eps"]), FLOAT32, working_dtype(step.parameter)
            )
            divisor = emit.Add([emit.Sqrt([total]), eps])
            direction = emit.Div([grad, divisor], broadcast=1, axis=0)
            emit.combine((value, 1), (direction, self._rate(step)), in_place=True)
        else:
            inputs = [value, total, grad, self._rate(step)]
            emit.Adagrad(inputs, inputs[:2], epsilon=float(step.settings["eps"]))

    def apply_to_table(self, step: Step) -> bool:
        if step.settings["weight_decay"]:
            return False
        kind = "RowWiseSparseAdagrad" if self._is_row_wise(step) else "SparseAdagrad"
        inputs = [step.value, self._sum(step), str(step.rows), step.grad, self._rate(step)]
        step.emit.add(kind, inputs, inputs[:2], epsilon=float(step.settings["eps"]))
        return True

    @staticmethod
    def _is_row_wise(step: Step) -> bool:
        return bool(step.settings["row_wise"]) and len(step.parameter.shape) > 1

    def _sum(self, step: Step) -> str:
        shape = step.parameter.shape[:1] if self._is_row_wise(step) else None
        start = step.settings["initial_accumulator_value"]
        return step.emit.state(step.parameter, "sum", shape, start=start)

    @staticmethod
    def _rate(step: Step) -> str:
        """The decayed rate, negative as Caffe2's operators take it."""
        emit, rate, decay = step.emit, step.emit.negative(step.lr), step.settings["lr_decay"]
        if decay:
            taken = emit.steps_before(emit.counter(step.parameter, "step"))
            rate = emit.Div([rate, emit.combine((taken, decay), (emit.number(1), 1))])
        return rate


class Adam(Optimizer):
    """Adam. With a sparse gradient, the averages of the other rows stay as they are."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        betas = settings["betas"]
        if not (isinstance(betas, tuple | list) and len(betas) == 2 and max(betas) < 1):
            raise ParamregError(f"betas must be two numbers below 1, not {betas!r}.")

    def apply(self, step: Step) -> None:
        self._adam(step, step.decayed_grad())

    def _adam(self, step: Step, grad: str) -> None:
        changed = [step.value, step.state("exp_avg"), step.state("exp_avg_sq")]
        peak = [step.state("max_exp_avg_sq")] if step.settings["amsgrad"] else []
        count = step.emit.counter(step.parameter, "step")
        beta1, beta2 = map(float, step.settings["betas"])
        step.emit.AdamUpdate(
            [*changed, grad, step.lr, count, *peak],
            changed + peak,
            beta1=beta1,
            beta2=beta2,
            epsilon=float(step.settings["eps"]),
        )


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad)

    def apply(self, step: Step) -> None:
        emit, decay = step.emit, step.settings["weight_decay"]
        if decay:
            kept = emit.combine((emit.number(1), 1), (step.lr, -decay))
            emit.combine((step.value, kept), in_place=True)
        self._adam(step, step.grad)


class RMSProp(Optimizer):
    """RMSProp."""

    def __init__(
        self,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        super().__init__(
            lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )

    def apply(self, step: Step) -> None:
        settings, grad = step.settings, step.decayed_grad()
        changed = [step.value, step.state("square_avg")]
        extra = [step.state("momentum_buffer")] if settings["momentum"] else []
        extra += [step.state("grad_avg")] if settings["centered"] else []
        step.emit.RMSPropUpdate(
            [*changed, grad, step.lr, *extra],
            changed + extra,
            alpha=float(settings["alpha"]),
            epsilon=float(settings["eps"]),
            momentum=float(settings["momentum"]),
            centered=bool(settings["centered"]),
        )
