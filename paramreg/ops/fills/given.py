"""Fills that carry their values, and how an array of any dtype becomes such fills."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from paramreg.arrays import FLOAT16, FLOAT32, FLOAT64, STRING, as_dtype, byte_string
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType, Op
from paramreg.ops.arguments import DTypeCode, Ints, dtype_code
from paramreg.ops.base import define, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import Context
from paramreg.ops.fills.constant import Fill
from paramreg.ops.shapes import require


@register_op
class GivenTensorFill(Fill):
    """The given `values`, as float32 unless `dtype` says otherwise."""

    holds: ClassVar[str] = "float32"
    values: Any = ()
    dtype: DTypeCode = None
    #: float64 values as little-endian bytes, since `values` is saved as float32.
    paramreg_exact: Any = None

    def setup(self) -> None:
        super().setup()
        try:
            self.flat = self.decode()
        except (TypeError, ValueError, OverflowError):
            raise ParamregError(f"'values' must hold {self.result_dtype()} values") from None
        self.flat.flags.writeable = False
        if not self.n_inputs:
            self._check_count(self.shape)

    def decode(self) -> Array:
        """The values along one axis. This also puts `args` in the form that Caffe2 reads."""
        dtype = self.result_dtype()
        if dtype == STRING:
            return np.array(
                [byte_string(item) for item in np.array(self.values, object).flat], object
            )
        given = self.values if isinstance(self.values, np.ndarray) else np.array(self.values)
        flat: Array = given.astype(dtype, copy=False).reshape(-1)
        if dtype.kind in "iu" and given.dtype != dtype and not np.array_equal(flat, given.ravel()):
            raise ValueError
        if self.paramreg_exact is not None:
            exact = np.frombuffer(byte_string(self.paramreg_exact), "<f8")
            with np.errstate(over="ignore"):  # Values that were edited by hand win.
                if np.array_equal(exact.astype(FLOAT32), flat.astype(FLOAT32), equal_nan=True):
                    flat = exact
        self.args["values"] = flat
        return flat

    def _check_count(self, shape: Ints) -> None:
        size = math.prod(shape)
        require(self.flat.size == size, f"has {self.flat.size} values, but {shape} needs {size}")

    def result_dtype(self) -> DType:
        plain = self.holds == "float32" and self.dtype is not None
        return as_dtype(self.dtype if plain else self.holds)

    def fill(self, context: Context, shape: Ints) -> Array:
        self._check_count(shape)
        return self.flat.reshape(shape)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        shape = draw.shape()
        yield case(shape=shape, values=draw.ints(99, *shape, dtype=cls.holds))


@register_op
class GivenTensorDoubleFill(GivenTensorFill):
    """The given `values` as float64. Caffe2 reads them rounded to float32."""

    holds = "float64"


define("GivenTensorIntFill", "The given `values` as int32.", GivenTensorFill, holds="int32")
define("GivenTensorInt16Fill", "The given `values` as int16.", GivenTensorFill, holds="int16")
define("GivenTensorInt64Fill", "The given `values` as int64.", GivenTensorFill, holds="int64")
define("GivenTensorBoolFill", "The given `values` as booleans.", GivenTensorFill, holds="bool")


@register_op
class GivenTensorStringFill(GivenTensorFill):
    """The given `values` as byte strings."""

    holds = "object"

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=(2,), values=(b"a", b"bc"))


@register_op
class GivenTensorByteStringToUInt8Fill(GivenTensorFill):
    """The bytes of the one string in `values`, as uint8."""

    holds = "uint8"

    def decode(self) -> Array:
        (data,) = [self.values] if isinstance(self.values, str | bytes) else self.values
        self.args["values"] = (data := byte_string(data),)
        return np.frombuffer(data, self.result_dtype())

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=(2, 3), values=(draw.ints(256, 6, dtype="uint8").tobytes(),))


@register_op
class GivenBytesFill(GivenTensorByteStringToUInt8Fill):
    """The bytes of the one string in `values`, as a `dtype` that Caffe2 lacks."""

    in_caffe2 = False
    dtype: DTypeCode = "uint8"

    def result_dtype(self) -> DType:
        require(as_dtype(self.dtype) != STRING, "needs a numeric dtype")
        return as_dtype(self.dtype)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=(3,), values=(draw.ints(9, 3, dtype="uint32").tobytes(),), dtype="uint32")


_DIRECT = {
    "float32": "GivenTensorFill",
    "float64": "GivenTensorDoubleFill",
    "int16": "GivenTensorInt16Fill",
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
    "bool": "GivenTensorBoolFill",
    "object": "GivenTensorStringFill",
}


def given_ops(name: str, value: Array, temporary: str) -> list[Op]:
    """Operators that make exactly `value` in the blob `name`, some by way of `temporary`."""
    dtype, shape = value.dtype, value.shape
    if dtype == FLOAT16 or dtype.name in ("int8", "uint16"):
        wide = value.astype(FLOAT32 if dtype == FLOAT16 else "int32")
        return [*given_ops(temporary, wide, ""), conversion(temporary, name, dtype)]
    args: dict[str, Any] = {"shape": shape, "values": value.reshape(-1)}
    kind = _DIRECT.get(dtype.name)
    if kind is None:
        args["values"] = (value.tobytes(),)
        kind = "GivenTensorByteStringToUInt8Fill"
        if dtype != np.uint8:
            kind, args["dtype"] = "GivenBytesFill", dtype.name
    return [Op(kind, (), (name,), args)]


def conversion(source: str, target: str, dtype: DType) -> Op:
    """The operator that converts a blob to `dtype`; for float16, a float32 blob."""
    if dtype == FLOAT16:
        return Op("FloatToHalf", (source,), (target,))
    return Op("Cast", (source,), (target,), {"to": dtype_code(dtype)})


def with_exact_values(op: Op) -> Op:
    """A fill ready for saving: float64 values that float32 would change also travel as bytes."""
    values = op.args.get("values")
    if not (isinstance(values, np.ndarray) and values.dtype == FLOAT64):
        return op
    with np.errstate(over="ignore"):
        if np.array_equal(values.astype(FLOAT32), values, equal_nan=True):
            return op
    return op._replace(args={**op.args, "paramreg_exact": values.astype("<f8").tobytes()})
