"""The elementwise functions that a tape knows. Each takes two elements and a number.

eˣ and tanh are written out in float32 arithmetic, since the C library's do not vectorize.
"""

import functools
import math
from typing import Any

import numpy as np

from paramreg.kernels import machine

_F = np.float32  # Python's numbers would widen the arithmetic.
_LOG2_E, _ZERO, _ONE, _TWO = _F(1 / math.log(2)), _F(0), _F(1), _F(2)
# ln 2 in two parts, of which the first has exact multiples.
_LN2_HIGH = _F(355 / 512)
_LN2_LOW = _F(math.log(2) - 355 / 512)
_LOWEST, _HIGHEST = _F(-104), _F(89)  # Their powers round to zero and to infinity.
# Taylor series, highest powers first: of eˣ, and of tanh(x) / x in x².
_EXP = tuple(_F(1 / math.factorial(n)) for n in reversed(range(8)))
_TANH = tuple(map(_F, (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)))
_TANH_LIMIT = _F(0.4)
_in_this_order = functools.partial(machine.helper, fastmath={"contract"})


@_in_this_order
def _power_of_two(n: Any) -> Any:
    return np.int32((n + 127) << 23).view(np.float32)


@_in_this_order
def _polynomial(coefficients: tuple[Any, ...], x: Any) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@_in_this_order
def exp(x: Any) -> Any:
    """eˣ = 2ⁿ · eʳ, with r within ln 2 / 2 of zero."""
    bounded = min(x, _HIGHEST) if x > _LOWEST else _LOWEST
    n = np.rint(bounded * _LOG2_E)
    small = _polynomial(_EXP, bounded - n * _LN2_HIGH - n * _LN2_LOW)
    whole = np.int32(n)
    half = np.int32(whole >> 1)  # 2ⁿ itself may be out of range.
    return small * _power_of_two(half) * _power_of_two(whole - half) if x == x else x


@_in_this_order
def _tanh(x: Any) -> Any:
    """tanh(x), by its series where the usual formula would cancel."""
    far = np.copysign(_ONE - _TWO / (exp(_TWO * abs(x)) + _ONE), x)
    near = x * _polynomial(_TANH, x * x)
    return near if abs(x) < _TANH_LIMIT else far


# The fast Gelu is x · sigmoid(_LINEAR · x + _CUBIC · x³). Its slope is constant beyond ±_FLAT.
_LINEAR = np.float32((8 / np.pi) ** 0.5)
_CUBIC, _FLAT = np.float32(0.044715) * _LINEAR, np.float32(20)


def copy(x: Any, _: Any, __: Any) -> Any:
    return x


def scale(x: Any, _: Any, factor: Any) -> Any:
    return x * factor


def add(a: Any, b: Any, _: Any) -> Any:
    return a + b


def sub(a: Any, b: Any, _: Any) -> Any:
    return a - b


def mul(a: Any, b: Any, _: Any) -> Any:
    return a * b


def relu(x: Any, _: Any, __: Any) -> Any:
    return _ZERO if x < _ZERO else x


def relu_gradient(y: Any, dy: Any, _: Any) -> Any:
    return dy if y > _ZERO else _ZERO


def sigmoid(x: Any, _: Any, __: Any) -> Any:
    return _ONE / (_ONE + exp(-x))


def sigmoid_gradient(y: Any, dy: Any, _: Any) -> Any:
    return (_ONE - y) * y * dy


def tanh(x: Any, _: Any, __: Any) -> Any:
    return _tanh(x)


def tanh_gradient(y: Any, dy: Any, _: Any) -> Any:
    return (_ONE - y * y) * dy


def fast_gelu(x: Any, _: Any, __: Any) -> Any:
    return x / (_ONE + exp(-x * (_LINEAR + _CUBIC * x * x)))


def fast_gelu_gradient(x: Any, dy: Any, _: Any) -> Any:
    x = _FLAT if x > _FLAT else -_FLAT if x < -_FLAT else x
    gate = _ONE / (_ONE + exp(-x * (_LINEAR + _CUBIC * x * x)))
    return gate * (_ONE + (_ONE - gate) * x * (_LINEAR + np.float32(3) * _CUBIC * x * x)) * dy
