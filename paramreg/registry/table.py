"""Parameters as people read them: the table, as text and as HTML, and one's explanation."""

from collections.abc import Iterable, Sequence

from paramreg.arrays import human_bytes
from paramreg.registry.parameter import Parameter, Role

_HEADINGS = ("name", "shape", "dtype", "tags", "aliases")
_ALIASES_SHOWN = 3


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _row(parameter: Parameter) -> tuple[str, ...]:
    views, how = parameter.views, parameter.reparameterization
    aliases = [f"{name} = {views[name]}" if name in views else name for name in parameter.aliases]
    if len(aliases) > _ALIASES_SHOWN:
        aliases[_ALIASES_SHOWN - 1 :] = [f"and {len(aliases) - _ALIASES_SHOWN + 1} more"]
    cells = (
        parameter.name,
        str(parameter.shape),
        parameter.dtype.name,
        ", ".join([*sorted(parameter.tags), *([str(how)] if how else [])]),
        ", ".join(aliases),
    )
    return tuple(cell if cell.isprintable() else printable(cell) for cell in cells)


def totals(parameters: Sequence[Parameter]) -> str:
    """How much the parameters hold, and how much more they would without sharing."""
    size, nbytes = sum(p.size for p in parameters), sum(p.nbytes for p in parameters)
    noun = "parameter" if len(parameters) == 1 else "parameters"
    text = f"{len(parameters):,} {noun}, {size:,} values, {human_bytes(nbytes)}"
    saved = sum(p.spared for p in parameters)
    if saved:
        saved_bytes = sum(p.spared * p.dtype.itemsize for p in parameters)
        text += f"; sharing saves {saved:,} values, {human_bytes(saved_bytes)}"
    return text


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Rows of cells as lines, in columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_text(title: str, parameters: Sequence[Parameter]) -> str:
    """The table for a terminal."""
    lines = aligned([_HEADINGS, *map(_row, parameters)])
    return "\n".join([printable(title), *lines, totals(parameters)])


def as_html(title: str, parameters: Sequence[Parameter]) -> str:
    """The table for a notebook."""
    import html

    def line(tag: str, cells: Iterable[str]) -> str:
        opening = f'<{tag} style="text-align:left">'
        return "<tr>" + "".join(f"{opening}{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

    body = "".join(line("td", _row(parameter)) for parameter in parameters)
    return (
        f"<table><caption>{html.escape(printable(title))}</caption>"
        f"<thead>{line('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>"
        f"<p>{totals(parameters)}</p>"
    )


def explanation(parameter: Parameter) -> str:
    """A parameter, and each request for it with its source line and its rules."""
    tags = "".join(f", {tag}" for tag in sorted(parameter.tags))
    initializer = parameter.original or parameter.initializer
    lines = [f"{parameter.name}: {parameter.type}{tags}, initialized by {initializer!r}"]
    if parameter.role is not Role.PARAMETER:
        kind = "the master" if parameter.role is Role.MASTER else "training state"
        lines.append(f"  {kind}" + (f" of {parameter.owner}" if parameter.owner else ""))
    for request in parameter.requests:
        view = parameter.views.get(request.name)
        name = f"{request.name} = {view}" if view else request.name
        lines.append(f"  {request.event or 'requested'} as {name} at {request.site}")
        lines += [f"    the rule {rule} at {rule.site} gives {to}" for rule, to in request.steps]
    return "\n".join(lines)
