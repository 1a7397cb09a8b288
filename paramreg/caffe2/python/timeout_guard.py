"""Ending a program that hangs."""

import faulthandler
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def CompleteInTimeOrDie(timeout_secs: float) -> Iterator[None]:
    """If the block takes longer, print where each thread is, and end the process."""

    def die() -> None:
        os.write(2, f"The call did not finish in {timeout_secs} s.\n".encode())
        faulthandler.dump_traceback(2)
        os._exit(1)

    timer = threading.Timer(timeout_secs, die)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
