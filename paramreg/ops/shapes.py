"""The vocabulary of shape rules. A dimension of `None` is free and fits anything."""

from collections.abc import Sequence
from typing import NamedTuple

from paramreg.arrays import count as count
from paramreg.arrays import is_float
from paramreg.errors import ShapeError
from paramreg.graph import Dim, DType, Shape


class Tensor(NamedTuple):
    """A type whose rank and dtype are known: what shape rules take and give.

    A rule that cannot tell an output's rank returns a `TensorType` for it.
    """

    shape: Shape
    dtype: DType

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)


def require(condition: object, requirement: str) -> None:
    """Refuse the inputs unless `condition` holds. The caller adds the node and its input types."""
    if not condition:
        raise ShapeError(requirement)


def require_rank(tensor: Tensor, label: str, *ranks: int) -> None:
    """Demand one of `ranks`."""
    allowed = " or ".join(map(str, ranks))
    noun = "axis" if ranks == (1,) else "axes"
    require(tensor.rank in ranks, f"{label} must have {allowed} {noun}, not {tensor.rank}")


def require_float(*tensors: Tensor) -> DType:
    """The one floating-point dtype of all `tensors`."""
    dtype = same_dtype(*tensors)
    require(is_float(dtype), f"needs floating-point values, not {dtype}")
    return dtype


def require_numbers(*tensors: Tensor) -> DType:
    """The one integer or floating-point dtype of all `tensors`."""
    dtype = same_dtype(*tensors)
    require(dtype.kind in "iu" or is_float(dtype), f"needs numbers, not {dtype}; add a Cast")
    return dtype


def require_integer(tensor: Tensor, label: str) -> None:
    """Demand any integer dtype."""
    require(tensor.dtype.kind in "iu", f"{label} must hold integers, not {tensor.dtype}")


def require_integer_vector(tensor: Tensor, label: str) -> None:
    """Demand one axis of integers."""
    require_rank(tensor, label, 1)
    require_integer(tensor, label)


def same_dtype(*tensors: Tensor) -> DType:
    """The one dtype of all `tensors`."""
    dtype = tensors[0].dtype
    for other in tensors:
        if other.dtype != dtype:
            raise ShapeError(f"needs one dtype, but got {dtype} and {other.dtype}; add a Cast")
    return dtype


def same_dim(what: str, *dims: Dim) -> Dim:
    """The one size that `dims` agree on. `what` names them, as a plural."""
    known = list(dict.fromkeys(dim for dim in dims if dim is not None))
    if len(known) > 1:
        raise ShapeError(f"{what} must be equal, but are {known[0]} and {known[1]}")
    return known[0] if known else None


def same_shape(*shapes: Shape) -> Shape:
    """The one shape that `shapes` agree on."""
    merged = shapes[0]
    for shape in shapes[1:]:
        if len(shape) != len(merged) or any(
            a is not None and b is not None and a != b for a, b in zip(merged, shape)
        ):
            raise ShapeError(f"the shapes {merged} and {shape} must be equal")
        merged = tuple(b if a is None else a for a, b in zip(merged, shape))
    return merged


def broadcast(first: Shape, second: Shape) -> Shape:
    """The shape that numpy's broadcasting gives."""
    rank = max(len(first), len(second))
    dims: list[Dim] = []
    for a, b in zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second):
        if a == 1 or (a is None and b != 1):
            dims.append(b)
        elif b in (1, None, a):
            dims.append(a)
        else:
            raise ShapeError(f"the shapes {first} and {second} do not broadcast")
    return tuple(dims)


def canonical_axis(axis: int, rank: int, label: str = "axis") -> int:
    """`axis` counted from the front."""
    require(-rank <= axis < rank, f"{label}={axis} is out of range for {rank} axes")
    return axis % rank


def matrix_shape(shape: Sequence[Dim], axis: int) -> tuple[Dim, Dim]:
    """The rows and columns of a tensor that is flattened before and from `axis`."""
    return count(shape[:axis]), count(shape[axis:])
