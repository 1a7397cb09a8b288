"""The model: a net, an init net, and the parameters that it requested from a registry."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from paramreg.errors import ParamregError, SharingError, Site, call_site, expect, listing
from paramreg.graph import Versions
from paramreg.graph.collector import collector_paused
from paramreg.graph.types import as_dtype, as_shape
from paramreg.graph.versions import read_from_outside
from paramreg.model import gradients, table
from paramreg.model.blob import BlobReference, as_name, as_names, full_name
from paramreg.model.draft import Draft, Transaction
from paramreg.model.gradients import Gradient, known_blobs
from paramreg.model.info import ParameterInfo
from paramreg.model.init_net import InitDraft
from paramreg.model.net import Blobs, Net, net_of
from paramreg.naming import resolve
from paramreg.ops import OPERATORS, Operator
from paramreg.params import Initializer, Parameter, ParameterType, Registry, Request, Role
from paramreg.params.parameter import as_tags
from paramreg.passes import partial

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
        self.net = net_of(Draft(name, self.registry))
        self.param_init_net = net_of(InitDraft(f"{name}_init", self.registry, self.net.draft))
        #: The result of the latest `add_gradients` or `minimize`.
        self.gradients: Mapping[str, Gradient] = {}
        #: Internal: where each full layer name was first used.
        self.layer_sites: dict[str, Site] = {}
        #: Internal: what `layers.stamps` knows of earlier calls.
        self.stamps: dict[object, Any] = {}
        self._frozen_for_gradients: set[str] = set()

    def input(self, name: str, shape: Any, dtype: Any = "float32") -> BlobReference:
        """Declare a blob that is fed. `None` is a free dimension."""
        return self.net.input(name, shape, dtype)

    @property
    def inputs(self) -> list[str]:
        """The full names of the inputs."""
        return list(self.net.draft.input_types)

    @property
    def outputs(self) -> list[str]:
        """The full names of the outputs: those assigned here, else the results nothing reads."""
        if self.net.draft.header.outputs:
            return list(self.net.draft.header.outputs)
        versions = Versions(op for op in self.net.ops if not op.is_gradient)
        read = {value for reads in versions.reads for value in reads}
        unread = []
        for op, writes in zip(versions.ops, versions.writes):
            slots = OPERATORS.get(op.type, Operator).signature()[1]
            for position, (name, value) in enumerate(zip(op.outputs, writes)):
                is_result = position >= len(slots) or slots[position].mark in ("", "+", "*")
                if is_result and value not in read and versions.final[name] == value:
                    unread.append(name)
        return [name for name in unread if not self.net.draft.holds_parameter(name)]

    @outputs.setter
    def outputs(self, blobs: Blobs) -> None:
        self.net.draft.header = replace(
            self.net.draft.header, outputs=tuple(known_blobs(self.net, blobs))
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
        else zeros. `reuse=True` demands an existing parameter, and `False` a new one.
        """
        asked, registry = full_name(name), self.registry
        for given in (initializer, default_initializer):
            if given is not None and not isinstance(given, Initializer):
                expect(given, Initializer, f"{asked!r} needs an initializer from paramreg.init")
        steps = resolve(asked)
        taken = self.net.draft.types
        if asked in taken or (steps and steps[-1].result in taken):
            clash = asked if asked in taken else steps[-1].result
            raise SharingError(f"{clash!r} already is an input or an activation of {self.name!r}.")
        try:
            fields = (
                asked,
                steps,
                call_site(),
                as_shape(shape),
                None if dtype is None else as_dtype(dtype),
                as_tags(tags),
                None if param_type is None else ParameterType(param_type),
                initializer,
                default_initializer,
                "",
            )
            with registry.lock:
                known = len(registry.blobs)
                parameter = registry.request(tuple.__new__(Request, fields), reuse)
                if len(registry.blobs) > known:
                    self.param_init_net.draft.requested[parameter.name] = None
        except SharingError:
            raise
        except ParamregError as error:
            raise type(error)(f"Cannot create {asked!r}: {error}") from None
        self.net.draft.requested[asked] = None
        blob = BlobReference(parameter.name, self.net)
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
        expect(scope, str | None, "scope is a string")
        expect(match, str | None, "match is a glob")
        found = self._declarations()
        if tags is not None:
            wanted = as_tags(tags)
            found = [p for p in found if p.tags & wanted]
        if scope and (prefix := scope.strip("/")):
            found = [p for p in found if any(name.startswith(prefix + "/") for name in p.names)]
        if match is not None:
            found = [p for p in found if any(n == match or fnmatchcase(n, match) for n in p.names)]
        return [ParameterInfo(self, parameter.name) for parameter in found]

    def _declarations(self) -> list[Parameter]:
        declared = (self.registry.blobs[name] for name in self.net.draft.registered())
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
        with collector_paused(), transaction(self):
            found = gradients.add_gradients(
                self.net, self.param_init_net, self.registry, loss, wrt, head_grads, grad_req
            )
            adopt_gradients(self, found)
        self._frozen_for_gradients |= self.net.draft.frozen_parameters()
        return found

    def freeze(self, params: Selection) -> None:
        """Keep parameters as they are in the gradients and training nets made from now on.

        Batch norm whose running statistics are frozen uses them, and stops updating them.
        """
        chosen = self._selected(params, "freeze")
        self.net.draft.frozen |= {name for one in chosen for name in self.registry[one].names}

    def unfreeze(self, params: Selection) -> None:
        """Undo `freeze`. Gradients in `.net` that took those statistics as fixed are removed."""
        draft, chosen = self.net.draft, self._selected(params, "unfreeze")
        thawed = chosen & self._frozen_for_gradients
        if any(not thawed.isdisjoint(op.outputs) for op in draft.ops):
            forward = partial.without(draft.ops, gradients=True)
            if len(forward) < sum(not op.is_gradient for op in draft.ops):
                raise ParamregError(
                    f"Operators of {self.name!r} use gradients that took the statistics of "
                    f"{listing(sorted(thawed), 3)} as fixed. Unfreeze before add_gradients."
                )
            draft.truncate(0)
            draft.extend(forward)
            self.gradients, self._frozen_for_gradients = {}, set()
        draft.frozen = frozenset(n for n in draft.frozen if draft.canonical(n) not in chosen)

    def _selected(self, params: Selection, action: str) -> set[str]:
        names = {self.param_info(name).name for name in as_names(params)}
        if not names:
            raise ParamregError(f"The selection to {action} is empty.")
        return names

    def tie(self, name: str | ParameterInfo, *, to: str | ParameterInfo) -> None:
        """Make two existing parameters one. The name and the value of `to` win."""
        self._refuse_with_gradients()
        self.registry.tie(as_name(name), as_name(to), call_site())

    def untie(self, alias: str) -> None:
        """Make an alias a parameter of its own, which starts from the shared value."""
        self._refuse_with_gradients()
        name = getattr(alias, "asked", None) or as_name(alias)
        self.registry.untie(name, call_site())
        self.net.draft.requested[name] = self.param_init_net.draft.requested[name] = None

    def _refuse_with_gradients(self) -> None:
        if self.gradients:
            raise SharingError(
                f"{self.name!r} already has gradients. Change ties before add_gradients or "
                "minimize."
            )

    def predict_net(self, outputs: Blobs) -> Net:
        """A net of only what `outputs` need, in test mode."""
        names = known_blobs(self.net, outputs)
        if not names:
            raise ParamregError("A predict net needs at least one output.")
        ops = partial.needed_for(map(partial.for_testing, self.net.ops), names)
        draft = self.net.draft
        needed = read_from_outside(ops, names)
        lost = [name for name in needed if name in draft.types and name not in draft.input_types]
        if lost:
            raise ParamregError(f"The outputs need {listing(lost)}, which only training computes.")
        return net_of(draft.derive(self.name or "predict", ops, names))

    def __str__(self) -> str:
        return table.as_text(self.name, self._declarations())

    def _repr_html_(self) -> str:
        return table.as_html(self.name, self._declarations())

    def __repr__(self) -> str:
        return f"<ModelHelper {self.name!r}: {table.totals(self._declarations())}>"


def transaction(model: ModelHelper) -> Transaction:
    """A `with` block that leaves a model and its registry as they were if it fails."""
    return Transaction(model.net.draft, model.param_init_net.draft.requested, model.layer_sites)


def adopt_gradients(model: ModelHelper, found: Mapping[str, Gradient]) -> None:
    """Make these the gradients that `ParameterInfo.grad` reports."""
    model.gradients = found
    model.registry.differentiated.update(filter(model.net.draft.holds_parameter, found))
