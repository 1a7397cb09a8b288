"""A pool of threads that share the parts of a compiled loop.

A step has hundreds of loops of some microseconds each, too short to wake a thread for. So after
each job the workers poll a block of shared memory, the board, and only later sleep. The caller
never waits for one to arrive: it takes every part that no worker has begun. numba's own pools do
not serve, since one cannot be used from two threads, one not after a fork, and one needs a library
of its own.
"""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from paramreg.graph import Array
from paramreg.graph.threads import thread_count
from paramreg.kernels import machine
from paramreg.kernels.machine import add, exchange, load

#: Pauses in a watch of the board, which then lasts up to some hundred microseconds,
_WATCH = 3000
#: and watches before an idle worker sleeps.
_PATIENCE = 32
_PART_SIZE, _MOST_PARTS = 1 << 14, 64

# The board has a cache line for its owner, one for the open job, one for the number of workers
# at work, and then one for each thread. These are the places of their words, in bytes.
_LINE = 64
_IS_TAKEN, _JOBS, _SIZE = 0, 8, 16
_OPEN_JOB, _FUNCTION, _ARGUMENTS, _COUNT, _PARTS = (_LINE + 8 * word for word in range(5))
_AT_WORK = 2 * _LINE
_NEXT_PART, _IS_ASLEEP, _WAKE_LOCK = (3 * _LINE + 8 * word for word in range(3))
_STOPPED = -1  # In place of a job's number.


def run(
    kernel: Callable[[], int],
    count: int,
    parts: int,
    arrays: Sequence[Array],
    numbers: Sequence[int],
) -> None:
    """Run a kernel over `count`, on words that are the addresses of `arrays` and then `numbers`.

    The parts run at once and in any order, so they must write to different places.
    """
    words = np.array([*map(id, arrays), *numbers], np.int64)
    _run(board(), kernel(), id(words), len(arrays), count, min(parts, count))


@machine.cached
def _run(board: int, kernel: int, words: int, arrays: int, count: int, parts: int) -> None:
    address = machine.data(words)
    for place in range(arrays):
        machine.store(address, place, machine.data(machine.word(address, place)))
    run_parts(board, kernel, address, count, parts)


def parts_for(elements: int) -> int:
    """Into how many parts to cut a loop over this many elements."""
    return min(elements // _PART_SIZE + 1, _MOST_PARTS)


@machine.instruction
def _do_part(builder: Any, function: Any, arguments: Any, start: Any, stop: Any) -> None:
    builder.call(machine.at(builder, function, machine.PART), [arguments, start, stop])


@machine.helper
def run_parts(board: int, function: int, arguments: int, count: int, parts: int) -> None:
    """Post a job and work on it. If another thread has the pool, do it all alone."""
    if parts < 2 or exchange(board + _IS_TAKEN, 1):
        for part in range(parts):
            _do_part(function, arguments, count * part // parts, count * (part + 1) // parts)
        return
    size = load(board + _SIZE) if load(board + _SIZE) < parts else parts
    for thread in range(size):
        exchange(board + _NEXT_PART + thread * _LINE, thread * parts // size)
    exchange(board + _FUNCTION, function)
    exchange(board + _ARGUMENTS, arguments)
    exchange(board + _COUNT, count)
    exchange(board + _PARTS, parts)
    exchange(board + _OPEN_JOB, add(board + _JOBS, 1) + 1)
    _wake(board, size)
    _work(board, np.int64(0))
    exchange(board + _OPEN_JOB, 0)
    busy = load(board + _AT_WORK)
    while busy:
        _await_change(board + _AT_WORK, busy)
        busy = load(board + _AT_WORK)
    exchange(board + _IS_TAKEN, 0)


@machine.helper
def _work(board: int, thread: int) -> None:
    """Do this thread's share, whose data it may still have cached, and then help the others."""
    count, parts = load(board + _COUNT), load(board + _PARTS)
    size = load(board + _SIZE) if load(board + _SIZE) < parts else parts
    function, arguments = load(board + _FUNCTION), load(board + _ARGUMENTS)
    for turn in range(size):
        owner = (thread + turn) % size
        counter, end = board + _NEXT_PART + owner * _LINE, (owner + 1) * parts // size
        while load(counter) < end:
            part = add(counter, 1)
            if part < end:
                _do_part(function, arguments, count * part // parts, count * (part + 1) // parts)


@machine.helper
def _await_change(address: int, value: int) -> None:
    """Watch a word for a while. If it keeps its value, offer the core to others."""
    for _ in range(_WATCH):
        if load(address) != value:
            return
        machine.pause()
    machine.give_way()


@machine.helper
def _wake(board: int, threads: int) -> None:
    for thread in range(1, threads):
        if exchange(board + _IS_ASLEEP + thread * _LINE, 0):
            machine.release(load(board + _WAKE_LOCK + thread * _LINE))


@machine.cached
def _serve(board: int, thread: int) -> None:
    """A worker's life. One that dozes off just as a job is posted misses only that job."""
    lock = machine.new_lock()
    machine.acquire(lock)
    exchange(board + _WAKE_LOCK + thread * _LINE, lock)
    done = idle = 0
    while True:
        job = load(board + _OPEN_JOB)
        if job == _STOPPED:
            return
        if job != 0 and job != done and thread < load(board + _PARTS):
            add(board + _AT_WORK, 1)
            if load(board + _OPEN_JOB) == job:  # It cannot end now until this worker has left.
                _work(board, thread)
            add(board + _AT_WORK, -1)
            done, idle = job, 0
        elif idle < _PATIENCE:
            _await_change(board + _OPEN_JOB, job)
            idle += 1
        else:
            exchange(board + _IS_ASLEEP + thread * _LINE, 1)
            machine.acquire(lock)
            idle = 0


@machine.cached
def _stop(board: int) -> None:
    exchange(board + _IS_TAKEN, 1)
    exchange(board + _OPEN_JOB, _STOPPED)
    _wake(board, load(board + _SIZE))


def board() -> int:
    """The address that `run_parts` takes."""
    return _pool().board


def size() -> int:
    """How many threads share a loop."""
    return _pool().size


class _Pool:
    """The board, and the workers that watch it."""

    def __init__(self) -> None:
        self.size = size = thread_count() if os.name == "posix" else 1
        self._memory: Array = np.zeros((4 + size) * _LINE // 8, np.int64)
        skipped = -self._memory.ctypes.data % _LINE
        self.board = self._memory.ctypes.data + skipped
        self._memory[(skipped + _SIZE) // 8] = size
        for function in (_run, _serve, _stop):  # Here, so that no worker or exit has to compile.
            function.compile((numba.types.int64,) * function.__code__.co_argcount)
        self._workers = [
            threading.Thread(target=_serve, args=(self.board, n), name="paramreg", daemon=True)
            for n in range(1, size)
        ]
        with contextlib.suppress(RuntimeError):  # At a limit on threads, the caller does more.
            for worker in self._workers:
                worker.start()
        atexit.register(self.end)  # Python frees the workers' machine code as it exits.

    def end(self) -> None:
        """Wait until the workers are gone. Whoever still uses the board works alone."""
        for worker in self._workers:
            while worker.is_alive():
                _stop(self.board)
                worker.join(0.001)


def _stop_before_fork() -> None:
    """A forked process would lack the workers, so it and this one each start anew."""
    if _pool.cache_info().currsize:
        _pool().end()
        _pool.cache_clear()


_pool = functools.cache(_Pool)
if os.name == "posix":
    os.register_at_fork(before=_stop_before_fork, after_in_child=_pool.cache_clear)
