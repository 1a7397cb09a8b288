"""Where the numbers of random fills come from.

Our own stream is cut into blocks, each with a generator keyed by the fill's key and the block's
number, so any part of a tensor can be made alone, on any number of threads, with the same bits.
A fill that has only Caffe2's `random_seed` reproduces Caffe2's stream instead.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from paramreg.arrays import FLOAT32
from paramreg.errors import warn
from paramreg.graph import Array, DType
from paramreg.graph.streams import STREAM_ARGUMENT
from paramreg.graph.threads import thread_count
from paramreg.ops.arguments import Ints
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import Context
from paramreg.ops.fills.constant import ElementwiseFill, aligned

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

    def integers(self, span: int, count: int) -> Array:
        return self._words(count).astype(np.int64) % span


def fractions(generator: Any, count: int) -> Array:
    """Uniform numbers below 1, as integer multiples of `FRACTION`.

    They are the top 24 bits of each half of the generator's words, low half first.
    """
    if isinstance(generator, _Twister):
        return generator.fractions(count)
    words = _halves(generator, count)[:count]
    words >>= 8
    return words.view(np.int32)


def integers(generator: Any, span: int, count: int) -> Array:
    """Uniform integers below a `span` of at most 2³², by Lemire's method."""
    if isinstance(generator, _Twister):
        return generator.integers(span, count)
    found = np.empty(0, np.uint64)
    while len(found) < count:
        products = _halves(generator, count - len(found)) * np.array([span], np.uint64)
        found = np.append(found, products[products.astype(np.uint32) >= 2**32 % span])
    return (found[:count] >> 32).astype(np.int64)


def _halves(generator: Any, least: int) -> Array:
    words: Array = generator.bit_generator.random_raw(-(-least // 2))
    return words.view(np.uint32)


#: numpy promises its raw bits, but not what `Generator` makes of them (NEP 19). So for each
#: method in use: a draw from SFC64(0), and the sum of its values, weighted by their places.
_GOLDEN: dict[str, tuple[Callable[[Any], Array], float]] = {
    "float32 normal": (lambda g: g.standard_normal(8192, FLOAT32), -63.058472),
    "float64 normal": (lambda g: g.standard_normal(8192), -35.008978),
    "distinct": (
        lambda g: np.append(g.choice(100, 50, False), g.choice(20000, 1000, False)),
        5286635.749524,
    ),
}


@functools.cache
def check_stream(kind: str) -> None:
    """Warn once if this numpy draws other numbers of a `kind` than saved init nets expect."""
    draw, expected = _GOLDEN[kind]
    values = draw(np.random.Generator(np.random.SFC64(0)))
    if abs(np.mean(values * np.arange(values.size)) - expected) > 1e-3:
        warn(
            f"numpy {np.__version__} draws other {kind} numbers than paramreg's random stream "
            "has, so first values differ from those of the same seed elsewhere. Install an "
            "earlier numpy, or load the values from a checkpoint."
        )


class RandomFill(ElementwiseFill):
    """A fill whose subclasses say how one block is drawn."""

    is_random = True
    #: What it draws through a method of numpy's `Generator`, as `check_stream` calls that.
    method: ClassVar[str] = ""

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

        if self.method:
            check_stream(self.method)
        key, size = context.key(), math.prod(shape)
        result = aligned(np.empty, stop - start, self.result_dtype())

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
