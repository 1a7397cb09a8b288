"""An optimizer that steps by the mean gradient of all ranks."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from paramreg.arrays import INT64
from paramreg.distributed.group import Facts, MpiGroup, registry_facts, require_agreement
from paramreg.errors import ParamregError
from paramreg.graph import GradientSlice
from paramreg.model import ModelHelper, Net
from paramreg.model.gradients import Gradients, known_blobs
from paramreg.model.net import Blobs
from paramreg.model.usage import Usage
from paramreg.mpi import size
from paramreg.ops.arguments import dtype_code
from paramreg.ops.emit import Gradient
from paramreg.optim.base import Optimizer, Step
from paramreg.optim.selection import Settings
from paramreg.optim.updates import Updates, working_dtype
from paramreg.passes import sums
from paramreg.registry import Parameter
from paramreg.registry.registry import attached

#: Dense gradients travel in messages of up to this size, unless one alone is larger.
BUCKET_BYTES = 32 << 20


class DataParallel(Optimizer):
    """`optimizer`, with gradients and COMPUTED parameters averaged over the ranks.

    Each rank feeds its own part of a batch. The ranks count the same, unless `weigh_by` names a
    blob with a row per example: then each counts by its number of rows. The state is that of
    `optimizer`, so checkpoints move between plain and distributed runs.
    """

    def __init__(self, optimizer: Optimizer, *, weigh_by: str | None = None) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DataParallel):
            raise ParamregError(
                f"DataParallel takes a plain optimizer such as optim.Adam(), not {optimizer!r}."
            )
        if not isinstance(weigh_by, str | None):
            raise ParamregError(f"weigh_by is one blob or its name, not {weigh_by!r}.")
        self.optimizer, self.weigh_by, self.defaults = optimizer, weigh_by, optimizer.defaults

    def __repr__(self) -> str:
        return f"DataParallel({self.optimizer!r})"

    @property
    def label(self) -> str:
        return self.optimizer.label

    def check(self, settings: Settings) -> None:
        self.optimizer.check(settings)

    def apply(self, step: Step) -> None:
        self.optimizer.apply(step)

    def apply_to_table(self, step: Step) -> bool:
        return self.optimizer.apply_to_table(step)

    def minimize(self, model: ModelHelper, loss: Blobs, **options: Any) -> Net:
        """As the wrapped optimizer's. Every rank calls it, and then runs the net in step."""
        if size() == 1:
            return super().minimize(model, loss, **options)
        require_agreement("building a training net", self._facts(options))
        net, registry = super().minimize(model, loss, **options), model.registry
        attached(registry, Usage).group = MpiGroup()
        if any(registry[name].shard == range(0) for name in model.gradients):
            own = {n: g for n, g in model.gradients.items() if registry[n].shard != range(0)}
            model.gradients = Gradients(net, own)
        return net

    def _facts(self, options: Mapping[str, Any]) -> Facts:
        params = options.get("params")
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in (params if isinstance(params, list | tuple) else [params])
            if isinstance(group, Mapping)
        ]
        settings = {"kind": self.label, **self.defaults, **options, "params": groups}
        return {"the optimizer": {key: repr(value) for key, value in settings.items()}}

    def emitter(self, model: ModelHelper, name: str, taken: Container[str]) -> Updates:
        return _RankUpdates(model.registry, name, taken)

    def synchronize(
        self, emit: Updates, model: ModelHelper, found: Mapping[str, Gradient]
    ) -> Mapping[str, Gradient]:
        batch = [] if self.weigh_by is None else known_blobs(model.net, self.weigh_by)
        if size() == 1:
            return found
        registry = model.registry
        kinds = {n: "dense" if isinstance(found[n], str) else "sparse" for n in sorted(found)}
        facts = registry_facts(registry)
        for name, kind in kinds.items():
            facts[repr(name)]["gradient"] = kind
        require_agreement("building a training net", facts)

        share = emit.RankShare(batch, subject=emit.stem)
        used = [registry[name] for name in sorted(model.net.stored_types())]
        for names in _buckets(p for p in used if emit.is_taken(p.name)):
            emit.RankMean([share, *names], names, subject=repr(names[0]))
        means: dict[str, Gradient] = {}
        for names in _buckets(registry[name] for name in kinds if kinds[name] == "dense"):
            results = [emit.fresh() for _ in names]
            emit.RankMean([share, *(found[n] for n in names)], results, subject=repr(names[0]))
            means.update(zip(names, results))
        for table in (registry[name] for name in kinds if kinds[name] == "sparse"):
            inputs = [share, *found[table.name]]
            if table.shard is None:
                rows = emit.RowsToAll(inputs, 2, subject=table.name)
            else:
                rows = emit.RowsToOwners(inputs, 2, subject=table.name, rows=table.shape[0])
            means[table.name] = sums.merged(emit, GradientSlice(*rows))
        return means

    def _update(
        self, emit: Updates, parameter: Parameter, gradient: Gradient, settings: Settings
    ) -> None:
        if parameter.shard is not None and isinstance(gradient, GradientSlice):
            ids = gradient.indices
            first = emit.ConstantFill([ids], value=parameter.shard.start, dtype=dtype_code(INT64))
            gradient = GradientSlice(emit.Sub([ids, first]), gradient.values)
        super()._update(emit, parameter, gradient, settings)


class _RankUpdates(Updates):
    """Updates in which a rank has only its own rows of a sharded table's gradient."""

    def agreed(self, number: str, subject: str) -> Any:
        return self.RankAgreement([number], subject=subject) if size() > 1 else number

    def square_norm(self, name: str, values: str) -> Any:
        own = super().square_norm(name, values)
        if self.registry[name].shard is None:
            return own
        return self.RankSum([own], subject=f"the gradient norm of {name!r}")


def _buckets(parameters: Iterable[Parameter]) -> Iterator[list[str]]:
    """Names in groups of one dtype and of about `BUCKET_BYTES`."""
    filling: dict[object, tuple[list[str], int]] = {}
    for parameter in parameters:
        names, used = filling.get(parameter.dtype, ([], 0))
        needed = parameter.size * working_dtype(parameter).itemsize
        if names and used + needed > BUCKET_BYTES:
            yield names
            names, used = [], 0
        names.append(parameter.name)
        filling[parameter.dtype] = names, used + needed
    yield from (names for names, _ in filling.values())
