"""`paramreg convert`: writing a model or a checkpoint in another format."""

import enum
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from paramreg import export_onnx, save_nets
from paramreg.checkpoints import minidb, npz_file, safetensors_file
from paramreg.checkpoints.reader import Checkpoint
from paramreg.cli.sources import Loaded
from paramreg.errors import ParamregError
from paramreg.formats.nets.saving import save_predictor
from paramreg.graph import Shape


class Format(str, enum.Enum):
    """What `--to` takes."""

    ONNX = "onnx"
    PT2 = "pt2"
    SAFETENSORS = "safetensors"
    NPZ = "npz"
    MINIDB = "minidb"
    NETS = "nets"
    TEXT = "text"


_FILES = (Format.ONNX, Format.PT2, Format.SAFETENSORS, Format.NPZ, Format.MINIDB)


def format_of(path: Path) -> Format:
    """The format that an output's name asks for."""
    suffix = path.suffix.lower().removeprefix(".")
    if suffix in _FILES:
        return Format(suffix)
    if suffix and not path.is_dir():
        raise ParamregError(
            f"Cannot tell a format from {path}. Use .onnx, .pt2, .safetensors, .npz or .minidb. "
            "Nets are two files, so for them give a folder, with '--to nets' or '--to text'."
        )
    return Format.NETS


def write_model(
    path: Path, to: Format, source: Loaded, outputs: Sequence[str], shapes: dict[str, Shape]
) -> Sequence[Path]:
    """Write a model with its values, and return the files."""
    model, ws = source.model, source.ws
    if to in (Format.NETS, Format.TEXT):
        return save_nets(path, model, ws, outputs=outputs, text=to is Format.TEXT)
    if to is Format.ONNX:
        export_onnx(path, model, ws, outputs=outputs, input_shapes=shapes)
    elif to is Format.PT2:
        if find_spec("torch") is None:
            raise ParamregError("Writing a .pt2 file needs PyTorch: pip install torch")
        from paramreg.torch.exporting import export_program

        export_program(path, model, ws, outputs=outputs, input_shapes=shapes)
    elif to is Format.MINIDB:
        save_predictor(path, model, ws, outputs=outputs)
    else:
        write_checkpoint(path, to, source.checkpoint())
    return [path]


def write_checkpoint(path: Path, to: Format, file: Checkpoint) -> Sequence[Path]:
    """Write tensors without a net, and return the files."""
    if to is Format.MINIDB:  # It has no table of aliases, so every name gets a copy.
        names = dict.fromkeys([*file.tensors, *file.table.aliases])
        minidb.write_tensors(path, ((name, file[name]) for name in names))
    elif to in (Format.SAFETENSORS, Format.NPZ):
        (npz_file if to is Format.NPZ else safetensors_file).write(path, file.tensors, file.table)
    else:
        raise ParamregError(
            f"{file.path} is a checkpoint, and {to.value!r} needs a net too. Give a model, and "
            "the checkpoint with --weights."
        )
    return [path]
