"""From a user's request for gradients to the gradient pass, and back to references."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paramreg import init
from paramreg.arrays import is_float
from paramreg.errors import ParamregError, ShapeError, UnknownNameError, did_you_mean
from paramreg.graph import GradientSlice, Op, TensorType
from paramreg.model.blob import BlobReference, as_names, refuse_foreign
from paramreg.model.net import Net
from paramreg.passes import gradients as gradient_pass
from paramreg.registry import Parameter, ParameterType, Registry, Role

_REQUESTS = ("write", "add", "null")
Gradient = BlobReference | GradientSlice


class Gradients(Mapping[str, Gradient]):
    """Gradients by the name of their blob. A lookup also takes an alias."""

    def __init__(self, net: Net, found: Mapping[str, str | GradientSlice]) -> None:
        self._registry = net.builder.registry
        self._found = {name: _referenced(gradient, net) for name, gradient in found.items()}

    def __getitem__(self, name: str) -> Gradient:
        name = getattr(name, "name", name)
        if name not in self._found and self._registry is not None:
            name = self._registry.canonical(name)
        if name not in self._found:
            raise UnknownNameError(f"{name!r} has no gradient.")
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def holders(self) -> list[Gradient]:
        """The gradients themselves: what this mapping means in `fetch` and `reinitialize`."""
        return list(self._found.values())

    def __repr__(self) -> str:
        return repr(self._found)


def _referenced(gradient: str | GradientSlice, net: Net) -> Gradient:
    if isinstance(gradient, str):
        return BlobReference(gradient, net)
    return GradientSlice(*(BlobReference(name, net) for name in gradient))


def known_blobs(net: Net, blobs: Any) -> list[str]:
    """The canonical full names of blobs that the net must know."""
    names = as_names(blobs)
    for name in names:
        net.builder.type_of(name)
    return [name if name in net.builder.types else net.builder.canonical(name) for name in names]


def seeds(net: Net, loss: Any, head_grads: Any = None) -> list[tuple[str, str | None]]:
    """Each loss with the blob of its head gradient. Given values are added to the net."""
    listed = [loss] if isinstance(loss, str) or not isinstance(loss, Iterable) else list(loss)
    for one in listed:
        refuse_foreign(net, one)
    losses = known_blobs(net, listed)
    if not losses:
        raise ParamregError("There is no loss to differentiate.")
    if isinstance(head_grads, Mapping):
        by_loss = dict(zip(known_blobs(net, head_grads), head_grads.values()))
        for name in by_loss.keys() - set(losses):
            raise ParamregError(f"head_grads names {name!r}, which is not one of the losses.")
        heads = [by_loss.get(name) for name in losses]
    elif isinstance(head_grads, list | tuple) and not isinstance(loss, str):
        heads = list(head_grads)
    else:
        heads = [head_grads] * (len(losses) if head_grads is None else 1)
    if len(heads) != len(losses):
        raise ParamregError(f"There are {len(losses)} losses but {len(heads)} head gradients.")
    return [(name, _head_blob(net, name, head)) for name, head in zip(losses, heads)]


def _head_blob(net: Net, loss: str, head: Any) -> str | None:
    expected = net.builder.type_of(loss)
    if expected.dtype is not None and not is_float(expected.dtype):
        raise ShapeError(f"The loss {loss!r} is {expected.dtype}; only floats have gradients.")
    if head is None:
        return None
    if not isinstance(head, str):
        dtype = "float32" if expected.dtype is None else expected.dtype
        if np.ndim(head) == 0:
            head = net.ConstantFill(BlobReference(loss), value=np.asarray(head).item(), dtype=dtype)
        else:
            head = net.constant(head, dtype)
    (name,) = known_blobs(net, head)
    if not expected.admits(found := net.type_of(name)):
        raise ShapeError(f"The loss {loss!r} is {expected}, but its head gradient is {found}.")
    return name


def trainable(net: Net, registry: Registry) -> list[str]:
    """The parameters of a net that are neither COMPUTED nor frozen."""
    frozen = net.builder.frozen_parameters()
    return [n for n in net.builder.registered() if registry.blobs[n].trainable and n not in frozen]


def differentiate(
    net: Net,
    registry: Registry,
    ops: Sequence[Op],
    losses: Sequence[tuple[str, str | None]],
    wrt: Collection[str],
    dense: Collection[str] = (),
) -> gradient_pass.Result:
    """Run the gradient pass on operators of `net`, honouring each parameter's `param_type`."""
    persistent = net.stored_types()
    declared = {name: registry.blobs[name].param_type for name in persistent}
    request = gradient_pass.Request(
        losses,
        wrt,
        {**net.builder.input_types, **persistent},
        dense={*dense, *(name for name, kind in declared.items() if kind is ParameterType.DENSE)},
        sparse={name for name, kind in declared.items() if kind is ParameterType.SPARSE},
        reserved=list(registry.names),
    )
    return gradient_pass.differentiate(ops, request)


def add_gradients(
    net: Net, init_net: Net, registry: Registry, loss: Any, wrt: Any, head_grads: Any, grad_req: Any
) -> Gradients:
    """Append gradient operators to a model's net. The caller holds a transaction."""
    losses = seeds(net, loss, head_grads)
    allowed = trainable(net, registry)
    targets = allowed if wrt is None else _differentiable(net, wrt, set(allowed))
    modes = _modes(net, targets, grad_req)
    summed = [name for name, mode in modes.items() if mode == "add"]
    wanted = [name for name, mode in modes.items() if mode != "null"]

    ops = net.ops
    result = differentiate(net, registry, ops, losses, wanted, summed)
    found = dict(result.gradients)
    backward = result.backward
    for name in summed:
        if name in found:
            total = str(found[name])
            owner = name if net.builder.holds_parameter(name) else None
            registry.declare(_accumulator(total, name, net.builder.type_of(name), owner))
            net.builder.requested[total] = init_net.builder.requested[total] = None
            this_run = net.builder.unused_name(f"{total}_now")
            backward = [op.renamed({total: this_run}) for op in backward]
            backward.append(Op("Add", (total, this_run), (total,), is_gradient=True))
    if result.forward is not ops:
        # Freezing can be undone.
        as_added = {} if net.builder.is_derived() else dict(zip(map(id, ops), net.builder.ops))
        net.builder.truncate(0)
        net.builder.extend(as_added.get(id(op), op) for op in result.forward)
    net.builder.extend(backward)
    return Gradients(net, found)


def _differentiable(net: Net, wrt: Any, allowed: set[str]) -> list[str]:
    names = known_blobs(net, wrt)
    if not names:
        raise ParamregError("wrt is empty.")
    for name in names:
        dtype = net.builder.type_of(name).dtype
        if dtype is not None and not is_float(dtype):
            raise ShapeError(f"{name!r} is {dtype}; only floats have gradients.")
    return [name for name in names if name in allowed or not net.builder.holds_parameter(name)]


def _modes(net: Net, targets: Sequence[str], grad_req: Any) -> dict[str, str]:
    """What to do with each target's gradient."""
    if isinstance(grad_req, Mapping):
        stated: dict[str, tuple[str, str]] = {}
        for asked, name, mode in zip(
            as_names(grad_req), known_blobs(net, grad_req), grad_req.values()
        ):
            other, earlier = stated.setdefault(name, (asked, mode))
            if earlier != mode:
                raise ParamregError(
                    f"{other!r} and {asked!r} are one parameter, but grad_req gives them "
                    f"{earlier!r} and {mode!r}."
                )
        given = list(grad_req.values())
        modes = {name: stated[name][1] if name in stated else "write" for name in targets}
    else:
        given, modes = [grad_req], dict.fromkeys(targets, grad_req)
    for mode in given:
        if mode not in _REQUESTS:
            hint = did_you_mean(str(mode), _REQUESTS)
            raise ParamregError(f"grad_req is 'write', 'add' or 'null', not {mode!r}.{hint}")
    return modes


def _accumulator(name: str, blob: str, kind: TensorType, owner: str | None) -> Parameter:
    if kind.shape is None or None in kind.shape or kind.dtype is None:
        raise ShapeError(
            f"grad_req='add' needs a fixed shape, but {blob!r} is {kind}. Declare its shape in "
            "full, or give grad_req per name."
        )
    return Parameter(name, kind.shape, kind.dtype, init.Constant(), role=Role.STATE, owner=owner)
