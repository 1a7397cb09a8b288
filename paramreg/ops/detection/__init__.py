"""The operators of Faster R-CNN and Mask R-CNN, on upright boxes."""

from paramreg.ops.detection import proposals, pyramid, regions
