"""Sharing rules with Caffe2's resolution, which decides the names in existing checkpoints.

Unlike the native rules, these match scopes only, and they redirect a rule's target again but
not the rest of the path.
"""

from collections.abc import Mapping, Sequence

from paramreg.caffe2.errors import Caffe2AssertionError
from paramreg.caffe2.python import scope
from paramreg.errors import SharingError, UnusedSharingWarning, call_site, warn
from paramreg.registry import rules
from paramreg.registry.rules import ANY_PARAMETER, Rule, RuleSet, Step, caffe2_rules


class Caffe2SharingError(SharingError, Caffe2AssertionError):
    """A `SharingError` that is also the `AssertionError` that Caffe2 raises."""


def _target(rule: Rule) -> str:
    """The scope that a rule leads to."""
    return rule.scope + rule.target + "/" * bool(rule.target)


def _follow(path: str, sets: Sequence[RuleSet], *, mark: bool) -> list[Step]:
    """Each rule that redirects the scope `path`, with the scope that it leads to."""
    steps: dict[Rule, str] = {}
    rest = ""
    while step := rules.next_step(path + ANY_PARAMETER, sets, mark):
        if step.rule in steps:
            raise Caffe2SharingError(rules.cycle_of(steps))
        path = _target(step.rule)
        rest = step.result[len(path) : -len(ANY_PARAMETER)] + rest
        steps[step.rule] = path + rest
    return list(map(Step._make, steps.items()))


class ParameterSharingContext:
    """The rules that are in force in this thread or task."""

    def resolve(self, name: str) -> tuple[str, tuple[Step, ...]]:
        """The full name that `name` has in the current scope, and the steps that redirect it."""
        path, sets = scope.CurrentNameScope(), caffe2_rules.get()
        for ruleset in sets:
            ruleset.seen[path + name] = True
        route = _follow(path, sets, mark=True) if sets else []
        if route and (further := _follow(route[-1].result, sets, mark=False)):
            warn(
                f"Parameters in {path!r} go to {route[-1].result!r} and stay there, as in "
                f"Caffe2, although the rule {further[0].rule} sends that scope's own "
                f"parameters to {further[-1].result!r}."
            )
        steps = tuple([Step(rule, target + name) for rule, target in route])
        rules.warn_of_native_naming(path + name, steps)
        return path + name, steps

    def get_parameter_name(self, name: str) -> str:
        """The full name of the parameter that `name` means in the current scope."""
        asked, steps = self.resolve(name)
        return steps[-1].result if steps else asked


parameter_sharing_context = ParameterSharingContext()


class ParameterSharing:
    """In a `with` block, `{"b": "a"}` makes a parameter requested in scope `b` the one in `a`.

    Both sides are relative to the current scope, and `""` is that scope itself.
    """

    def __init__(self, shared_scopes: Mapping[str, str]) -> None:
        if not isinstance(shared_scopes, Mapping) or not all(
            isinstance(name, str) for pair in shared_scopes.items() for name in pair
        ):
            raise Caffe2SharingError(
                f"Rules map scopes to scopes, like {{'b': 'a'}}; got {shared_scopes!r}."
            )
        self._rules = dict(shared_scopes)

    def __enter__(self) -> None:
        own = RuleSet(self._rules, scope.CurrentNameScope(), call_site(), scopes_only=True)
        sets = (*caffe2_rules.get(), own)
        for target in dict.fromkeys(map(_target, own.rules)):
            _follow(target, sets, mark=False)  # Finds cycles now.
        caffe2_rules.set(sets)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        *outer, own = caffe2_rules.get()
        caffe2_rules.set(tuple(outer))
        for complaint in own.complaints() if failure is None else ():
            warn(complaint, UnusedSharingWarning)
