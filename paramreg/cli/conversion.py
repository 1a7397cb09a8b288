"""`paramreg convert`: writing a model or a checkpoint in another format."""

import enum
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import paramreg
from paramreg.arrays import Shape
from paramreg.checkpoints import writer
from paramreg.checkpoints.reader import Checkpoint
from paramreg.cli.sources import Loaded
from paramreg.errors import ParamregError


class Format(str, enum.Enum):
    """What `--to` takes."""

    ONNX = "onnx"
    PT2 = "pt2"
    SAFETENSORS = "safetensors"
    NPZ = "npz"
    MINIDB = "minidb"
    TORCH = "torch"
    NETS = "nets"
    TEXT = "text"


_SUFFIXES = {".onnx": "onnx", ".pt2": "pt2", **writer.SUFFIXES}


def format_of(path: Path) -> Format:
    """The format that an output's name asks for."""
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES:
        return Format(_SUFFIXES[suffix])
    if suffix and not path.is_dir():
        raise ParamregError(
            f"Cannot tell a format from {path}. Use .onnx, .pt2, .safetensors, .pt, .npz or "
            ".minidb. Nets are two files, so for them give a folder, with '--to nets' or "
            "'--to text'."
        )
    return Format.NETS


def write_model(
    path: Path, to: Format, source: Loaded, outputs: Sequence[str], shapes: dict[str, Shape]
) -> Sequence[Path]:
    """Write a model with its values, and return the files."""
    model, ws = source.model, source.ws
    if to in (Format.NETS, Format.TEXT):
        return paramreg.save_nets(path, model, ws, outputs=outputs, text=to is Format.TEXT)
    if to is Format.ONNX:
        paramreg.export_onnx(path, model, ws, outputs=outputs, input_shapes=shapes)
    elif to is Format.PT2:
        if find_spec("torch") is None:
            raise ParamregError("Writing a .pt2 file needs PyTorch: pip install torch")
        from paramreg.torch.exporting import export_program

        export_program(path, model, ws, outputs=outputs, input_shapes=shapes)
    elif to is Format.MINIDB:
        from paramreg.formats.nets.saving import save_predictor

        save_predictor(path, model, ws, outputs=outputs)
    else:
        write_checkpoint(path, to, source.checkpoint())
    return [path]


def write_checkpoint(path: Path, to: Format, file: Checkpoint) -> Sequence[Path]:
    """Write tensors without a net, and return the files."""
    if to not in writer.SUFFIXES.values():
        raise ParamregError(
            f"{file.path} is a checkpoint, and {to.value!r} needs a net too. Give a model, and "
            "the checkpoint with --weights."
        )
    writer.write(path, to.value, file, file.tensors, file.table)
    return [path]
