"""The requests that reached each parameter."""

from typing import Any

from paramreg.params import agreement
from paramreg.params.parameter import Parameter, Request, Role


class History:
    """Requests by canonical name.

    A loop of layers makes many first requests that differ only in their names. Those share one
    precedent, which spares checking each, and leaves the garbage collector half as much to walk.
    """

    def __init__(self) -> None:
        self._requests: dict[str, list[Request] | Request] = {}
        self._precedents: dict[object, tuple[Request, tuple[Any, ...]]] = {}

    def of(self, name: str) -> list[Request]:
        """A parameter's requests in order, as a list that the caller may change."""
        requests = self._requests.get(name)
        if not isinstance(requests, list):
            requests = self._requests[name] = [requests._replace(name=name)] if requests else []
        return requests

    def begin(self, name: str, request: Request) -> Parameter:
        """Note a parameter's first request, and give its declaration."""
        key = (request.site, request.tags, request.shape)
        precedent, fields = self._precedents.get(key, (None, ()))
        if precedent and not request.steps and agreement.repeats(request, precedent):
            self._requests[name] = precedent
            return tuple.__new__(Parameter, (name, *fields))
        parameter = agreement.first_declaration(name, request)
        if not request.steps:
            self._precedents[key] = request, parameter[1:]
        self._requests[name] = [request]
        return parameter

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
