"""What the registry knows of one parameter."""

import enum
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from paramreg.errors import ParamregError, Site
from paramreg.graph import UNKNOWN, DType, Op, Shape, TensorType
from paramreg.graph.types import is_float, shared_type
from paramreg.naming import Step
from paramreg.params.aliases import Aliases
from paramreg.params.initializer import Initializer, Recipe


class ParameterTags:
    """The built-in tags. Any other string is a custom tag."""

    WEIGHT = "WEIGHT"
    BIAS = "BIAS"
    #: Never trained and always saved, like a running mean.
    COMPUTED = "COMPUTED"
    COMPUTED_PARAM = COMPUTED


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


def as_tags(tags: str | Iterable[str] | None) -> frozenset[str]:
    """One tag or several as a set. A built-in tag in any letter case is the built-in."""
    try:
        return _tag_set((tags,) if isinstance(tags, str) else tuple(tags or ()))
    except (TypeError, AttributeError):
        raise ParamregError(f"Tags are strings, not {tags!r}.") from None


@functools.lru_cache(256)
def _tag_set(tags: tuple[str, ...]) -> frozenset[str]:
    built_in = {name: tag for name, tag in vars(ParameterTags).items() if name.isupper()}
    return frozenset(built_in.get(tag.upper(), tag) for tag in tags)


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
    initializer: Initializer | None = None
    default_initializer: Initializer | None = None
    #: What happened, if not a plain request: "loaded", "tied" or "untied".
    event: str = ""


class Parameter(NamedTuple):
    """The declaration of a parameter, a master or a piece of state. It holds no value."""

    name: str
    #: Only state may have a free dimension, which starts at length 0.
    shape: Shape
    dtype: DType
    initializer: Initializer
    tags: frozenset[str] = frozenset()
    aliases: Sequence[str] = ()
    param_type: ParameterType | None = None
    role: Role = Role.PARAMETER
    #: The parameter that a master or a piece of state belongs to.
    owner: str | None = None
    #: The name of the float32 master.
    master: str | None = None
    #: The name that keys its random stream, if not its own: that of a master's owner, or of
    #: the parameter that it was untied from.
    stream_name: str | None = None
    #: For a value from a file, the initializer that first drew it, if the file tells.
    original: Initializer | None = None
    #: Whether its canonical name is only the target of rules, like `cell` in `step_* -> cell`.
    only_aliased: bool = False
    #: Whether it is a file's blob of unknown type, such as a database reader.
    is_opaque: bool = False
    #: The rows that this process holds, if the parameter is split over several.
    shard: range | None = None

    @property
    def type(self) -> TensorType:
        """Its shape and dtype."""
        return UNKNOWN if self.is_opaque else shared_type(self.shape, self.dtype)

    def with_alias(self, name: str) -> "Parameter":
        """The declaration with one more name."""
        fields = list(self)
        fields[_ALIASES] = Aliases(self.aliases, name)
        return tuple.__new__(Parameter, fields)

    def held(self) -> "Parameter":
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
    def spared_copies(self) -> int:
        """How many more parameters there would be if each requested name had its own."""
        return max(0, len(self.aliases) - self.only_aliased)

    @property
    def trainable(self) -> bool:
        """Whether it can have a gradient."""
        computed = ParameterTags.COMPUTED in self.tags
        return self.role is Role.PARAMETER and not computed and is_float(self.dtype)

    def recipe(self, initializer: Initializer | None = None) -> Recipe:
        """How its first value is made, by its own initializer or by another."""
        shape = self.shape if None not in self.shape else tuple(dim or 0 for dim in self.shape)
        return (initializer or self.initializer).recipe(shape, self.dtype)

    def init_ops(self, seed: int, initializer: Initializer | None = None) -> list[Op]:
        """The operators that make its first value; none if it is External."""
        return self.recipe(initializer).expand(self.name, seed, self.stream_name or self.name)


_ALIASES = Parameter._fields.index("aliases")
