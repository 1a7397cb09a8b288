"""The operators that report on a blob, to the terminal or to a file named after it."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32
from paramreg.checkpoints import files
from paramreg.graph import Array
from paramreg.ops.base import Operator, register_op
from paramreg.ops.context import Context
from paramreg.ops.shapes import Tensor, require, require_float

_DEFAULT_LIMIT = 1000
_UNSAFE_IN_FILE_NAMES = re.compile(r'[\x00-\x1f/\\:*?"<>|%]')
_CPP_TYPES = {
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "long int",
    "object": "std::basic_string<char>",
}


def _log(context: Context, extension: str, line: str) -> None:
    """Add a line to the input's file in the root folder. A net's first line starts it afresh."""
    name = _UNSAFE_IN_FILE_NAMES.sub(lambda found: f"%{ord(found[0]):02X}", context.op.inputs[0])
    path = os.path.join(context.environment.root_folder, name + extension)
    context.require_files(path)
    mode = "a" if context.memory.get("path") == path else "w"
    with files.writing(path), open(path, mode, encoding="utf-8") as file:
        print(line, file=file)
    context.memory["path"] = path


def _shown(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return format(value, "g" if isinstance(value, float) else "d" if isinstance(value, int) else "")


@register_op
class Print(Operator):
    """Shows the first `limit` values on stderr or in '<blob>.log', once in `every_n` runs."""

    outputs = ""
    stops_gradient = takes_context = has_effects = True
    to_file: bool = False
    limit: int = 0
    every_n: int = 1

    def setup(self) -> None:
        require(self.every_n > 0 and self.limit >= 0, "needs every_n > 0 and limit >= 0")

    def infer(self, x: Tensor) -> Sequence[Tensor]:
        return []

    def run(self, context: Context, x: Any) -> tuple[()]:
        if next(context.remember("runs", itertools.count)) % self.every_n == 0:
            line = self._describe(context.op.inputs[0], x)
            if self.to_file:
                _log(context, ".log", line)
            else:
                print(line, file=sys.stderr)
        return ()

    def _describe(self, name: str, x: Any) -> str:
        if not isinstance(x, np.ndarray | np.generic):
            return f"Blob {name} of type {type(x).__name__}"
        kind = _CPP_TYPES.get(x.dtype.name, x.dtype.name)
        dims = "".join(f"{dim}," for dim in x.shape)
        values = np.asarray(x).flat[: self.limit or _DEFAULT_LIMIT].tolist()
        return f"Tensor {name} of type {kind}. Dims: ({dims}): {','.join(map(_shown, values))}"


@register_op
class Summarize(Operator):
    """The minimum, maximum, mean and sample standard deviation, also in '<blob>.summary'."""

    outputs = "statistics?"
    stops_gradient = takes_context = has_effects = True
    to_file: bool = False

    def infer(self, x: Tensor) -> Tensor:
        require_float(x)
        require(0 not in x.shape, "X must not be empty")
        return Tensor((4,), FLOAT32)

    def run(self, context: Context, x: Array) -> tuple[Array]:
        mean = x.mean(dtype=np.float64)
        deviations = np.subtract(x, mean, dtype=np.float64).ravel()
        spread = np.sqrt(deviations @ deviations / max(x.size - 1, 1))
        statistics = np.array([x.min(), x.max(), mean, spread], FLOAT32)
        if self.to_file:
            _log(context, ".summary", " ".join(map(_shown, statistics.tolist())))
        return (statistics,)
