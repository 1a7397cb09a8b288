"""The model: a net, an init net, and the parameters that it requested from a registry."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from paramreg import init
from paramreg.arrays import as_dtype, as_shape
from paramreg.collector import collector_paused
from paramreg.errors import ParamregError, SharingError, Site, call_site, expect, listing
from paramreg.graph import Graph, Op, TensorType
from paramreg.graph.versions import read_from_outside
from paramreg.init import Initializer
from paramreg.model import changes, gradients
from paramreg.model.blob import BlobReference, as_names, full_name
from paramreg.model.builder import NetBuilder
from paramreg.model.gradients import Gradient, known_blobs
from paramreg.model.info import ParameterInfo
from paramreg.model.init_net import InitNetBuilder
from paramreg.model.net import Blobs, Net, net_of
from paramreg.ops.emit import is_temporary
from paramreg.passes import partial
from paramreg.registry import Parameter, ParameterType, Registry, Request, Role, table
from paramreg.registry.derived import Reparameterization, View, WeightNorm
from paramreg.registry.parameter import as_tags
from paramreg.registry.rules import resolve
from paramreg.registry.values import as_name, selected

Selection = str | ParameterInfo | Iterable[str | ParameterInfo]


class ModelHelper:
    """Builds a net whose parameters all come from `create_param`.

    `seed` (default 0) is for a new registry. Models that are given one `registry` share its
    parameters, and keep their own nets, gradients and frozen parameters.

    >>> model = ModelHelper("tiny")
    >>> w = model.create_param("w", (4, 2), tags="WEIGHT")
    >>> model.net.MatMul([model.input("x", (None, 4)), w]).shape
    (None, 2)
    """

    def __init__(
        self, name: str, *, seed: int | None = None, registry: Registry | None = None
    ) -> None:
        expect(name, str, "A model's name is a string")
        expect(registry, Registry | None, "registry= takes another model's .registry")
        if registry is not None and seed is not None:
            raise ParamregError("Give a seed or a registry, not both: a registry has its seed.")
        self.name = name
        self.registry = Registry(0 if seed is None else seed) if registry is None else registry
        self.net = net_of(NetBuilder(name, self.registry))
        self.param_init_net = net_of(
            InitNetBuilder(f"{name}_init", self.registry, self.net.builder)
        )
        #: The result of the latest `add_gradients` or `minimize`.
        self.gradients: Mapping[str, Gradient] = {}
        #: Internal: where each full layer name was first used.
        self.layer_sites: dict[str, Site] = {}
        #: Internal: the outputs of the predict net that it was loaded from, if it was.
        self.file_outputs: tuple[str, ...] | None = None
        #: Internal: the operators without outputs in the init net that it was loaded from.
        self.file_setup: tuple[Op, ...] = ()
        self.net.builder.companions = self.param_init_net.builder.requested, self.layer_sites
        self._frozen_for_gradients: set[str] = set()

    def input(self, name: str, shape: Any, dtype: Any = "float32") -> BlobReference:
        """Declare a blob that is fed. `None` is a free dimension."""
        return self.net.input(name, shape, dtype)

    @property
    def inputs(self) -> list[str]:
        """The full names of the inputs."""
        return list(self.net.builder.input_types)

    @property
    def outputs(self) -> list[str]:
        """The full names of the outputs: those assigned here, else the results nothing reads."""
        if self.net.builder.header.outputs:
            return list(self.net.builder.header.outputs)
        ops = self.net.builder.graph(lowered=False).ops
        unread = partial.results_of(op for op in ops if not op.is_gradient)
        return [n for n in unread if not (self.net.builder.holds_parameter(n) or is_temporary(n))]

    @outputs.setter
    def outputs(self, blobs: Blobs) -> None:
        self.net.builder.header = replace(
            self.net.builder.header, outputs=tuple(self._results(blobs))
        )

    def create_param(
        self,
        name: str,
        shape: Any,
        initializer: Initializer | None = None,
        tags: str | Iterable[str] = (),
        *,
        default_initializer: Initializer | None = None,
        dtype: Any = None,
        param_type: ParameterType | str | None = None,
        reuse: bool | None = None,
    ) -> BlobReference:
        """The canonical blob for `name` in the current scope, under the current sharing rules.

        A repeated request must agree with the earlier ones. An `initializer` beats every
        `default_initializer`; with neither, a weight of two or more axes gets Xavier and anything
        else zeros. `reuse=True` demands an existing parameter, and `False` a new one. A name that
        is tied to a view keeps its own blob, which has the view's shape.
        """
        asked, registry = full_name(name), self.registry
        for given in (initializer, default_initializer):
            if given is not None and not isinstance(given, Initializer):
                expect(given, Initializer, f"{asked!r} needs an initializer from paramreg.init")
        steps = resolve(asked, asked.rpartition("_")[0] in self.layer_sites)
        taken = self.net.builder.types
        if asked in taken or (steps and steps[-1].result in taken):
            clash = asked if asked in taken else steps[-1].result
            raise SharingError(f"{clash!r} already is an input or an activation of {self.name!r}.")
        try:
            request = Request(
                asked,
                steps,
                call_site(),
                as_shape(shape),
                None if dtype is None else as_dtype(dtype),
                as_tags(tags),
                None if param_type is None else ParameterType(param_type),
                initializer,
                default_initializer,
                init.fallback,
            )
            with registry.lock:
                known = len(registry.blobs)
                parameter = registry.request(request, reuse)
                if len(registry.blobs) > known:
                    self.param_init_net.builder.requested[parameter.name] = None
        except SharingError:
            raise
        except ParamregError as error:
            raise type(error)(f"Cannot create {asked!r}: {error}") from None
        self.net.builder.requested[asked] = None
        blob = BlobReference(asked if asked in parameter.views else parameter.name, self.net)
        blob.asked = asked
        return blob

    def param_info(self, name: str | ParameterInfo) -> ParameterInfo:
        """A parameter by any of its full names."""
        asked = as_name(name)
        parameter = self.registry[asked]
        if parameter.role is not Role.PARAMETER:
            raise ParamregError(f"{asked!r} is a master or training state, not a parameter.")
        return ParameterInfo(self, parameter.name)

    def params(
        self,
        *,
        tags: str | Iterable[str] | None = None,
        scope: str | None = None,
        match: str | None = None,
    ) -> list[ParameterInfo]:
        """The parameters that this model requested, in order, each once.

        The selectors keep those that have any of `tags`, have a name under `scope`, and have a
        name that the glob `match` fits.
        """
        found = selected(self._declarations(), tags, scope, match)
        return [ParameterInfo(self, parameter.name) for parameter in found]

    def _declarations(self) -> list[Parameter]:
        declared = (self.registry.blobs[name] for name in self.net.builder.registered())
        return [parameter for parameter in declared if parameter.role is Role.PARAMETER]

    def add_gradients(
        self,
        loss: Blobs,
        *,
        wrt: Selection | None = None,
        head_grads: Any = None,
        grad_req: str | Mapping[str, str] = "write",
    ) -> Mapping[str, Gradient]:
        """Append the gradient operators of the sum of the losses to `.net`.

        Returns the gradient of each blob of `wrt` that the losses depend on; by default, of each
        trainable parameter. `head_grads` holds a blob, an array or a number per loss, in a list
        or by name. `grad_req` is "write", "null", or "add" to sum over runs until
        `ws.reinitialize(gradient)`; a mapping gives it per name.
        """
        with collector_paused(), self.transaction():
            found = gradients.add_gradients(
                self.net, self.param_init_net, self.registry, loss, wrt, head_grads, grad_req
            )
        self.gradients = found
        builder = self.net.builder
        read = {name for op in builder.ops if op.is_gradient for name in op.inputs}
        relied_on = builder.registered() if builder.is_derived() else (*found, *read)
        builder.usage.differentiated.update(filter(builder.holds_parameter, relied_on))
        self._frozen_for_gradients |= self.net.builder.frozen_parameters()
        return found

    def freeze(self, params: Selection) -> None:
        """Keep parameters as they are in the gradients and training nets made from now on.

        Batch norm whose running statistics are frozen uses them, and stops updating them.
        """
        chosen = self._selected(params, "freeze")
        self.net.builder.frozen |= {name for one in chosen for name in self.registry[one].names}

    def unfreeze(self, params: Selection) -> None:
        """Undo `freeze`. Gradients in `.net` that took those statistics as fixed are removed."""
        builder, chosen = self.net.builder, self._selected(params, "unfreeze")
        thawed = chosen & self._frozen_for_gradients
        if any(not thawed.isdisjoint(op.outputs) for op in builder.ops):
            forward = partial.without(builder.ops, gradients=True)
            if len(forward) < sum(not op.is_gradient for op in builder.ops):
                raise ParamregError(
                    f"Operators of {self.name!r} use gradients that took the statistics of "
                    f"{listing(sorted(thawed), 3)} as fixed. Unfreeze before add_gradients."
                )
            builder.truncate(0)
            builder.extend(forward)
            self.gradients, self._frozen_for_gradients = {}, set()
        builder.frozen = frozenset(n for n in builder.frozen if builder.canonical(n) not in chosen)

    def _selected(self, params: Selection, action: str) -> set[str]:
        chosen = [self.registry[self.param_info(name).name] for name in _names(params, action)]
        normed = (p for p in chosen if isinstance(p.reparameterization, WeightNorm))
        return {*(p.name for p in chosen), *(g for p in normed for g in p.adapters)}

    def tie(self, name: str | ParameterInfo, *, to: str | ParameterInfo | View) -> None:
        """Make two existing parameters one. The name and the value of `to`, or of a view, win."""
        changes.tie(self.net.builder, as_name(name), to if isinstance(to, View) else as_name(to))

    def untie(self, alias: str) -> None:
        """Make an alias a parameter of its own, with the shared value and a copy of its state."""
        name = getattr(alias, "asked", None) or as_name(alias)
        changes.untie(self.net.builder, name)
        self.net.builder.requested[name] = self.param_init_net.builder.requested[name] = None

    def resize(
        self, selection: Selection, rows: int, initializer: Initializer | None = None
    ) -> None:
        """Change the first axis of parameters, under every name and in every workspace.

        Old rows and their optimizer state stay. New rows come from `initializer`, by default the
        parameter's own, and get fresh state. If an operator or a view would no longer fit, the
        error names it and nothing changes.
        """
        expect(initializer, Initializer | None, "initializer is one from paramreg.init")
        changes.resize(self.net.builder, _names(selection, "resize"), rows, initializer)

    def reparameterize(self, selection: Selection, how: Reparameterization) -> None:
        """Let every use of the weights, under every name, read what `how` makes of them.

        `how` is `derive.LoRA(...)` or `derive.WeightNorm()`. Outputs stay as they were, and each
        name keeps holding the stored weight.
        """
        expect(how, Reparameterization, "how is derive.LoRA(rank) or derive.WeightNorm()")
        changes.reparameterize(self.net.builder, _names(selection, "reparameterize"), how)

    def merge(self, selection: Selection) -> None:
        """In every workspace, make reparameterized weights what their uses read.

        The added parameters go, and the weights are trainable as before. An added parameter in
        `selection` stands for its weight.
        """
        changes.merge(self.net.builder, _names(selection, "merge"))

    def _results(self, blobs: Blobs) -> list[str]:
        for name in as_names(blobs):
            if self.net.builder.holds_parameter(name) and name in self.registry[name].views:
                raise ParamregError(f"The view {name!r} cannot be an output; net.Copy of it can.")
        return known_blobs(self.net, blobs)

    def predict_net(self, outputs: Blobs) -> Net:
        """A net of only what `outputs` need, in test mode."""
        names, builder = self._results(outputs), self.net.builder
        if not names:
            raise ParamregError("A predict net needs at least one output.")
        ops = partial.needed_for(map(partial.for_testing, builder.graph(lowered=False).ops), names)
        needed = read_from_outside(ops, names)
        lost = [
            name for name in needed if name in builder.types and name not in builder.input_types
        ]
        if lost:
            raise ParamregError(f"The outputs need {listing(lost)}, which only training computes.")
        return net_of(builder.derive(self.name or "predict", ops, names))

    def transaction(self) -> AbstractContextManager[None]:
        """Internal: a block that leaves the model and its registry as they were if it fails."""
        return self.net.builder.transaction()

    def frozen_parameters(self) -> set[str]:
        """Internal: the canonical names of what `freeze` keeps as it is."""
        return self.net.builder.frozen_parameters()

    def adopt(self, parameter: Parameter, *, frozen: bool = False) -> None:
        """Internal: declare a parameter that comes from elsewhere, as one that this model made."""
        self.registry.declare(parameter)
        self.param_init_net.builder.requested[parameter.name] = None
        self.net.builder.requested.update(dict.fromkeys(parameter.names))
        if frozen:
            self.net.builder.frozen |= {parameter.name}

    def adopt_graph(self, graph: Graph, inputs: Mapping[str, TensorType]) -> None:
        """Internal: take the operators, outputs and settings of a net from elsewhere, unchecked."""
        for name, kind in inputs.items():
            self.net.builder.declare_input(name, kind)
        self.net.builder.header = replace(graph, ops=(), inputs=())
        self.net.builder.extend(graph.ops)

    def __str__(self) -> str:
        return table.as_text(self.name, self._declarations())

    def _repr_html_(self) -> str:
        return table.as_html(self.name, self._declarations())

    def __repr__(self) -> str:
        return f"<ModelHelper {self.name!r}: {table.totals(self._declarations())}>"


def _names(selection: Selection, action: str) -> list[str]:
    names = as_names(selection)
    if not names:
        raise ParamregError(f"The selection to {action} is empty.")
    return names
