"""The commands. Each opens its files, calls one module and prints the result."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option, Typer

import paramreg
from paramreg.checkpoints.checking import Examination
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.repairing import Repair
from paramreg.cli import arrays, comparison, conversion, inspection, terminal
from paramreg.cli.options import (
    AllowFiles,
    Fetch,
    Json,
    MaxMemory,
    NoVerify,
    Predict,
    Shapes,
    Source,
    Weights,
    parse_shapes,
)
from paramreg.cli.sources import Loaded, Opener, is_model, is_yaml
from paramreg.errors import ParamregError, listing

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 if all is well, 1 with findings or differences, 2 on an error.",
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        terminal.say([f"paramreg {version('paramreg')}"])
        raise Exit


@app.callback()
def _paramreg(
    _: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Build, inspect, run, convert, check, repair, compare and draw models with tied weights."""


@app.command()
def build(
    source: Source,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the two nets.")],
    predict: Predict = None,
    text: Annotated[bool, Option("--text", help="Write text nets, which can be edited.")] = False,
    allow_files: AllowFiles = False,
    no_verify: NoVerify = False,
    max_memory: MaxMemory = None,
) -> None:
    """Write the init net, with the initializers, and the predict net."""
    model = Opener(allow_files, no_verify, max_memory).model(source, predict).model
    with terminal.working(f"Writing {output}"):
        written = paramreg.save_nets(output, model, outputs=model.outputs, text=text)
    terminal.say(f"Wrote {path}" for path in written)


@app.command()
def inspect(
    source: Source,
    predict: Predict = None,
    explain: Annotated[
        str | None, Option(metavar="NAME", help="Tell which lines and rules made one parameter.")
    ] = None,
    shapes: Shapes = None,
    as_json: Json = False,
    allow_files: AllowFiles = False,
    no_verify: NoVerify = False,
    max_memory: MaxMemory = None,
) -> None:
    """List the parameters, ties, inputs, outputs and operators of a model or a checkpoint."""
    opener = Opener(allow_files, no_verify, max_memory, needs_no_values=True)
    opened = opener.either(source, predict, parse_shapes(shapes))
    facts = (
        inspection.report(opened) if explain is None else inspection.explanation(opened, explain)
    )
    if as_json:
        terminal.say_json(facts)
    else:
        terminal.say(inspection.as_lines(facts) if explain is None else facts["explanation"])


@app.command()
def run(
    source: Source,
    predict: Predict = None,
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input",
            "-i",
            metavar="NAME=FILE",
            help="An .npy file for one input; a lone input needs no name. Or just an .npz file.",
        ),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the outputs in an .npz or .npy file.")
    ] = None,
    fetch: Fetch = None,
    weights: Weights = None,
    as_json: Json = False,
    allow_files: AllowFiles = False,
    no_verify: NoVerify = False,
    max_memory: MaxMemory = None,
) -> None:
    """Feed a model in test mode, and print or save its outputs."""
    loaded = Opener(allow_files, no_verify, max_memory).model(source, predict)
    names = fetch or loaded.model.outputs
    net = loaded.model.predict_net(names)
    if output is not None:
        arrays.require_place(output, names)
    feeds = arrays.read_feeds(inputs or [], loaded.model.inputs)
    with terminal.working(f"Running {source}"):
        results = loaded.workspace(weights).run(net, feeds, names)
    if output is not None:
        arrays.save(output, results)
    if as_json:
        terminal.say_json(arrays.as_json(results, with_values=output is None))
    else:
        terminal.say(arrays.as_lines(results, with_values=output is None))


@app.command()
def convert(
    source: Source,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            help="A folder, or .onnx, .pt2, .safetensors, .pt, .npz or .minidb.",
        ),
    ],
    predict: Predict = None,
    to: Annotated[
        conversion.Format | None, Option(help="The format; nets and text fill a folder.")
    ] = None,
    weights: Weights = None,
    shapes: Shapes = None,
    fetch: Fetch = None,
    allow_files: AllowFiles = False,
    no_verify: NoVerify = False,
    max_memory: MaxMemory = None,
) -> None:
    """Write a model or a checkpoint, with its values, in another format."""
    to, given = to or conversion.format_of(output), parse_shapes(shapes)
    narrows = is_yaml(source) and to in (conversion.Format.ONNX, conversion.Format.PT2)
    at_load = None if narrows else given
    opened = Opener(allow_files, no_verify, max_memory).either(source, predict, at_load)
    with terminal.working(f"Writing {output}"):
        if isinstance(opened, Loaded):
            opened.workspace(weights)
            written = conversion.write_model(
                output, to, opened, fetch or opened.model.outputs, given
            )
        elif weights or fetch or given:
            raise ParamregError(
                f"{source} is a checkpoint. --weights, --fetch and --input need a model."
            )
        else:
            written = conversion.write_checkpoint(output, to, opened)
    terminal.say(f"Wrote {path}" for path in written)


@app.command()
def check(
    source: Source,
    predict: Predict = None,
    as_json: Json = False,
    allow_files: AllowFiles = False,
    no_verify: NoVerify = False,
    max_memory: MaxMemory = None,
) -> None:
    """Find broken ties, and lost, non-finite, unused or duplicated weights."""
    if is_model(source, predict):
        from paramreg.cli import checks

        found = checks.findings(Opener(allow_files, no_verify, max_memory), source, predict)
    else:
        with terminal.progress() as progress:
            found = Examination(Checkpoint(source, mending=True).unwrapped(), progress).findings()
    wasted = sum(finding.wasted_bytes for finding in found)
    if as_json:
        terminal.say_json({"findings": [item._asdict() for item in found], "wasted_bytes": wasted})
    else:
        terminal.say(terminal.listed(found, "finding", wasted))
    raise Exit(1 if found else 0)


@app.command()
def repair(
    source: Annotated[
        Path, Argument(metavar="SOURCE", help="A checkpoint, or a Hugging Face folder.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The new file or folder.")],
    keep: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The side of a broken tie that wins. May be repeated."),
    ] = None,
    untie: Annotated[
        bool, Option("--untie", help="Keep both sides of each other broken tie.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a copy of a checkpoint without the faults that check finds."""
    if is_model(source, None) and (source.is_file() or any(source.glob("*init*"))):
        raise ParamregError(f"{source} is a model with a net. Only checkpoints can be repaired.")
    with terminal.progress() as progress:
        plan = Repair(source, output, keep or (), untie, progress)
        plan.write()
    if as_json:
        parts = {"mended": plan.mended, "remaining": plan.remaining}
        terminal.say_json({key: [item._asdict() for item in part] for key, part in parts.items()})
    else:
        terminal.say(f"Mended {item.kind}: {listing(item.names)}" for item in plan.mended)
        terminal.say(f"Not mended, {item.kind}: {item.message}" for item in plan.remaining)
        terminal.say([f"Wrote {output}" + ("" if plan.mended else ", with nothing mended.")])
    raise Exit(1 if plan.remaining else 0)


@app.command()
def diff(
    paths: Annotated[
        list[Path],
        Argument(metavar="A B", help="Two checkpoints or models, or two init and predict nets."),
    ],
    as_json: Json = False,
    allow_files: AllowFiles = False,
    no_verify: NoVerify = False,
    max_memory: MaxMemory = None,
) -> None:
    """Tell what changed between two checkpoints or models, ties included."""
    if len(paths) not in (2, 4):
        raise BadParameter("Give two paths, or four for two pairs of nets.")
    opener = Opener(allow_files, no_verify, max_memory)
    pairs = zip(paths, (None, None)) if len(paths) == 2 else zip(paths[::2], paths[1::2])
    a, b = (opener.either(*pair) for pair in pairs)
    found = comparison.changes(*(s.checkpoint() if isinstance(s, Loaded) else s for s in (a, b)))
    if isinstance(a, Loaded) and isinstance(b, Loaded):
        from paramreg.cli import net_changes

        found += net_changes.changes(a, b)
    if as_json:
        terminal.say_json({"differences": [change._asdict() for change in found]})
    else:
        terminal.say(terminal.listed(found, "difference"))
    raise Exit(1 if found else 0)


@app.command()
def draw(
    source: Source,
    output: Annotated[Path, Option("--output", "-o", help="A .dot, .svg, .png or .pdf file.")],
    predict: Predict = None,
    fold: Annotated[bool, Option(help="Draw repeated steps once, and no constants.")] = True,
    shapes: Shapes = None,
    allow_files: AllowFiles = False,
    no_verify: NoVerify = False,
    max_memory: MaxMemory = None,
) -> None:
    """Draw a model, with scopes as boxes and shared parameters in colour."""
    from paramreg.formats.drawing import save_drawing, to_dot

    opener = Opener(allow_files, no_verify, max_memory, needs_no_values=True)
    model = opener.model(source, predict, parse_shapes(shapes)).model
    with terminal.working(f"Drawing {output}"):
        save_drawing(output, to_dot(model.net, model.outputs, folded=fold))
    terminal.say([f"Wrote {output}"])


@app.command()
def schema() -> None:
    """Print the JSON Schema of YAML models, for editors."""
    from paramreg.formats.yaml.schema import describe

    terminal.say_json(describe())
