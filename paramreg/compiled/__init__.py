"""What the `fast` extra's loops run on. These modules import numba, so they load on first use."""
