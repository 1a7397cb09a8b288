"""Initializers. A value depends only on the registry's seed, the canonical name and these."""

import hashlib
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT16, FLOAT32, FLOAT64, as_dtype, convert, is_float
from paramreg.errors import ParamregError, ShapeError
from paramreg.graph import DType, Op, Shape, TensorType
from paramreg.init.base import Initializer, Recipe, call_text
from paramreg.ops.arguments import dtype_code
from paramreg.ops.fills.given import given_ops
from paramreg.registry import FirstValue, ParameterTags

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

    def below(self, old: int, rows: int) -> "Given":
        """Internal: for a table that grows to `rows`, if these values are only its new rows."""
        if self._values.shape[:1] != (rows - old,):
            return self
        return Given(np.pad(self._values, [(old, 0), *[(0, 0)] * (self._values.ndim - 1)]))

    def transposed(self) -> FirstValue:
        if self._values.ndim != 2:
            raise ShapeError(f"{self!r} is for a transposed view, so it must hold a matrix.")
        return Given(self._values.T if self.dtype is not None else self._values.T.tolist())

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

    def dtype_for(self, shape: Shape, dtype: DType | None) -> DType:
        if dtype is not None and dtype != FLOAT16:
            raise ShapeError(f"{self!r} makes a float16 parameter, not {dtype}.")
        self._inner.dtype_for(shape, FLOAT32)
        return FLOAT16

    def ops(self, blob: str, shape: Shape, dtype: DType, seed: int, stream: str) -> list[Op]:
        ops = self._inner.ops(f"{blob}:init0", shape, FLOAT32, seed, stream)
        return [*ops, Op("FloatToHalf", (f"{blob}:init0",), (blob,))] if ops else []

    def same_as(self, other: FirstValue, shape: Shape, dtype: DType) -> bool:
        return other.master is not None and self._inner.same_as(other.master, shape, FLOAT32)

    def transposed(self) -> FirstValue:
        inner = self._inner.transposed()
        return Half(inner) if isinstance(inner, Given) else self

    def build(self, ops: list[Op], shape: Shape, dtype: DType | None) -> None:
        self._inner.build(ops, shape, FLOAT32)

    def __repr__(self) -> str:
        return f"Half({self._inner!r})"


XAVIER, ZEROS = Initializer("XavierFill"), Initializer("ConstantFill")


def fallback(shape: Shape, dtype: DType, tags: frozenset[str]) -> Initializer:
    """Internal: by default a weight of two or more axes gets Xavier, and others zeros."""
    is_weight = tags.isdisjoint((ParameterTags.BIAS, ParameterTags.COMPUTED))
    return XAVIER if is_weight and len(shape) > 1 and is_float(dtype) else ZEROS
