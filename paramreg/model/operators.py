"""The operators as attributes of a net. `operators.pyi` spells them out for type checkers."""

from types import MethodType

from paramreg.errors import did_you_mean
from paramreg.model.methods import method_for
from paramreg.ops import OPERATORS, lookup


class Operators:
    """The base of `Net`, whose `add` does the work."""

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *OPERATORS})

    def __getattr__(self, kind: str) -> MethodType:
        if not kind[0].isupper():
            hint = "" if kind[0] == "_" else did_you_mean(kind, dir(self))
            raise AttributeError(f"A net has no attribute {kind!r}.{hint}")
        method = vars(self)[kind] = MethodType(method_for(lookup(kind)), self)
        return method
