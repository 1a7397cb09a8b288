"""Arithmetic on boxes, whose last axis holds x1, y1, x2 and y2."""

import math
from collections.abc import Sequence

import numpy as np

from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import Operator
from paramreg.ops.cases import Draw
from paramreg.ops.shapes import Tensor, require, require_rank

#: A box grows at most by this logarithm: from 16 pixels to 1000.
_MOST_GROWTH = math.log(1000 / 16)
#: Suppression compares this many boxes at a time, so that it can stop once it has enough.
_BLOCK = 256


class OnBoxes(Operator):
    """An operator that measures boxes. No gradient flows through it."""

    stops_gradient = True
    #: Whether a box includes its last pixel, so that its width is x2 - x1 + 1.
    legacy_plus_one: bool = True

    def sizes(self, boxes: Array) -> Array:
        """Widths and heights."""
        sizes: Array = boxes[..., 2:] - boxes[..., :2] + int(self.legacy_plus_one)
        return sizes

    def moved(self, boxes: Array, deltas: Array) -> Array:
        """The boxes, shifted by shares of their sizes and scaled by exponentials."""
        sizes = self.sizes(boxes)
        centres = deltas[..., :2] * sizes + (boxes[..., :2] + sizes / 2)
        halves = np.exp(np.minimum(deltas[..., 2:], _MOST_GROWTH)) * sizes / 2
        return np.concatenate([centres - halves, centres + halves - int(self.legacy_plus_one)], -1)

    def clipped(self, boxes: Array, image: Array) -> Array:
        """The boxes within an image, whose last axis holds its height and width."""
        limits = np.trunc(image[..., [1, 0, 1, 0]]) - int(self.legacy_plus_one)
        return np.maximum(np.minimum(boxes, limits), 0)  # type: ignore[no-any-return]

    def overlaps(self, first: Array, second: Array) -> Array:
        """The intersection over the union, with a row for each of the `first` boxes."""
        a, b = first.T[:, :, None], np.ascontiguousarray(second.T)
        width, height = (
            np.maximum(
                np.minimum(a[i + 2], b[i + 2]) - np.maximum(a[i], b[i]) + int(self.legacy_plus_one),
                0,
            )
            for i in (0, 1)
        )
        common = width * height
        union = self.sizes(first).prod(1)[:, None] + self.sizes(second).prod(1) - common
        return common / union  # type: ignore[no-any-return]

    def suppress(self, boxes: Array, threshold: float, most: int) -> Array:
        """Non-maximum suppression of boxes that come best first: the positions of those it keeps.

        A box goes if it overlaps a kept one by more than `threshold`. `most` counts if positive.
        """
        kept: list[int] = []
        most = most if most > 0 else len(boxes)
        for start in range(0, len(boxes), _BLOCK):
            block = np.arange(start, min(start + _BLOCK, len(boxes)))
            if kept:
                block = block[(self.overlaps(boxes[kept], boxes[block]) <= threshold).all(0)]
            apart = self.overlaps(boxes[block], boxes[block]) <= threshold
            is_clear = np.ones(len(block), bool)
            for i, position in enumerate(block.tolist()):
                if is_clear[i]:
                    kept.append(position)
                    is_clear &= apart[i]
            if len(kept) >= most:
                break
        return np.array(kept[:most], np.intp)


def best_first(scores: Array, most: int = 0) -> Array:
    """The positions of the scores from the highest down, and only `most` if that is positive.

    Among equal scores the earlier comes first.
    """
    if 0 < most < len(scores):
        least = -np.partition(-scores, most - 1)[most - 1]
        places = np.flatnonzero(~(scores < least))
        return places[best_first(scores[places])][:most]
    return np.argsort(-scores, kind="stable")


def refuse_rotated(rotated: bool) -> None:
    """Only upright boxes are supported."""
    if rotated:
        raise ParamregError("rotated boxes are not supported")


def require_rois(rois: Tensor) -> None:
    """Demand a box per row, perhaps after the number of its image."""
    require_rank(rois, "RoIs", 2)
    require(rois.shape[1] in (4, 5, None), f"RoIs must have 4 or 5 columns, not {rois.shape[1]}")


def images_of(rois: Array, count: int) -> Array:
    """The number of each RoI's image, among `count`. Without that column, it is the first."""
    numbers = rois[:, 0] if rois.shape[1] == 5 else np.zeros(len(rois))
    fits = (numbers >= 0) & (numbers < count)
    if not fits.all():
        raise ParamregError(f"an RoI is for image {numbers[~fits][0]:g}, but there are {count}")
    return numbers.astype(np.intp)


def draw_rois(draw: Draw, count: int, extent: Sequence[float], images: int = 1) -> Array:
    """For examples: RoIs in the order of their images, from `extent[0]` to about `extent[1]`."""
    corners = draw.floats(count, 2, low=extent[0], high=0.7 * extent[1])
    sizes = draw.floats(count, 2, low=0, high=0.7 * extent[1])
    numbers = np.sort(draw.ints(images, count))[:, None]
    return np.concatenate([numbers, corners, corners + sizes], 1, dtype=np.float32)
