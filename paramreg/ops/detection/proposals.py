"""From anchors to proposals, and from proposals to detections.

A row of `im_info` holds an image's height and width as it was fed, and the scale that led there.
"""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from paramreg.arrays import INT32
from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.arguments import Floats
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.detection.boxes import (
    OnBoxes,
    best_first,
    draw_rois,
    images_of,
    refuse_rotated,
    require_rois,
)
from paramreg.ops.shapes import Tensor, require, require_float, require_rank, same_dim, same_shape


class _Regression(OnBoxes):
    """Real nets carry these arguments, which change nothing for upright boxes."""

    correct_transform_coords: bool = True
    angle_bound_on: bool = True
    angle_bound_lo: int = -90
    angle_bound_hi: int = 90
    clip_angle_thresh: float = 1.0


def _require_info(info: Tensor) -> None:
    fits = info.rank == 2 and info.shape[1] in (3, None)
    require(fits, "im_info must have a row of height, width and scale for each image")


@register_op
class GenerateProposals(_Regression):
    """The best of the anchors at every position, moved by their deltas, after suppression."""

    inputs = "scores deltas im_info anchors"
    outputs = "RoIs RoI_scores"
    spatial_scale: float = 1 / 16
    pre_nms_topN: int = 6000
    post_nms_topN: int = 300
    nms_thresh: float = 0.7
    min_size: float = 16.0

    def setup(self) -> None:
        if not self.spatial_scale > 0:
            raise ParamregError(f"spatial_scale must be positive, not {self.spatial_scale}")

    def infer(self, scores: Tensor, deltas: Tensor, info: Tensor, anchors: Tensor) -> Any:
        dtype = require_float(scores, deltas, info, anchors)
        require_rank(scores, "scores", 4)
        require_rank(anchors, "anchors", 2)
        _require_info(info)
        refuse_rotated(anchors.shape[1] == 5)
        same_shape(anchors.shape, (scores.shape[1], 4))
        images = same_dim("the images of scores and im_info", scores.shape[0], info.shape[0])
        same_shape(
            deltas.shape, (images, scores.shape[1] and 4 * scores.shape[1], *scores.shape[2:])
        )
        return Tensor((None, 5), dtype), Tensor((None,), dtype)

    def run(self, scores: Array, deltas: Array, info: Array, anchors: Array) -> Any:
        rois, chosen = [np.empty((0, 5), scores.dtype)], [np.empty(0, scores.dtype)]
        for number, image in enumerate(info):
            flat = scores[number].ravel()
            order = best_first(flat, self.pre_nms_topN)
            anchor, y, x = np.unravel_index(order, scores.shape[1:])
            shifts = np.stack([x, y, x, y], 1).astype(scores.dtype) * (1 / self.spatial_scale)
            moves = deltas[number].reshape(len(anchors), 4, *deltas.shape[2:])[anchor, :, y, x]
            boxes = self.clipped(self.moved(anchors[anchor] + shifts, moves), image)

            sizes = self.sizes(boxes)
            fits = (sizes >= self.min_size * image[2]) & (boxes[:, :2] + sizes / 2 < image[1::-1])
            kept = np.flatnonzero(fits.all(1))
            kept = kept[self.suppress(boxes[kept], self.nms_thresh, self.post_nms_topN)]
            rois.append(np.insert(boxes[kept], 0, number, 1))
            chosen.append(flat[order[kept]])
        return np.concatenate(rois), np.concatenate(chosen)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        images, anchors, height, width = (
            draw.dim(1, 2),
            draw.dim(),
            draw.dim(5, 12),
            draw.dim(9, 14),
        )
        inputs = (
            draw.floats(images, anchors, height, width),
            draw.floats(images, 4 * anchors, height, width, low=-0.5, high=0.5),
            np.array([[16 * height - 2.5 * i, 199, 1.5 + i] for i in range(images)], "f"),
            draw_rois(draw, anchors, (-30, 60))[:, 1:],
        )
        yield case(*inputs)
        yield case(*inputs, min_size=0.0, pre_nms_topN=50, post_nms_topN=20, nms_thresh=0.4)
        yield case(*inputs, min_size=2.0, post_nms_topN=0, spatial_scale=0.1, legacy_plus_one=0)
        yield case(*inputs, min_size=1000.0)


@register_op
class GenerateProposalsCPP(GenerateProposals):
    """An old name of GenerateProposals."""


@register_op
class BBoxTransform(_Regression):
    """Each RoI, moved by the deltas of each class and clipped; and how many each image has.

    The boxes are in the image before its scaling, unless `apply_scale`.
    """

    inputs = "RoIs deltas im_info"
    outputs = "boxes batch_splits?"
    checks_values = True
    weights: Floats = (1.0, 1.0, 1.0, 1.0)
    apply_scale: bool = True
    rotated: bool = False

    def setup(self) -> None:
        refuse_rotated(self.rotated)
        if len(self.weights) != 4:
            raise ParamregError(f"weights must be 4 numbers, not {len(self.weights)}")

    def infer(self, rois: Tensor, deltas: Tensor, info: Tensor) -> Any:
        dtype = require_float(rois, deltas, info)
        require_rois(rois)
        require_rank(deltas, "deltas", 2)
        _require_info(info)
        require((deltas.shape[1] or 0) % 4 == 0, "deltas must have 4 columns for each class")
        require(
            rois.shape[1] != 4 or info.shape[0] in (1, None),
            "with several images, each RoI must start with the number of its own",
        )
        rows = same_dim("the rows of RoIs and deltas", rois.shape[0], deltas.shape[0])
        return Tensor((rows, deltas.shape[1]), dtype), Tensor(info.shape[:1], dtype)

    def run(self, rois: Array, deltas: Array, info: Array) -> Any:
        numbers = images_of(rois, len(info))
        image, scale = info[numbers, None, :2], info[numbers, None, 2:]
        moves = deltas.reshape(len(rois), deltas.shape[1] // 4, 4)
        boxes = self.moved(rois[:, None, -4:] / scale, moves / np.array(self.weights, rois.dtype))
        boxes = self.clipped(boxes, image / scale + 0.5) * (scale if self.apply_scale else 1)
        splits = np.bincount(numbers, minlength=len(info))
        return boxes.reshape(deltas.shape), splits.astype(rois.dtype)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        rois, deltas = draw_rois(draw, 7, (0, 100), 3), 3 * draw.floats(7, 4 * draw.dim(1, 3))
        info = np.array([[90, 120, 1.7], [101, 80, 0.6], [64, 64, 1]], "f")
        yield case(rois, deltas, info, outputs=2, weights=(10.0, 10.0, 5.0, 5.0), apply_scale=0)
        yield case(rois[:, 1:], deltas, info[:1], legacy_plus_one=0)
        yield case(rois[:0], deltas[:0], info, outputs=2)


@register_op
class BoxWithNMSLimit(OnBoxes):
    """Each image's best detections, class by class, after suppression within each class.

    `scores` has a column per class, and `boxes` four. The background is the first class, or the
    last one without `input_boxes_include_bg_cls`. `keeps` holds each detection's row within its
    image, and `keeps_size` counts them by image and class.
    """

    inputs = "scores boxes batch_splits?"
    outputs = "scores boxes classes batch_splits? keeps? keeps_size?"
    checks_values = True
    score_thresh: float = 0.05
    nms: float = 0.3
    detections_per_im: int = 100
    soft_nms_enabled: bool = False
    soft_nms_method: Literal["linear", "gaussian"] = "linear"
    soft_nms_sigma: float = 0.5
    soft_nms_min_score_thres: float = 0.001
    cls_agnostic_bbox_reg: bool = False
    input_boxes_include_bg_cls: bool = True
    output_classes_include_bg_cls: bool = True
    rotated: bool = False

    def setup(self) -> None:
        refuse_rotated(self.rotated)

    def infer(self, scores: Tensor, boxes: Tensor, *splits: Tensor) -> Any:
        dtype = require_float(scores, boxes, *splits)
        for label, x in (("scores", scores), ("boxes", boxes)):
            is_matrix = x.rank in (2, 4) and set(x.shape[2:]) <= {1, None}
            require(is_matrix, f"{label} must be a matrix, perhaps with two more axes of size 1")
        same_dim("the rows of scores and boxes", scores.shape[0], boxes.shape[0])
        if (classes := scores.shape[1]) is not None:
            boxed = classes - (not self.input_boxes_include_bg_cls)
            columns = 4 if self.cls_agnostic_bbox_reg else 4 * boxed
            require(boxes.shape[1] in (columns, None), f"boxes must have {columns} columns")
        if splits:
            require_rank(splits[0], "batch_splits", 1)
        images = splits[0].shape[0] if splits else 1
        floats = [Tensor(shape, dtype) for shape in ((None,), (None, 4), (None,), (images,))]
        return *floats, Tensor((None,), INT32), Tensor((images, classes), INT32)

    def run(self, scores: Array, boxes: Array, splits: Array | None = None) -> Any:
        count, classes = scores.shape[:2]
        sizes = np.array([count]) if splits is None else splits.astype(np.intp)
        if sizes.sum() != count or (sizes < 0).any():
            raise ParamregError(f"batch_splits must add up to the {count} boxes")
        # From here on, column 0 is the first class that is not the background.
        first = int(self.input_boxes_include_bg_cls)
        scores = scores.reshape(count, classes)[:, first : first + classes - 1].copy()
        boxes = boxes.reshape(count, boxes.shape[1] // 4, 4)
        boxes = boxes if self.cls_agnostic_bbox_reg else boxes[:, first:]
        boxes = np.broadcast_to(boxes, (*scores.shape, 4))

        starts, found = np.cumsum(sizes) - sizes, [np.empty((3, 0), np.intp)]
        for image, (start, size) in enumerate(zip(starts, sizes)):
            pairs = self.detect(scores[start : start + size], boxes[start : start + size])
            found.append(np.insert(pairs, 0, image, 0))
        images, keeps, columns = np.concatenate(found, 1)
        rows, tally = starts[images] + keeps, np.zeros((len(sizes), classes), INT32)
        np.add.at(tally, (images, columns + 1), 1)
        return (
            scores[rows, columns],
            boxes[rows, columns],
            (columns + self.output_classes_include_bg_cls).astype(scores.dtype),
            tally.sum(1).astype(scores.dtype),
            keeps.astype(INT32),
            tally,
        )

    def detect(self, scores: Array, boxes: Array) -> Array:
        """The rows and the columns of one image's detections. Soft suppression lowers `scores`."""
        passes, found = scores > self.score_thresh, [np.empty((2, 0), np.intp)]
        for column in np.flatnonzero(passes.any(0)):
            rows = np.flatnonzero(passes[:, column])
            if self.soft_nms_enabled:
                kept, scores[rows, column] = self.fade(scores[rows, column], boxes[rows, column])
            else:
                rows = rows[best_first(scores[rows, column])]
                kept = self.suppress(boxes[rows, column], self.nms, self.detections_per_im)
            found.append(np.insert(rows[None, kept], 1, column, 0))
        pairs = np.concatenate(found, 1)
        if 0 < self.detections_per_im < pairs.shape[1]:
            pairs = pairs[:, best_first(scores[tuple(pairs)], self.detections_per_im)]
            pairs = pairs[:, np.argsort(pairs[1], kind="stable")]
        return pairs

    def fade(self, scores: Array, boxes: Array) -> tuple[Array, Array]:
        """Soft suppression: the best box lowers the scores of those that it overlaps, and so on.

        Returns the positions of the boxes that remain, best first, and the lowered scores.
        """
        overlaps = self.overlaps(boxes, boxes)
        if self.soft_nms_method == "linear":
            factors = np.where(overlaps > self.nms, 1 - overlaps, 1)
        else:
            factors = np.exp(-overlaps * overlaps / self.soft_nms_sigma)
        kept, waiting = [], np.arange(len(scores))
        while len(waiting):
            place = scores[waiting].argmax()
            kept.append(best := waiting[place])
            waiting[place] = waiting[0]  # Caffe2's order, which decides among equal scores.
            waiting = waiting[1:]
            scores[waiting] = lowered = scores[waiting] * factors[best, waiting]
            waiting = waiting[lowered >= self.soft_nms_min_score_thres]
        return np.array(kept, np.intp), scores

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        count, classes = draw.dim(20, 40), draw.dim()
        scores = draw.floats(count, classes, low=0, high=1)
        boxes = draw_rois(draw, count * classes, (0, 50))[:, 1:].reshape(count, -1)
        splits = np.array([7, 0, count - 7], "f")
        yield case(scores, boxes)
        yield case(scores, boxes, splits, outputs=6, detections_per_im=6, legacy_plus_one=0)
        yield case(scores, boxes, splits, outputs=6, soft_nms_enabled=1, detections_per_im=9)
        yield case(
            scores[..., None, None],
            boxes[:, :4, None, None],
            soft_nms_enabled=1,
            soft_nms_method="gaussian",
            soft_nms_min_score_thres=0.1,
            detections_per_im=0,
            cls_agnostic_bbox_reg=1,
        )
        without = {"input_boxes_include_bg_cls": 0, "output_classes_include_bg_cls": 0}
        yield case(scores, boxes[:, 4:], outputs=6, nms=0.5, **without)  # type: ignore[arg-type]
        yield case(scores, boxes, outputs=4, score_thresh=1.0)
        yield case(scores[:0], boxes[:0])
