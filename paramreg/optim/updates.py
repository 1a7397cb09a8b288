"""The part of a training net that follows the gradients: its state, constants and stages."""

import functools
import math
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from paramreg import init
from paramreg.arrays import FLOAT16, FLOAT32, FLOAT64, INT64, Array
from paramreg.errors import ShapeError
from paramreg.graph import DType, GradientSlice, Shape, TensorType
from paramreg.init.base import init_ops
from paramreg.ops.arguments import dtype_code
from paramreg.ops.emit import Emitter, Gradient
from paramreg.optim.schedules import Rate, Schedule, scalar
from paramreg.passes import sums
from paramreg.registry import Parameter, Registry, Role
from paramreg.registry.registry import Formula


def working_dtype(parameter: Parameter) -> DType:
    """The dtype in which a parameter is stepped, and in which its state is kept."""
    return FLOAT64 if parameter.dtype == FLOAT64 else FLOAT32


def values_of(gradient: Gradient) -> str:
    """The blob that holds a gradient's numbers."""
    return gradient if isinstance(gradient, str) else gradient.values


def with_values(gradient: Gradient, values: str) -> Gradient:
    """A gradient of the same kind and rows, with other numbers."""
    return values if isinstance(gradient, str) else GradientSlice(gradient.indices, values)


class Updates(Emitter):
    """Emits the updates of one call of `minimize`, and registers the state that they keep."""

    def __init__(self, registry: Registry, name: str, taken: Container[str]) -> None:
        super().__init__(taken)
        self.registry, self.stem = registry, name
        #: The state, in order of creation.
        self.declared: list[str] = []
        self._emitted: dict[object, str] = {}
        self._rates: dict[str, str] = {}

    def state(
        self,
        owner: Parameter | None,
        slot: str,
        shape: Shape | None = None,
        dtype: DType | None = None,
        start: float = 0,
    ) -> str:
        """Register state under this optimizer and `owner`, by default with the owner's shape."""
        name = f"{owner.name}:{self.stem}/{slot}" if owner else f"{self.stem}/{slot}"
        if dtype is None:
            dtype = working_dtype(owner) if owner else FLOAT32
        state = Parameter(name, shape or (), dtype, init.Constant(start), role=Role.STATE)
        if owner is not None:
            state = state._replace(owner=owner.name, shape=owner.shape if shape is None else shape)
            if slot != "step" and state.shape[:1] == owner.shape[:1]:
                state = state._replace(shard=owner.shard)
        if name not in self.registry or self.registry[name].type != state.type:
            self.registry.declare(state)
        self.declared.append(name)
        return name

    def counter(self, owner: Parameter | None, slot: str) -> str:
        """A count of the runs that got this far, this one included."""
        name = self.state(owner, slot, (1,), INT64)
        self.Iter([name], [name])
        return name

    def take_rate(self, rate: str, blob: str, kind: TensorType) -> None:
        """Let `number(rate)` give the value of a blob, which each run checks before it writes."""
        if kind.shape is not None and any(dim != 1 for dim in kind.shape):
            raise ShapeError(f"The learning rate {blob!r} must be a scalar, but it is {kind}.")
        number = self.Reshape([self.Cast([blob], to=dtype_code(FLOAT32))], shape=(1,))
        number = self._rates[rate] = self.agreed(self.Copy([number]), f"the learning rate {blob!r}")
        bounds = [self.GE([number, self.number(0)]), self.LT([number, self.number(math.inf)])]
        rule = f"the learning rate {blob!r} must be a finite number of at least 0"
        self.Assert([self.And(bounds)], 0, error_msg=rule)

    def agreed(self, number: str, subject: str) -> Any:
        """A blob of one number. Distributed training refuses it unless all ranks have the same."""
        return number

    def number(self, value: Rate) -> str:
        """The blob of a constant or of the present rate, made once."""
        if isinstance(value, str):
            return self._rates[value]
        if value not in self._emitted:
            if isinstance(value, Schedule):
                if Schedule not in self._emitted:
                    self._emitted[Schedule] = self.steps_before(self.counter(None, "iteration"))
                self._emitted[value] = value.rate(self, self._emitted[Schedule])
            else:
                self._emitted[value] = scalar(self, value)
        return self._emitted[value]

    def steps_before(self, counter: str) -> Any:
        """A counter less the present step, as a float."""
        return self.Sub([self.Cast([counter], to=dtype_code(FLOAT32)), self.number(1)])

    def negative(self, blob: str) -> str:
        """The negative of a one-element blob, made once."""
        if blob not in self._emitted:
            self._emitted[blob] = self.Negative([blob])
        return self._emitted[blob]

    def combine(self, *terms: tuple[str, float | str], in_place: bool = False) -> Any:
        """The sum of blobs times their weights. `in_place` writes it to the first blob."""
        inputs = [
            x for blob, k in terms for x in (blob, k if isinstance(k, str) else self.number(k))
        ]
        return self.WeightedSum(inputs, inputs[:1] if in_place else 1)

    def converted(self, blob: str, source: DType, target: DType, into: str | None = None) -> Any:
        """`blob` in another dtype, under a fresh name or `into`."""
        output = [into] if into else 1
        if source == target:
            return blob
        if {source, target} == {FLOAT16, FLOAT32}:
            return self.add("HalfToFloat" if source == FLOAT16 else "FloatToHalf", [blob], output)
        return self.Cast([blob], output, to=dtype_code(target))

    def accumulate(self, gradients: Mapping[str, Gradient], batches: int) -> dict[str, Gradient]:
        """The mean gradients of `batches` runs. The runs in between end here."""
        totals: dict[str, Gradient] = {}
        for name, gradient in gradients.items():
            owner = self.registry[name]
            whole = f"{name}:{self.stem}/accumulated"
            if isinstance(gradient, str):
                total = self.state(owner, "accumulated")
                self._take_over(total, [f"{whole}_indices", f"{whole}_values"])
                totals[name] = self.combine((total, 1), (gradient, 1 / batches), in_place=True)
            else:  # Rows pile up, so the cost does not depend on the table's size.
                totals[name] = piles = GradientSlice(
                    self.state(owner, "accumulated_indices", (None,), INT64),
                    self.state(owner, "accumulated_values", (None, *owner.shape[1:])),
                )
                self._take_over(piles.indices, [whole], keep=True)
                self._take_over(piles.values, [whole])
                parts = gradient.indices, self.Scale([gradient.values], scale=1 / batches)
                for pile, part in zip(piles, parts):
                    self.Concat([pile, part], [pile], axis=0)
        self.HaltUnlessMultiple([self.counter(None, "batches")], 0, period=batches)

        means: dict[str, Gradient] = {}
        for name, kept in totals.items():
            means[name] = self.Copy([kept]) if isinstance(kept, str) else sums.merged(self, kept)
            for blob in [kept] if isinstance(kept, str) else kept:
                self.ops += init_ops(self.registry[blob].local(), 0)
        return means

    def _take_over(self, name: str, others: list[str], keep: bool = False) -> None:
        """Carry on with the gradients that waited in another form before a tie changed."""
        registry = self.registry
        if others[0] in registry:
            state, sources = registry[name], tuple(map(registry.__getitem__, others))
            compute: Any = _touched_ids if name.endswith("_indices") else _touched_rows
            compute = functools.partial(_spread, state.shape) if others[1:] else compute
            registry.declare(state, Formula(sources, compute))
            for other in () if keep else others:
                registry.remove(other)

    def clip(self, gradients: Mapping[str, Gradient], limit: float) -> dict[str, Gradient]:
        """The gradients, scaled down together if their joint norm is above `limit`."""
        squares = [self.square_norm(name, values_of(grad)) for name, grad in gradients.items()]
        norm = self.Sqrt([self.Sum(squares)], [f"{self.stem}/grad_norm"])
        ratio = self.Div([self.number(limit), self.Add([norm, self.number(1e-6)])])
        factor = self.Clip([ratio], min=0.0, max=1.0)
        return {
            name: with_values(gradient, self.combine((values_of(gradient), factor)))
            for name, gradient in gradients.items()
        }

    def square_norm(self, name: str, values: str) -> Any:
        """The float32 sum of squares of one parameter's gradient."""
        total = self.SumSqrElements([values])
        return self.converted(total, working_dtype(self.registry[name]), FLOAT32)


def _spread(shape: Any, ids: Array, rows: Array) -> Array:
    np.add.at(total := np.zeros(shape, rows.dtype), ids, rows)
    return total


def _touched_ids(total: Array) -> Array:
    return np.flatnonzero(total.any(tuple(range(1, total.ndim))))


def _touched_rows(total: Array) -> Array:
    return np.asarray(total[_touched_ids(total)])
