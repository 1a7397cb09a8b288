"""A Caffe2-style model's parameters, as declarations in its registry.

Caffe2 lets the first request decide a parameter, and lets a name mean other parameters under other
rules. So requests are made to agree before the registry sees them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paramreg import init
from paramreg.arrays import FLOAT16, FLOAT32, UNKNOWN, DType, TensorType
from paramreg.caffe2.python.modeling.parameter_info import ParameterInfo, dimensions, master_copy
from paramreg.errors import call_site
from paramreg.graph import Op
from paramreg.init import Initializer
from paramreg.init.base import Recorded
from paramreg.passes.shapes import infer_blobs
from paramreg.registry import Parameter, ParameterTags, Registry, Request, Step
from paramreg.registry.parameter import as_tags, joined

_EXTERNAL, _COMPUTED = init.External(), frozenset({ParameterTags.COMPUTED})


class FirstValue(NamedTuple):
    """What is known of how a blob starts."""

    shape: Any
    dtype: DType
    initializer: Initializer
    master: str | None = None


def first_value(
    name: str,
    info: ParameterInfo | None,
    made_by: Callable[[str], Sequence[Op]],
    current: TensorType = UNKNOWN,
) -> FirstValue:
    """A blob as the init net makes it, else as its `info` or its `current` value describe it.

    `made_by` gives the operators that make a blob from nothing.
    """
    ops = made_by(name)
    if "Load" in [op.type for op in ops]:
        ops = ()
    shape, dtype = infer_blobs(ops, {}, strict=False).get(name, UNKNOWN)
    if shape is None or None in shape:
        shape = dimensions(info.shape) if info and info.shape is not None else current.shape
    if dtype is None:
        dtype = FLOAT32 if current.dtype is None else current.dtype
    copy = info and info.blob_copy and master_copy(info)
    if copy and dtype == FLOAT16 and (full := made_by(str(copy))):
        return FirstValue(shape, dtype, init.Half(Recorded(full, str(copy))), str(copy))
    return FirstValue(shape, dtype, Recorded(ops, name) if ops else _EXTERNAL)


def declare(
    registry: Registry,
    asked: str,
    steps: tuple[Step, ...],
    tags: tuple[Any, ...],
    first: FirstValue,
) -> None:
    """Add a parameter with its first request. If its name was an alias, it no longer is."""
    name, shape = steps[-1].result if steps else asked, first.shape or ()
    request = Request(asked, steps, call_site(), shape, first.dtype, _tags(tags))
    with registry.lock:
        if name in registry.blobs:  # A native model on the same registry made it.
            request_again(registry, name, asked, steps, tags)
            return
        if name in registry.names:
            owner = registry[name]
            registry.declare(owner._replace(aliases=tuple(a for a in owner.aliases if a != name)))
        aliases = () if asked == name or asked in registry.names else (asked,)
        registry.declare(
            Parameter(
                name,
                shape,
                first.dtype,
                first.initializer,
                request.tags,
                aliases,
                only_aliased=asked != name,
                requests=(request,),
                master=first.master,
                is_opaque=first.shape is None,
            )
        )


def request_again(
    registry: Registry,
    name: str,
    asked: str,
    steps: tuple[Step, ...] = (),
    tags: tuple[Any, ...] = (),
) -> None:
    """Note one more request for the parameter `name`."""
    with registry.lock:
        parameter = registry.blobs[name]
        agreed = (_tags(tags) - _COMPUTED) | (parameter.tags & _COMPUTED)
        request = Request(asked, steps, call_site(), parameter.shape, parameter.dtype, agreed)
        registry.declare(joined(parameter, request, asked not in registry.names))


def _tags(tags: tuple[Any, ...]) -> frozenset[str]:
    return as_tags(str(tags[0]) if len(tags) == 1 else map(str, tags))
