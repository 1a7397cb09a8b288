"""The table of parameters, as text and as HTML."""

from collections.abc import Iterable, Sequence

from paramreg.graph.types import human_bytes
from paramreg.params import Parameter

_HEADINGS = ("name", "shape", "dtype", "tags", "aliases")
_ALIASES_SHOWN = 3


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _row(parameter: Parameter) -> tuple[str, ...]:
    aliases = list(parameter.aliases)
    if len(aliases) > _ALIASES_SHOWN:
        aliases[_ALIASES_SHOWN - 1 :] = [f"and {len(aliases) - _ALIASES_SHOWN + 1} more"]
    cells = (
        parameter.name,
        str(parameter.shape),
        parameter.dtype.name,
        ", ".join(sorted(parameter.tags)),
        ", ".join(aliases),
    )
    return tuple(cell if cell.isprintable() else printable(cell) for cell in cells)


def totals(parameters: Sequence[Parameter]) -> str:
    """How much the parameters hold, and how much more they would without sharing."""
    size, nbytes = sum(p.size for p in parameters), sum(p.nbytes for p in parameters)
    noun = "parameter" if len(parameters) == 1 else "parameters"
    text = f"{len(parameters):,} {noun}, {size:,} values, {human_bytes(nbytes)}"
    saved = sum(p.size * p.spared_copies for p in parameters)
    if saved:
        saved_bytes = sum(p.nbytes * p.spared_copies for p in parameters)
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
