"""The arguments and options that several commands take."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from paramreg.errors import ParamregError

_LOADING = "Loading"


def parse_bytes(text: str) -> int:
    """A size such as 1000000, 512MB or 8GiB."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([kmgtp]?)(i?)b?", text.lower())
    if not found:
        raise BadParameter(f"{text!r} is not a size such as 512MB or 8GiB.")
    power = " kmgtp".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int | None, ...]]:
    """Shapes by input, from `data=1,3,224,224`. A question mark or a word is a free dimension."""
    shapes = {}
    for text in texts or ():
        name, _, dims = text.rpartition("=")
        parts = re.findall(r"[^,\s()\[\]]+", re.sub(r"(?<=[\d?])x(?=[\d?])", ",", dims))
        if not name or not all(re.fullmatch(r"\d{1,18}|-1|\?|[a-zA-Z_]+", part) for part in parts):
            raise ParamregError(f"--input takes a shape such as data=1,3,224,224, not {text!r}.")
        shapes[name] = tuple(int(part) if part.isdigit() else None for part in parts)
    return shapes


Source = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        help="A YAML file, an init net, a folder with an init and a predict net, or a minidb. "
        "Or a checkpoint: a file of weights, or a Hugging Face folder.",
    ),
]
Predict = Annotated[
    Path | None, Argument(metavar="PREDICT", help="The predict net, if MODEL is an init net.")
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Weights = Annotated[Path | None, Option(help="Take the values from this checkpoint.")]
Fetch = Annotated[
    list[str] | None,
    Option(metavar="BLOB", help="Use this blob in place of the outputs. May be repeated."),
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--input",
        metavar="NAME=DIMS",
        help="An input's shape, such as data=1,3,224,224, with ? for a free dimension.",
    ),
]
AllowFiles = Annotated[
    bool,
    Option("--allow-files", help="Let operators read and write files.", rich_help_panel=_LOADING),
]
NoVerify = Annotated[
    bool,
    Option("--no-verify", help="Load binary nets that were edited.", rich_help_panel=_LOADING),
]
MaxMemory = Annotated[
    int | None,
    Option(
        parser=parse_bytes,
        metavar="SIZE",
        help="The most that a file may ask for, such as 8GiB. By default, the physical memory.",
        rich_help_panel=_LOADING,
    ),
]
