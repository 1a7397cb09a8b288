"""A parameter's declaration, the requests that make it, and how they must agree."""

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from paramreg.arrays import FLOAT32, UNKNOWN, DType, Shape, TensorType, is_float
from paramreg.errors import ParamregError, SharingError, Site
from paramreg.registry.derived import LoRA, Reparameterization, View
from paramreg.registry.rules import Step

T = TypeVar("T")


class ParameterTags:
    """The built-in tags. Any other string is a custom tag."""

    WEIGHT = "WEIGHT"
    BIAS = "BIAS"
    #: Never trained and always saved, like a running mean.
    COMPUTED = "COMPUTED"
    COMPUTED_PARAM = COMPUTED
    #: The two factors that `derive.LoRA` adds.
    LORA = "LORA"


# A program may have used "lora" as a tag of its own, so that one keeps its spelling.
_BUILT_IN = {name: tag for name, tag in vars(ParameterTags).items() if name.isupper()}
del _BUILT_IN["LORA"]
_ALONE = {name: frozenset({tag}) for name, tag in _BUILT_IN.items()}


def as_tags(tags: str | Iterable[str] | None) -> frozenset[str]:
    """One tag or several as a set. WEIGHT, BIAS and COMPUTED may be in any letter case."""
    if isinstance(tags, str) and tags in _ALONE:
        return _ALONE[tags]
    try:
        listed = [tags] if isinstance(tags, str) else tags or ()
        return frozenset([_BUILT_IN.get(tag.upper(), tag) for tag in listed])
    except (TypeError, AttributeError):
        raise ParamregError(f"Tags are strings, not {tags!r}.") from None


class ParameterType(str, enum.Enum):
    """Whether a gradient covers a whole parameter or some of its rows."""

    DENSE = "dense"
    SPARSE = "sparse"

    @classmethod
    def _missing_(cls, value: object) -> "ParameterType":
        if str(value).upper() not in cls.__members__:
            raise ParamregError(f"A parameter's type is DENSE or SPARSE, not {value!r}.")
        return cls[str(value).upper()]


class Role(enum.IntEnum):
    """What a registered blob is. The numbers are those in files."""

    PARAMETER = 0
    #: The float32 copy of a float16 parameter.
    MASTER = 1
    #: Optimizer state, or a gradient accumulator.
    STATE = 2


class FirstValue:
    """Internal: what a registry knows of an initializer. This one leaves the value to others."""

    #: The dtype that it asks for, if it has one of its own.
    dtype: DType | None = None
    #: What fills the parameter's float32 master, if it has one.
    master: "FirstValue | None" = None

    def dtype_for(self, shape: Shape, dtype: DType | None) -> DType:
        """Internal: the dtype that it gives such a parameter. An error if it cannot make one."""
        return FLOAT32 if dtype is None else dtype

    def same_as(self, other: "FirstValue", shape: Shape, dtype: DType) -> bool:
        """Internal: whether both give such a parameter the same value."""
        return self == other

    def transposed(self) -> "FirstValue":
        """Internal: the initializer of a matrix, if this one was given for its transpose."""
        return self

    def __repr__(self) -> str:
        return "its owner"


OUTSIDE = FirstValue()


class Request(NamedTuple):
    """One call of `create_param`."""

    #: The full name that was asked for, and how the rules redirected it.
    name: str
    steps: tuple[Step, ...]
    site: Site
    shape: Shape
    dtype: DType | None = None
    tags: frozenset[str] = frozenset()
    param_type: ParameterType | None = None
    initializer: FirstValue | None = None
    default_initializer: FirstValue | None = None
    #: Chooses an initializer by shape, dtype and tags, as long as no request names one.
    fallback: Callable[[Shape, DType, frozenset[str]], FirstValue] | None = None
    #: What happened, if not a plain request, such as "loaded", "tied" or "untied".
    event: str = ""

    def resolved_dtype(self) -> DType:
        """Its dtype. Finding it also checks that its initializer can make its shape."""
        initializer = self.initializer or self.default_initializer or OUTSIDE
        return initializer.dtype_for(self.shape, self.dtype)


class Appended(Sequence[T]):
    """A tuple with one more item, made in constant time: an unrolled net has an alias per step."""

    __slots__ = ("_count", "_items")

    def __init__(self, earlier: Sequence[T], item: T) -> None:
        if type(earlier) is Appended and earlier._count == len(earlier._items):
            self._items: list[T] = earlier._items
        else:
            self._items = list(earlier)
        self._items.append(item)
        self._count: int = len(self._items)

    def continues(self, earlier: Sequence[T]) -> bool:
        """Whether it is known to be `earlier` and one item."""
        is_shared = type(earlier) is Appended and earlier._items is self._items
        return is_shared and len(earlier) + 1 == self._count

    def __getitem__(self, index: Any) -> Any:
        places = range(self._count)[index]
        return self._items[places] if isinstance(places, int) else [self._items[i] for i in places]

    def __iter__(self) -> Iterator[T]:
        return iter(self._items[: self._count])

    def __len__(self) -> int:
        return self._count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | Appended) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return repr(tuple(self))


class Parameter(NamedTuple):
    """The declaration of a parameter, a master or a piece of state. It holds no value."""

    name: str
    #: Only state may have a free dimension, which starts at length 0.
    shape: Shape
    dtype: DType
    initializer: FirstValue = OUTSIDE
    tags: frozenset[str] = frozenset()
    aliases: Sequence[str] = ()
    param_type: ParameterType | None = None
    #: Whether its canonical name is only the target of rules, like `cell` in `step_* -> cell`.
    only_aliased: bool = False
    #: Every request that reached it, in order.
    requests: Sequence[Request] = ()
    role: Role = Role.PARAMETER
    #: The parameter that a master, a piece of state or an adapter belongs to.
    owner: str | None = None
    #: The name of the float32 master.
    master: str | None = None
    #: The name that keys its random stream, if not its own: that of a master's owner, or of
    #: the parameter that it was untied from.
    stream_name: str | None = None
    #: For a value from a file, the initializer that first drew it, if the file tells.
    original: FirstValue | None = None
    #: Whether it is a file's blob of unknown type, such as a database reader.
    is_opaque: bool = False
    #: The rows that this process holds, if the parameter is split over several.
    shard: range | None = None
    #: The aliases that read it through a view, each with that view of the canonical name.
    views: Mapping[str, View] = {}
    reparameterization: Reparameterization | None = None

    @property
    def type(self) -> TensorType:
        """Its shape and dtype."""
        return UNKNOWN if self.is_opaque else TensorType(self.shape, self.dtype)

    def type_as(self, name: str) -> TensorType:
        """The shape and dtype that it has under one of its names."""
        view = self.views.get(name)
        return TensorType(view.shape_of(self.shape), self.dtype) if view else self.type

    def local(self) -> "Parameter":
        """The part that this process holds, as a declaration of its own."""
        if self.shard is None:
            return self
        return self._replace(shape=(len(self.shard), *self.shape[1:]), shard=None)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(dim or 0 for dim in self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its value takes."""
        return self.size * self.dtype.itemsize

    @property
    def names(self) -> tuple[str, ...]:
        """The canonical name, then the aliases."""
        return (self.name, *self.aliases)

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of the parameters that its reparameterization added."""
        how = self.reparameterization
        return how.added(self.name) if how else ()

    @property
    def spared(self) -> int:
        """How many more elements there would be if each requested name had its own."""
        plain = len(self.aliases) - len(self.views) - self.only_aliased
        shapes = (view.shape_of(self.shape) for view in self.views.values())
        viewed = sum(math.prod(dim or 0 for dim in shape) for shape in shapes)
        return max(0, plain * self.size + viewed)

    @property
    def trainable(self) -> bool:
        """Whether it can have a gradient."""
        is_still = isinstance(self.reparameterization, LoRA) or ParameterTags.COMPUTED in self.tags
        return self.role is Role.PARAMETER and not is_still and is_float(self.dtype)


def created(name: str, request: Request) -> Parameter:
    """The parameter `name`, as its first request declares it."""
    shape, dtype, tags = request.shape, request.resolved_dtype(), request.tags
    initializer = request.initializer or request.default_initializer
    if initializer is None:
        initializer = request.fallback(shape, dtype, tags) if request.fallback else OUTSIDE
    aliases = () if request.name == name else (request.name,)
    return Parameter(
        name,
        shape,
        dtype,
        initializer,
        tags,
        aliases,
        request.param_type,
        bool(aliases),
        (request,),
    )


def joined(parameter: Parameter, request: Request, is_new_name: bool) -> Parameter:
    """`parameter` after one more request, which must agree with the earlier ones."""
    _require_agreement(parameter, request)
    tags = parameter.tags if request.tags <= parameter.tags else parameter.tags | request.tags
    return parameter._replace(
        initializer=_initializer(parameter, request, tags),
        tags=tags,
        aliases=Appended(parameter.aliases, request.name) if is_new_name else parameter.aliases,
        param_type=parameter.param_type or request.param_type,
        only_aliased=parameter.only_aliased and request.name != parameter.name,
        requests=Appended(parameter.requests, request),
    )


def _require_agreement(parameter: Parameter, request: Request) -> None:
    if request.shape != parameter.shape:
        raise conflict(parameter, request, "shapes", parameter.shape, request.shape)
    leaves_dtype_open = request.dtype is None and request.initializer is None
    if not (leaves_dtype_open and parameter.initializer.dtype is not None):
        dtype = request.resolved_dtype()
        if dtype != parameter.dtype:
            raise conflict(parameter, request, "dtypes", parameter.dtype, dtype)
    if (ParameterTags.COMPUTED in parameter.tags) != (ParameterTags.COMPUTED in request.tags):
        kinds = ["trainable", "COMPUTED"]
        old, new = kinds[::-1] if ParameterTags.COMPUTED in parameter.tags else kinds
        raise conflict(parameter, request, "trainabilities", old, new)
    ours, theirs = parameter.param_type, request.param_type
    if ours and theirs and ours is not theirs:
        typed = _first(parameter, lambda other: other.param_type)
        raise conflict(parameter, request, "types", ours.name, theirs.name, typed)


def _initializer(parameter: Parameter, request: Request, tags: frozenset[str]) -> FirstValue:
    """An explicit initializer beats a default, and the canonical name's default an alias's."""
    current, default = parameter.initializer, request.default_initializer
    if request.initializer:
        explicit = _first(parameter, lambda other: other.initializer)
        stated = parameter.original or current
        if explicit is None:
            is_loaded = _first(parameter, lambda other: other.event == "loaded")
            return current if is_loaded else request.initializer
        if not stated.same_as(request.initializer, parameter.shape, parameter.dtype):
            raise conflict(
                parameter, request, "initializers", stated, request.initializer, explicit
            )
    elif default and default is not current:
        is_own = request.name == parameter.name

        def outranks(other: Request) -> object:
            has_default = other.default_initializer and (other.name == parameter.name or not is_own)
            return other.initializer or other.event or has_default

        return current if _first(parameter, outranks) else default
    elif tags != parameter.tags and (first := _first(parameter, lambda other: other.fallback)):
        shape, dtype, fallback = parameter.shape, parameter.dtype, first.fallback
        if fallback and current is fallback(shape, dtype, parameter.tags):
            return fallback(shape, dtype, tags)
    return current


def _first(parameter: Parameter, quality: Callable[[Request], object]) -> Request | None:
    requests = parameter.requests
    return next(filter(quality, (requests[i] for i in range(len(requests)))), None)


_FIXES = {"trainabilities": "the COMPUTED tag or neither", "types": "the same param_type"}


def conflict(
    parameter: Parameter,
    second: Request,
    plural: str,
    old: object,
    new: object,
    first: Request | None = None,
) -> SharingError:
    """The error for a request that differs from the `first`, by default the creating one."""
    name = parameter.name
    first = first or next(iter(parameter.requests), second._replace(name=name))
    rules = [str(step.rule) for step in second.steps or first.steps]
    alias = second.name if second.name != name else first.name
    if alias == name:
        opening, way_out = f"{name!r} is requested twice, but the", "rename one"
    else:
        how = f" by the rule{'s' * (len(rules) > 1)} {', '.join(rules)}" if rules else ""
        opening = f"{alias!r} is tied to {name!r}{how}, but their"
        way_out = "move one out of the shared scope" if rules else "leave them untied"
    if plural == "shapes" and isinstance(old, tuple) and len(old) == 2 and old[::-1] == new:
        way_out += "" if alias == name else f", or tie it to derive.Transposed({name!r})"
    width, value_width = max(len(first.name), len(second.name)), max(len(str(old)), len(str(new)))
    lines = [
        f"  {request.name:{width}}  {value!s:{value_width}}  {verb} at {request.site}"
        for request, value, verb in ((first, old, "created"), (second, new, "requested"))
    ]
    fix = _FIXES.get(plural, f"the same {plural[:-1]}")
    return SharingError(
        "\n".join([f"{opening} {plural} differ:", *lines, f"Give both {fix}, or {way_out}."])
    )


def through(view: View, request: Request, parameter: Parameter | None) -> Request:
    """A request for a view of a parameter, as a request for the parameter itself."""
    if parameter is None and not view.is_whole:
        raise SharingError(
            f"{request.name!r} is {view}, but there is no parameter {view.root!r} yet to tell "
            "the whole shape. Create it first."
        )
    shape = parameter.shape if parameter else view.shape_of(request.shape)
    if view.shape_of(shape) != request.shape:
        assert parameter is not None
        site = f"  created at {parameter.requests[0].site}" if parameter.requests else ""
        raise SharingError(
            f"{request.name!r} is tied to {view}, but their shapes differ:\n"
            f"  {view}  {view.shape_of(shape)}{site}\n"
            f"  {request.name}  {request.shape}  requested at {request.site}\n"
            "Give both the same shape, or leave them untied."
        )
    stated, default = request.initializer, request.default_initializer
    if view.is_whole:
        stated, default = stated and stated.transposed(), default and default.transposed()
    elif parameter and stated and stated != (parameter.original or parameter.initializer):
        raise conflict(parameter, request, "initializers", parameter.initializer, stated)
    elif parameter:
        stated = default = None
        request = request._replace(
            dtype=parameter.dtype if request.dtype is None else request.dtype
        )
    return request._replace(shape=shape, initializer=stated, default_initializer=default)
