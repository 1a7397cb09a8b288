"""Opening what a path on the command line names: a model of any kind, or a checkpoint."""

from pathlib import Path
from typing import NamedTuple

from paramreg import load_checkpoint, load_nets
from paramreg.checkpoints import files
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored, Table
from paramreg.cli import terminal
from paramreg.errors import FormatError, ParamregError, Site
from paramreg.formats.nets import predictor
from paramreg.formats.saving import contents
from paramreg.formats.yaml import MAX_DEPTH, MAX_OPERATORS
from paramreg.formats.yaml.builder import build_file
from paramreg.formats.yaml.nodes import Limits
from paramreg.graph import Shape
from paramreg.graph.types import require_memory
from paramreg.model import ModelHelper
from paramreg.runtime import Workspace

_YAML_SUFFIXES = (".yaml", ".yml")
_CHECKPOINT_SUFFIXES = (".safetensors", ".npz", ".minidb", ".pkl", ".pickle", ".json")
_NET_SUFFIXES = (".pb", ".pbtxt", ".prototxt")


class Tensors(Checkpoint):
    """Tensors at hand, in the form of a checkpoint."""

    def __init__(self, path: Path, tensors: dict[str, Stored], table: Table) -> None:
        self.path, self.tensors, self.table = path, tensors, table


class Loaded(NamedTuple):
    """A model with its values."""

    path: Path
    model: ModelHelper
    ws: Workspace
    #: The lines of a YAML file that declare a parameter again on purpose.
    reuses: frozenset[Site] = frozenset()

    def workspace(self, weights: Path | None = None) -> Workspace:
        """The workspace, once it is known to fit in memory, with the values in `weights`."""
        with files.reading(self.path):
            total = sum(parameter.nbytes for parameter in self.model.registry.values())
            require_memory("Its parameters' total", total, self.ws.held.environment.max_memory)
        if weights is not None:
            load_checkpoint(weights, self.ws)
        return self.ws

    def checkpoint(self) -> Checkpoint:
        """The values as a checkpoint would hold them. None is made before it is read."""
        return Tensors(self.path, *contents(self.workspace()))


class Opener(NamedTuple):
    """Opens paths under the options that every command takes."""

    allow_files: bool
    no_verify: bool
    max_memory: int | None

    def model(
        self, path: Path, predict: Path | None, shapes: dict[str, Shape] | None = None
    ) -> Loaded:
        """A model. A file that is of no other kind is read as YAML."""
        with terminal.working(f"Reading {path}"):
            if predict is not None or _holds_nets(path):
                model, ws = load_nets(
                    path,
                    predict,
                    input_shapes=shapes,
                    verify=not self.no_verify,
                    allow_files=self.allow_files,
                    max_memory=self.max_memory,
                )
                return Loaded(path, model, ws)
            if path.is_dir() or path.suffix.lower() in _CHECKPOINT_SUFFIXES:
                raise FormatError(
                    f"{Checkpoint(path).path} is a checkpoint, which holds no net. Give a model, "
                    "and the checkpoint with --weights."
                )
            if shapes:
                raise ParamregError(
                    f"{path} declares the shapes of its inputs, so --input applies only when "
                    "converting it to .onnx or .pt2."
                )
            model, reuses = build_file(path, Limits(MAX_OPERATORS, MAX_DEPTH))
        ws = Workspace(model, allow_files=self.allow_files, max_memory=self.max_memory)
        return Loaded(path, model, ws, reuses)

    def either(
        self, path: Path, predict: Path | None, shapes: dict[str, Shape] | None = None
    ) -> Loaded | Checkpoint:
        """A model or a checkpoint."""
        if predict is not None or is_yaml(path) or _holds_nets(path):
            return self.model(path, predict, shapes)
        return Checkpoint(path)


def is_yaml(path: Path) -> bool:
    """Whether a file is named as a YAML model."""
    return path.suffix.lower() in _YAML_SUFFIXES


def _holds_nets(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("*init*.pb*")) or not any(path.glob("*.safetensors*"))
    suffix = path.suffix.lower()
    if is_yaml(path):
        return False
    if suffix in (".onnx", ".pt2"):
        kind = "ONNX" if suffix == ".onnx" else "PT2"
        raise FormatError(
            f"paramreg writes {kind} but does not read it. Give the source of {path}."
        )
    with files.mapped(path) as data:
        is_init = "init" in path.name and suffix not in _CHECKPOINT_SUFFIXES
        return suffix in _NET_SUFFIXES or is_init or predictor.is_predictor(data)
