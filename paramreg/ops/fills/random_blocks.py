"""Where the numbers of random fills come from.

Our own stream is cut into blocks, each with a generator keyed by the fill's key and the block's
number, so any part of a tensor can be made alone, on any number of threads, with the same bits.
A fill that has only Caffe2's `random_seed` reproduces Caffe2's stream instead.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.graph import Array, DType
from paramreg.graph.streams import STREAM_ARGUMENT
from paramreg.graph.threads import thread_count
from paramreg.graph.types import FLOAT32
from paramreg.ops.arguments import Ints
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import Context
from paramreg.ops.fills.constant import ElementwiseFill

BLOCK = 1 << 16
FRACTION = np.float32(2**-24)
_BLOCKS_PER_THREAD = 8


def follows_caffe2(context: Context) -> bool:
    """Whether the node draws from Caffe2's stream, which cannot be entered in the middle."""
    return context.op.seed is not None and STREAM_ARGUMENT not in context.op.args


class _Twister:
    """Caffe2's generator, with the methods of numpy's that the fills use."""

    def __init__(self, seed: int | None) -> None:
        self._state = np.random.RandomState(seed)

    def _words(self, count: int) -> Array:
        return self._state.randint(0, 2**32, count, np.uint32)

    def fractions(self, count: int) -> Array:
        return self._words(count) & 0xFFFFFF

    def standard_normal(self, dtype: DType, out: Array) -> None:
        u = np.multiply(self.fractions(out.size + out.size % 2), FRACTION, dtype=FLOAT32)
        radius, angle = np.sqrt(-2 * np.log(1 - u[1::2])), np.float32(2 * np.pi) * u[0::2]
        out[0::2] = radius * np.cos(angle)
        out[1::2] = (radius * np.sin(angle))[: out.size // 2]

    def integers(self, low: int, high: int, size: int) -> Array:
        return self._words(size).astype(np.int64) % (high - low) + low


def fractions(generator: Any, count: int) -> Array:
    """Uniform numbers below 1, as integer multiples of `FRACTION`.

    They are those of `Generator.random` for float32, which takes twice as long.
    """
    if isinstance(generator, _Twister):
        return generator.fractions(count)
    words: Array = generator.bit_generator.random_raw(-(-count // 2)).view(np.uint32)[:count]
    words >>= 8
    return words.view(np.int32)


class RandomFill(ElementwiseFill):
    """A fill whose subclasses say how one block is drawn."""

    is_random = True

    def draw(self, generator: Any, shape: Ints, out: Array) -> None:
        """Fill `out`, one block or less of a tensor of `shape`."""
        raise NotImplementedError

    def elements(self, context: Context, shape: Ints, start: int, stop: int) -> Array:
        if follows_caffe2(context):
            result = np.empty(stop, self.result_dtype())
            twister = context.remember("twister", lambda: _Twister(context.op.seed))
            for first in range(0, stop, BLOCK):
                self.draw(twister, shape, result[first : first + BLOCK])
            return result[start:] if start else result

        key, size = context.key(), math.prod(shape)
        result = np.empty(stop - start, self.result_dtype())

        def make(blocks: range) -> None:
            for block in blocks:
                generator = np.random.Generator(np.random.SFC64([key, block]))
                first, last = block * BLOCK, min(size, (block + 1) * BLOCK)
                if start <= first and last <= stop:
                    self.draw(generator, shape, result[first - start : last - start])
                else:
                    whole = np.empty(last - first, result.dtype)
                    self.draw(generator, shape, whole)
                    low, high = max(first, start), min(last, stop)
                    result[low - start : high - start] = whole[low - first : high - first]

        blocks = range(start // BLOCK, -(-stop // BLOCK) if stop > start else 0)
        threads = min(thread_count(), len(blocks) // _BLOCKS_PER_THREAD)
        if threads < 2:
            make(blocks)
        else:
            from concurrent.futures import ThreadPoolExecutor

            share = -(-len(blocks) // threads)
            own, *others = (blocks[i : i + share] for i in range(0, len(blocks), share))
            # Working here too spares a thread, and the wait until it has a core of its own.
            with ThreadPoolExecutor(len(others)) as pool:
                results = pool.map(make, others)
                make(own)
                list(results)
        return result

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=draw.shape(draw.dim()))
        yield case(draw.floats(3, 5))
