"""Learning rates as functions of the iteration."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from paramreg.arrays import FLOAT32
from paramreg.errors import ParamregError, did_you_mean, listing
from paramreg.graph import Array, DType
from paramreg.ops.arguments import Ints
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.control.counters import require_counter
from paramreg.ops.shapes import Tensor

#: From the operator's arguments and the iteration to the factor on `base_lr`.
Policy: TypeAlias = Callable[["LearningRate", int], float]


def _power(base: float, exponent: float) -> float:
    """Overflows to infinity, where Python's would raise."""
    return float(np.power(float(base), exponent))


def _ramp(start: float, length: int, i: int) -> float:
    return 1.0 if i >= length else start + (1 - start) * i / length


def _inverse(lr: "LearningRate", i: int) -> float:
    return _power(1 + lr.gamma * i, -lr.power)


def _alter(lr: "LearningRate", i: int) -> float:
    first = lr.active_period if lr.active_first else lr.inactive_period
    return float((i % (lr.active_period + lr.inactive_period) < first) == lr.active_first)


def _hill(lr: "LearningRate", i: int) -> float:
    if i < lr.num_iter:
        return _ramp(lr.start_multiplier, lr.num_iter, i)
    return max(lr.end_multiplier, _inverse(lr, i - lr.num_iter))


def _slope(lr: "LearningRate", i: int) -> float:
    if i < lr.num_iter_1:
        return lr.multiplier_1
    done = (i - lr.num_iter_1) / max(1, lr.num_iter_2 - lr.num_iter_1)
    return max(lr.multiplier_2, lr.multiplier_1 + done * (lr.multiplier_2 - lr.multiplier_1))


def _triangles(base: float, peak: float, half: int, decay: float, i: int) -> float:
    cycle, place = divmod(i, 2 * half)
    return 1 + (abs(peak / base) - 1) * (1 - abs(place / half - 1)) * _power(decay, cycle)


def _cosines(low: float, high: float, period: int, growth: float, shrink: float, i: int) -> float:
    """Half waves from `high` to `low`, each `growth` times as long and `shrink` times as high."""
    if growth == 1:
        wave, done = divmod(i / period, 1)
    else:
        wave = np.floor(np.log(1 + i / period * (growth - 1)) / np.log(growth))
        length = _power(growth, wave)
        done = (i / period - (length - 1) / (growth - 1)) / length
    return _power(shrink, wave) * (low + (high - low) * (1 + math.cos(math.pi * done)) / 2)


def _after_warmup(policy: Policy) -> Policy:
    def warmed(lr: "LearningRate", i: int) -> float:
        i -= lr.constant_warmup_num_iter
        if i < 0:
            return lr.start_warmup_multiplier
        if i < lr.linear_warmup_num_iter:
            return _ramp(lr.start_warmup_multiplier, lr.linear_warmup_num_iter, i)
        return policy(lr, i - lr.linear_warmup_num_iter)

    return warmed


def _composite(lr: "LearningRate", i: int) -> float:
    part = lr.parts[bisect.bisect_left(lr.ends, i, hi=len(lr.parts) - 1)]
    return part.lr_scale * part.factor(part, i)


#: Each policy, and the arguments that must be positive for it.
_POLICIES: dict[str, tuple[Policy, str]] = {
    "fixed": (lambda lr, i: 1.0, ""),
    "step": (lambda lr, i: _power(lr.gamma, i // lr.stepsize), "stepsize gamma"),
    "exp": (lambda lr, i: _power(lr.gamma, i), "gamma"),
    "inv": (_inverse, "gamma power"),
    "poly": (lambda lr, i: _power(max(0, 1 - i / lr.max_iter), lr.power), "max_iter power"),
    "hill": (_hill, ""),
    "alter": (_alter, ""),
    "gate": (lambda lr, i: lr.multiplier_1 if i < lr.num_iter else lr.multiplier_2, ""),
    "slope": (_slope, ""),
    "linearWarmup": (lambda lr, i: _ramp(lr.start_multiplier, lr.num_iter, i), ""),
    "constantWarmup": (lambda lr, i: lr.multiplier if i < lr.num_iter else 1.0, ""),
    "pieceWarmup": (lambda lr, i: lr.m1 if i < lr.n1 else lr.m2 if i < lr.n2 else lr.m3, ""),
    "constantThenLinearWarmup": (_after_warmup(lambda lr, i: 1.0), ""),
    "cyclical": (
        lambda lr, i: _triangles(lr.base_lr, lr.max_lr, lr.stepsize, lr.decay, i),
        "stepsize",
    ),
    "cosine": (
        lambda lr, i: _cosines(lr.min_lr, lr.max_lr, lr.period, lr.t_mult, lr.lr_shrink, i),
        "period t_mult",
    ),
    "compositeCyclical": (
        _after_warmup(
            lambda lr, i: _triangles(
                lr.base_lr, lr.cyclical_max_lr, lr.cyclical_step_size, lr.cyclical_decay, i
            )
        ),
        "cyclical_step_size",
    ),
    "compositeCosine": (
        _after_warmup(
            lambda lr, i: _cosines(
                lr.cosine_min_lr,
                lr.cosine_max_lr,
                lr.cosine_period,
                lr.cosine_t_mult,
                lr.cosine_lr_shrink,
                i,
            )
        ),
        "cosine_period cosine_t_mult",
    ),
    "composite": (_composite, ""),
}


@register_op
class LearningRate(Operator):
    """`base_lr` times a factor that `policy` derives from the iteration.

    The policy "composite" takes the arguments of its n-th part as `sub_policy_<n>_<argument>`.
    """

    inputs = "iter:computed"
    outputs = "lr"
    stops_gradient = True
    base_lr: float
    policy: str
    stepsize: int = 0
    gamma: float = 0.0
    power: float = 0.0
    max_iter: int = -1
    num_iter: int = 0
    start_multiplier: float = 0.0
    end_multiplier: float = 0.0
    multiplier: float = 0.5
    multiplier_1: float = 1.0
    multiplier_2: float = 1.0
    num_iter_1: int = 0
    num_iter_2: int = 0
    active_first: bool = True
    active_period: int = -1
    inactive_period: int = -1
    m1: float = 0.5
    m2: float = 0.5
    m3: float = 0.5
    n1: int = 0
    n2: int = 0
    min_lr: float = 0.1
    max_lr: float = 0.005
    decay: float = 1.0
    period: int = 50
    t_mult: float = 1.0
    lr_shrink: float = 0.99
    start_warmup_multiplier: float = 0.1
    constant_warmup_num_iter: int = 10_000_000
    linear_warmup_num_iter: int = 10_000_000
    cyclical_max_lr: float = 0.05
    cyclical_step_size: int = 1_000_000
    cyclical_decay: float = 1.0
    cosine_min_lr: float = 0.1
    cosine_max_lr: float = 0.5
    cosine_period: int = 50
    cosine_t_mult: float = 1.0
    cosine_lr_shrink: float = 0.99
    sub_policy_num_iters: Ints = ()
    #: Counts only in a part of a composite policy.
    lr_scale: float = 1.0

    def setup(self) -> None:
        if self.policy not in _POLICIES:
            hint = did_you_mean(self.policy, _POLICIES) or f" Use {listing(_POLICIES, 24)}."
            raise ParamregError(f"there is no policy {self.policy!r}.{hint}")
        self.factor, positive = _POLICIES[self.policy]
        for name in positive.split():
            self._require(getattr(self, name) > 0, f"a positive {name!r}")
        periods = self.active_period, self.inactive_period
        if self.policy == "alter":
            self._require(min(periods) >= 0 < sum(periods), "active_period and inactive_period")
        elif self.policy in ("cyclical", "compositeCyclical"):
            self._require(self.base_lr != 0, "a 'base_lr' other than 0")
        elif self.policy == "cosine" and "max_lr" not in self.args:
            self.max_lr = 0.5
        elif self.policy == "composite":
            lengths = self.sub_policy_num_iters
            self._require(min(lengths, default=0) > 0, "positive 'sub_policy_num_iters'")
            self.ends = list(itertools.accumulate(lengths))
            self.parts = [self._part(f"sub_policy_{n}_") for n in range(len(lengths))]

    def _require(self, condition: bool, what: str) -> None:
        if not condition:
            raise ParamregError(f"the policy {self.policy!r} needs {what}")

    def _part(self, prefix: str) -> "LearningRate":
        args = {k.removeprefix(prefix): v for k, v in self.args.items() if k.startswith(prefix)}
        self._require("policy" in args, f"'{prefix}policy'")
        self._require("sub_policy_num_iters" not in args, "parts that are not composite")
        return LearningRate({"base_lr": self.base_lr, **args}, 1, 1)

    def infer(self, counter: Tensor) -> Tensor:
        require_counter(counter)
        return Tensor((), FLOAT32)

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [FLOAT32]

    def run(self, counter: Array) -> Array:
        return np.array(self.base_lr * self.factor(self, counter.item()), FLOAT32)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        warmup = {"constant_warmup_num_iter": 2, "linear_warmup_num_iter": 3}
        cosine = {"min_lr": 0.2, "max_lr": 0.9, "period": 3, "t_mult": 1.5, "lr_shrink": 0.8}
        parts = {"0_policy": "exp", "0_gamma": 0.9, "1_policy": "fixed", "1_lr_scale": 0.3}
        settings: list[tuple[str, dict[str, Any]]] = [
            ("fixed", {}),
            ("step", {"stepsize": 3, "gamma": 0.5}),
            ("exp", {"gamma": 0.9}),
            ("inv", {"gamma": 0.1, "power": 0.75}),
            ("poly", {"max_iter": 30, "power": 2.0}),
            ("hill", {"num_iter": 4, "gamma": 0.5, "power": 1.0, "end_multiplier": 0.3}),
            ("alter", {"active_period": 2, "inactive_period": 3, "active_first": draw.dim(0, 1)}),
            ("gate", {"num_iter": 5, "multiplier_1": 0.2, "multiplier_2": 0.7}),
            ("slope", {"num_iter_1": 2, "num_iter_2": 9, "multiplier_1": 0.9, "multiplier_2": 0.2}),
            ("linearWarmup", {"num_iter": 8, "start_multiplier": 0.1}),
            ("constantWarmup", {"num_iter": 5, "multiplier": 0.3}),
            ("pieceWarmup", {"m1": 0.1, "n1": 3, "m2": 0.4, "n2": 8, "m3": 0.9}),
            ("constantThenLinearWarmup", {**warmup, "start_warmup_multiplier": 0.3}),
            ("cyclical", {"max_lr": 3.0, "stepsize": 3, "decay": 0.8}),
            ("cyclical", {"stepsize": 2}),
            ("cosine", cosine),
            ("cosine", {}),
            ("compositeCyclical", {**warmup, "cyclical_step_size": 2}),
            ("compositeCosine", {**warmup, **{f"cosine_{k}": v for k, v in cosine.items()}}),
            ("compositeCosine", warmup),
            (
                "composite",
                {f"sub_policy_{k}": v for k, v in {**parts, "num_iters": (4, 4)}.items()},
            ),
        ]
        for policy, args in settings:
            for i in (draw.dim(1, 5), draw.dim(6, 16)):
                yield case(np.array([i], "int64"), base_lr=-2.0, policy=policy, **args)
