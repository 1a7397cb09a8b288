"""From a model and a loss to a training net."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from paramreg.errors import ParamregError, call_site, did_you_mean, listing
from paramreg.graph import GradientSlice, Op, Versions, fresh_name
from paramreg.model import ModelHelper, Net, gradients
from paramreg.model.net import Blobs
from paramreg.ops.emit import Gradient
from paramreg.optim.schedules import Schedule
from paramreg.optim.selection import Settings, select
from paramreg.optim.updates import Updates, values_of, with_values, working_dtype
from paramreg.params import Parameter
from paramreg.passes.partial import for_testing


@dataclass
class Step:
    """What an update rule works on: a whole parameter, or the rows that have a gradient."""

    emit: Updates
    parameter: Parameter
    settings: Settings
    #: The blobs of the value, to be changed in place, of its gradient and of the learning rate.
    value: str
    grad: str
    lr: str
    #: The blob of the row ids, if `value` and `grad` are only those rows.
    rows: str | None = None

    def __post_init__(self) -> None:
        self._gathered: dict[str, str] = {}

    def state(self, slot: str, start: float = 0) -> str:
        """State with an element for each of `value`, to be changed in place."""
        return self.part_of(self.emit.state(self.parameter, slot, start=start))

    def part_of(self, blob: str) -> str:
        """The part of a table that this step covers. `finish` writes it back."""
        if self.rows is None:
            return blob
        self._gathered[blob] = self.emit.Gather([blob, self.rows])
        return self._gathered[blob]

    def finish(self) -> None:
        """Write the changed rows back to their tables."""
        for table, part in self._gathered.items():
            self.emit.ScatterAssign([table, self.rows, part], [table])

    def decayed_grad(self) -> str:
        """The gradient plus that of the weight decay."""
        decay = self.settings["weight_decay"]
        return self.emit.combine((self.grad, 1), (self.value, decay)) if decay else self.grad


class Optimizer:
    """The base of all optimizers. A subclass gives its settings and its rule, `apply`."""

    def __init__(self, lr: float | Schedule, **settings: Any) -> None:
        self.defaults: Settings = {"lr": lr, **settings}
        self.check(self.defaults)

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.defaults.items())
        return f"{type(self).__name__}({settings})"

    @property
    def label(self) -> str:
        """What its state is named after."""
        return type(self).__name__.lower()

    def check(self, settings: Settings) -> None:
        """Refuse settings that make no sense."""
        for key, value in settings.items():
            for number in value if isinstance(value, tuple | list) else [value]:
                is_valid = isinstance(number, Real) and 0 <= float(number) < float("inf")
                if not (is_valid or (key == "lr" and isinstance(number, Schedule))):
                    also = ", or a schedule such as optim.CosineDecay" if key == "lr" else ""
                    raise ParamregError(
                        f"{key} must be a number of at least 0{also}; got {value!r}."
                    )

    def apply(self, step: Step) -> None:
        """Emit the operators that change `step.value`."""
        raise NotImplementedError

    def apply_to_table(self, step: Step) -> bool:
        """Step the `rows` of the whole table `step.value` directly, if the rule has a way to."""
        return False

    def minimize(
        self,
        model: ModelHelper,
        loss: Blobs,
        *,
        params: Any = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> Net:
        """A new net that runs `model.net`, and takes a step on the sum of the losses.

        `params` selects parameters, or lists groups with their own settings:
        `[{"params": biases, "weight_decay": 0}, {}]`, where the last one holds all others.
        `clip_norm` limits the joint norm of the gradients. With `accumulate=n`, every n-th run
        steps by the mean gradient of the last n. Each call has its own state.
        """
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise ParamregError(f"clip_norm must be a positive number, not {clip_norm!r}.")
        if not isinstance(accumulate, Integral) or accumulate < 1:
            raise ParamregError(f"accumulate must be a positive integer, not {accumulate!r}.")
        registry = model.registry
        with model.transaction():
            selected = select(model, params, self._settings_with)
            losses = gradients.seeds(model.net, loss)
            forward = self.forward(model, _for_training(model.net, losses, selected))
            result = gradients.differentiate(model.net, registry, forward, losses, selected)
            if not result.gradients:
                raise ParamregError(f"The loss does not depend on {listing(selected)}.")

            ops = [*result.forward, *result.backward]
            taken = {name for op in ops for name in op.outputs}
            emit = self.emitter(model, fresh_name(self.label, registry.optimizers), taken)
            emit.site = call_site()
            found = {
                name: _widened(emit, registry[name], g) for name, g in result.gradients.items()
            }
            found = self.synchronize(emit, model, found)
            if accumulate > 1:
                found = emit.accumulate(found, accumulate)
            if clip_norm is not None:
                found = emit.clip(found, clip_norm)
            for name, gradient in found.items():
                self._update(emit, registry[name], gradient, selected[name])

            net = model.net.derive(f"{model.name}_train", [*ops, *emit.ops])
            registry.optimizers.add(emit.stem)
            model.param_init_net.requested.update(dict.fromkeys(emit.declared))
            model.adopt_gradients(gradients.Gradients(net, result.gradients))
        return net

    def forward(self, model: ModelHelper, ops: Sequence[Op]) -> Sequence[Op]:
        """The forward operators to differentiate. Distributed training changes them."""
        return ops

    def emitter(self, model: ModelHelper, name: str, taken: Container[str]) -> Updates:
        """What the updates are emitted on."""
        return Updates(model.registry, name, taken)

    def synchronize(
        self, emit: Updates, model: ModelHelper, found: Mapping[str, Gradient]
    ) -> Mapping[str, Gradient]:
        """The gradients to step by. Distributed training averages them here."""
        return found

    def _settings_with(self, changes: Settings) -> Settings:
        for key in changes.keys() - self.defaults.keys():
            hint = did_you_mean(str(key), self.defaults)
            raise ParamregError(f"{type(self).__name__} has no setting {key!r}.{hint}")
        settings = {**self.defaults, **changes}
        self.check(settings)
        return settings

    def _update(
        self, emit: Updates, parameter: Parameter, gradient: Gradient, settings: Settings
    ) -> None:
        """Step one parameter: its master if it has one, and only the rows that have a gradient."""
        name, narrow, wide = parameter.name, parameter.dtype, working_dtype(parameter)
        rows = gradient.indices if isinstance(gradient, GradientSlice) else None
        lr = emit.number(settings["lr"])
        step = Step(emit, parameter, settings, name, values_of(gradient), lr, rows)
        if narrow == wide and rows and self.apply_to_table(step):
            return
        if narrow == wide or parameter.master:
            step.value = step.part_of(parameter.master or name)
        else:
            step.value = emit.converted(emit.Gather([name, rows]) if rows else name, narrow, wide)
        self.apply(step)
        step.finish()
        if narrow != wide:
            rounded = emit.converted(step.value, wide, narrow, None if rows else name)
            if rows:
                emit.ScatterAssign([name, rows, rounded], [name])


def _widened(emit: Updates, parameter: Parameter, gradient: Gradient) -> Gradient:
    values = emit.converted(values_of(gradient), parameter.dtype, working_dtype(parameter))
    return with_values(gradient, values)


def _for_training(net: Net, losses: Sequence[tuple[str, Any]], stepped: Container[str]) -> list[Op]:
    """The net's operators, fit for a training net.

    Batch norm that the losses do not need goes into test mode, so its inputs need not be fed.
    A lookup in a table that is stepped refuses negative ids, as its update would too late.
    """
    versions: Versions = net.versions()
    needed = set(versions.ancestors(versions.final[n] for n, _ in losses if n in versions.final))
    has_gradients = any(op.is_gradient for op in versions.ops)
    ops = []
    for index, op in enumerate(versions.ops):
        if op.type == "Gather" and op.inputs[0] in stepped:
            op = op._replace(args={"wrap_indices": False, **op.args})
        if index not in needed and not has_gradients and any(map(net.holds_parameter, op.outputs)):
            op = for_testing(op)
        ops.append(op)
    return ops
