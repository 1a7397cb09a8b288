"""Models written in YAML. They drive the same builder as Python code does."""

from paramreg.checkpoints.files import PathLike
from paramreg.model import ModelHelper

__all__ = ["load_yaml"]

MAX_OPERATORS, MAX_DEPTH = 5_000_000, 32


def load_yaml(
    path: PathLike, *, max_operators: int = MAX_OPERATORS, max_depth: int = MAX_DEPTH
) -> ModelHelper:
    """The model that a YAML file describes. Errors name the file and the line.

    `max_operators` limits what repeats, blocks and aliases expand to, and `max_depth` how deeply
    they and the YAML itself nest.
    """
    from paramreg.formats.yaml.builder import build_file
    from paramreg.formats.yaml.nodes import Limits

    return build_file(path, Limits(max_operators, max_depth)).model
