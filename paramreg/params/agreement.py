"""How repeated requests for one parameter combine, and how their conflicts are told."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paramreg.errors import SharingError
from paramreg.graph import DType, Shape
from paramreg.graph.types import FLOAT32, is_float
from paramreg.params.initializer import Initializer
from paramreg.params.parameter import Parameter, ParameterTags, Request

_XAVIER = Initializer("XavierFill")
_ZEROS = Initializer("ConstantFill")
_LATER_FIELDS = tuple(Parameter._field_defaults[field] for field in Parameter._fields[7:])
_NOT_WEIGHTS = frozenset({ParameterTags.BIAS, ParameterTags.COMPUTED})


class Precedent(NamedTuple):
    """A request that was granted, for others that differ only in their names."""

    request: Request
    #: The fields of the `Parameter` that each would create, after its name.
    fields: tuple[Any, ...]


def first_declaration(name: str, request: Request) -> Parameter:
    """The parameter that a request creates."""
    dtype = _dtype(request)
    initializer = (
        request.initializer
        or request.default_initializer
        or _fallback(request.shape, dtype, request.tags)
    )
    fields = name, request.shape, dtype, initializer, request.tags, (), request.param_type
    parameter: Parameter = tuple.__new__(Parameter, fields + _LATER_FIELDS)
    if request.name == name:
        return parameter
    return parameter._replace(aliases=(request.name,), only_aliased=True)


def _dtype(request: Request) -> DType:
    """The request's dtype. Finding it also checks that its initializer can make its shape."""
    initializer = request.initializer or request.default_initializer
    if initializer is not None:
        return initializer.recipe(request.shape, request.dtype).dtype
    return FLOAT32 if request.dtype is None else request.dtype


def _fallback(shape: Shape, dtype: DType, tags: frozenset[str]) -> Initializer:
    is_weight = len(shape) > 1 and is_float(dtype) and not tags & _NOT_WEIGHTS
    return _XAVIER if is_weight else _ZEROS


def combined(
    parameter: Parameter, earlier: Sequence[Request], request: Request, is_new_name: bool
) -> Parameter:
    """`parameter` after one more request, which must agree with the earlier ones."""
    if not repeats(request, earlier[0]):
        parameter = _reconciled(parameter, earlier, request)
    if is_new_name:
        parameter = parameter.with_alias(request.name)
    if parameter.only_aliased and request.name == parameter.name:
        parameter = parameter._replace(only_aliased=False)
    return parameter


def repeats(request: Request, first: Request) -> bool:
    """Whether a request says just what the first did, as each step of an unrolled net does."""
    return (
        request.dtype is first.dtype
        and request.initializer is first.initializer
        and request.default_initializer is first.default_initializer
        and request.param_type is first.param_type
        and request.shape == first.shape
        and request.tags == first.tags
        and not (request.event or first.event)
    )


def _reconciled(parameter: Parameter, earlier: Sequence[Request], request: Request) -> Parameter:
    def first_with(quality: Callable[[Request], object]) -> Request | None:
        return next(filter(quality, earlier), None)

    def refuse(plural: str, other: Request | None, old: object, new: object, fix: str) -> None:
        raise conflict(parameter.name, other or earlier[0], request, plural, old, new, fix)

    if request.shape != parameter.shape:
        refuse("shapes", None, parameter.shape, request.shape, "the same shape")
    leaves_dtype_open = request.dtype is None and request.initializer is None
    if not (leaves_dtype_open and parameter.initializer.dtype is not None):
        dtype = _dtype(request)
        if dtype != parameter.dtype:
            refuse("dtypes", None, parameter.dtype, dtype, "the same dtype")
    old, new = (_trainability(side.tags) for side in (parameter, request))
    if old != new:
        refuse("trainabilities", None, old, new, "the COMPUTED tag or neither")
    if parameter.param_type and request.param_type not in (None, parameter.param_type):
        typed = first_with(lambda other: other.param_type)
        names = (kind.name for kind in (parameter.param_type, request.param_type) if kind)
        refuse("types", typed, next(names), next(names), "the same param_type")

    initializer = parameter.initializer
    if request.initializer:
        explicit = first_with(lambda other: other.initializer)
        stated = parameter.original or initializer
        if explicit is None:
            loaded = earlier[0].event == "loaded"
            initializer = initializer if loaded else request.initializer
        elif not stated.same_as(request.initializer, parameter.shape, parameter.dtype):
            refuse("initializers", explicit, stated, request.initializer, "the same initializer")
    elif request.default_initializer and request.default_initializer is not initializer:
        is_own = request.name == parameter.name

        def outranks(other: Request) -> object:
            has_default = other.default_initializer and (other.name == parameter.name or not is_own)
            return other.initializer or other.event or has_default

        if not first_with(outranks):
            initializer = request.default_initializer

    tags = parameter.tags | request.tags
    if initializer is _XAVIER or initializer is _ZEROS:
        initializer = _fallback(parameter.shape, parameter.dtype, tags)
    param_type = parameter.param_type or request.param_type
    return parameter._replace(initializer=initializer, tags=tags, param_type=param_type)


def _trainability(tags: frozenset[str]) -> str:
    return "COMPUTED" if ParameterTags.COMPUTED in tags else "trainable"


def conflict(
    name: str, first: Request, second: Request, plural: str, old: object, new: object, fix: str
) -> SharingError:
    """The error for two requests that reach the parameter `name` and differ."""
    rules = [str(step.rule) for step in second.steps or first.steps]
    alias = second.name if second.name != name else first.name
    if alias == name:
        opening, way_out = f"{name!r} is requested twice, but the", "rename one"
    else:
        how = f" by the rule{'s' * (len(rules) > 1)} {', '.join(rules)}" if rules else ""
        opening = f"{alias!r} is tied to {name!r}{how}, but their"
        way_out = "move one out of the shared scope" if rules else "leave them untied"
    width, value_width = max(len(first.name), len(second.name)), max(len(str(old)), len(str(new)))
    lines = [
        f"  {request.name:{width}}  {value!s:{value_width}}  {verb} at {request.site}"
        for request, value, verb in ((first, old, "created"), (second, new, "requested"))
    ]
    return SharingError(
        "\n".join([f"{opening} {plural} differ:", *lines, f"Give both {fix}, or {way_out}."])
    )
