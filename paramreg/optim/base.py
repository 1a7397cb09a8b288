"""From a model and a loss to a training net."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from paramreg.arrays import FLOAT16
from paramreg.collector import collector_paused
from paramreg.errors import ParamregError, call_site, did_you_mean, expect, listing, warn
from paramreg.graph import GradientSlice, fresh_name
from paramreg.graph.streams import stream_key
from paramreg.graph.versions import written_by
from paramreg.init import External, Half
from paramreg.init.base import Recorded, init_ops
from paramreg.model import BlobReference, ModelHelper, Net, gradients
from paramreg.model.blob import refuse_foreign
from paramreg.model.net import Blobs, net_of
from paramreg.model.usage import OptimizerUse
from paramreg.ops.emit import Gradient
from paramreg.optim.schedules import Rate, Schedule
from paramreg.optim.selection import Settings, select, stepped
from paramreg.optim.training_net import TrainingNetBuilder, for_training
from paramreg.optim.updates import Updates, values_of, with_values, working_dtype
from paramreg.registry import Parameter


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

    def __init__(self, lr: Rate, **settings: Any) -> None:
        self.defaults: Settings = {"lr": lr, **settings}
        self.check(self.defaults)

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.defaults.items())
        return f"{type(self).__name__}({settings})"

    @property
    def label(self) -> str:
        """Internal: what its state is named after."""
        return type(self).__name__.lower()

    def check(self, settings: Settings) -> None:
        """Internal: refuse settings that make no sense."""
        for key, value in settings.items():
            for number in value if key == "betas" and isinstance(value, tuple | list) else [value]:
                is_valid = isinstance(number, Real) and 0 <= float(number) < float("inf")
                if not (is_valid or (key == "lr" and isinstance(number, Schedule | BlobReference))):
                    also = ", a schedule such as optim.CosineDecay, or model.input('lr', ())"
                    also *= key == "lr"
                    raise ParamregError(
                        f"{key} must be a number of at least 0{also}; got {value!r}."
                    )

    def apply(self, step: Step) -> None:
        """Internal: emit the operators that change `step.value`."""
        raise NotImplementedError

    def apply_to_table(self, step: Step) -> bool:
        """Internal: step the `rows` of the whole table `step.value`, if the rule has a way to."""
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
        steps by the mean gradient of the last n. Each call has its own state. The net follows
        later calls of `tie`, `untie`, `resize`, `reparameterize` and `merge`.
        """
        expect(model, ModelHelper, "minimize takes the model first, then its loss")
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise ParamregError(f"clip_norm must be a positive number, not {clip_norm!r}.")
        if not isinstance(accumulate, Integral) or accumulate < 1:
            raise ParamregError(f"accumulate must be a positive integer, not {accumulate!r}.")
        with collector_paused(), model.transaction():
            selected = select(model, params, self._settings_with)
            losses = gradients.seeds(model.net, loss)
            call = _Minimization(self, model, losses, selected, clip_norm, accumulate)
            commit = call()
            if not call.is_ready:
                raise ParamregError(
                    f"The loss does not depend on {listing(stepped(model.net, selected))}."
                )
            commit()
        model.gradients = call.gradients
        return call.net

    def __setattr__(self, name: str, value: Any) -> None:
        settings = vars(self).get("defaults", {})
        if name in settings and value != settings[name]:
            advice = " For a rate that changes, give a schedule or an input of the model."
            held = f"it stays {settings[name]!r}.{advice * (name == 'lr')}"
            warn(f"Setting {name} has no effect: {held}")
        super().__setattr__(name, value)

    def emitter(self, model: ModelHelper, name: str, taken: Container[str]) -> Updates:
        """Internal: what the updates are emitted on."""
        return Updates(model.registry, name, taken)

    def synchronize(
        self, emit: Updates, model: ModelHelper, found: Mapping[str, Gradient]
    ) -> Mapping[str, Gradient]:
        """Internal: the gradients to step by. Distributed training averages them here."""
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
    if isinstance(gradient, GradientSlice) and parameter.dtype == FLOAT16:
        return gradient  # Its rows were merged in float32.
    values = emit.converted(values_of(gradient), parameter.dtype, working_dtype(parameter))
    return with_values(gradient, values)


def _with_master(model: ModelHelper, name: str) -> Parameter:
    """A parameter, given a master now if it is float16 and has none: small steps would vanish."""
    registry, parameter = model.registry, model.registry[name]
    if parameter.dtype == FLOAT16 and parameter.master is None:
        ops = init_ops(parameter, registry.seed)
        initializer = Half(Recorded(ops, name) if ops else External())
        original = parameter.original or (parameter.initializer if ops else None)
        master = model.net.unused_name(f"{name}_fp32")
        parameter = parameter._replace(initializer=initializer, original=original, master=master)
        registry.declare(parameter)
    return parameter


class _Minimization:
    """One call of `minimize`. Calling it makes the net's operators for the present parameters."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: ModelHelper,
        losses: list[tuple[str, str | None]],
        selected: Mapping[str, Settings],
        clip_norm: float | None,
        accumulate: int,
    ) -> None:
        self.optimizer, self.model, self.losses, self.site = optimizer, model, losses, call_site()
        self.clip_norm, self.accumulate, builder = clip_norm, accumulate, model.net.builder
        #: The model's net as it is at this call.
        self.forward = net_of(builder.copy())
        #: By every name, since an alias may become a parameter.
        self.selected = {own: s for n, s in selected.items() for own in model.registry[n].names}
        self.builder = TrainingNetBuilder(f"{model.name}_train", builder)
        self.builder.header = replace(builder.header, name=f"{model.name}_train", outputs=())
        self.net = net_of(self.builder)
        self.label = fresh_name(optimizer.label, builder.usage.optimizers)
        self.gradients: Mapping[str, Any] = {}
        #: Whether the latest call found a parameter to step.
        self.is_ready = False

    def __call__(self) -> Callable[[], None]:
        """Declares the state. Nothing else changes until what it returns is called."""
        optimizer, model, registry = self.optimizer, self.model, self.model.registry
        settings, losses = stepped(self.forward, self.selected), [name for name, _ in self.losses]
        forward = for_training(self.forward.builder, losses, settings)
        result = gradients.differentiate(self.forward, registry, forward, self.losses, settings)
        ops = [*result.forward, *result.backward]
        emit = optimizer.emitter(model, self.label, set(written_by(ops)))
        emit.site = self.site
        found: Mapping[str, Gradient] = {
            name: _widened(emit, registry[name], grad) for name, grad in result.gradients.items()
        }
        for rate in dict.fromkeys(settings[name]["lr"] for name in found):
            if isinstance(rate, BlobReference):
                refuse_foreign(model.net, rate)
                (blob,) = gradients.known_blobs(self.forward, rate)
                emit.take_rate(rate, blob, self.forward.type_of(blob))
        if found:
            found = optimizer.synchronize(emit, model, found)
            if self.accumulate > 1:
                found = emit.accumulate(found, self.accumulate)
            if self.clip_norm is not None:
                found = emit.clip(found, self.clip_norm)
        for name, gradient in found.items():
            optimizer._update(emit, _with_master(model, name), gradient, settings[name])
        words = [optimizer.label, model.name, *losses, f"{stream_key(*sorted(found)):x}"]
        earlier, self.is_ready = self.gradients, bool(found)

        def commit() -> None:
            usage, use = self.builder.usage, OptimizerUse(" ".join(words), frozenset(found))
            self.builder.hold(self.forward.builder, [*ops, *emit.ops])
            self.builder.is_idle, self.builder.rebuild = not found, self
            usage.optimizers = {**usage.optimizers, self.label: use}
            model.param_init_net.builder.requested.update(dict.fromkeys(emit.declared))
            for parameter in registry.values():
                if own := next(filter(None, map(self.selected.get, parameter.names)), None):
                    self.selected.update(dict.fromkeys(parameter.names, own))
            self.gradients = gradients.Gradients(self.net, result.gradients)
            if model.gradients is earlier:
                model.gradients = self.gradients

        return commit
