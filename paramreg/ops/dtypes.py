"""The usual rule for an output's dtype, for inputs whose shapes are unknown."""

from collections.abc import Sequence

from paramreg.graph import DType
from paramreg.ops.base import Operator


class KeepsDtype(Operator):
    """An operator whose first output has the dtype of its first input."""

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return dtypes[:1]
