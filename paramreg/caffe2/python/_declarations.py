"""A Caffe2-style model's parameters, as declarations in its registry.

Caffe2 lets the first request decide a parameter, and lets a name mean other parameters under other
rules. So requests are made to agree before the registry sees them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from paramreg import init
from paramreg.arrays import FLOAT16, FLOAT32, UNKNOWN, TensorType
from paramreg.caffe2.python.modeling.parameter_info import ParameterInfo, dimensions, master_copy
from paramreg.graph import Op
from paramreg.init.base import Recorded
from paramreg.passes.shapes import infer_blobs
from paramreg.registry import Parameter, ParameterTags, Registry, Request
from paramreg.registry.parameter import joined

_EXTERNAL = init.External()


def declaration(
    name: str,
    info: ParameterInfo | None,
    made_by: Callable[[str], Sequence[Op]],
    held: TensorType = UNKNOWN,
) -> Parameter:
    """A blob as the init net makes it, else as its `info` or its `held` value describe it.

    `made_by` gives the operators that make a blob from nothing. Without a shape, it is opaque.
    """
    ops = made_by(name)
    if any(op.type == "Load" for op in ops):
        ops = ()
    shape: Any
    shape, dtype = infer_blobs(ops, {}, strict=False)[name] if ops else UNKNOWN
    if shape is None or None in shape:
        shape = dimensions(info.shape) if info and info.shape is not None else held.shape
    dtype = next(kind for kind in (dtype, held.dtype, FLOAT32) if kind is not None)
    copy = info and master_copy(info)
    if copy and dtype == FLOAT16 and (full := made_by(str(copy))):
        return Parameter(name, shape, dtype, init.Half(Recorded(full, str(copy))), master=str(copy))
    initializer = Recorded(ops, name) if ops else _EXTERNAL
    return Parameter(name, shape or (), dtype, initializer, is_opaque=shape is None)


def declare(registry: Registry, parameter: Parameter, request: Request) -> None:
    """Add a parameter with its first request. If its name was an alias, it no longer is."""
    name = parameter.name
    with registry.lock:
        if name in registry.names and (owner := registry[name]).name != name:
            registry.declare(owner._replace(aliases=tuple(a for a in owner.aliases if a != name)))
        first = parameter._replace(tags=request.tags, only_aliased=True)
        registry.declare(_after(registry, registry.blobs.get(name, first), request))


def request_again(registry: Registry, name: str, request: Request) -> None:
    """Note one more request for the parameter `name`."""
    with registry.lock:
        registry.declare(_after(registry, registry[name], request))


def _after(registry: Registry, parameter: Parameter, request: Request) -> Parameter:
    asked, computed = request.name, {ParameterTags.COMPUTED}
    tags = (request.tags - computed) | (parameter.tags & computed)
    request = request._replace(shape=parameter.shape, dtype=parameter.dtype, tags=tags)
    return joined(parameter, request, asked != parameter.name and asked not in registry.names)
