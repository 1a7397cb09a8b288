"""Tensor types."""

from paramreg.arrays import *  # noqa: F403
