"""What a check reports."""

from collections.abc import Sequence
from typing import NamedTuple


class Finding(NamedTuple):
    """One fault, and the tensors that have it."""

    #: Such as `broken-tie`, `duplicate`, `lost`, `non-finite` or `stale-index`.
    kind: str
    names: Sequence[str]
    #: What the user will suffer, and how to mend it.
    message: str
    wasted_bytes: int = 0
