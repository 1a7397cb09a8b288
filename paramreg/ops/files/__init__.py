"""Operators that read and write files."""

from paramreg.ops.files import databases, datasets, logs
