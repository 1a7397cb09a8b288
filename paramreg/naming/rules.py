"""Sharing rules, and how they redirect a name."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from paramreg.errors import SharingError, Site, did_you_mean

#: A last segment that no rule names.
ANY_PARAMETER = "\0"
_GLOB_MARKS = frozenset("*?[")
_MOST_REPEATS = 64  # A rule that applies this often to one name makes it grow without end.


@dataclass(eq=False, slots=True)
class Rule:
    """`source -> target`, both relative to `scope`."""

    scope: str
    source: str
    target: str
    site: Site
    used: bool = False

    def __str__(self) -> str:
        source, target = (text or '""' for text in (self.source, self.target))
        return f"{source} -> {target}" + (f" (in {self.scope[:-1]})" if self.scope else "")

    def globs(self, path: str, is_parameter: bool) -> bool:
        """Whether it matches a `path` of its depth. A parameter's own name must be spelled out."""
        if not path or not path.startswith(self.scope):
            return False
        segments, patterns = path[len(self.scope) :].split("/"), self.source.split("/")
        if is_parameter and segments[-1] != patterns[-1]:
            return False
        for segment, pattern in zip(segments, patterns):
            if segment != pattern and not fnmatchcase(segment, pattern):
                return False
        return True


class Step(NamedTuple):
    """One application of a rule."""

    rule: Rule
    result: str


class RuleSet:
    """The rules of one `ParameterSharing` block."""

    def __init__(self, rules: Mapping[str, str], scope: str, site: Site) -> None:
        self.rules = [
            Rule(scope, source.strip("/"), target.strip("/"), site)
            for source, target in rules.items()
        ]
        #: The names that were requested or reached while the block was open.
        self.seen: list[str] = []
        #: How many slashes the paths have that its rules name.
        self.depths = {(scope + rule.source).rstrip("/").count("/") for rule in self.rules}
        self._exact = {(scope + rule.source).rstrip("/"): rule for rule in self.rules}
        self._patterns: dict[int, list[Rule]] = {}  # By their depth.
        for rule in self.rules:
            if not _GLOB_MARKS.isdisjoint(rule.source):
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
        """A message for each rule that matched nothing."""
        for rule in self.rules:
            if not rule.used and rule.source != rule.target:
                paths = (path for name in self.seen for path, _ in _readings(name))
                known = [p.removeprefix(rule.scope) for p in paths if p.startswith(rule.scope)]
                hint = did_you_mean(rule.source, (path for path in known if path != rule.target))
                yield f"The sharing rule {rule} at {rule.site} matched no parameter.{hint}"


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


def _step(name: str, sets: Sequence[RuleSet], mark: bool) -> Step | None:
    """The longest match, then the innermost. A rule that would change nothing is passed over."""
    for path, rest in _readings(name):
        for rules in reversed(sets):
            for rule in rules.matching(path, not rest):
                if not rest.startswith("/") and not (rule.source and rule.target):
                    continue  # The enclosing scope is neither a layer nor a parameter.
                rule.used |= mark
                target = (rule.scope + rule.target).rstrip("/")
                if target != path:
                    return Step(rule, target + rest if target else rest[1:])
    return None


class Resolver:
    """Applies the rules of nested blocks, given from the outermost to the innermost."""

    def __init__(self, sets: Sequence[RuleSet]) -> None:
        self.sets = sets
        self._depths = {depth for rules in sets for depth in rules.depths}
        #: Per scope, the steps of all its parameters, unless they meet a rule as deep as they are.
        self._by_scope: dict[str, tuple[Step, ...] | None] = {}

    def follow(self, name: str) -> tuple[Step, ...]:
        """Apply rules until `name` is stable."""
        cut = name.rfind("/") + 1
        common = self._common_steps(name[:cut])
        if common is None:
            return self.step_by_step(name)
        return tuple([Step(rule, scope + name[cut:]) for rule, scope in common])

    def shortcut(self, name: str) -> str | None:
        """Where `follow` ends for a requested name, if it takes one step at the most."""
        for rules in self.sets:
            rules.seen.append(name)
        scope, slash, own = name.rpartition("/")
        steps = self._common_steps(scope + slash)
        if steps is None:
            steps, own = self.step_by_step(name), ""
        return name if not steps else steps[0].result + own if len(steps) == 1 else None

    def _common_steps(self, scope: str, hops: int = 0) -> tuple[Step, ...] | None:
        if scope in self._by_scope:
            return self._by_scope[scope]
        steps: tuple[Step, ...] | None = None
        if scope.count("/") not in self._depths and hops < _MOST_REPEATS:
            steps = ()
            if step := _step(scope + ANY_PARAMETER, self.sets, True):
                target = step.result.removesuffix(ANY_PARAMETER)
                later = self._common_steps(target, hops + 1)
                steps = None if later is None else (Step(step.rule, target), *later)
        self._by_scope[scope] = steps
        return steps

    def step_by_step(self, name: str, *, mark: bool = True) -> tuple[Step, ...]:
        """`follow`, for this name alone. With `mark`, the rules that match count as used."""
        steps: list[Step] = []
        visited = {name}
        while step := _step(name, self.sets, mark):
            steps.append(step)
            name = step.result
            checkpoint = len(steps) % _MOST_REPEATS == 0
            if name in visited or (checkpoint and _most_repeated(steps) >= _MOST_REPEATS):
                cycle = "; ".join(f"{rule} at {rule.site}" for rule in dict(steps))
                raise SharingError(
                    f"These sharing rules form a cycle: {cycle}. Remove one of them."
                )
            visited.add(name)
        return tuple(steps)


def _most_repeated(steps: Sequence[Step]) -> int:
    return max(Counter(step.rule for step in steps).values())
