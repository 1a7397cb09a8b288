"""Copies, casts, and operators that reshape, join and cut."""

from typing import Any

from paramreg.arrays import BOOL, INT64
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.table import Results, family, formulas, translates
from paramreg.formats.translation import COPIES
from paramreg.ops.tensor.slicing import END, python_bound

formulas(
    {
        f"{COPIES} StopGradient": lambda op, x, *others: x,
        "Dropout": lambda op, x: (x, x.g.full(x.dims(), True, BOOL)),
        "Cast": lambda op, x: x.cast(op.dtype),
        "Shape": lambda op, x: x.Shape().Gather(op.axes) if op.axes else x.Shape(),
        "Size": lambda op, x: x.Size(),
        "IsEmpty": lambda op, x: x.Size().Equal(0),
        "ResizeLike": lambda op, x, like: x.reshape(like.dims()),
        "Flatten": lambda op, x: x.matrix(op.axis),
        "FlattenToVec": lambda op, x: x.flat(),
        "PrependDim": lambda op, x: x.reshape(op.dim_size, x.dim(0) / op.dim_size, x.dims(1)),
        "MergeDim": lambda op, x: x.reshape(x.dim(0) * x.dim(1), x.dims(2)),
        "Transpose": lambda op, x: x.Transpose(perm=op.axes or None) if x.rank > 1 else x,
        "Expand": lambda op, x, shape: x.Expand(shape.cast(INT64).Abs()),
        "NumpyTile": lambda op, x, repeats: x.Tile(repeats.cast(INT64)),
    }
)


@translates("FloatToHalf HalfToFloat")
def _change_precision(g: Builder, op: Any, x: Value) -> Results:
    return (x.Clip(-65504, 65504) if op.args.get("clip") else x).cast(op.target)


def _reshaped(x: Value, wish: Value) -> Value:
    """A 0 in `wish` copies a size of X, unless that would give an empty X elements."""
    if x.known_shape is None or all(x.shape):
        return x.Reshape(wish)
    own = x.g.vector(x.dims(), wish).Slice([0], wish.Shape())
    size = wish.Equal(0).where(own, wish).reduce("Prod", [0])
    is_literal = x.Size().Equal(0).And(size.Greater(0))
    return x.reshape(is_literal.where(0, x.dims())).Reshape(wish)


@translates("Reshape")
def _reshape(g: Builder, op: Any, x: Value, shape: Value | None = None) -> Results:
    if shape is not None:
        return _reshaped(x, shape.cast(INT64)), x.dims()
    known = g.result_types[0].shape or op.shape
    wish = [asked if dim is None else dim for asked, dim in zip(op.shape, known)]
    return x.Reshape(wish, allowzero=int(None not in known)), x.dims()


@family({"Squeeze": "Squeeze", "ExpandDims": "Unsqueeze"})
def _unit_axes(kind: str, g: Builder, op: Any, x: Value) -> Results:
    return g.node(kind, x, sorted(set(op.dims))) if op.dims else x


@translates("Tile")
def _tile(g: Builder, op: Any, x: Value, *given: Value) -> Results:
    if not given:
        return x.Tile([op.tiles if axis == op.axis % x.rank else 1 for axis in range(x.rank)])
    tiles, axis = [*given, g.vector(op.default_axis(given))][:2]
    chosen = axis.scalar().cast(INT64).Mod(x.rank).Equal(list(range(x.rank)))
    return x.Tile(chosen.where(tiles.scalar().cast(INT64), 1))


@translates("Concat DepthConcat")
def _concat(g: Builder, op: Any, *parts: Value) -> Results:
    pieces = [x.Unsqueeze([op.axis]) for x in parts] if op.add_axis else parts
    sizes = g.vector(*[x.dim(op.axis) for x in pieces])
    return g.node("Concat", *pieces, axis=op.axis), sizes


@translates("Split DepthSplit")
def _split(g: Builder, op: Any, x: Value, split: Value | None = None) -> Results:
    if split is not None:
        sizes = split.flat().cast(INT64)
    elif op.split:
        sizes = g.vector(*op.split)
    elif (size := x.shape[op.axis]) is not None:
        sizes = g.vector(*[size // op.n_outputs] * op.n_outputs)
    else:
        sizes = (x.dim(op.axis) / op.n_outputs).Expand([op.n_outputs])
    parts = g.nodes("Split", [x, sizes], [x.dtype] * op.n_outputs, axis=op.axis)
    return [part.Squeeze([op.axis]) for part in parts] if op.add_axis else parts


@translates("Slice")
def _slice(g: Builder, op: Any, x: Value, *bounds: Value) -> Results:
    """In Caffe2 the bound -1 is the end of an axis, not its last element."""
    if bounds:
        given = [bound.cast(INT64) for bound in bounds]
        return x.Slice(*[at.Equal(-1).where(END, at.Less(0).where(at + 1, at)) for at in given])
    starts, ends = (list(map(python_bound, bound)) for bound in (op.starts, op.ends))
    return x.Slice(starts, ends) if starts else x
