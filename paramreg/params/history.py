"""The requests that reached each parameter."""

from typing import Any

from paramreg.naming import Resolver
from paramreg.params.parameter import Parameter, Request, Role


class History:
    """Requests by canonical name. Even reading them needs the registry's lock."""

    def __init__(self) -> None:
        self._requests: dict[str, list[Request]] = {}
        #: The arguments of each call of `repeat`. Most are never asked for, so they wait here.
        self._repeats: list[Any] = []
        self._filed = 0

    def of(self, name: str) -> list[Request]:
        """A parameter's requests in order, as a list that the caller may change."""
        if self._repeats:
            self._file_repeats()
        return self._requests.setdefault(name, [])

    def _file_repeats(self) -> None:
        """After Ctrl-C, the next call goes on where this one stopped."""
        for name, asked, resolver, like in zip(*[iter(self._repeats[self._filed :])] * 4):
            steps = resolver.follow(asked) if resolver else ()
            requests = self._requests.setdefault(name, [])
            requests += [Request(asked, steps, *like[2:])]
            self._filed += 4
        self._repeats, self._filed = [], 0

    def first(self, name: str) -> Request | None:
        """The request that created a parameter, if one did."""
        requests = self._requests.get(name) or self.of(name)
        return requests[0] if requests else None

    def repeat(self, name: str, asked: str, resolver: Resolver | None, like: Request) -> None:
        """Note a request for `name` that differs from `like` only in its name and its rules."""
        self._repeats += name, asked, resolver, like

    def take_back(self, name: str, since: int | str) -> None:
        """Keep a number of requests, or those before the repeat that made the newest alias."""
        requests = self.of(name)
        if isinstance(since, int):
            del requests[since:]
        elif requests[-1].name == since:
            requests.pop()

    def explain(self, parameter: Parameter) -> str:
        """A parameter, and each request for it with its source line and its rules."""
        tags = "".join(f", {tag}" for tag in sorted(parameter.tags))
        initializer = parameter.original or parameter.initializer
        lines = [f"{parameter.name}: {parameter.type}{tags}, initialized by {initializer!r}"]
        if parameter.role is not Role.PARAMETER:
            kind = "the master" if parameter.role is Role.MASTER else "training state"
            lines.append(f"  {kind}" + (f" of {parameter.owner}" if parameter.owner else ""))
        for request in self.of(parameter.name):
            lines.append(f"  {request.event or 'requested'} as {request.name} at {request.site}")
            lines += [
                f"    the rule {rule} at {rule.site} gives {result}"
                for rule, result in request.steps
            ]
        return "\n".join(lines)
