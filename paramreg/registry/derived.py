"""Ties that transform: views of a parameter, and other ways to parameterize it.

These are declarations. The engine turns them into operators, and `paramreg.torch` into properties.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from paramreg.arrays import Array, Shape
from paramreg.errors import ParamregError, ShapeError


@dataclass(frozen=True)
class View:
    """Internal: a part or an arrangement of a parameter, or of another view."""

    source: "str | View"

    def __post_init__(self) -> None:
        source = getattr(self.source, "asked", None) or getattr(self.source, "name", self.source)
        if not (source and isinstance(source, str | View)):
            raise ParamregError(f"A view is of a parameter's name or of a view, not {source!r}.")
        object.__setattr__(self, "source", source if isinstance(source, View) else str(source))

    @property
    def root(self) -> str:
        """Internal: the name that it starts from."""
        return self.source if isinstance(self.source, str) else self.source.root

    def chain(self) -> Iterator["View"]:
        """Internal: the single steps from the root to here."""
        if isinstance(self.source, View):
            yield from self.source.chain()
        yield self

    def on(self, root: "str | View") -> "str | View":
        """Internal: the same view of something else. Two transposes leave none."""
        source = root if isinstance(self.source, str) else self.source.on(root)
        if isinstance(self, Transposed) and isinstance(source, Transposed):
            return source.source
        return replace(self, source=source)

    def shape_of(self, shape: Shape) -> Shape:
        """Internal: its shape, if the root has `shape`."""
        for step in self.chain():
            shape = step._shape(shape)
        return shape

    def of(self, array: Any) -> Any:
        """Internal: this view of the root's array or tensor, on the same memory."""
        for step in self.chain():
            array = array[step.start : step.stop] if isinstance(step, Rows) else array.T
        return array

    def _shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    @property
    def is_whole(self) -> bool:
        """Internal: whether it shows every element of the root."""
        return all(isinstance(step, Transposed) for step in self.chain())

    def to_data(self) -> list[Any]:
        """Internal: the steps from the root, as files hold them."""
        return [[s.start, s.stop] if isinstance(s, Rows) else "T" for s in self.chain()]

    @staticmethod
    def from_data(root: str, steps: Any) -> "View":
        """Internal: the view that a file holds. A `ValueError` or `TypeError` if it is none."""
        view: Any = root
        try:
            for step in steps:
                view = Transposed(view) if step == "T" else Rows(view, *step)
        except ParamregError as error:
            raise ValueError(error) from None
        if not isinstance(view, View) or len(steps) > 64:
            raise ValueError(steps)
        return view


@dataclass(frozen=True, repr=False)
class Transposed(View):
    """A matrix with its axes swapped, as the decoder of a tied autoencoder reads the encoder's."""

    def __init__(self, source: "str | View") -> None:
        super().__init__(source)

    def _shape(self, shape: Shape) -> Shape:
        if len(shape) != 2:
            raise ShapeError(f"{self} needs a matrix, but {self.source!r} has the shape {shape}.")
        return shape[::-1]

    def __repr__(self) -> str:
        return f"Transposed({self.source!r})"


@dataclass(frozen=True, repr=False)
class Rows(View):
    """`source[start:stop]`, as a small vocabulary reads the first rows of a large table."""

    start: int
    stop: int

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            vars(self).update(start=operator.index(self.start), stop=operator.index(self.stop))
        except TypeError:
            raise ParamregError(f"{self} needs two integers.") from None
        if not 0 <= self.start < self.stop:
            raise ShapeError(f"{self} needs 0 <= start < stop.")

    def _shape(self, shape: Shape) -> Shape:
        if not shape or self.stop > (shape[0] or 0):
            raise ShapeError(f"{self} reaches beyond {self.source!r}, of the shape {shape}.")
        return (self.stop - self.start, *shape[1:])

    def __repr__(self) -> str:
        return f"Rows({self.source!r}, {self.start!r}, {self.stop!r})"


def root_of(target: str | View) -> str:
    """The name in a target that may be a view."""
    return target.root if isinstance(target, View) else target


def moved(target: str | View, root: str | View) -> str | View:
    """A target that may be a view, with something else in the place of its name."""
    return target.on(root) if isinstance(target, View) else root


class Reparameterization:
    """Internal: what the uses of a weight read in its place, made of it and added parameters.

    A filter counts as the matrix that has all its axes after the first as columns.
    """

    #: The added parameters are named after the weight, with these endings.
    _suffixes: ClassVar[tuple[str, ...]]

    def added(self, weight: str) -> tuple[str, ...]:
        """Internal: the names of the added parameters."""
        return tuple(weight + suffix for suffix in self._suffixes)

    def shapes(self, rows: int, columns: int) -> tuple[Shape, ...]:
        """Internal: the shapes of the added parameters."""
        raise NotImplementedError

    def merged(self, w: Array, *added: Array) -> Array:
        """Internal: what the uses read, for float32 or float64 values."""
        raise NotImplementedError

    def to_data(self) -> list[Any]:
        """Internal: its kind and arguments, as files hold them."""
        return [type(self).__name__, *vars(self).values()]

    @staticmethod
    def from_data(data: Any) -> "Reparameterization":
        """Internal: the one that a file holds. A `ValueError` or `TypeError` if it is none."""
        kind, *arguments = data
        try:
            made: Reparameterization = {"LoRA": LoRA, "WeightNorm": WeightNorm}[kind](*arguments)
        except (KeyError, ParamregError) as error:
            raise ValueError(error) from None
        return made


@dataclass(frozen=True)
class LoRA(Reparameterization):
    """Every use reads `w + alpha / rank * b @ a`, and `w` is frozen. `alpha` defaults to `rank`.

    Adds `<name>_lora_a` (rank, columns) and `<name>_lora_b` (rows, rank; zero), tagged LORA.
    """

    rank: int
    alpha: float | None = None
    _suffixes: ClassVar[tuple[str, ...]] = ("_lora_a", "_lora_b")

    def __post_init__(self) -> None:
        rank, alpha = self.rank, self.rank if self.alpha is None else self.alpha
        if isinstance(rank, bool) or not isinstance(rank, int | np.integer) or rank < 1:
            raise ParamregError(f"LoRA's rank is a positive integer, not {rank!r}.")
        if not (isinstance(alpha, Real) and math.isfinite(alpha)):
            raise ParamregError(f"LoRA's alpha is a number, not {alpha!r}.")
        vars(self).update(rank=int(rank), alpha=float(alpha))

    @property
    def scale(self) -> float:
        """Internal: the factor of `b @ a`."""
        return (self.alpha or 0) / self.rank

    def shapes(self, rows: int, columns: int) -> tuple[Shape, ...]:
        return (self.rank, columns), (rows, self.rank)

    def merged(self, w: Array, *added: Array) -> Array:
        a, b = added
        return np.asarray(w + (b @ (a * self.scale)).reshape(w.shape))


@dataclass(frozen=True)
class WeightNorm(Reparameterization):
    """Every use reads `g * w / norm(w)`, row by row. Adds `<name>_g`, which starts as the norms."""

    _suffixes: ClassVar[tuple[str, ...]] = ("_g",)

    def shapes(self, rows: int, columns: int) -> tuple[Shape, ...]:
        return ((rows,),)

    def merged(self, w: Array, *added: Array) -> Array:
        return np.asarray((w.T * (added[0] / row_norms(w))).T)


#: Added to a row's sum of squares, so that a row of zeros stays one.
NORM_EPSILON = 1e-24


def row_norms(w: Array) -> Array:
    """The length of each row of float32 or float64 values."""
    return np.asarray(np.sqrt(np.square(w).sum(tuple(range(1, w.ndim))) + NORM_EPSILON))
