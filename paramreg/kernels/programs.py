"""Lists of kernel calls that run without Python between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paramreg.graph import Array
from paramreg.kernels import machine, pool
from paramreg.kernels.machine import data, store, word, words

#: A kernel gets the address of some words: those of its operands, of its details, and one that
#: it sets to refuse its input.
OPERANDS = 7
DETAILS, REFUSED = OPERANDS, OPERANDS + 1
_HEAD = 4


class Call(NamedTuple):
    """A kernel, with all that it needs but its operands. Threads share its `count` in `parts`."""

    address: int
    count: int  # type: ignore[assignment]
    parts: int
    details: Array


class Program:
    """Calls, each with a place per operand: the number of an array or -1, and an offset in it."""

    def __init__(self, calls: Sequence[tuple[Call, Sequence[tuple[int, int]]]]) -> None:
        # The table has only their addresses.
        self._details = {id(call.details): call.details for call, _ in calls}
        self._table = np.full((len(calls), _HEAD + 2 * OPERANDS), -1, np.int64)
        for row, (call, places) in zip(self._table, calls):
            words = [*call[:3], call.details.ctypes.data, *(n for place in places for n in place)]
            row[: len(words)] = words

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self._table.nbytes + sum(details.nbytes for details in self._details.values())

    def compile(self) -> None:
        """Compile now what `run` needs."""
        _run(pool.board(), 0, 0, 0)

    def run(self, ids: Array) -> bool:
        """Run on the arrays of these `id`s. False if a kernel refused."""
        return bool(_run(pool.board(), id(self._table), len(self._table), id(ids)))


_words_space = machine.scratch(8 * (REFUSED + 1))


@machine.cached
def _run(board: int, table: int, calls: int, ids: int) -> bool:
    space = _words_space()
    store(space, REFUSED, 0)
    for call in range(calls):
        row = data(table) + 8 * (_HEAD + 2 * OPERANDS) * call
        kernel, count, parts, details = words(row, _HEAD)
        store(space, DETAILS, details)
        for operand in range(OPERANDS):
            array, offset = words(row + 8 * (_HEAD + 2 * operand), 2)
            store(space, operand, data(word(data(ids), array)) + offset if array >= 0 else 0)
        pool.run_parts(board, kernel, space, count, parts)
        if word(space, REFUSED):
            return False
    return True
