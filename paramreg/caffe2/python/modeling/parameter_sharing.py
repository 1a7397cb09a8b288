"""Sharing rules with Caffe2's resolution, which decides the names in existing checkpoints.

Unlike the native rules, these match scopes only, and they redirect a rule's target again but
not the rest of the path.
"""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from paramreg.caffe2.errors import Caffe2AssertionError
from paramreg.caffe2.python import scope
from paramreg.errors import SharingError, UnusedSharingWarning, call_site, did_you_mean, warn
from paramreg.registry.rules import Rule, Step


class Caffe2SharingError(SharingError, Caffe2AssertionError):
    """A `SharingError` that is also the `AssertionError` that Caffe2 raises."""


def _as_scope(path: str) -> str:
    return path if not path or path.endswith("/") else path + "/"


def _prefixes(path: str) -> Iterator[str]:
    """The scopes that enclose `path`, longest first."""
    end = len(path)
    while end >= 0:
        end = path.rfind("/", 0, end)
        yield path[: end + 1]


class _Block:
    """The rules in force inside one `ParameterSharing` block."""

    def __init__(self, own: list[Rule], outer: "_Block | None") -> None:
        self.own, self.outer = own, outer
        self._rules: dict[str, Rule] = dict(outer._rules) if outer else {}
        self._rules.update({_as_scope(rule.scope + rule.source): rule for rule in own})
        self._routes: dict[str, tuple[Step, ...]] = {}
        self._seen: dict[str, None] = {}
        for target in dict.fromkeys(rule.scope + rule.target for rule in own):
            self._follow(_as_scope(target))  # Finds cycles now.

    def _follow(self, path: str) -> tuple[Step, ...]:
        """Each rule that redirects the scope `path`, with the scope that it leads to."""
        steps: dict[Rule, str] = {}
        rest = ""
        while (source := next((p for p in _prefixes(path) if p in self._rules), None)) is not None:
            rule = self._rules[source]
            target = _as_scope(rule.scope + rule.target)
            if target == source:
                break
            if rule in steps:
                cycle = "; ".join(f"{rule} at {rule.site}" for rule in steps)
                raise Caffe2SharingError(
                    f"These sharing rules form a cycle: {cycle}. Remove one of them."
                )
            path, rest = target, path[len(source) :] + rest
            steps[rule] = path + rest
        return tuple(map(Step._make, steps.items()))

    def route(self, path: str, name: str) -> tuple[Step, ...]:
        """The redirections of the scope `path`, in which the parameter `name` is requested."""
        block: _Block | None = self
        while block:
            block._seen[path + name] = None
            block = block.outer
        steps = self._routes.get(path)
        if steps is None:
            steps = self._routes[path] = self._follow(path)
            for rule, _ in steps:
                rule.used = True
            if steps and (further := self._follow(steps[-1].result)):
                warn(
                    f"Parameters in {path!r} go to {steps[-1].result!r} and stay there, as in "
                    f"Caffe2, although the rule {further[0].rule} sends that scope's own "
                    f"parameters to {further[-1].result!r}."
                )
        return steps

    def complaints(self) -> Iterator[str]:
        """A message for each of the block's own rules that matched nothing."""
        for rule in self.own:
            if not rule.used and rule.source != rule.target:
                yield (
                    f"The sharing rule {rule} at {rule.site} matched no parameter."
                    + self._hint(rule)
                )

    def _hint(self, rule: Rule) -> str:
        names = [n.removeprefix(rule.scope) for n in self._seen if n.startswith(rule.scope)]
        if any(name == rule.source or name.startswith(rule.source + "_") for name in names):
            return f" Rules match scopes only: wrap the layer in NameScope({rule.source!r})."
        scopes = {prefix[:-1]: None for name in names for prefix in _prefixes(name) if prefix}
        return did_you_mean(rule.source, (path for path in scopes if path != rule.target))


_block: ContextVar[_Block | None] = ContextVar("caffe2_sharing", default=None)


class ParameterSharingContext:
    """The rules that are in force in this thread or task."""

    def resolve(self, name: str) -> tuple[str, tuple[Step, ...]]:
        """The current scope, in which `name` is requested, and its redirections."""
        path, block = scope.CurrentNameScope(), _block.get()
        return path, block.route(path, name) if block else ()

    def get_parameter_name(self, name: str) -> str:
        """The full name of the parameter that `name` means in the current scope."""
        path, steps = self.resolve(name)
        return (steps[-1].result if steps else path) + name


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
        self._pairs = [(a.removesuffix("/"), b.removesuffix("/")) for a, b in shared_scopes.items()]

    def __enter__(self) -> None:
        path, site = scope.CurrentNameScope(), call_site()
        rules = [Rule(path, source, target, site) for source, target in self._pairs]
        self._block = _Block(rules, _block.get())
        _block.set(self._block)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        _block.set(self._block.outer)
        if failure is None:
            for complaint in self._block.complaints():
                warn(complaint, UnusedSharingWarning)
