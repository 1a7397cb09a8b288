"""Name scopes, and the sharing rules that decide which names mean one parameter."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from paramreg.errors import (
    ParamregError,
    SharingError,
    Site,
    UnusedSharingWarning,
    call_site,
    did_you_mean,
    listing,
    warn,
)
from paramreg.registry.derived import View

ANY_PARAMETER = "\0"  # A last segment that no rule names.
_MOST_REPEATS = 64  # A rule that applies this often to one name makes it grow without end.


@dataclass(eq=False, slots=True)
class Rule:
    """`source -> target`, both relative to `scope`. With a `view`, the target is its root."""

    scope: str
    source: str
    target: str
    site: Site
    view: View | None = None
    used: bool = False

    def __str__(self) -> str:
        source, target = (text or '""' for text in (self.source, self.target))
        where = f" (in {self.scope[:-1]})" if self.scope else ""
        return f"{source} -> {self.view or target}{where}"

    def globs(self, path: str, is_parameter: bool) -> bool:
        """Whether it matches a `path` of its depth. A parameter's own name must be spelled out."""
        if not path or not path.startswith(self.scope):
            return False
        own, source = path[len(self.scope) :], self.source
        if is_parameter and own.rpartition("/")[2] != source.rpartition("/")[2]:
            return False
        if "[" not in source:
            return fnmatchcase(own, source)
        return all(a == b or fnmatchcase(a, b) for a, b in zip(own.split("/"), source.split("/")))


class Step(NamedTuple):
    """One application of a rule."""

    rule: Rule
    result: str


class RuleSet:
    """The rules of one `ParameterSharing` block, and what happened while it was open.

    Those of Caffe2's API are `scopes_only`: they have no globs, and name no layer or parameter.
    """

    def __init__(
        self, rules: Mapping[str, str | View], scope: str, site: Site, scopes_only: bool = False
    ) -> None:
        self.scopes_only = scopes_only
        self.rules = [
            Rule(scope, source.strip("/"), target.root.strip("/"), site, target)
            if isinstance(target, View)
            else Rule(scope, source.strip("/"), target.strip("/"), site)
            for source, target in rules.items()
        ]
        #: The names that were requested, each with whether it is one of a layer function's.
        self.seen: dict[str, bool] = {}
        #: Per rule whose target it had to create: that name, and the declarations around it.
        self.created: dict[Rule, tuple[str, Mapping[str, Any]]] = {}
        #: The names that rules have led to and that none changes. Many aliases end at each.
        self.ends: set[str] = set()
        self._exact = {(scope + rule.source).rstrip("/"): rule for rule in self.rules}
        self._patterns: dict[int, list[Rule]] = {}  # By their depth.
        for rule in () if scopes_only else self.rules:
            if re.search(r"[*?[]", rule.source):
                self._patterns.setdefault((scope + rule.source).count("/"), []).append(rule)
            if "*" in rule.target or "?" in rule.target:
                raise SharingError(f"The rule {rule} has a glob in its target; name one scope.")

    def matching(self, path: str, is_parameter: bool) -> list[Rule]:
        """The rules whose source is `path`, exact ones first."""
        found = [self._exact[path]] if path in self._exact else []
        for rule in self._patterns.get(path.count("/"), ()):
            if rule.globs(path, is_parameter):
                found.append(rule)
        return found

    def complaints(self) -> Iterator[str]:
        """A message for each rule that did nothing, or probably not what was meant."""
        for rule in self.rules:
            if not rule.used and rule.source != rule.target:
                paths = (path for name in self.seen for path, _ in _readings(name))
                known = [p.removeprefix(rule.scope) for p in paths if p.startswith(rule.scope)]
                hint = did_you_mean(rule.source, (path for path in known if path != rule.target))
                if rule.view and rule.source in known:
                    hint = " A view ties one parameter: give its whole name on both sides."
                if self.scopes_only and rule.source in known:
                    hint = f" Rules match scopes only: wrap it in NameScope({rule.source!r})."
                yield f"The sharing rule {rule} at {rule.site} matched no parameter.{hint}"
        for rule, (name, declared) in self.created.items():
            if meant := _meant_target(rule, name, declared):
                yield (
                    f"The sharing rule {rule} at {rule.site} made {name!r}, which nothing else "
                    f"requested. Did you mean the target {meant!r}?"
                )
        yield from self._split_layers()

    def _split_layers(self) -> Iterator[str]:
        """A layer's name ends at the last underscore, which other conventions do not share."""
        left_out: dict[Rule, list[str]] = {}
        dotted: dict[Rule, list[str]] = {}
        for name in (name for name, is_of_layer in self.seen.items() if not is_of_layer):
            own = name.rfind("/") + 1
            cuts = [own + found.start() for found in re.finditer("_", name[own:])]
            if not cuts or self.matching(name, True):
                continue
            for rule in self.matching(name[: cuts[-1]], False):
                if "." in name[cuts[-1] :] and rule.used:
                    dotted.setdefault(rule, []).append(name)
            for cut in cuts[:-1]:
                for rule in self.matching(name[:cut], False):
                    twin = rule.scope + rule.target + name[cut:]
                    if rule.used and twin in self.seen and not next_step(name, [self], False):
                        left_out.setdefault(rule, []).append(name)
        for rule, names in left_out.items():
            yield (
                f"The sharing rule {rule} at {rule.site} leaves out {listing(names)}: a layer's "
                "name ends at the last underscore. Give each its own rule, or use a NameScope."
            )
        for rule, names in dotted.items():
            yield (
                f"The sharing rule {rule} at {rule.site} ties {listing(names)}, taking all before "
                "the last underscore for a layer's name. If that is meant, spell the names out."
            )


def _meant_target(rule: Rule, name: str, declared: Mapping[str, Any]) -> str | None:
    """A target of nearly the rule's spelling, under which the parameter `name` has a twin."""
    import difflib

    target = rule.scope + rule.target
    if not (name in declared and declared[name].only_aliased and name.startswith(target)):
        return None
    rest, letters = name[len(target) :], re.sub(r"[\d_]", "", rule.target)
    paths = [
        other.removesuffix(rest).removeprefix(rule.scope)
        for other, twin in declared.items()
        if other.endswith(rest) and other.startswith(rule.scope) and not twin.only_aliased
    ]
    # Only the segment that differs counts, and `cell_2` is no slip for `cell_1`.
    ours = rule.target.split("/")
    for path in paths:
        pairs = [pair for pair in zip(ours, path.split("/")) if pair[0] != pair[1]]
        is_twin = len(pairs) == 1 and path.count("/") + 1 == len(ours)
        is_twin &= re.sub(r"[\d_]", "", path) != letters
        if is_twin and difflib.SequenceMatcher(None, *pairs[0]).ratio() >= 0.75:
            return path
    return None


def _readings(name: str) -> Iterator[tuple[str, str]]:
    """Longest first, what a rule could name in `name`, each with the rest of the name."""
    yield name, ""
    cut = name.rfind("/")
    layer_end = name.rfind("_")
    if layer_end > cut + 1:
        yield name[:layer_end], name[layer_end:]
    while cut > 0:
        yield name[:cut], name[cut:]
        cut = name.rfind("/", 0, cut)
    yield "", "/" + name


def next_step(name: str, sets: Sequence[RuleSet], mark: bool) -> Step | None:
    """The longest match, then the innermost. A rule that would change nothing is passed over."""
    for path, rest in _readings(name):
        for rules in reversed(sets):
            for rule in rules.matching(path, not rest):
                if not rest.startswith("/") and not (rule.source and rule.target):
                    continue  # The enclosing scope is neither a layer nor a parameter.
                if rule.view and rest:
                    continue
                rule.used |= mark
                target = (rule.scope + rule.target).rstrip("/")
                if target != path or (rule.view and rule.source == rule.target):
                    return Step(rule, target + rest if target else rest[1:])
                if rules.scopes_only:
                    return None
    return None


def follow(name: str, sets: Sequence[RuleSet], *, mark: bool = True) -> tuple[Step, ...]:
    """Apply the rules of nested blocks, outermost first in `sets`, until `name` is stable.

    With `mark`, the rules that match count as used.
    """
    steps: list[Step] = []
    visited, ends = {name}, sets[-1].ends if sets and mark else set()
    while name not in ends and (step := next_step(name, sets, mark)):
        steps.append(step)
        name = step.result
        is_long = len(steps) % _MOST_REPEATS == 0
        if name in visited or (
            is_long and max(Counter(s.rule for s in steps).values()) >= _MOST_REPEATS
        ):
            raise SharingError(cycle_of(dict(steps)))
        visited.add(name)
    if steps:
        ends.add(name)
    return tuple(steps)


def cycle_of(rules: Iterable[Rule]) -> str:
    """The message for rules that lead to each other."""
    cycle = "; ".join(f"{rule} at {rule.site}" for rule in rules)
    return f"These sharing rules form a cycle: {cycle}. Remove one of them."


def refuse_cycles(sets: Sequence[RuleSet]) -> None:
    """Find a cycle that the innermost rules close, before any parameter runs into it."""
    for rule in {rule.scope + rule.target: rule for rule in sets[-1].rules}.values():
        target = (rule.scope + rule.target).rstrip("/")
        follow(target if rule.view else f"{target}/{ANY_PARAMETER}".lstrip("/"), sets, mark=False)


class _Frame(NamedTuple):
    """What is in force in one `with` block. Each thread and task has its own."""

    scope: str = ""
    sets: tuple[RuleSet, ...] = ()
    outer: "_Frame | None" = None


_ROOT = _Frame()
_frame: ContextVar[_Frame] = ContextVar("naming", default=_ROOT)
#: Caffe2's API has scopes and rules of its own, since its names must stay as Caffe2 makes them.
caffe2_scope: ContextVar[str] = ContextVar("caffe2_scope", default="")
caffe2_rules: ContextVar[tuple[RuleSet, ...]] = ContextVar("caffe2_rules", default=())


def current_scope() -> str:
    """The prefix of names that are made now: empty, or ending in a slash."""
    return _frame.get().scope


def scoped(name: str) -> str:
    """`name` inside the current scope."""
    scope, other = _frame.get().scope, caffe2_scope.get()
    if other not in scope + name:
        warn(_ignored(f"core.NameScope({other[:-1]!r})", "paramreg's own", "paramreg.NameScope"))
    return scope + name


def resolve(name: str, is_of_layer: bool = False) -> tuple[Step, ...]:
    """The steps by which the current rules redirect a full parameter name."""
    sets = _frame.get().sets
    for rules in sets:
        rules.seen[name] = is_of_layer
    steps = follow(name, sets) if sets else ()
    if not steps and (other := caffe2_rules.get()) and (step := next_step(name, other, True)):
        warn(_ignored(f"The rule {step.rule}", "paramreg's own", "paramreg.ParameterSharing"))
    return steps


def warn_of_native_scope(name: str) -> None:
    """For a full name that Caffe2's API makes: warn if it leaves out the current native scope."""
    if (scope := _frame.get().scope) not in name:
        warn(_ignored(f"paramreg.NameScope({scope[:-1]!r})", "Caffe2's", "core.NameScope"))


def warn_of_native_naming(name: str, steps: Sequence[Step]) -> None:
    """For a parameter of Caffe2's API: warn of a native scope or rule that it does not follow."""
    warn_of_native_scope(name)
    if not steps and (other := _frame.get().sets) and (step := next_step(name, other, True)):
        instead = "the ParameterSharing of caffe2.python.modeling.parameter_sharing"
        warn(_ignored(f"The rule {step.rule}", "Caffe2's", instead))


def _ignored(what: str, api: str, instead: str) -> str:
    return f"{what} belongs to the other API, and {api} ignores it. Use {instead} here."


def note_created(step: Step, declared: Mapping[str, Any]) -> None:
    """Remember that a rule led to a name that did not exist, as a mistyped target does."""
    for rules in _frame.get().sets:
        if step.rule not in rules.created and step.rule in rules.rules:
            rules.created[step.rule] = step.result, declared


def fresh_name(base: str, *taken: Container[str]) -> str:
    """`base`, or the first of `base_2`, `base_3`, ... that none of `taken` holds."""
    name, number = base, 1
    while True:
        for names in taken:
            if name in names:
                break
        else:
            return name
        number += 1
        name = f"{base}_{number}"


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
        scope = self._prefix if self._reset else outer.scope + self._prefix
        _frame.set(_Frame(scope, outer.sets, outer))
        return scope

    def __exit__(self, *_: object) -> None:
        _frame.set(_frame.get().outer or _ROOT)


def checked_rules(rules: Any) -> dict[str, str | View]:
    """A user's mapping of names to names or views."""
    if not isinstance(rules, Mapping) or not all(
        isinstance(source, str) and isinstance(target, str | View)
        for source, target in rules.items()
    ):
        raise SharingError(f"Rules map names to names, like {{'b': 'a'}}; got {rules!r}.")
    return {str(a): b if isinstance(b, View) else str(b) for a, b in rules.items()}


class ParameterSharing:
    """In a `with` block, `{"b": "a"}` makes a parameter requested under `b` the one under `a`.

    Either side names a scope, a layer or one parameter, relative to the current scope; `""` is
    that scope itself. A segment of the left side may be a glob. The longest match wins, then
    the innermost, and rules apply again until the name is stable. The target of one parameter
    may be a view from `paramreg.derive`.
    """

    def __init__(self, rules: Mapping[str, str | View]) -> None:
        self._rules = checked_rules(rules)

    def __enter__(self) -> None:
        outer = _frame.get()
        sets = (*outer.sets, RuleSet(self._rules, outer.scope, call_site()))
        refuse_cycles(sets)
        _frame.set(_Frame(outer.scope, sets, outer))

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        frame = _frame.get()
        _frame.set(frame.outer or _ROOT)
        if failure is None and frame.sets:
            for complaint in frame.sets[-1].complaints():
                warn(complaint, UnusedSharingWarning)
