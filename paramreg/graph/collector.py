"""Sparing the garbage collector work that cannot find anything."""

import gc


class collector_paused:
    """For a pass that makes many small objects and no cycles: collecting would double its time."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            gc.enable()
