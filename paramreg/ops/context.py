"""What a kernel may ask of the run that it is part of."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paramreg.arrays import require_memory
from paramreg.errors import FormatError, ParamregError
from paramreg.graph import Op
from paramreg.graph.streams import STREAM_ARGUMENT, STREAM_VERSION, stream_key

_max_memory: ContextVar[float | None] = ContextVar("max_memory", default=None)


def require_room(what: str, nbytes: int) -> None:
    """Refuse a kernel's result that is larger than the current run's `max_memory`."""
    require_memory(what, nbytes, _max_memory.get())


@dataclass
class Environment:
    """What all operators of one run share."""

    #: With a node's name, this decides the numbers that the node draws in this run.
    entropy: tuple[int, ...] = (0,)
    allow_files: bool = False
    #: The most bytes that one fill or enlarged result may take; None is the physical memory.
    max_memory: float | None = None
    #: In a Caffe2 workspace: every blob by name, for operators such as Load with `load_all`.
    blobs: MutableMapping[str, Any] | None = None
    #: That Caffe2 workspace itself, for Python operators.
    workspace: object = None
    #: The folder that operators take relative paths from.
    root_folder: str = "."
    #: Whether to stop at the first operator that makes a NaN or an infinity.
    check_finite: bool = False

    @contextmanager
    def limiting_memory(self) -> Iterator[None]:
        """Hold the kernels that run in this block to `max_memory`."""
        token = _max_memory.set(self.max_memory)
        try:
            yield
        finally:
            _max_memory.reset(token)


@dataclass
class Context:
    """The first parameter of a kernel whose operator sets `takes_context`."""

    op: Op
    #: Tells this node from the others of its net.
    label: str
    environment: Environment
    #: Lasts from run to run of one compiled net, like the members of a Caffe2 operator.
    memory: dict[str, Any] = field(default_factory=dict)

    def key(self) -> int:
        """The key of the node's stream if it names one, else a key of its own in this run."""
        stream = self.op.args.get(STREAM_ARGUMENT)
        if stream is None:
            return stream_key(*self.environment.entropy, self.label)
        is_pair = isinstance(stream, tuple | list) and list(map(type, stream)) == [int, int]
        if not is_pair or stream[1] < 0:
            raise FormatError(f"its argument {STREAM_ARGUMENT!r} is damaged")
        if stream[0] != STREAM_VERSION:
            raise FormatError(
                f"draws from random stream {stream[0]}, but this paramreg has only stream "
                f"{STREAM_VERSION}; upgrade it"
            )
        return int(stream[1])

    def generator(self) -> "np.random.Generator":
        """Random numbers drawn from `key()`."""
        return np.random.Generator(np.random.SFC64(self.key()))

    def remember(self, name: str, make: Callable[[], Any]) -> Any:
        """What `make` gave on this node's first run."""
        if name not in self.memory:
            self.memory[name] = make()
        return self.memory[name]

    def require_files(self, path: str) -> None:
        """Refuse to touch a file unless the caller allowed that."""
        if not self.environment.allow_files:
            raise ParamregError(
                f"would open {path!r}, but this workspace does not let nets touch files; "
                "if you trust the net, pass allow_files=True (--allow-files on the command line)"
            )


class Halt(Exception):
    """Raised by a kernel to end the run early, keeping what it did so far."""
