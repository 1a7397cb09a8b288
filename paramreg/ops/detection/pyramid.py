"""Proposals across the levels of a feature pyramid (FPN)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import INT32
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.detection.boxes import OnBoxes, best_first, draw_rois, require_rois
from paramreg.ops.shapes import Tensor, count, require, require_float, same_dim, same_shape


class _Collecting(OnBoxes):
    inputs = "RoIs_then_scores+"
    rpn_min_level: int = 2
    rpn_max_level: int = 6
    rpn_post_nms_topN: int = 2000

    def collected_type(self, inputs: Sequence[Tensor]) -> Tensor:
        """The type of `collect`'s result."""
        levels = self.rpn_max_level - self.rpn_min_level + 1
        require(
            len(inputs) == 2 * levels,
            f"takes the RoIs and then the scores of {levels} levels, not {len(inputs)} inputs",
        )
        for rois, scores in zip(inputs, inputs[levels:]):
            same_shape(rois.shape, (None, 5))
            same_dim("a level's numbers of RoIs and of scores", rois.shape[0], count(scores.shape))
        return Tensor((None, 5), require_float(*inputs))

    def collect(self, inputs: Sequence[Array]) -> Array:
        """The best RoIs of all levels."""
        levels = len(inputs) // 2
        order = best_first(np.concatenate(inputs[levels:], None), self.rpn_post_nms_topN)
        return np.concatenate(inputs[:levels])[order]


class _Distributing(OnBoxes):
    checks_values = True
    roi_min_level: int = 2
    roi_max_level: int = 5
    #: A square of this side goes to this level, and one of half the side to the level below.
    roi_canonical_scale: int = 224
    roi_canonical_level: int = 4

    def default_outputs(self) -> int:
        return super().default_outputs() + self.roi_max_level - self.roi_min_level

    def distributed_types(self, dtype: DType) -> list[Tensor]:
        """The types of `distribute`'s results."""
        levels, outputs = self.roi_max_level - self.roi_min_level + 1, self.default_outputs()
        require(levels > 0, "roi_max_level is below roi_min_level")
        require(self.n_outputs == outputs, f"gives {outputs} outputs for its {levels} levels")
        return [*[Tensor((None, 5), dtype)] * levels, Tensor((None,), INT32)]

    def distribute(self, rois: Array) -> list[Array]:
        """The RoIs of each level, and where each RoI is when those are joined."""
        areas = self.sizes(rois[:, 1:]).prod(1)
        if not (areas >= 0).all():
            raise ParamregError("an RoI has a negative area")
        steps = np.log2(np.sqrt(areas) / self.roi_canonical_scale + 1e-6)
        low, high = self.roi_min_level, self.roi_max_level
        levels = np.floor(self.roi_canonical_level + steps).clip(low, high)
        places = np.argsort(np.argsort(levels, kind="stable")).astype(INT32)
        return [*(rois[levels == level] for level in range(low, high + 1)), places]


def _levels(draw: Draw, *sizes: int) -> list[Array]:
    return [*(draw_rois(draw, n, (0, 800), 2) for n in sizes), *(draw.floats(n) for n in sizes)]


@register_op
class CollectRpnProposals(_Collecting):
    """The best of the RoIs that GenerateProposals gave at each level."""

    outputs = "RoIs"

    def infer(self, *inputs: Tensor) -> Tensor:
        return self.collected_type(inputs)

    def run(self, *inputs: Array) -> Array:
        return self.collect(inputs)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(*_levels(draw, 4, 0, 3, 2, 1))
        yield case(*_levels(draw, 9, 5), rpn_min_level=5, rpn_post_nms_topN=6)


@register_op
class DistributeFpnProposals(_Distributing):
    """The RoIs of each level, chosen by size; then the indices that restore their order."""

    inputs = "RoIs"
    outputs = "level_RoIs+ restore"

    def infer(self, rois: Tensor) -> Any:
        require_rois(rois)
        return self.distributed_types(require_float(rois))

    def run(self, rois: Array) -> Any:
        return tuple(self.distribute(rois if rois.shape[1] == 5 else np.insert(rois, 0, 0, 1)))

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        rois = draw_rois(draw, 20, (0, 900), 2)
        yield case(rois)
        yield case(rois[:, 1:] / 8, roi_max_level=3, roi_canonical_scale=90, legacy_plus_one=0)
        yield case(np.array([[0, 0, 0, side - 1, side - 1] for side in (448, 56, 224, 112)], "f"))
        yield case(rois[:0])


@register_op
class CollectAndDistributeFpnRpnProposals(_Collecting, _Distributing):
    """CollectRpnProposals, and then DistributeFpnProposals."""

    outputs = "RoIs level_RoIs+ restore"

    def infer(self, *inputs: Tensor) -> Any:
        rois = self.collected_type(inputs)
        return rois, *self.distributed_types(rois.dtype)

    def run(self, *inputs: Array) -> Any:
        rois = self.collect(inputs)
        return rois, *self.distribute(rois)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(*_levels(draw, 9, 7, 0, 4, 2), rpn_post_nms_topN=15)
        yield case(*_levels(draw, 0, 0), rpn_max_level=3, roi_min_level=3)
