"""Keeping freed memory for the next run."""

import functools

import numpy as np


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc reuse buffers of up to 32 MiB, where it would return them to the system.

    A training step frees and allocates the same sizes each time, and fresh pages cost it up to a
    third of its time. glibc raises its thresholds to the size of the largest block that was freed
    (see M_MMAP_THRESHOLD in mallopt(3)), so freeing one untouched block is enough. Other
    allocators are not affected.
    """
    np.empty(31 << 20, np.uint8)
