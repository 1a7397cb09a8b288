"""Convolution, pooling and the other operators on images."""

from paramreg.ops.vision import conv, geometry, image, padding, pooling, resizing
