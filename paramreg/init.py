"""Initializers. A value depends only on the registry's seed, the canonical name and these."""

import hashlib
from typing import Any

import numpy as np

from paramreg.errors import ParamregError, ShapeError
from paramreg.graph import DType, Op, Shape, TensorType
from paramreg.graph.types import FLOAT16, FLOAT32, FLOAT64, as_dtype, convert
from paramreg.ops.arguments import dtype_code
from paramreg.ops.fills.given import given_ops
from paramreg.params.initializer import Initializer, Recipe, call_text

__all__ = [
    "MSRA",
    "Constant",
    "External",
    "Gaussian",
    "Given",
    "Half",
    "Initializer",
    "Orthogonal",
    "TruncatedNormal",
    "Uniform",
    "Xavier",
]


class _Named(Initializer):
    def __repr__(self) -> str:
        return call_text(type(self).__name__, [], self._args)


class Xavier(_Named):
    """Uniform within sqrt(3 / fan-in), as Caffe2's XavierFill."""

    def __init__(self) -> None:
        super().__init__("XavierFill")


class MSRA(_Named):
    """Normal with a deviation of sqrt(2 / fan-out), as Caffe2's MSRAFill."""

    def __init__(self) -> None:
        super().__init__("MSRAFill")


class Gaussian(_Named):
    """Normal."""

    def __init__(self, mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__("GaussianFill", mean=mean, std=std)


class TruncatedNormal(_Named):
    """Normal, redrawn where it lies more than two deviations from the mean."""

    def __init__(self, mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__("TruncatedNormalFill", mean=mean, std=std)


class Uniform(_Named):
    """Uniform between `min` and `max`."""

    def __init__(self, min: float = 0.0, max: float = 1.0) -> None:
        super().__init__("UniformFill", min=min, max=max)


class Orthogonal(_Named):
    """Orthonormal rows or columns times `gain`, with all axes after the first taken as one."""

    def __init__(self, gain: float = 1.0) -> None:
        super().__init__("OrthogonalFill", gain=gain)


class Constant(_Named):
    """One value everywhere, in the parameter's dtype."""

    def __init__(self, value: float = 0.0) -> None:
        super().__init__("ConstantFill", value=value)

    def build(self, ops: list[Op], shape: Shape, dtype: DType | None) -> None:
        value = self._args["value"]
        direct = FLOAT32 if dtype is None or dtype == FLOAT16 else dtype
        if direct == FLOAT32 and isinstance(value, int | np.number):
            Initializer("ConstantFill", value=float(value)).build(ops, shape, dtype)
        else:
            typed = {} if direct == FLOAT32 else {"dtype": dtype_code(direct)}
            Initializer("ConstantFill", value=value, **typed).build(ops, shape, dtype)


class Given(Initializer):
    """These values, copied. An array keeps its dtype; a list has none of its own."""

    def __init__(self, values: Any) -> None:
        self._values = convert(values, TensorType(None, None), "Given").copy()
        self._values.flags.writeable = False
        dtype = as_dtype(self._values.dtype)
        self.dtype = dtype if hasattr(values, "dtype") else None

    def build(self, ops: list[Op], shape: Shape, dtype: DType | None) -> None:
        values = self._values
        if values.ndim <= 1 and values.size == np.prod(np.array(shape, FLOAT64)):
            values = values.reshape(np.array(shape, int))
        if values.shape != shape:
            raise ShapeError(f"its values have the shape {values.shape}.")
        if dtype is None:
            dtype = FLOAT32 if self.dtype is None else self.dtype
        values = convert(values, TensorType(None, dtype), "Given")
        ops.extend(given_ops(str(len(ops)), values, f"{len(ops)}.wide"))

    def __repr__(self) -> str:
        if self._values.size <= 6:
            return f"Given({self._values.tolist()})"
        digest = hashlib.blake2b(self._values.tobytes(), digest_size=6).hexdigest()
        return f"Given(<{TensorType.of(self._values)} {digest}>)"


class External(Initializer):
    """No first value: it comes from a checkpoint, or from `ws[name] = array`."""

    def __init__(self) -> None:
        pass

    def recipe(self, shape: Shape, dtype: DType | None) -> Recipe:
        return Recipe((), FLOAT32 if dtype is None else dtype)

    def build(self, ops: list[Op], shape: Shape, dtype: DType | None) -> None:
        raise ParamregError("External has no value to compute with.")

    def __repr__(self) -> str:
        return "External()"


class Half(Initializer):
    """A float16 parameter with a float32 master, which `inner` fills and optimizers step.

    The master is in the parameter's `blob_copy`.
    """

    dtype = FLOAT16

    def __init__(self, inner: Initializer) -> None:
        if not isinstance(inner, Initializer) or inner.master is not None:
            raise ParamregError(f"Half wraps an initializer such as Xavier(), not {inner!r}.")
        self.master = self._inner = inner

    def recipe(self, shape: Shape, dtype: DType | None) -> Recipe:
        if dtype is not None and dtype != FLOAT16:
            raise ShapeError(f"{self!r} makes a float16 parameter, not {dtype}.")
        if not self._inner.recipe(shape, FLOAT32).ops:
            return Recipe((), FLOAT16)
        return super().recipe(shape, FLOAT16)

    def build(self, ops: list[Op], shape: Shape, dtype: DType | None) -> None:
        self._inner.build(ops, shape, FLOAT32)

    def __repr__(self) -> str:
        return f"Half({self._inner!r})"
