"""The functions of elements that a tape knows. Each takes two elements and a number."""

from typing import Any

import numpy as np

from paramreg.compiled import exponential

_ZERO, _ONE = np.float32(0), np.float32(1)  # Python's numbers would widen the arithmetic.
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
    return _ONE / (_ONE + exponential.exp(-x))


def sigmoid_gradient(y: Any, dy: Any, _: Any) -> Any:
    return (_ONE - y) * y * dy


def tanh(x: Any, _: Any, __: Any) -> Any:
    return exponential.tanh(x)


def tanh_gradient(y: Any, dy: Any, _: Any) -> Any:
    return (_ONE - y * y) * dy


def fast_gelu(x: Any, _: Any, __: Any) -> Any:
    return x / (_ONE + exponential.exp(-x * (_LINEAR + _CUBIC * x * x)))


def fast_gelu_gradient(x: Any, dy: Any, _: Any) -> Any:
    x = _FLAT if x > _FLAT else -_FLAT if x < -_FLAT else x
    gate = _ONE / (_ONE + exponential.exp(-x * (_LINEAR + _CUBIC * x * x)))
    return gate * (_ONE + (_ONE - gate) * x * (_LINEAR + np.float32(3) * _CUBIC * x * x)) * dy
