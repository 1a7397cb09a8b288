"""The calls of `create_param`, for messages and for `to_native`."""

from typing import Any, NamedTuple

from paramreg.errors import Site
from paramreg.registry.rules import Step


class Call(NamedTuple):
    """One request: the full name asked for, its redirections, its line and its tags."""

    asked: str
    steps: tuple[Step, ...]
    site: Site
    tags: tuple[str, ...]


class RequestLog:
    """Holds calls as bare fields, which give the garbage collector little to walk."""

    def __init__(self) -> None:
        self._fields: list[Any] = []

    def note(self, name: str, asked: str, route: tuple[Step, ...], site: Site, tags: Any) -> None:
        """A request for `asked`, whose scope took the `route` to that of the parameter `name`."""
        self._fields += name, asked if route else "", route, site, tags

    def by_parameter(self) -> dict[str, list[Call]]:
        """The calls that reached each parameter, in order."""
        calls: dict[str, list[Call]] = {}
        for name, asked, route, site, tags in zip(*[iter(self._fields)] * 5):
            own = name.removeprefix(route[-1].result) if route else ""
            steps = tuple([Step(rule, target + own) for rule, target in route])
            calls.setdefault(name, []).append(Call(asked or name, steps, site, tags))
        return calls
