"""What reductions compute, apart from the axes that they compute it over."""

from typing import Any, ClassVar

import numpy as np

from paramreg.graph import Array
from paramreg.ops.base import KeepsDtype
from paramreg.ops.math.broadcasting import total
from paramreg.ops.math.elementwise import masked


class Statistic(KeepsDtype):
    """One number from many, and its gradient. Reduced axes stay, as ones."""

    takes_integers: ClassVar[bool] = False
    #: The result is one of the elements.
    selects: ClassVar[bool] = False
    #: The result is divided by the number of elements.
    averages = False

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        """The statistic over `axes`."""
        return total(x, axes)

    def spread(self, dy: Array, x: Array, y: Any) -> Any:
        """The gradient, in a shape that broadcasts to X's."""
        return dy


class Total(Statistic):
    """The sum."""

    takes_integers = True


class Average(Statistic):
    """The mean, which is 0 for no elements."""

    averages = True


class _Extreme(Statistic):
    takes_integers = selects = True
    function: ClassVar[np.ufunc]

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        if x.size:
            return self.function.reduce(x, axes, keepdims=True)
        limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else np.finfo(x.dtype)
        initial = limits.min if self.function is np.maximum else limits.max
        return self.function.reduce(x, axes, keepdims=True, initial=initial)

    def spread(self, dy: Array, x: Array, y: Any) -> Any:
        return masked(dy, x == y)


class Largest(_Extreme):
    """The maximum."""

    function = np.maximum


class Smallest(_Extreme):
    """The minimum."""

    function = np.minimum


class L1Norm(Statistic):
    """The sum of absolute values."""

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return total(np.abs(x), axes)

    def spread(self, dy: Array, x: Array, y: Any) -> Any:
        return np.sign(x) * dy


class SumOfSquares(Statistic):
    """The sum of squares."""

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return total(np.square(x), axes)


class L2Norm(SumOfSquares):
    """The Euclidean norm. Its gradient at zero is zero."""

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return np.sqrt(super().reduce(x, axes))

    def spread(self, dy: Array, x: Array, y: Any) -> Any:
        return x * masked(dy / y, y != 0)
