"""The ranks of this job: starting MPI, exchanging arrays, and ending together."""

import atexit
import functools
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import Array, raw_bytes
from paramreg.errors import ParamregError, warn

#: Launchers set one of these: MPICH, Intel MPI and Slurm, then PMIx, Open MPI and Cray.
_LAUNCHED = ("PMI_RANK", "PMI_PORT", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE", "PALS_RANKID")
#: What launchers set for a job of one rank.
_ALONE = {"PMI_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "1", "PMIX_RANK": "0", "PALS_RANKID": "0"}
#: Launchers that start no MPI tell their number of processes in these, with what to do instead.
_WITHOUT_MPI = {
    "SLURM_STEP_NUM_TASKS": "Give srun an --mpi= option that your MPI library has, or use mpiexec.",
    "WORLD_SIZE": "Use mpiexec, not torchrun.",
}
#: The most bytes of one call. Before MPI 4, as in Open MPI 5, counts and offsets are 32-bit.
MESSAGE_BYTES = 1 << 30
_EXITING = "exiting"


class JobError(ParamregError):
    """An error that all ranks raise at the same point."""


class World:
    """All ranks. Each exchange starts with `meet`, so ranks that part ways fail, and never hang."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self.comm = mpi.COMM_WORLD.Dup()  # The script's own messages never mix with these.
        self.rank: int = self.comm.Get_rank()
        self.size: int = self.comm.Get_size()

    def meet(self, activity: str, value: Any = None, problem: str | None = None) -> list[Any]:
        """Each rank's small `value`, if all are at the same activity and none has a problem."""
        activities, values, problems = zip(*self.comm.allgather((activity, value, problem)))
        for other, reported in enumerate(problems):
            if reported is not None:
                raise JobError(f"On rank {other}: {reported}")
        for other, doing in enumerate(activities):
            if doing != activities[0]:
                raise JobError(
                    f"Rank 0 is {activities[0]}, but rank {other} is {doing}. All ranks must "
                    "take the same steps, and look up and save together."
                )
        return list(values)

    def add_up(self, flat: Array) -> None:
        """Replace a vector with its sum over the ranks."""
        for piece in _pieces(flat):
            self.comm.Allreduce(self._mpi.IN_PLACE, piece)

    def gather(self, rows: Array, counts: Sequence[int]) -> Array:
        """The rows of all ranks in order, given how many each has."""
        result = np.empty((sum(counts), *rows.shape[1:]), rows.dtype)
        runs = _runs(result, counts)
        if result.nbytes <= MESSAGE_BYTES:
            self.comm.Allgatherv(raw_bytes(rows), (raw_bytes(result), [len(run) for run in runs]))
        else:
            self._swap([raw_bytes(rows)] * self.size, runs)
        return result

    def exchange(self, rows: Array, sent: Sequence[int], received: Sequence[int]) -> Array:
        """Send each rank its run of `rows`, and return the runs that come in."""
        result = np.empty((sum(received), *rows.shape[1:]), rows.dtype)
        self._swap(_runs(rows, sent), _runs(result, received))
        return result

    def _swap(self, outgoing: Sequence[Array], incoming: Sequence[Array]) -> None:
        """Send and receive a run of bytes per rank. MPI keeps the pieces of a run in order."""
        requests = [
            start(piece, rank)
            for start, runs in ((self.comm.Irecv, incoming), (self.comm.Isend, outgoing))
            for rank, run in enumerate(runs)
            for piece in _pieces(run)
        ]
        self._mpi.Request.Waitall(requests)

    def leave(self) -> None:
        """Wait until all ranks exit. Those that still need this one get an error."""
        while not self._mpi.Is_finalized():
            try:
                self.meet(_EXITING)
            except JobError:
                continue  # The ranks that still work have got the error.
            return


def _runs(rows: Array, counts: Sequence[int]) -> list[Array]:
    """The bytes of each run of so many rows."""
    width = math.prod(rows.shape[1:]) * rows.itemsize
    return np.split(raw_bytes(rows), np.cumsum(counts[:-1], dtype=np.int64) * width)


def _pieces(flat: Array) -> list[Array]:
    step = MESSAGE_BYTES // flat.itemsize
    return [flat[start : start + step] for start in range(0, len(flat), step)]


def _warn_if_one_of_several() -> None:
    for name, advice in _WITHOUT_MPI.items():
        if (count := os.environ.get(name, "")).isdecimal() and int(count) > 1:
            warn(
                f"{name} is {count}, but this process is no rank of an MPI job. So each process "
                f"is rank 0 of 1: it trains alone, and overwrites the others' files. {advice}"
            )
            return


def _end_job_on_failure(failing: int, end: Callable[[], object]) -> None:
    """Have an uncaught exception call `end`, or the other ranks would wait for this one."""
    report = getattr(sys.excepthook, "__wrapped__", sys.excepthook)

    @functools.wraps(report)
    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        try:
            report(kind, error, traceback)
            sys.stdout.flush()
            sys.stderr.write(f"paramreg: rank {failing} failed, so the job ends: {error!r}\n")
            sys.stderr.flush()
        finally:
            end()

    sys.excepthook = hook


# Until a rank has started MPI, MPICH's launcher notices its failure only if a signal ends it.
if "MPI_LOCALRANKID" in os.environ and os.environ.get("PMI_SIZE", "1") != "1":
    _end_job_on_failure(int(os.environ["PMI_RANK"]), lambda: signal.raise_signal(signal.SIGTERM))


@functools.cache
def launched() -> World | None:
    """The ranks that a launcher started, or None if this process is alone."""
    if not any(name in os.environ for name in _LAUNCHED) and "mpi4py.MPI" not in sys.modules:
        _warn_if_one_of_several()
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ParamregError(
            f"An MPI launcher started this process, but mpi4py does not load ({error}). Run "
            "'pip install mpi4py', and add mpich if the machine has no MPI."
        ) from None
    found = World(MPI)
    if found.size == 1:
        for name, alone in _ALONE.items():
            if os.environ.get(name, alone) != alone:
                raise ParamregError(
                    f"The launcher started several ranks ({name} is {os.environ[name]}), but "
                    "mpi4py sees one. Use the mpiexec of the MPI library that mpi4py loads."
                )
        if "PMI_SIZE" not in os.environ and "OMPI_COMM_WORLD_SIZE" not in os.environ:
            _warn_if_one_of_several()
        return None
    _end_job_on_failure(found.rank, lambda: found.comm.Abort(1))
    atexit.register(found.leave)
    return found


def world() -> World:
    """The ranks, for code that needs several."""
    found = launched()
    if found is None:
        raise ParamregError("This was built for several ranks; start the script with mpiexec.")
    return found


def rank() -> int:
    """This process's number, from 0."""
    return world().rank if launched() else 0


def size() -> int:
    """The number of ranks; 1 without a launcher."""
    return world().size if launched() else 1


def owned_rows(rows: int, owner: int) -> range:
    """The rows that a rank holds of a sharded table: consecutive, and as even as can be."""
    each, extra = divmod(rows, size())
    return range(owner * each + min(owner, extra), (owner + 1) * each + min(owner + 1, extra))
