"""The loops of the `fast` extra, which numba compiles. Other packages use only this module.

Each function either does its job, or declines with None or False before it has written anything.
The caller then does the same in numpy. A function declines work that is small or not float32, and
all work where numba is absent or broken. None checks bounds, so the caller checks ids first.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeAlias, TypeVar

from paramreg.arrays import FLOAT32
from paramreg.graph import Array
from paramreg.kernels import loader

if TYPE_CHECKING:
    from paramreg.kernels.tape import Replay as Replay
    from paramreg.kernels.tape import Tape as Tape

UpdateRule: TypeAlias = Literal["adagrad", "row_wise_adagrad", "adam", "momentum", "momentum_steps"]
#: The kernel size, stride and leading pad of a window, along the height and then the width.
Window: TypeAlias = tuple[int, ...]
#: What follows a convolution: a gain and a shift per channel, a shortcut, and whether Relu does.
Scaling: TypeAlias = tuple[Array, Array, Array | None, bool]
_P = ParamSpec("_P")
_R = TypeVar("_R")

#: Below this many elements numpy is quick enough, and not worth importing numba for.
LEAST_ELEMENTS = 1 << 15
#: After a product, OpenBLAS's threads spin for a tenth of a second, on the cores that compiled
#: loops need. So BLAS keeps the products that are too small to wake them or outlast that time.
LEAST_MULTIPLICATIONS, _MOST_MULTIPLICATIONS = 1 << 18, 1 << 34
#: Whether the current run leaves all its products to BLAS.
is_left_to_blas: ContextVar[bool] = ContextVar("is_left_to_blas", default=False)


def available() -> bool:
    """Whether numba is installed, turned on, and not known to fail. This does not import it."""
    return loader.is_enabled()


def _import_loops() -> None:
    from paramreg.kernels import convolution, images, sparse, tape, updates  # noqa: F401


def _is_loaded() -> bool:
    return available() and loader.load(_import_loops)


def _accepts(elements: int, *arrays: Array) -> bool:
    is_large = elements >= LEAST_ELEMENTS
    return is_large and all(x.dtype == FLOAT32 for x in arrays) and _is_loaded()


def _optional(function: Callable[_P, _R]) -> Callable[_P, _R | None]:
    """Decorator: the function declines if its loops do not compile."""

    @functools.wraps(function)
    def call(*args: _P.args, **keywords: _P.kwargs) -> _R | None:
        try:
            return function(*args, **keywords)
        except loader.CompileError as error:
            loader.give_up(error.__cause__)
            return None

    return call


def multiplies(multiplications: int, *operands: Array) -> bool:
    """Whether a product or convolution of this size is for the compiled code."""
    is_wanted = multiplications >= LEAST_MULTIPLICATIONS and not is_left_to_blas.get()
    if not (is_wanted and _accepts(multiplications, *operands)):
        return False
    from paramreg.kernels import tiles

    return tiles.SUIT_PROCESSOR


@_optional
def matmul(a: Array, b: Array, bias: Array | None) -> Array | None:
    """`a @ b` for arrays of two or more axes, plus `bias` in each row."""
    work = a.size * b.shape[-1]
    if work > _MOST_MULTIPLICATIONS or not multiplies(work, a, b):
        return None
    from paramreg.kernels import products

    return products.matmul(a, b, bias)


@_optional
def convolve(
    windows: Array, w: Array, b: Array | None, y: Array, groups: int, scaling: Scaling | None = None
) -> bool:
    """Set `y` to a convolution that it `multiplies`. `kernels.convolution` tells the layouts."""
    from paramreg.kernels import convolution

    convolution.convolve(windows, w, b, y, groups, scaling)
    return True


@_optional
def convolution_weight_gradient(windows: Array, dy: Array, groups: int) -> Array:
    """The gradient of `convolve` for its weights."""
    from paramreg.kernels import convolution

    return convolution.weight_gradient(windows, dy, groups)


@_optional
def add_convolution_input_gradient(windows: Array, w: Array, dy: Array, groups: int) -> bool:
    """Add the gradient of `convolve` for its input to the input's windows."""
    from paramreg.kernels import convolution

    return convolution.add_input_gradient(windows, w, dy, groups)


@_optional
def max_pool(x: Array, sizes: Sequence[int], window: Window) -> Array | None:
    """The largest value of each window of an NCHW array, at the spatial `sizes`."""
    if x.ndim != 4 or not _accepts(x.size, x):
        return None
    from paramreg.kernels import images

    return images.max_pool(x, sizes, window)


@_optional
def max_pool_gradient(x: Array, y: Array, dy: Array, window: Window) -> Array | None:
    """Each window's gradient, given to every value that equals its largest."""
    if x.ndim != 4 or not _accepts(x.size, x, y, dy):
        return None
    from paramreg.kernels import images

    return images.max_pool_gradient(x, y, dy, window)


@_optional
def segment_sum(rows: Array, chosen: Array | None, ids: Array, count: int) -> Array | None:
    """`count` rows, each the sum of the rows of a matrix, or of those `chosen`, with its id."""
    if not _accepts(len(ids) * rows.shape[1], rows):
        return None
    from paramreg.kernels import sparse

    return sparse.segment_sum(rows, chosen, ids, count)


@_optional
def prepare_update(rule: UpdateRule, elements: int, *arrays: Array) -> bool:
    """Whether `update` takes a gradient of this size, and these arrays. If so, compile it now."""
    if not _accepts(4 * elements, *arrays):  # numpy needs several passes.
        return False
    from paramreg.kernels import pool, updates

    return bool(pool.board() and updates.loop(rule)())


@_optional
def update(
    rule: UpdateRule, factors: Sequence[float], ids: Array | None, grad: Array, *state: Array
) -> bool:
    """Apply an optimizer's rule in place, to the rows `ids` of the state or to all of it."""
    if not (all(x.flags.carray for x in state) and prepare_update(rule, grad.size, grad, *state)):
        return False
    from paramreg.kernels import updates

    updates.apply(rule, factors, ids, grad, state)
    return True


@_optional
def record(inputs: Sequence[Any], run: Callable[["Tape"], Sequence[Array]]) -> "Replay | None":
    """Record on a tape what `run` computes from arrays that are laid out as `inputs` are."""
    if not _is_loaded():
        return None
    from paramreg.kernels import tape

    return tape.record(inputs, run)
