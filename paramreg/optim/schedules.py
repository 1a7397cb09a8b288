"""Learning-rate schedules. They are operators in the training net, so checkpoints resume them."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypeAlias

from paramreg.errors import ParamregError
from paramreg.model import BlobReference
from paramreg.ops.emit import Emitter


def scalar(emit: Emitter, value: float) -> Any:
    """A blob of one float."""
    return emit.ConstantFill([], shape=(1,), value=float(value))


@dataclass(frozen=True)
class Schedule:
    """A learning rate that depends on the number of steps taken so far."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), int("step" in field.name)
            nests = isinstance(value, Schedule) and (type(self), field.name) == (Warmup, "lr")
            if not nests and not (isinstance(value, Real) and float(value) >= least):
                raise ParamregError(
                    f"{type(self).__name__}: {field.name} must be a number of at least {least}, "
                    f"not {value!r}."
                )

    def rate(self, emit: Emitter, taken: str) -> Any:
        """Internal: the rate's blob, given that of the number of steps taken, as one float."""
        raise NotImplementedError


#: A learning rate: a number, a schedule, or a scalar blob such as an input that the loop feeds.
Rate: TypeAlias = float | Schedule | BlobReference


def _power(emit: Emitter, lr: float, gamma: float, exponent: str) -> Any:
    return emit.Scale([emit.Pow([scalar(emit, gamma), exponent])], scale=float(lr))


def _progress(emit: Emitter, taken: str, steps: int) -> Any:
    return emit.Clip([emit.Div([taken, scalar(emit, steps)])], min=0.0, max=1.0)


def _affine(emit: Emitter, x: str, slope: float, offset: float) -> Any:
    return emit.Add([emit.Scale([x], scale=float(slope)), scalar(emit, offset)])


@dataclass(frozen=True)
class StepDecay(Schedule):
    """`lr`, multiplied by `gamma` after every `step_size` steps."""

    lr: float
    step_size: int
    gamma: float = 0.1

    def rate(self, emit: Emitter, taken: str) -> Any:
        drops = emit.Floor([emit.Div([taken, scalar(emit, self.step_size)])])
        return _power(emit, self.lr, self.gamma, drops)


@dataclass(frozen=True)
class ExponentialDecay(Schedule):
    """`lr`, multiplied by `gamma` after every step."""

    lr: float
    gamma: float

    def rate(self, emit: Emitter, taken: str) -> Any:
        return _power(emit, self.lr, self.gamma, taken)


@dataclass(frozen=True)
class LinearDecay(Schedule):
    """A straight line from `lr` to `final` over `steps` steps, then `final`."""

    lr: float
    steps: int
    final: float = 0.0

    def rate(self, emit: Emitter, taken: str) -> Any:
        return _affine(emit, _progress(emit, taken, self.steps), self.final - self.lr, self.lr)


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """Half a cosine wave from `lr` to `final` over `steps` steps, then `final`."""

    lr: float
    steps: int
    final: float = 0.0

    def rate(self, emit: Emitter, taken: str) -> Any:
        wave = emit.Cos([emit.Scale([_progress(emit, taken, self.steps)], scale=math.pi)])
        return _affine(emit, wave, (self.lr - self.final) / 2, (self.lr + self.final) / 2)


@dataclass(frozen=True)
class Warmup(Schedule):
    """A rate or another schedule, of which step k takes the share k / `steps` until it is whole."""

    lr: float | Schedule
    steps: int

    def rate(self, emit: Emitter, taken: str) -> Any:
        full = self.lr.rate(emit, taken) if isinstance(self.lr, Schedule) else scalar(emit, self.lr)
        return emit.Mul([full, _progress(emit, emit.Add([taken, scalar(emit, 1)]), self.steps)])
