"""Opening what a path on the command line names: a model of any kind, or a checkpoint."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import paramreg
from paramreg.arrays import Shape, require_memory
from paramreg.checkpoints import files, onnx_file, reader, records, writer
from paramreg.checkpoints.mappings import Tensors
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.saving import contents
from paramreg.cli import terminal
from paramreg.errors import FormatError, ParamregError, Site, listing, warn

if TYPE_CHECKING:  # A command on a checkpoint does not wait for the engine to be imported.
    from paramreg.model import ModelHelper
    from paramreg.runtime import Workspace

_YAML_SUFFIXES = (".yaml", ".yml")
_CHECKPOINT_SUFFIXES = (*writer.SUFFIXES, ".onnx", ".pkl", ".pickle", ".json")
_NET_SUFFIXES = (".pb", ".pbtxt", ".prototxt")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w([\w-]|\.\d)*")


class Loaded(NamedTuple):
    """A model with its values."""

    path: Path
    model: "ModelHelper"
    ws: "Workspace"
    #: The lines of a YAML file that declare a parameter again on purpose.
    reuses: frozenset[Site] = frozenset()

    def workspace(self, weights: Path | None = None) -> "Workspace":
        """The workspace, once it is known to fit in memory, with the values in `weights`."""
        with files.reading(self.path):
            total = sum(parameter.nbytes for parameter in self.model.registry.values())
            require_memory("Its parameters' total", total, self.ws.max_memory())
        if weights is not None:
            paramreg.load_checkpoint(weights, self.ws)
        return self.ws

    def checkpoint(self) -> Checkpoint:
        """The values as a checkpoint would hold them. None is made before it is read."""
        return Tensors(self.path, *contents(self.workspace())[:2])


class Opener(NamedTuple):
    """Opens paths under the options that every command takes."""

    allow_files: bool
    no_verify: bool
    max_memory: int | None
    #: Whether a predict net will do without its init net.
    needs_no_values: bool = False

    def model(
        self, path: Path, predict: Path | None, shapes: dict[str, Shape] | None = None
    ) -> Loaded:
        """A model. A file that is of no other kind is read as YAML."""
        from paramreg.formats.nets.outline import lone_predict_net, outline
        from paramreg.formats.yaml import MAX_DEPTH, MAX_OPERATORS
        from paramreg.formats.yaml.builder import build_file
        from paramreg.formats.yaml.nodes import Limits

        with terminal.working(f"Reading {path}"):
            if predict is not None and path.is_dir() and not _holds_nets(path):
                raise ParamregError(
                    f"Give one checkpoint at a time. A second path, here {predict}, is only for "
                    "a predict net."
                )
            if predict is not None or _holds_nets(path):
                if self.needs_no_values and predict is None and (net := lone_predict_net(path)):
                    model = outline(net, shapes or {}, verify=not self.no_verify)
                    return Loaded(path, model, paramreg.Workspace(model))
                model, ws = paramreg.load_nets(
                    path,
                    predict,
                    input_shapes=shapes,
                    verify=not self.no_verify,
                    allow_files=self.allow_files,
                    max_memory=self.max_memory,
                )
                return Loaded(path, model, ws)
            if path.is_dir() or path.suffix.lower() in _CHECKPOINT_SUFFIXES:
                file = Checkpoint(path)
                if file.container == "onnx":
                    raise FormatError(
                        f"{file.path} is an ONNX model. paramreg takes its weights, but does not "
                        "read it as a net. Give its source, or run it with ONNX Runtime."
                    )
                raise FormatError(
                    f"{file.path} is a checkpoint, which holds no net. Give a model, "
                    "and the checkpoint with --weights."
                )
            if shapes:
                raise ParamregError(
                    f"{path} declares the shapes of its inputs, so --input applies only when "
                    "converting it to .onnx or .pt2."
                )
            model, reuses = build_file(path, Limits(MAX_OPERATORS, MAX_DEPTH))
        ws = paramreg.Workspace(model, allow_files=self.allow_files, max_memory=self.max_memory)
        return Loaded(path, model, ws, reuses)

    def either(
        self, path: Path, predict: Path | None, shapes: dict[str, Shape] | None = None
    ) -> Loaded | Checkpoint:
        """A model or a checkpoint."""
        if is_model(path, predict):
            return self.model(path, predict, shapes)
        file = Checkpoint(path, mending=True)
        for _, fault in list(file.index.faults())[:1] if file.index else ():
            if file.index and file.index.absent:
                raise FormatError(f"{file.path} {fault}.")
            warn(f"{file.path} {fault}. 'paramreg check' tells more.")
        for tie in [tie for tie in file.groups if tie.differing][:1]:
            sides = f"{tie.canonical!r} and {tie.differing[0]!r}"
            warn(f"{file.path} breaks the tie of {sides}. 'paramreg check' tells more.")
        return file.with_true_ties()


def is_model(path: Path, predict: Path | None) -> bool:
    """Whether the paths name a model, and not a checkpoint."""
    return predict is not None or is_yaml(path) or _holds_nets(path)


def is_yaml(path: Path) -> bool:
    """Whether a file is named as a YAML model."""
    return path.suffix.lower() in _YAML_SUFFIXES


def _holds_nets(path: Path) -> bool:
    if path.is_dir():
        if any(path.glob("*init*.pb*")):
            return True
        if any(path.glob("*.safetensors*")) or any(path.glob("pytorch_model*")):
            return False
        nets = (file for glob in ("*init*", "*.minidb") for file in path.glob(glob))
        if any(
            file.suffix not in (".py", ".pt", ".pth", ".ckpt", ".onnx", ".json") for file in nets
        ):
            return True
        if not reader.holds_checkpoint(path) and not any(path.glob("*.pb*")):
            parts = sorted([*path.iterdir(), *path.glob("snapshots/*")])  # As in the Hub's cache.
            inner = [part for part in parts if reader.holds_checkpoint(part)]
            hint = f" Name one of {listing(inner)}." if inner else ""
            raise FormatError(f"{path} holds no checkpoint, and no init net or minidb.{hint}")
        return not reader.holds_checkpoint(path)
    suffix = path.suffix.lower()
    if is_yaml(path):
        return False
    if suffix == ".pt2":
        raise FormatError(f"paramreg writes PT2 but does not read it. Give the source of {path}.")
    if _HUB_NAME.fullmatch(path.as_posix()) and not path.parent.exists():
        raise FormatError(
            f"Cannot read {path}: No such file or directory. If it names a model on the Hugging "
            f"Face Hub, fetch that first: hf download {path.as_posix()} --local-dir {path.name}"
        )
    with files.mapped(path) as data:
        is_init = "init" in path.name and suffix not in _CHECKPOINT_SUFFIXES
        is_init &= data[:2] not in (b"PK", b"\x80\x02")  # Of torch.save, such as init.pth.tar.
        is_predictor = (records.first_key(data) or b"").startswith(b"!!META_NET_DEF")
        return (suffix in _NET_SUFFIXES or is_init or is_predictor) and not onnx_file.is_onnx(data)
