"""The model: a net, an init net, and the parameters that it requested from a registry."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from paramreg.errors import ParamregError, SharingError, Site, call_site, listing
from paramreg.graph import Versions
from paramreg.graph.types import as_dtype, as_shape
from paramreg.model import gradients, table
from paramreg.model.blob import BlobReference
from paramreg.model.gradients import Gradient, known_blobs
from paramreg.model.info import ParameterInfo
from paramreg.model.init_net import InitNet
from paramreg.model.net import Blobs, Net, as_names, full_name
from paramreg.model.transaction import Transaction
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
        if registry is not None and not isinstance(registry, Registry):
            raise ParamregError(
                "registry= takes a Registry, such as another model's .registry, not a "
                f"{type(registry).__name__}."
            )
        if registry is not None and seed is not None:
            raise ParamregError("Give a seed or a registry, not both: a registry has its seed.")
        self.name = name
        self.registry = Registry(0 if seed is None else seed) if registry is None else registry
        self.net = Net(name, registry=self.registry)
        self.param_init_net: Net = InitNet(f"{name}_init", self.registry, self.net)
        #: The result of the latest `add_gradients` or `minimize`.
        self.gradients: Mapping[str, Gradient] = {}
        #: Where each full layer name was first used.
        self.layer_sites: dict[str, Site] = {}

    def input(self, name: str, shape: Any, dtype: Any = "float32") -> BlobReference:
        """Declare a blob that is fed. `None` is a free dimension."""
        return self.net.input(name, shape, dtype)

    @property
    def inputs(self) -> list[str]:
        """The full names of the inputs."""
        return list(self.net.input_types)

    @property
    def outputs(self) -> list[str]:
        """The full names of the outputs: those assigned here, else the results nothing reads."""
        if self.net.header.outputs:
            return list(self.net.header.outputs)
        versions = Versions(op for op in self.net.ops if not op.is_gradient)
        read = {value for reads in versions.reads for value in reads}
        unread = []
        for op, writes in zip(versions.ops, versions.writes):
            slots = OPERATORS.get(op.type, Operator).signature()[1]
            for position, (name, value) in enumerate(zip(op.outputs, writes)):
                is_result = position >= len(slots) or slots[position].mark in ("", "+", "*")
                if is_result and value not in read and versions.final[name] == value:
                    unread.append(name)
        return [name for name in unread if not self.net.holds_parameter(name)]

    @outputs.setter
    def outputs(self, blobs: Blobs) -> None:
        self.net.header = replace(self.net.header, outputs=tuple(known_blobs(self.net, blobs)))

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
                hint = f" Did you mean {given.__name__}()?" if isinstance(given, type) else ""
                raise ParamregError(
                    f"{asked!r} needs an initializer from paramreg.init, not "
                    f"{repr(given)[:60]}.{hint}"
                )
        steps = resolve(asked)
        taken = self.net.types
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
            )
            with registry.lock:
                known = len(registry.blobs)
                parameter = registry.request(request, reuse)
                if len(registry.blobs) > known:
                    self.param_init_net.requested[parameter.name] = None
        except SharingError:
            raise
        except ParamregError as error:
            raise type(error)(f"Cannot create {asked!r}: {error}") from None
        self.net.requested[asked] = None
        blob = BlobReference(parameter.name, self.net)
        if asked != parameter.name:
            blob.alias = asked
        return blob

    def transaction(self) -> Transaction:
        """A `with` block that leaves the model and its registry as they were if it fails."""
        return Transaction(self.net, self.param_init_net.requested, self.layer_sites)

    def param_info(self, name: str | ParameterInfo) -> ParameterInfo:
        """A parameter by any of its full names."""
        (asked,) = as_names(name)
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
        declared = (self.registry.blobs[name] for name in self.net.persistent())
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
        with self.transaction():
            found = gradients.add_gradients(
                self.net, self.param_init_net, self.registry, loss, wrt, head_grads, grad_req
            )
            self.adopt_gradients(found)
        return found

    def adopt_gradients(self, found: Mapping[str, Gradient]) -> None:
        """Make these the gradients that `ParameterInfo.grad` reports."""
        self.gradients = found
        self.registry.differentiated.update(filter(self.net.holds_parameter, found))

    def freeze(self, params: Selection) -> None:
        """Keep parameters as they are in the gradients and training nets made from now on.

        Batch norm whose running statistics are frozen uses them, and stops updating them.
        """
        self.net.frozen |= self._selected(params, "freeze")

    def unfreeze(self, params: Selection) -> None:
        """Undo `freeze`."""
        frozen = frozenset(map(self.registry.canonical, self.net.frozen))
        self.net.frozen = frozen - self._selected(params, "unfreeze")

    def _selected(self, params: Selection, action: str) -> set[str]:
        names = {self.param_info(name).name for name in as_names(params)}
        if not names:
            raise ParamregError(f"The selection to {action} is empty.")
        return names

    def tie(self, name: str | ParameterInfo, *, to: str | ParameterInfo) -> None:
        """Make two existing parameters one. The name and the value of `to` win."""
        self._refuse_with_gradients()
        gone, kept = as_names([name, to])
        self.registry.tie(gone, kept, call_site())

    def untie(self, alias: str) -> None:
        """Make an alias a parameter of its own, which starts from the shared value."""
        self._refuse_with_gradients()
        name = getattr(alias, "alias", None) or as_names(alias)[0]
        was_frozen = self.registry.canonical(name) in map(self.registry.canonical, self.net.frozen)
        self.registry.untie(name, call_site())
        self.net.requested[name] = self.param_init_net.requested[name] = None
        if was_frozen:
            self.freeze(name)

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
        net = self.net.derive(self.name or "predict", ops, names)
        made = {name for op in ops for name in op.outputs}
        needed = [*net.versions().external, *(name for name in names if name not in made)]
        lost = [n for n in needed if n in self.net.types and n not in self.net.input_types]
        if lost:
            raise ParamregError(f"The outputs need {listing(lost)}, which only training computes.")
        return net

    def __str__(self) -> str:
        return table.as_text(self.name, self._declarations())

    def _repr_html_(self) -> str:
        return table.as_html(self.name, self._declarations())

    def __repr__(self) -> str:
        return f"<ModelHelper {self.name!r}: {table.totals(self._declarations())}>"
