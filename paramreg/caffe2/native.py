"""From a Caffe2-style model to a native one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from paramreg import init
from paramreg.arrays import FLOAT16, FLOAT32
from paramreg.caffe2.errors import Caffe2TypeError, Caffe2ValueError
from paramreg.caffe2.python import core, model_helper, workspace
from paramreg.caffe2.python.modeling.parameter_info import ParameterInfo, dimensions, master_copy
from paramreg.errors import UnknownNameError, call_site, did_you_mean
from paramreg.graph import UNKNOWN, Graph, Op, TensorType, Versions
from paramreg.init import Initializer
from paramreg.init.base import Recorded
from paramreg.model import BlobReference, ModelHelper
from paramreg.ops.emit import is_temporary
from paramreg.passes.partial import needed_for
from paramreg.passes.shapes import infer_blobs
from paramreg.registry import Parameter, ParameterTags, Request
from paramreg.registry.parameter import as_tags
from paramreg.runtime import Workspace


def to_native(
    model: model_helper.ModelHelper,
    inputs: Mapping[Any, Any] | None = None,
    outputs: Iterable[Any] | None = None,
    *,
    seed: int = 0,
) -> tuple[ModelHelper, Workspace]:
    """The forward part of a Caffe2-style model as a native model, and a workspace for it.

    Parameters keep their tags, aliases, source lines and initializers, and get copies of the
    values that the current Caffe2 workspace has. Other blobs that the net takes from the init
    net become COMPUTED parameters. Gradients, updates and database readers stay behind.

    `inputs` maps blobs to their shapes, or to pairs of a shape and a dtype; a blob that the net
    computes is fed instead. Any other input is declared like its value in the workspace, with a
    free first axis. With `outputs`, only what they need is kept.
    """
    if not isinstance(model, model_helper.ModelHelper):
        raise Caffe2TypeError(f"to_native takes a Caffe2-style ModelHelper, not {model!r:.60}.")
    graph, fed = model.net.graph(), {str(name): kind for name, kind in (inputs or {}).items()}
    wanted = [str(name) for name in ([outputs] if _is_blob(outputs) else outputs or ())]
    ops = _forward(graph.ops, fed, wanted)
    external = Versions(ops).external

    native, source = ModelHelper(model.name, seed=seed), _Source(model)
    for name in source.parameters([name for name in external if name not in fed]):
        native.adopt(source.declaration(name))
    for name in external:
        if name not in native.registry:
            _declare_input(native, name, fed)
    aliases = {name: _by_scope(p.names) for name, p in native.registry.items() if p.aliases}
    ops = [_with_aliases(op, aliases) for op in ops]
    native.adopt_graph(Graph(model.name, tuple(ops), seed=graph.seed), {})
    native.outputs = wanted or [
        name for name in graph.outputs if name in native.net.computed_types()
    ]

    values = Workspace(native)
    with workspace.current().lock:
        for name in [*native.registry, *filter(None, (p.master for p in native.registry.values()))]:
            if (value := _value(name)) is not None:
                values[name] = value
    return native, values


def _is_blob(value: object) -> bool:
    return isinstance(value, str | core.BlobReference)


def _value(name: str) -> Any:
    value = workspace.current().values.get(name)
    return value if isinstance(value, np.ndarray) else None


def _forward(ops: Sequence[Op], fed: Collection[str], wanted: Sequence[str]) -> list[Op]:
    """The operators that compute activations from what is fed."""
    versions = Versions(ops)
    for name in (*fed, *wanted):
        if name not in versions.final:
            hint = did_you_mean(name, versions.final)
            raise UnknownNameError(f"The net has no blob {name!r}.{hint}")
    cut = {name for name in fed if name not in versions.external}
    kept: list[Op] = []
    activations: set[str] = set()
    training: set[str] = set()
    for op in ops:
        is_late = bool(training) and activations.isdisjoint(op.inputs)
        starts_backward = any(name.endswith("_autogen_grad") for name in op.outputs)
        if op.is_gradient or starts_backward or is_late or not training.isdisjoint(op.inputs):
            training.update(op.outputs)
        elif op.type == "TensorProtosDBInput" or not cut.isdisjoint(op.outputs):
            activations.update(op.outputs)
        elif not (op.type == "Copy" and is_temporary(op.outputs[0])):
            activations.update(op.outputs)
            kept.append(op)
    return needed_for(kept, wanted) if wanted else kept


def _declare_input(native: ModelHelper, name: str, fed: Mapping[str, Any]) -> None:
    value = _value(name)
    shape, dtype = None, None if value is None else value.dtype
    if name in fed:
        kind = fed[name]
        is_pair = isinstance(kind, Sequence) and len(kind) == 2 and isinstance(kind[0], Sequence)
        shape, dtype = kind if is_pair else (kind, FLOAT32 if dtype is None else dtype)
    elif value is not None:
        shape = (None, *value.shape[1:]) if value.ndim else ()
    native.net.input(BlobReference(name), shape, dtype)


def _by_scope(names: Iterable[str]) -> dict[str, str]:
    return {name[: name.rfind("/") + 1]: name for name in names}


def _with_aliases(op: Op, aliases: Mapping[str, Mapping[str, str]]) -> Op:
    """`op`, reading each parameter by the alias of the innermost scope around its output."""
    if not op.outputs or aliases.keys().isdisjoint(op.inputs):
        return op
    output = op.outputs[0]
    scopes = [output[: i + 1] for i in reversed(range(len(output))) if output[i] == "/"] + [""]

    def requested(name: str) -> str:
        known = aliases.get(name, {})
        return next((known[scope] for scope in scopes if scope in known), name)

    via = tuple(map(requested, op.inputs))
    return op if via == op.inputs else op._replace(via=via)


class _Source:
    """The declarations that a Caffe2-style model implies."""

    def __init__(self, model: model_helper.ModelHelper) -> None:
        graph = model.param_init_net.graph()
        self._model, self._seed, self._init = model, graph.seed, Versions(graph.ops)
        self._listed = dict.fromkeys(map(str, model.GetAllParams("")))
        self._calls = model._requests.by_parameter()
        self._tagged = {
            ParameterTags.WEIGHT: set(map(str, model.weights)),
            ParameterTags.BIAS: set(map(str, model.biases)),
            ParameterTags.COMPUTED: set(map(str, model.GetComputedParams(""))),
        }

    def parameters(self, read: Iterable[str]) -> list[str]:
        """The model's parameters, then the other blobs of `read` that the init net makes."""
        made = {name for op in self._init.ops for name in op.outputs}
        return [*self._listed, *(n for n in read if n in made and n not in self._listed)]

    def declaration(self, name: str) -> Parameter:
        """A parameter, with the requests that reached it."""
        info, ops = self._model.get_param_info(name), self._recipe(name)
        shape, dtype = self._type(name, info, ops)
        initializer: Initializer = Recorded(ops, name) if ops else init.External()
        copy = info and master_copy(info)
        master = str(copy) if copy and dtype == FLOAT16 and self._recipe(str(copy)) else None
        if master:
            initializer = init.Half(Recorded(self._recipe(master), master))

        tags = {tag for tag, names in self._tagged.items() if name in names}
        if name not in self._listed:
            tags.add(ParameterTags.COMPUTED)
        requests = [
            Request(asked, steps, site, shape, dtype, as_tags(own))
            for asked, steps, site, own in self._calls.get(name, ())
        ] or [Request(name, (), (ops and ops[-1].site) or call_site(), shape, dtype)]
        # Only the first request decided whether Caffe2 trains it.
        tags.update(*(request.tags - {ParameterTags.COMPUTED} for request in requests))
        asked = dict.fromkeys(request.name for request in requests)
        aliases = tuple(alias for alias in asked if alias != name and alias not in self._listed)
        parameter = Parameter(name, shape, dtype, initializer, frozenset(tags), aliases)
        return parameter._replace(
            master=master, only_aliased=name not in asked, requests=tuple(requests)
        )

    def _recipe(self, name: str) -> list[Op]:
        """The operators that make a blob from nothing, or none if the init net cannot."""
        if name not in self._init.final:
            return []
        ops = [self._init.ops[i] for i in self._init.ancestors([self._init.final[name]])]
        if Versions(ops).external or any(op.type == "Load" for op in ops):
            return []
        return [op._replace(seed=self._seed) if op.seed is None else op for op in ops]

    @staticmethod
    def _type(name: str, info: ParameterInfo | None, ops: Sequence[Op]) -> tuple[Any, Any]:
        """The shape and dtype that the init net gives, else the declared ones or the value's."""
        value = _value(name)
        held = UNKNOWN if value is None else TensorType.of(value)
        shape, dtype = infer_blobs(ops, {})[name] if ops else UNKNOWN
        if shape is None or None in shape:
            shape = dimensions(info.shape) if info and info.shape is not None else held.shape
        if shape is None:
            raise Caffe2ValueError(f"The shape of {name!r} is unknown. Feed or load it first.")
        return shape, next(kind for kind in (dtype, held.dtype, FLOAT32) if kind is not None)
