"""Random example inputs, which every operator gives for itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from paramreg.graph import Array

_T = TypeVar("_T")
Peer = Literal["all", "values", "nothing"]


@dataclass(frozen=True)
class Case:
    """One call of an operator."""

    inputs: tuple[Array, ...]
    args: dict[str, Any]
    outputs: int | None
    caffe2: Peer


def case(*inputs: Any, outputs: int | None = None, caffe2: Peer = "all", **args: Any) -> Case:
    """An example. `caffe2` tells what real Caffe2 can confirm: values, also gradients, or none."""
    return Case(tuple(map(np.asarray, inputs)), args, outputs, caffe2)


class Draw:
    """A seeded source of small shapes, arguments and tensors."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def dim(self, low: int = 2, high: int = 4) -> int:
        """An integer from `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def shape(self, rank: int | None = None) -> tuple[int, ...]:
        """A small shape, by default of one to four axes."""
        return tuple(self.dim() for _ in range(self.dim(1, 4) if rank is None else rank))

    def choice(self, options: Sequence[_T]) -> _T:
        """One of `options`."""
        return options[self.dim(0, len(options) - 1)]

    def floats(self, *shape: int, low: float = -2.0, high: float = 2.0) -> Array:
        """Uniform float32 values."""
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def positive(self, *shape: int) -> Array:
        """float32 values well above zero."""
        return self.floats(*shape, low=0.3, high=2.0)

    def ints(self, below: int, *shape: int, dtype: str = "int32") -> Array:
        """Integers from 0 up to `below`."""
        return np.asarray(self.rng.integers(0, below, shape), dtype)

    def bools(self, *shape: int) -> Array:
        """Fair coin flips."""
        return self.ints(2, *shape, dtype="bool")
