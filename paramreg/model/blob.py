"""References to blobs."""

from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from paramreg.arrays import FLOAT64, is_float
from paramreg.errors import ParamregError, warn
from paramreg.graph import UNKNOWN, DType, Shape, TensorType
from paramreg.model.indexing import indexed
from paramreg.registry.rules import scoped
from paramreg.registry.values import as_name

if TYPE_CHECKING:
    from paramreg.model.net import Net


class BlobReference(str):
    """A blob's full name, which no scope changes. It is a string, so it works wherever one does.

    `+ - * / @ **`, negation, `& | ~`, `.T`, `< <= > >=` with a number, and indices such as
    `x[:, -1]` add operators to its net. What a string does, it still does to its name: `==`,
    comparison with a string, a lone integer or slice, and `+` with a plain string.
    """

    __slots__ = ("asked", "name", "net")
    __array_ufunc__ = None  # So that `array * blob` is left to `__rmul__`.
    #: The full name, as a plain string.
    name: str
    #: The net that it came from.
    net: "Net | None"
    #: Internal: the name that it was requested by, which for a parameter may be an alias.
    asked: str

    def __new__(cls, name: str, net: "Net | None" = None) -> "BlobReference":
        reference = str.__new__(cls, name)
        reference.name = reference.asked = name if type(name) is str else str.__str__(reference)
        reference.net = net
        return reference

    def _type(self) -> TensorType:
        return UNKNOWN if self.net is None else self.net.builder.type_of(self)

    @property
    def shape(self) -> Shape | None:
        """Its shape, with `None` for a free dimension; `None` if even the rank is unknown."""
        return self._type().shape

    @property
    def dtype(self) -> DType | None:
        """Its dtype, if known."""
        return self._type().dtype

    def _net_with(self, other: object = None) -> "Net":
        """The net to add to. Models share parameters, so an activation's net comes first."""
        ours, theirs = self.net, other.net if isinstance(other, BlobReference) else None
        net = ours or theirs
        if ours and theirs and ours is not theirs and ours.builder.holds_parameter(self):
            net = ours if theirs.builder.holds_parameter(str(other)) else theirs
        if net is None:
            raise ParamregError(f"{self!r} belongs to no net, so it cannot be computed with.")
        return net

    def _apply(self, kind: str, other: Any, flipped: bool = False, **args: Any) -> "BlobReference":
        net = self.net
        if net is None or type(other) is not BlobReference or other.net is not net:
            net = self._net_with(other)
        if not isinstance(other, str):
            _warn_of_truth(other)
            with net.builder.transaction():
                return self._apply(kind, net.constant(other, self.dtype), flipped, **args)
        result: BlobReference = net.add(kind, [other, self] if flipped else [self, other], **args)
        return result

    def __getitem__(self, index: Any) -> Any:
        if not (isinstance(index, slice) or _is_index(index)):
            items = index if isinstance(index, tuple) else (index,)
            ids = next((item for item in items if isinstance(item, BlobReference)), None)
            return indexed(self._net_with(ids), self, items)
        part = self.name[index]
        is_bounded = not isinstance(index, slice) or (index.start or index.stop) is not None
        return SlicedName(part) if is_bounded and part == self.name else part

    @property
    def T(self) -> "BlobReference":
        """The tensor with its axes reversed, as in numpy."""
        return self._unary("Transpose")

    def _compare(self, kind: str, other: Any) -> Any:
        if isinstance(other, str):
            return getattr(str, f"__{kind.lower()}__")(self, other)
        if not isinstance(other, Real | np.ndarray | np.generic):
            return NotImplemented
        net, x = self._net_with(), self
        with net.builder.transaction():
            if is_float(np.asarray(other).dtype) and not (x.dtype is None or is_float(x.dtype)):
                x = x._unary("Cast", to=FLOAT64)
            return _Comparison(x._apply(kind, other), net)

    def __lt__(self, other: Any) -> Any:
        return self._compare("LT", other)

    def __le__(self, other: Any) -> Any:
        return self._compare("LE", other)

    def __gt__(self, other: Any) -> Any:
        return self._compare("GT", other)

    def __ge__(self, other: Any) -> Any:
        return self._compare("GE", other)

    def __and__(self, other: Any) -> "BlobReference":
        return _Comparison(result := self._apply("And", other), result.net)

    def __or__(self, other: Any) -> "BlobReference":
        return _Comparison(result := self._apply("Or", other), result.net)

    def __invert__(self) -> "BlobReference":
        return _Comparison(self._unary("Not"), self.net)

    def __add__(self, other: Any) -> "BlobReference":
        if type(other) is str:
            return BlobReference(self.name + other, self.net)
        return self._apply("Add", other)

    def __radd__(self, other: Any) -> Any:
        return other + self.name if type(other) is str else self._apply("Add", other, True)

    def __sub__(self, other: Any) -> "BlobReference":
        return self._apply("Sub", other)

    def __rsub__(self, other: Any) -> "BlobReference":
        return self._apply("Sub", other, True)

    def __mul__(self, other: Any) -> "BlobReference":
        if isinstance(other, int | float) and is_float(self.dtype):
            _warn_of_truth(other)
            return self._unary("Scale", scale=other)
        return self._apply("Mul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "BlobReference":
        return self._apply("Div", other)

    def __rtruediv__(self, other: Any) -> "BlobReference":
        return self._apply("Div", other, True)

    def __matmul__(self, other: Any) -> "BlobReference":
        return self._apply("BatchMatMul", other, broadcast=True)

    def __pow__(self, other: Any) -> "BlobReference":
        if isinstance(other, int | float):
            return self._unary("Pow", exponent=other)
        return self._apply("Pow", other)

    def __rpow__(self, other: Any) -> "BlobReference":
        return self._apply("Pow", other, True)

    def __abs__(self) -> "BlobReference":
        return self._unary("Abs")

    def __neg__(self) -> "BlobReference":
        return self._unary("Negative")

    def _unary(self, kind: str, **args: Any) -> "BlobReference":
        result: BlobReference = self._net_with().add(kind, [self], **args)
        return result


class _Comparison(BlobReference):
    """What `x > 0` gives. As a string it would be true, whatever `x` holds."""

    __slots__ = ()

    def __bool__(self) -> bool:
        raise ParamregError(
            "A comparison of a blob has no value until the net runs. For `if`, use net.cond or "
            "net.Where; for `and`, `or` and `a < x < b`, use & and |."
        )


def _warn_of_truth(operand: object) -> None:
    """In `x * (ids != 0)`, Python has already compared a name with 0."""
    if isinstance(operand, bool):
        warn(
            f"A blob is computed with a plain {operand}. If that comes from `==` or `!=` on a "
            "blob, which compare its name, use net.EQ or net.NE. Otherwise write a number."
        )


def _is_index(index: object) -> bool:
    """Whether a string takes it as a position."""
    return hasattr(index, "__index__") and not getattr(index, "ndim", 0)


class SlicedName(str):
    """What `blob[:40]` gives if that leaves the name whole: likely a slip for the tensor's rows."""

    __slots__ = ()


def full_name(blob: object) -> str:
    """While building: a reference's own name, or a plain string inside the current scope."""
    if isinstance(blob, BlobReference):
        return blob.asked
    if not isinstance(blob, str) or not blob:
        is_value = isinstance(blob, float | int) or hasattr(blob, "dtype")
        hint = " Use net.constant() for values." if is_value else ""
        if isinstance(blob, bool):
            hint += " Between two references, `<` and `==` compare names: use net.LT or net.EQ."
        raise ParamregError(f"A blob is a reference or a name, not {repr(blob)[:60]}.{hint}")
    if type(blob) is SlicedName:
        warn(
            f"A lone slice or index of the blob {str(blob)!r} is a slice of its name, so this is "
            "the whole tensor. For some of its rows, write blob[:n, ...] or blob[n, ...]."
        )
    return scoped(blob)


def name_in(net: "Net", blob: object) -> str:
    """The full name of an input of an operator of `net`."""
    if not isinstance(blob, BlobReference):
        return full_name(blob)
    if blob.net is not net and blob.net is not None:
        refuse_foreign(net, blob)
    return blob.asked


def refuse_foreign(net: "Net", blob: object) -> None:
    """Refuse what another model on the registry computes: `net` may have a blob of that name."""
    if isinstance(blob, BlobReference) and blob.net is not None:
        ours, theirs = net.builder, blob.net.builder
        is_sibling = ours.registry is not None and ours.registry is theirs.registry
        is_computed = blob in theirs.types and blob not in theirs.input_types
        if is_sibling and ours.root is not theirs.root and is_computed:
            raise ParamregError(
                f"{blob.name!r} is computed by {blob.net.name!r}, not by {net.name!r}. Models "
                "share parameters, not activations: build those layers in this model too."
            )


def as_names(blobs: Any) -> list[str]:
    """The names of one blob or of many. Gradients stand for the blobs that hold them."""
    if isinstance(blobs, str) or not isinstance(blobs, Iterable):
        return [as_name(blobs)]
    listed = blobs.holders() if hasattr(blobs, "holders") else blobs
    return [as_name(part) for one in listed for part in (one if isinstance(one, tuple) else (one,))]
