"""The current scope and rules. One `ContextVar` holds both, so threads and tasks have their own."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from paramreg.errors import ParamregError, SharingError, UnusedSharingWarning, call_site, warn
from paramreg.naming.rules import ANY_PARAMETER, Resolver, RuleSet, Step

#: The scope, which is empty or ends in a slash; the rules, if any; and the enclosing frame.
_Frame = tuple[str, Resolver | None, Any]
_ROOT: _Frame = ("", None, None)
_frame: ContextVar[_Frame] = ContextVar("naming", default=_ROOT)


def current_scope() -> str:
    """The prefix of names that are made now: empty, or ending in a slash."""
    return _frame.get()[0]


def current_resolver() -> Resolver | None:
    """What applies the rules that are in force, if there are any."""
    return _frame.get()[1]


def resolve(name: str) -> tuple[Step, ...]:
    """The steps by which the current rules redirect a full parameter name."""
    resolver = _frame.get()[1]
    if resolver is None:
        return ()
    for rules in resolver.sets:
        rules.seen.append(name)
    return resolver.follow(name)


class NameScope:
    """Prefixes the names that are made in a `with` block. `reset` drops the enclosing prefix.

    >>> with NameScope("left"), NameScope("conv") as scope:
    ...     scope
    'left/conv/'
    """

    def __init__(self, prefix: str, reset: bool = False) -> None:
        if not isinstance(prefix, str):
            raise ParamregError(f"A scope's name is a string, not {prefix!r}.")
        prefix = prefix.strip("/")
        self._prefix, self._reset = prefix + "/" if prefix else "", reset

    def __enter__(self) -> str:
        outer = _frame.get()
        scope = self._prefix if self._reset else outer[0] + self._prefix
        _frame.set((scope, outer[1], outer))
        return scope

    def __exit__(self, *_: object) -> None:
        _frame.set(_frame.get()[2] or _ROOT)


class ParameterSharing:
    """In a `with` block, `{"b": "a"}` makes a parameter requested under `b` the one under `a`.

    Either side names a scope, a layer or one parameter, relative to the current scope; `""` is
    that scope itself. A segment of the left side may be a glob. The longest match wins, then
    the innermost, and rules apply again until the name is stable.
    """

    def __init__(self, rules: Mapping[str, str]) -> None:
        if not isinstance(rules, Mapping) or not all(
            isinstance(name, str) for pair in rules.items() for name in pair
        ):
            raise SharingError(f"Rules map names to names, like {{'b': 'a'}}; got {rules!r}.")
        self._rules = {str(source): str(target) for source, target in rules.items()}

    def __enter__(self) -> None:
        scope, resolver, _ = outer = _frame.get()
        rules = RuleSet(self._rules, scope, call_site())
        sets = (*(resolver.sets if resolver else ()), rules)
        resolver = Resolver(sets)
        for target in dict.fromkeys(rule.scope + rule.target for rule in rules.rules):
            name = f"{target.rstrip('/')}/{ANY_PARAMETER}".lstrip("/")
            resolver.step_by_step(name, mark=False)  # Finds cycles now.
        _frame.set((scope, resolver, outer))

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        resolver, outer = _frame.get()[1:]
        _frame.set(outer or _ROOT)
        if failure is None and resolver:
            for complaint in resolver.sets[-1].complaints():
                warn(complaint, UnusedSharingWarning)
