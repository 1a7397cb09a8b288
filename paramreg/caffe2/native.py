"""From a Caffe2-style model to a native one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32
from paramreg.caffe2.errors import Caffe2TypeError, Caffe2ValueError
from paramreg.caffe2.python import core, model_helper, workspace
from paramreg.caffe2.python._declarations import first_value
from paramreg.errors import call_site
from paramreg.graph import UNKNOWN, Graph, Op, TensorType, Versions
from paramreg.model import BlobReference, ModelHelper
from paramreg.ops.control.branches import BOX
from paramreg.ops.control.captures import with_captures
from paramreg.ops.emit import is_temporary
from paramreg.passes.partial import final_value, needed_for
from paramreg.registry import Parameter, ParameterTags, Request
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
    ops = _forward(with_captures(graph.ops), fed, wanted)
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
    types = native.net.computed_types()
    native.outputs = wanted or [name for name in graph.outputs if types.get(name, BOX) != BOX]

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
        final_value(versions, name)  # It refuses an unknown name.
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
        """A parameter as the init net and the lists of parameters have it by now."""
        value, known = _value(name), self._model.registry.blobs.get(name)
        current = UNKNOWN if value is None else TensorType.of(value)
        first = first_value(name, self._model.get_param_info(name), self._made_by, current)
        if first.shape is None:
            raise Caffe2ValueError(f"The shape of {name!r} is unknown. Feed or load it first.")
        made = Parameter(name, first.shape, first.dtype, first.initializer, master=first.master)
        tags = {tag for tag, names in self._tagged.items() if name in names}
        if name not in self._listed:
            tags.add(ParameterTags.COMPUTED)
        if known is None:
            site = next((op.site for op in self._made_by(name)[-1:]), None) or call_site()
            known = made._replace(requests=(Request(name, (), site, made.shape),))
        return made._replace(
            tags=known.tags - {ParameterTags.COMPUTED} | tags,
            aliases=tuple(known.aliases),
            only_aliased=known.only_aliased,
            requests=tuple(known.requests),
        )

    def _made_by(self, name: str) -> list[Op]:
        if name not in self._init.final:
            return []
        ops = [self._init.ops[i] for i in self._init.ancestors([self._init.final[name]])]
        seeded = [op._replace(seed=self._seed) if op.seed is None else op for op in ops]
        return [] if Versions(ops).external else seeded
