"""How many threads one operator may use."""

import os


def thread_count() -> int:
    """`OMP_NUM_THREADS`, as for numpy's BLAS, or else the cores that this process may run on."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdecimal() and int(setting):
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
