"""Changing the parameters of models that are built: all nets on the registry follow, or none."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

from paramreg import init
from paramreg.errors import ParamregError, ShapeError, SharingError, call_site
from paramreg.init import Initializer
from paramreg.init.derived import Merged, Resized, RowNorms, Viewed, for_new_rows, wrapped
from paramreg.model.builder import NetBuilder
from paramreg.registry import FirstValue, Parameter, Registry, ties
from paramreg.registry.derived import LoRA, Reparameterization, View, WeightNorm, root_of


@contextmanager
def _changing(
    builder: NetBuilder, names: Sequence[str], check: Callable[[], None] = lambda: None
) -> Iterator[Registry]:
    """A block that changes the parameters `names`. Afterwards `check` may still refuse."""
    registry, usage = builder.registry, builder.usage
    assert registry is not None
    with registry.transaction():
        has_gradients = any(op.is_gradient for op in reversed(builder.ops))
        for name in names:
            parameter = registry[name]
            if has_gradients or not usage.differentiated.isdisjoint(
                (parameter.name, *parameter.adapters)
            ):
                what = (
                    f"{builder.header.name!r} already has gradients"
                    if has_gradients
                    else f"{name!r} already has a gradient"
                )
                raise SharingError(
                    f"{what} from add_gradients, which cannot follow a change. Make the change "
                    "before add_gradients, or train with an optimizer's minimize."
                )
        if usage.group.size > 1:  # Ranks rebuild training nets together, so all need the same ones.
            gc.collect()
        builders = list(usage.builders)
        restarts = [other.fall_behind() for other in builders]
        try:
            yield registry
            check()
            commits = [other.follow() for other in builders]
        except BaseException:
            for restart in restarts:
                restart()
            raise
        for commit in filter(None, commits):
            commit()


def _users(builder: NetBuilder, names: Sequence[str]) -> list[NetBuilder]:
    """The models that use any of these parameters."""
    changed = set(map(builder.canonical, names))
    models = {other.root: None for other in list(builder.usage.builders)}
    return [model for model in models if not changed.isdisjoint(model.registered())]


def tie(builder: NetBuilder, name: str, to: str | View) -> None:
    """See `ModelHelper.tie`."""

    def check() -> None:
        for model in _users(builder, [name]) if registry[name].views else ():
            model.require_no_written_view()

    with _changing(builder, [name, root_of(to)], check) as registry:
        ties.tie(registry, name, to, call_site())


def untie(builder: NetBuilder, alias: str) -> None:
    """See `ModelHelper.untie`."""

    def viewed(shared: Parameter, view: View) -> Parameter:
        return wrapped(shared, lambda inner: Viewed(inner, shared.shape, view))

    with _changing(builder, [alias]) as registry:
        ties.untie(registry, alias, call_site(), viewed)


def resize(
    builder: NetBuilder, names: Sequence[str], rows: int, initializer: Initializer | None
) -> None:
    """See `ModelHelper.resize`."""
    if isinstance(rows, bool) or not isinstance(rows, Integral) or rows < 1:
        raise ShapeError(f"rows is a positive integer, not {rows!r}.")

    def resized(blob: Parameter, rows: int) -> tuple[Parameter, FirstValue]:
        try:
            fresh = for_new_rows(blob, rows, None if blob.owner else initializer)
        except ShapeError as error:
            raise ShapeError(f"The initializer does not fit {blob.name!r}: {error}") from None
        if blob.owner and isinstance(registry[blob.owner].reparameterization, WeightNorm):
            fresh = fresh if blob.role else RowNorms(registry[blob.owner])
        if blob.role:
            return blob, fresh
        return wrapped(blob, lambda inner: Resized(inner, blob.shape, fresh)), fresh

    def check() -> None:
        try:
            for model in _users(builder, names):
                model.require_fit()
        except ParamregError as error:
            advice = "Resize together all parameters that must match, such as a bias."
            raise ShapeError(f"With {rows} rows, {error}\n{advice}") from None

    with _changing(builder, names, check) as registry:
        for name in names:
            ties.resize(registry, name, int(rows), call_site(), resized)


def reparameterize(builder: NetBuilder, names: Sequence[str], how: Reparameterization) -> None:
    """See `ModelHelper.reparameterize`."""

    def initializers(weight: Parameter) -> list[Initializer]:
        if not isinstance(how, LoRA):
            return [_norms(weight)]
        bound = 1 / math.sqrt(max(1, math.prod(dim or 0 for dim in weight.shape[1:])))
        return [init.Uniform(-bound, bound), init.Constant(0.0)]

    with _changing(builder, names) as registry:
        for name in dict.fromkeys(map(registry.canonical, names)):
            ties.reparameterize(registry, name, how, call_site(), initializers)
    for model in _users(builder, names) if isinstance(how, WeightNorm) else ():
        frozen = model.frozen_parameters().intersection(map(registry.canonical, names))
        model.frozen |= {g for name in frozen for g in registry[name].adapters}


def _norms(weight: Parameter) -> Initializer:
    return init.Half(RowNorms(weight)) if weight.master else RowNorms(weight)


def merge(builder: NetBuilder, names: Sequence[str]) -> None:
    """See `ModelHelper.merge`. Plain parameters among reparameterized ones are passed over."""

    def merged(weight: Parameter) -> FirstValue:
        parts = [registry[name] for name in weight.adapters]
        if all(part.requests[0].event == "added" for part in parts):
            return weight.initializer  # Their first values change nothing, unlike a file's.
        return wrapped(weight, lambda inner: Merged(inner, weight, parts)).initializer

    with _changing(builder, names) as registry:
        weights = [registry[registry[name].owner or name] for name in names]
        adapted = [weight for weight in weights if weight.reparameterization] or weights[:1]
        for name in dict.fromkeys(weight.name for weight in adapted):
            ties.merge(registry, name, call_site(), merged)
