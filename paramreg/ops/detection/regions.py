"""Pooling regions of interest (RoIs) of a feature map to one size."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, INT32
from paramreg.errors import ParamregError
from paramreg.graph import Array
from paramreg.ops.base import register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.detection.boxes import draw_rois, images_of, require_rois
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require, require_float, require_rank, same_shape
from paramreg.ops.vision.geometry import Spatial

#: No feature map has this many pixels along an axis.
_FARTHEST = 2**20
_PIECE_ELEMENTS = 1 << 17


class _Regions(Spatial):
    """Each RoI is cut into `pooled_h` by `pooled_w` bins. Kernels see a row per pixel or bin."""

    checks_values = True
    spatial_scale: float = 1.0
    pooled_h: int = 1
    pooled_w: int = 1

    def setup(self) -> None:
        if not min(self.spatial_scale, self.pooled_h, self.pooled_w) > 0:
            raise ParamregError("spatial_scale, pooled_h and pooled_w must be positive")

    def pooled_type(self, x: Tensor, rois: Tensor) -> Tensor:
        """The type of Y."""
        require_rank(x, "X", 4)
        require_rois(rois)
        require_float(rois)
        _, channels, sizes = self.split(x.shape)
        require(0 not in sizes, "X has no pixels")
        shape = self.join(rois.shape[0], channels, (self.pooled_h, self.pooled_w))
        return Tensor(shape, require_float(x))

    def corners(self, rois: Array) -> Array:
        """x1, y1, x2 and y2 on the feature map, each with an entry per RoI."""
        corners = rois[:, -4:].T.astype(np.promote_types(rois.dtype, FLOAT32)) * self.spatial_scale
        if not (np.abs(corners) < _FARTHEST).all():
            raise ParamregError("an RoI is not finite, or lies very far outside X")
        return corners  # type: ignore[no-any-return]

    def as_rows(self, x: Array) -> Array:
        """A matrix with a column per channel."""
        x = np.moveaxis(self.channels_first(x), 1, -1)
        wide = np.ascontiguousarray(x, np.promote_types(x.dtype, FLOAT32))
        return wide.reshape(math.prod(x.shape[:-1]), x.shape[-1])

    def from_rows(self, rows: Array, count: int, sizes: tuple[int, ...]) -> Array:
        """The inverse of `as_rows`, for `count` maps of these sizes."""
        y = rows.reshape(count, *sizes, rows.shape[1])
        return self.in_order(np.moveaxis(y, -1, 1))


def _runs(lengths: Array) -> tuple[Array, Array]:
    """For runs of these lengths in a row: each element's run, and its place within that."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (np.cumsum(lengths) - lengths)[run]


class _Aligning(_Regions):
    """A bin is a weighted sum of pixels, so one sparse matrix serves both directions."""

    #: Samples per bin and axis. If it is not positive, there is about one per pixel.
    sampling_ratio: int = -1
    #: Whether a pixel's centre is at its coordinates plus a half.
    aligned: bool = False

    def along(self, start: Array, end: Array, bins: int, pixels: int) -> Any:
        """Along one axis, the sparse weights of the pixels, with a row per RoI and bin."""
        from scipy.sparse import csr_array

        if self.aligned:
            start, end = start - 0.5, end - 0.5
            if (end < start).any():
                raise ParamregError("an RoI has a negative size")
        step = np.maximum(end - start, 0 if self.aligned else 1) / bins
        samples = (
            np.full_like(step, self.sampling_ratio) if self.sampling_ratio > 0 else np.ceil(step)
        )
        row, sample = _runs(np.repeat(samples.astype(np.intp), bins))
        roi, part = row // bins, (row % bins).astype(step.dtype)
        step, samples = step[roi], samples[roi]
        place = start[roi] + part * step + (sample.astype(step.dtype) + 0.5) * step / samples
        share = ((place >= -1) & (place <= pixels)) / samples
        beyond, low = np.modf(place.clip(0, pixels - 1))
        columns = np.concatenate([low, np.minimum(low + 1, pixels - 1)]).astype(np.intp)
        weights = np.concatenate([share * (1 - beyond), share * beyond])
        return csr_array((weights, (np.tile(row, 2), columns)), (len(start) * bins, pixels))

    def weights(self, x: Array, rois: Array) -> Any:
        """The sparse matrix from the pixels of X to the bins, which have the RoIs innermost."""
        from scipy.sparse import csr_array

        images, _, (height, width) = self.split(x.shape)
        x1, y1, x2, y2 = self.corners(rois)
        down = self.along(y1, y2, self.pooled_h, height)
        across = self.along(x1, x2, self.pooled_w, width)
        i, j, roi = np.indices((self.pooled_h, self.pooled_w, len(rois))).reshape(3, -1)
        i, j = roi * self.pooled_h + i, roi * self.pooled_w + j
        tall, wide = np.diff(down.indptr)[i], np.diff(across.indptr)[j]
        row, entry = _runs(tall * wide)
        u, v = np.divmod(entry, wide[row])
        u, v = u + down.indptr[i][row], v + across.indptr[j][row]
        image = images_of(rois, images)[roi][row]
        pixels = (image * height + down.indices[u]) * width + across.indices[v]
        weights = (down.data[u] * across.data[v]).astype(np.promote_types(x.dtype, FLOAT32))
        bounds = np.append(0, np.cumsum(tall * wide))
        return csr_array((weights, pixels, bounds), (len(roi), images * height * width))


@register_op
class RoIAlign(_Aligning):
    """The mean of bilinear samples in each bin of each RoI, as in Mask R-CNN."""

    inputs = "X RoIs:boxes"

    def infer(self, x: Tensor, rois: Tensor) -> Tensor:
        return self.pooled_type(x, rois)

    def run(self, x: Array, rois: Array) -> Array:
        # Y has the RoIs innermost, as Conv wants a large batch. Pieces transpose within the cache.
        weights, pixels = self.weights(x, rois), self.as_rows(x)
        y = np.empty((pixels.shape[1], weights.shape[0]), x.dtype)
        step = max(_PIECE_ELEMENTS // max(len(y), 1), 1)
        for start in range(0, y.shape[1], step):
            y[:, start : start + step] = (weights[start : start + step] @ pixels).T
        y = y.reshape(len(y), self.pooled_h, self.pooled_w, len(rois))
        return self.in_order(np.moveaxis(y, -1, 0))

    def gradient(self, g: Backward) -> Gradients:
        return [g.RoIAlignGradient([*g.inputs, g.grad()], **g.args), None]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x, rois = draw.floats(2, 3, 9, 11), draw_rois(draw, 6, (-6, 24), 2)
        bins: Any = {"pooled_h": draw.dim(), "pooled_w": draw.dim(), "spatial_scale": 0.5}
        yield case(x, rois, **bins)
        yield case(x, rois, sampling_ratio=2, aligned=1, **bins)
        yield case(x[:1], rois[:, 1:], sampling_ratio=0, spatial_scale=0.3)
        yield case(x.transpose(0, 2, 3, 1), rois, order="NHWC", caffe2="values", **bins)
        yield case(x, rois[:0], **bins)


@register_op
class RoIAlignGradient(_Aligning):
    """The gradient of RoIAlign."""

    inputs = "X RoIs:boxes dY"
    outputs = "dX"

    def infer(self, x: Tensor, rois: Tensor, dy: Tensor) -> Tensor:
        same_shape(self.pooled_type(x, rois).shape, dy.shape)
        return x

    def run(self, x: Array, rois: Array, dy: Array) -> Array:
        weights, bins = self.weights(x, rois), self.channels_first(dy).transpose(2, 3, 0, 1)
        rows = weights.T @ bins.reshape(weights.shape[0], bins.shape[3]).astype(weights.dtype)
        rows = rows.astype(x.dtype, copy=False)
        return self.from_rows(rows, len(x), self.split(x.shape)[2])


@register_op
class RoIPool(_Regions):
    """The largest pixel in each bin of each RoI, as in Fast R-CNN, and its place in its map.

    A bin without pixels gives 0, at place -1.
    """

    inputs = "X RoIs:boxes"
    outputs = "Y argmax~"
    is_test: bool = False

    def infer(self, x: Tensor, rois: Tensor) -> Any:
        y = self.pooled_type(x, rois)
        return y, Tensor(y.shape, INT32)

    def complete_outputs(self, inputs: Sequence[str], named: Sequence[str]) -> list[str | None]:
        return list(named) if self.is_test else super().complete_outputs(inputs, named)

    @staticmethod
    def spans(start: Array, end: Array, bins: int, pixels: int) -> tuple[Array, Array]:
        """Along one axis, the first pixel and the number of pixels of each bin of each RoI."""
        step = np.maximum(end - start + 1, 1).astype(FLOAT32) / bins
        edges = step[:, None] * np.arange(bins + 1, dtype=FLOAT32)
        low, high = (
            (start[:, None] + side).clip(0, pixels).astype(np.intp)
            for side in (np.floor(edges[:, :-1]), np.ceil(edges[:, 1:]))
        )
        return low, high - low

    def run(self, x: Array, rois: Array) -> Any:
        images, channels, (height, width) = self.split(x.shape)
        corners = self.corners(rois).astype(np.float64)
        x1, y1, x2, y2 = np.trunc(corners + np.copysign(0.5, corners))
        top, tall = self.spans(y1, y2, self.pooled_h, height)
        left, wide = self.spans(x1, x2, self.pooled_w, width)
        roi, i, j = np.indices((len(rois), self.pooled_h, self.pooled_w)).reshape(3, -1)
        first, tall, wide = top[roi, i] * width + left[roi, j], tall[roi, i], wide[roi, j]
        offsets, pixels = images_of(rois, images)[roi] * height * width, self.as_rows(x)

        y = np.zeros((len(roi), channels), x.dtype)
        argmax = np.full(y.shape, -1, INT32) if any(self.wanted[1:]) else None
        for down, across in np.ndindex(tall.max(initial=0), wide.max(initial=0)):
            bins = np.flatnonzero((tall > down) & (wide > across))
            places = first[bins] + down * width + across
            new = pixels[offsets[bins] + places]
            old = y[bins] if down or across else -np.inf
            if argmax is not None:
                argmax[bins] = np.where(new > old, places[:, None], argmax[bins])
            y[bins] = np.fmax(new, old)
        sizes = self.pooled_h, self.pooled_w
        return tuple(r if r is None else self.from_rows(r, len(rois), sizes) for r in (y, argmax))

    def gradient(self, g: Backward) -> Gradients:
        args = {name: value for name, value in g.args.items() if name != "is_test"}
        argmax = g.outputs[1] if g.outputs[1:] else g.RoIPool(g.inputs, 2, **args)[1]
        return [g.RoIPoolGradient([*g.inputs, argmax, g.grad()], **args), None]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        x, rois = draw.floats(2, 3, 9, 11), draw_rois(draw, 6, (-6, 24), 2)
        bins: Any = {"pooled_h": draw.dim(), "pooled_w": draw.dim(), "spatial_scale": 0.5}
        # Caffe2 has the gradient only for GPUs, and no NHWC.
        yield case(x, rois, caffe2="values", **bins)
        yield case(x, rois.round(), is_test=1, caffe2="values", **bins)
        yield case(x, rois[:0], caffe2="values")
        yield case(x.transpose(0, 2, 3, 1), rois, order="NHWC", caffe2="nothing", **bins)


@register_op
class RoIPoolGradient(_Regions):
    """The gradient of RoIPool."""

    inputs = "X RoIs:boxes argmax:index dY"
    outputs = "dX"

    def infer(self, x: Tensor, rois: Tensor, argmax: Tensor, dy: Tensor) -> Tensor:
        same_shape(self.pooled_type(x, rois).shape, argmax.shape, dy.shape)
        return x

    def run(self, x: Array, rois: Array, argmax: Array, dy: Array) -> Array:
        images, channels, sizes = self.split(x.shape)
        argmax, dy = self.channels_first(argmax), self.channels_first(dy)
        maps = images_of(rois, images)[:, None] * channels + np.arange(channels)
        places = maps[:, :, None, None] * math.prod(sizes) + argmax
        sums = np.bincount(places[argmax >= 0], dy[argmax >= 0], x.size)
        return self.in_order(sums.astype(x.dtype).reshape(images, channels, *sizes))
