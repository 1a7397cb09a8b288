"""The rewrites of a compiled net. They change results only by rounding.

Each may rely on ranks and dtypes. Sizes are those of the first run, and only tell what pays.
"""

from collections.abc import Callable

from paramreg.passes.flow import Flow
from paramreg.passes.fusion import fuse_batch_norm
from paramreg.passes.joins import join_once, spread_late, sum_only_repeats
from paramreg.passes.runs import record_runs
from paramreg.passes.stacking import batch_shared_layers, merge_weight_gradients

REWRITES: tuple[Callable[[Flow], None], ...] = (
    merge_weight_gradients,
    batch_shared_layers,
    spread_late,
    sum_only_repeats,
    join_once,
    fuse_batch_norm,
    record_runs,
)
