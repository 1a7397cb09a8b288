"""First values that follow from others: untied views, resized and merged weights, and norms."""

from collections.abc import Callable, Sequence

from paramreg import init
from paramreg.arrays import FLOAT32, FLOAT64, DType, Shape
from paramreg.errors import ParamregError
from paramreg.graph import Op
from paramreg.graph.streams import STREAM_ARGUMENT
from paramreg.init.base import Initializer, Recorded, init_ops
from paramreg.ops.fills.given import conversion
from paramreg.passes.derived import lowered, norm_ops, view_ops
from paramreg.registry import FirstValue, Parameter
from paramreg.registry.derived import View


class _Derived(Initializer):
    """Its parts draw from the parameter's stream just as they would alone."""

    def __init__(self, inner: Initializer, shape: Shape) -> None:
        self.inner, self.shape = inner, shape

    def dtype_for(self, shape: Shape, dtype: DType | None) -> DType:
        return self.inner.dtype_for(self.shape, dtype)

    def same_as(self, other: FirstValue, shape: Shape, dtype: DType) -> bool:
        return self == other or self.inner == other


class Viewed(_Derived):
    """A view of what `inner` makes for `shape`."""

    def __init__(self, inner: Initializer, shape: Shape, view: View) -> None:
        super().__init__(inner, shape)
        self.view = view

    def ops(self, blob: str, shape: Shape, dtype: DType, seed: int, stream: str) -> list[Op]:
        ops = self.inner.ops(f"{blob}:whole", self.shape, dtype, seed, stream)
        return ops and [*ops, *view_ops(self.view, f"{blob}:whole", len(shape), blob)]

    def __repr__(self) -> str:
        return f"{self.inner!r} through {self.view}"


class Resized(_Derived):
    """The rows that `inner` makes for `shape`, and beyond them those of `fresh`."""

    def __init__(self, inner: Initializer, shape: Shape, fresh: Initializer) -> None:
        super().__init__(inner, shape)
        self.fresh = fresh

    def ops(self, blob: str, shape: Shape, dtype: DType, seed: int, stream: str) -> list[Op]:
        old, new, more = (f"{blob}:{part}" for part in ("old", "new", "more"))
        ops = self.inner.ops(old, self.shape, dtype, seed, stream)
        had, rows, rank = self.shape[0] or 0, shape[0] or 0, len(shape)
        if not ops or rows <= had:
            return ops and [*ops, _rows(old, 0, rows, rank, blob)]
        ops += [*self.fresh.ops(new, shape, dtype, seed, stream), _rows(new, had, rows, rank, more)]
        return [*ops, Op("Concat", (old, more), (blob, f"{blob}:sizes"), {"axis": 0})]

    def __repr__(self) -> str:
        return f"{self.inner!r} for {self.shape[0]} rows, then {self.fresh!r}"


def _rows(source: str, start: int, stop: int, rank: int, blob: str) -> Op:
    limits = {"starts": (start, *[0] * (rank - 1)), "ends": (stop, *[-1] * (rank - 1))}
    return Op("Slice", (source,), (blob,), limits)


class RowNorms(Initializer):
    """The length of each row of a weight's first value."""

    def __init__(self, weight: Parameter) -> None:
        self.weight = _bare(weight)

    def dtype_for(self, shape: Shape, dtype: DType | None) -> DType:
        return self.weight.dtype if dtype is None else dtype

    def same_as(self, other: FirstValue, shape: Shape, dtype: DType) -> bool:
        return self == other

    def ops(self, blob: str, shape: Shape, dtype: DType, seed: int, stream: str) -> list[Op]:
        source, rank = f"{blob}:of", len(self.weight.shape)
        ops = init_ops(self.weight._replace(name=source), seed)
        if not ops or self.weight.dtype == dtype in (FLOAT32, FLOAT64):
            return ops and [*ops, *norm_ops(source, rank, dtype, blob)]
        ops.append(conversion(source, f"{blob}:wide", FLOAT32))
        ops += norm_ops(f"{blob}:wide", rank, FLOAT32, f"{blob}:norms")
        return [*ops, conversion(f"{blob}:norms", blob, dtype)]

    def __repr__(self) -> str:
        return "the norms of its weight"


class Merged(_Derived):
    """What the uses of a reparameterized weight read, at the first values of all `parts`."""

    def __init__(self, inner: Initializer, weight: Parameter, parts: Sequence[Parameter]) -> None:
        super().__init__(inner, weight.shape)
        self.how = weight.reparameterization
        self.parts = [_bare(part) for part in parts]

    def ops(self, blob: str, shape: Shape, dtype: DType, seed: int, stream: str) -> list[Op]:
        weight = Parameter(f"{blob}:stored", shape, dtype, reparameterization=self.how)
        ops = self.inner.ops(weight.name, shape, dtype, seed, stream)
        for name, part in zip(weight.adapters, self.parts):
            made = init_ops(part._replace(name=name), seed)
            if not (ops and made):
                return []
            ops += [*made, *([conversion(name, name, dtype)] if part.dtype != dtype else [])]
        return [*ops, *lowered([Op("Copy", (weight.name,), (blob,))], [weight], factored=False)]

    def __repr__(self) -> str:
        return f"{self.inner!r} merged with its {self.how}"


def _bare(parameter: Parameter) -> Parameter:
    """All that decides a first value, in the precision of the master if there is one."""
    wide, stream = parameter.initializer.master, parameter.stream_name or parameter.name
    dtype, initializer = (FLOAT32, wide) if wide else (parameter.dtype, parameter.initializer)
    return Parameter("", parameter.shape, dtype, initializer, stream_name=stream)


def wrapped(parameter: Parameter, wrap: Callable[[Initializer], Initializer]) -> Parameter:
    """A declaration whose initializers, or those of its master, have passed through `wrap`."""

    def apply(first: FirstValue | None) -> FirstValue | None:
        if not isinstance(first, Initializer):
            return first
        return init.Half(wrap(first.master)) if first.master else wrap(first)

    initializer = apply(parameter.initializer) or parameter.initializer
    return parameter._replace(initializer=initializer, original=apply(parameter.original))


def for_new_rows(parameter: Parameter, rows: int, chosen: Initializer | None) -> Initializer:
    """What draws a parameter at a new size: `chosen`, its own initializer, or else the default."""
    shape = (rows, *parameter.shape[1:])
    dtype = FLOAT32 if parameter.master else parameter.dtype
    if isinstance(chosen, init.External):
        raise ParamregError("New rows need values. Resize with another initializer, then assign.")
    if isinstance(chosen, init.Given):
        chosen = chosen.below(parameter.shape[0] or 0, rows)
    own = chosen or parameter.original or parameter.initializer
    own = own.master or own
    while isinstance(own, _Derived):
        own = own.fresh if isinstance(own, Resized) else own.inner
    if isinstance(own, Recorded) and len(own.recorded) == 1:  # A file's fill, less its shape.
        kind, _, _, args, *_ = own.recorded[0]
        kept = {key: args[key] for key in args.keys() - {"shape", STREAM_ARGUMENT}}
        own = own if kind.startswith("Given") else Initializer(kind, **kept)
    try:
        if isinstance(own, Initializer) and own.ops("", shape, dtype, 0, ""):
            return own
    except ParamregError:
        if chosen:
            raise
    return init.fallback(shape, dtype, parameter.tags)
