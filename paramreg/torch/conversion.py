"""`to_module`: a model and its values as a PyTorch module."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paramreg.arrays import FLOAT32
from paramreg.errors import ParamregError
from paramreg.formats.translation import require_translators
from paramreg.graph import Array, Graph, Op, TensorType, Versions
from paramreg.model import ModelHelper
from paramreg.model.gradients import known_blobs
from paramreg.model.net import Blobs
from paramreg.ops import lookup
from paramreg.ops.control.subnets import with_nested
from paramreg.passes.partial import for_testing, hold_still
from paramreg.registry import Parameter, ParameterType, Request
from paramreg.registry.parameter import OUTSIDE
from paramreg.runtime import Workspace
from paramreg.torch.net_module import NetModule, empty_module
from paramreg.torch.sharing import share
from paramreg.torch.source import TRANSLATORS, Names, Script, Value, definition, variables_in
from paramreg.torch.values import as_tensor


def to_module(model: ModelHelper, ws: Workspace, *, outputs: Blobs) -> nn.Module:
    """A module that computes `outputs`, with a copy of each value in `ws` that they need.

    `forward` takes the inputs that they need, in the order of `model.inputs`, and returns one
    tensor or a tuple. Printing the module shows its source.
    """
    if not (isinstance(model, ModelHelper) and isinstance(ws, Workspace)):
        given = f"{type(model).__name__} and {type(ws).__name__}"
        raise ParamregError(f"to_module takes a model and a workspace, not {given}.")
    predict, names = model.predict_net(outputs), known_blobs(model.net, outputs)
    require_translators(predict.ops, TRANSLATORS, "PyTorch")
    versions = Versions(predict.ops)
    read = {*versions.external, *(set(names) - set(versions.final))}
    inputs = {name: kind for name, kind in model.net.input_types.items() if name in read}
    parameters = {name: model.registry[name] for name in predict.stored_types()}
    frozen, paths = model.frozen_parameters(), _paths(list(parameters))

    script, ops = Script(), _training_ops(model.net.ops, names, frozen)
    code = _forward(script, ops, inputs, parameters, paths, names)
    module = empty_module(Names(()).fresh(model.name), code)
    module.constants = [_tensor("a constant", array) for array in script.constants]
    for name, parameter in parameters.items():
        if parameter.shard is not None:
            raise ParamregError(f"{name!r} is sharded, and a module needs all of its rows.")
        _register(module, paths[name], _tensor(repr(name), ws[name]), parameter, name in frozen)
    module._paramreg_names = {path: name for name, path in paths.items()}
    module._paramreg_source = {name: _portable(parameter) for name, parameter in parameters.items()}
    share(module)
    return module


def _portable(parameter: Parameter) -> Parameter:
    """A declaration without its initializers, which may hold a function or a mapped file."""
    requests = [Request(*one[:6], event=one.event) for one in parameter.requests]
    changes: Any = {"aliases": tuple(parameter.aliases), "requests": tuple(requests)}
    return parameter._replace(initializer=OUTSIDE, original=None, master=None, **changes)


def _training_ops(ops: Sequence[Op], outputs: Sequence[str], frozen: set[str]) -> list[Op]:
    """The operators of the predict net, as they are before it puts them into test mode."""
    versions = Versions(map(for_testing, ops))
    wanted = [versions.final[name] for name in outputs if name in versions.final]
    return hold_still([ops[index] for index in versions.ancestors(wanted)], frozen, versions.final)


def _forward(
    script: Script,
    ops: Sequence[Op],
    inputs: Mapping[str, TensorType],
    parameters: Mapping[str, Parameter],
    paths: Mapping[str, str],
    outputs: Sequence[str],
) -> str:
    """The source of `forward`."""
    blobs = {name: Value(script.names.fresh(name), kind) for name, kind in inputs.items()}
    signature = ["self", *(x.tensor for x in blobs.values())]
    dense = _read_whole(ops)
    for name, parameter in parameters.items():
        is_sparse = parameter.param_type is ParameterType.SPARSE and name not in dense
        blobs[name] = Value(f"self.{paths[name]}", parameter.type, is_sparse=is_sparse)
    given = [blobs[name] for name in (*parameters, *inputs)]
    floats = [x for x in given if x.type.dtype == FLOAT32]

    # A parameter that the net overwrites is read as a copy, which backward may still need.
    written = {name for op in ops for name in for_testing(op).outputs}
    stored = {name: blobs[name] for name in parameters if name in written}
    for name, x in stored.items():
        blobs[name] = Value(script.assign(name, f"{x.tensor}.clone()"), x.type)
    script.translate(ops, blobs, [*outputs, *stored])
    ending = [f"{x.tensor}.detach().copy_({blobs[n].tensor}.detach())" for n, x in stored.items()]
    lines = script.finished([*ending, f"return {', '.join(blobs[n].tensor for n in outputs)}"])

    settings = {
        "device": f"{given[0].tensor}.device" if given else "None",
        "dtype": f"{floats[0].tensor}.dtype" if floats else "torch.float32",
    }
    used = variables_in("\n".join(lines))
    opening = [f"{name} = {value}" for name, value in settings.items() if name in used]
    return definition("forward", signature, [*opening, *lines])


def _read_whole(ops: Sequence[Op]) -> set[str]:
    """The blobs that get a dense gradient from some use, and so from all uses together."""
    return {
        name
        for op in with_nested(ops)
        if not any(isinstance(value, Graph) for value in op.args.values())
        for position, name in enumerate(op.inputs)
        if lookup(op.type).role(position) != "table" and not lookup(op.type).stops_gradient
    }


def _paths(names: Sequence[str]) -> dict[str, str]:
    """Each parameter's dotted name in the module, where a scope is a submodule."""
    reserved = [*dir(NetModule()), "code"]
    members: dict[str, Names] = {}
    scopes = {"": ""}

    def place(name: str) -> str:
        scope, _, own = name.rpartition("/")
        if scope not in scopes:
            scopes[scope] = place(scope) + "."
        if scope not in members:
            members[scope] = Names(dir(nn.Module()) if scope else reserved)
        return scopes[scope] + members[scope].fresh(own)

    return {name: place(name) for name in names}


def _register(module: nn.Module, path: str, x: Tensor, parameter: Parameter, frozen: bool) -> None:
    *scopes, name = path.split(".")
    for scope in scopes:
        if not hasattr(module, scope):
            module.add_module(scope, nn.Module())
        module = module.get_submodule(scope)
    if parameter.trainable or parameter.reparameterization:  # The weight under a LoRA is frozen.
        module.register_parameter(name, nn.Parameter(x, parameter.trainable and not frozen))
    else:
        module.register_buffer(name, x)


def _tensor(label: str, array: Array) -> Tensor:
    """A copy of an array."""
    dtype = getattr(torch, array.dtype.name, None) if isinstance(array, np.ndarray) else None
    if not isinstance(dtype, torch.dtype):
        raise ParamregError(
            f"PyTorch has no tensors like {label}, which is {TensorType.of(array)}."
        )
    return as_tensor(np.array(array, order="C"))
