"""Showing filters and feature maps side by side. Drawing needs matplotlib."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from paramreg.caffe2.errors import Caffe2ValueError
from paramreg.graph import Array


def ChannelFirst(arr: Array) -> Array:
    """Images in the order CHW, from HWC."""
    return np.moveaxis(arr, -1, -3)


def ChannelLast(arr: Array) -> Array:
    """Images in the order HWC, from CHW."""
    return np.moveaxis(arr, -3, -1)


class PatchVisualizer:
    """Draws patches in a grid, `gap` pixels apart. Each method returns what it drew."""

    def __init__(self, gap: int = 1) -> None:
        self.gap = gap

    def get_patch_shape(self, patch: Array) -> tuple[int, ...]:
        """The shape of the square image, grey or in colour, that a flat patch holds."""
        for colours in ((), (3,)):
            side = math.isqrt(patch.size // math.prod(colours))
            if math.prod((side, side, *colours)) == patch.size:
                return (side, side, *colours)
        raise Caffe2ValueError(f"{patch.size} values make no square image.")

    def _image(self, patch: Array) -> Array:
        if patch.ndim == 1:
            return patch.reshape(self.get_patch_shape(patch))
        if patch.shape[2:] not in ((), (1,), (3,), (4,)):
            raise Caffe2ValueError(f"A patch of shape {patch.shape} is no image in the order HWC.")
        return patch[..., 0] if patch.shape[2:] == (1,) else patch

    def ShowSingle(self, patch: Array, cmap: Any = None) -> Array:
        """Draw one patch."""
        image = self._image(patch)
        importlib.import_module("matplotlib.pyplot").imshow(image, cmap=cmap or "gray")
        return image

    def ShowMultiple(
        self,
        patches: Array,
        ncols: int | None = None,
        cmap: Any = None,
        bg_func: Callable[[Array], Any] = np.mean,
    ) -> Array:
        """Draw the patches along the first axis, on the background that `bg_func` gives."""
        images = list(map(self._image, patches))
        ncols = ncols or math.ceil(math.sqrt(len(images)))
        height, width, *colours = images[0].shape
        down, across = height + self.gap, width + self.gap
        size = math.ceil(len(images) / ncols) * down - self.gap, ncols * across - self.gap
        grid = np.full((*size, *colours), bg_func(patches), float)
        for place, image in enumerate(images):
            row, column = divmod(place, ncols)
            grid[row * down :, column * across :][:height, :width] = image
        pyplot = importlib.import_module("matplotlib.pyplot")
        pyplot.imshow(grid, cmap=cmap or "gray", interpolation="nearest")
        pyplot.axis("off")
        return grid

    def ShowImages(self, patches: Array, *args: Any, **kwargs: Any) -> Array:
        """`ShowMultiple`, with the values scaled to the range from 0 to 1."""
        return self.ShowMultiple(
            (patches - patches.min()) / (np.ptp(patches) or 1), *args, **kwargs
        )

    def ShowChannels(
        self, patch: Array, cmap: Any = None, bg_func: Callable[[Array], Any] = np.mean
    ) -> Array:
        """Draw each channel of one HWC patch."""
        if patch.ndim != 3:
            raise Caffe2ValueError(f"A patch with channels has 3 axes, not {patch.ndim}.")
        return self.ShowMultiple(ChannelFirst(patch), cmap=cmap, bg_func=bg_func)


def _channels_first(show: Callable[..., Array]) -> Any:
    return staticmethod(lambda patch, *args, **kwargs: show(ChannelLast(patch), *args, **kwargs))


#: Draws patches whose channels come last.
NHWC = PatchVisualizer()


class NCHW:
    """Draws patches whose channels come first."""

    ShowSingle = _channels_first(NHWC.ShowSingle)
    ShowMultiple = _channels_first(NHWC.ShowMultiple)
    ShowImages = _channels_first(NHWC.ShowImages)
    ShowChannels = _channels_first(NHWC.ShowChannels)
