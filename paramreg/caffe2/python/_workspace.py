"""One Caffe2 workspace: its blobs and its created nets."""

import functools
import itertools
import threading
from collections.abc import Container, Iterable, Iterator, MutableMapping
from contextlib import nullcontext
from dataclasses import replace
from random import SystemRandom
from typing import Any

import numpy as np

from paramreg.caffe2.errors import Caffe2RuntimeError, OutOfScopeError, as_runtime_error
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core, utils
from paramreg.caffe2.python._blobs import blob_name
from paramreg.caffe2.python._operators import require_in_scope
from paramreg.caffe2.python._steps import as_plan_def, schedule
from paramreg.errors import ParamregError, did_you_mean, listing, warn
from paramreg.graph import Graph, Op, Versions
from paramreg.ops import bind, lookup
from paramreg.ops.context import Environment
from paramreg.ops.control.branches import UNWRITTEN
from paramreg.ops.control.captures import with_captures
from paramreg.ops.control.subnets import has_effects
from paramreg.ops.emit import is_temporary
from paramreg.proto.convert import op_from_proto
from paramreg.runtime.cells import Cell, Store
from paramreg.runtime.plan import Plan

#: The cell of every blob that exists but has no value yet.
EMPTY = Cell(None)
_random = SystemRandom()


def stored(name: str, value: Any) -> Any:
    """A copy of a program's value in the form that blobs have. Text becomes bytes."""
    if isinstance(value, caffe2_pb2.TensorProto):
        value = utils.Caffe2TensorToNumpyArray(value)
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    try:
        array = np.array(value, order="C")
    except ValueError as error:
        raise Caffe2RuntimeError(f"The value for {name!r} is not an array: {error}") from None
    if array.dtype.kind in "fiub":
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise Caffe2RuntimeError(f"The value for {name!r} must hold real numbers or strings.")
    return np.array([stored(name, item) for item in items], object).reshape(array.shape)


def fetched(value: Any) -> Any:
    """A blob's value as a program gets it: an array is its own to change."""
    return np.array(value, order="C") if isinstance(value, np.ndarray | np.generic) else value


def note_device(option: Any) -> None:
    """Warn if `option` asks for a GPU, the first time in this process."""
    if option is not None and core.IsGPUDeviceType(option.device_type):
        _warn_of_gpu()


@functools.cache
def _warn_of_gpu() -> None:
    warn("This program asks for a GPU; paramreg runs it on the CPU.")


class Values(MutableMapping[str, Any]):
    """The blobs that have a value, without copies: arrays come out read-only."""

    def __init__(self, store: Store) -> None:
        self._cells = store.cells

    def __getitem__(self, name: str) -> Any:
        cell = self._cells[name]
        if cell is EMPTY:
            raise KeyError(name)
        return cell.read()

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name] = Cell(value)

    def __delitem__(self, name: str) -> None:
        del self._cells[name]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, cell in list(self._cells.items()) if cell is not EMPTY])

    def __len__(self) -> int:
        return sum(cell is not EMPTY for cell in list(self._cells.values()))


class Stage:
    """Operators that are compiled together, for one workspace, and run as one step."""

    def __init__(
        self,
        workspace: "Workspace",
        graph: Graph,
        keep: Iterable[str] | None = None,
        read_later: Container[str] = (),
    ) -> None:
        """`keep` names the blobs to compute; by default, the program's own and `read_later`."""
        self.name, self._workspace = graph.name, workspace
        for kind in {op.type for op in graph.ops}:
            require_in_scope(kind)
        for rest in {op.rest for op in graph.ops}:
            note_device(caffe2_pb2.OperatorDef.FromString(rest).device_option)
        note_device(caffe2_pb2.NetDef.FromString(graph.rest).device_option)
        with as_runtime_error():
            graph = graph.holding(tuple(with_captures(graph.ops)))
        versions = Versions(graph.ops)
        self.written = [
            name
            for name in versions.final
            if versions.is_written(name) and (name in read_later or not is_temporary(name))
        ]
        self._is_python = [op.type for op in graph.ops] == ["Python"]
        # What a net updates, and all that an init net makes, is stored for updates in place.
        persistent = {n for n in self.written if n in versions.external or not versions.external}
        if self._is_python:
            persistent.clear()
        if keep is None:
            keep = [name for name in self.written if name not in persistent]
        with as_runtime_error():
            self.plan = Plan(graph, keep, persistent, versions=versions)
        # A program's own function may wait for another thread, so it must not hold the lock.
        acts = not self._is_python and any(map(has_effects, graph.ops))
        self._takes_turns = bool(persistent) or acts
        self._moments = persistent.intersection(_moments(graph.ops))

    def compute(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """Run once and give the kept blobs. Only updates reach the workspace."""
        workspace = self._workspace
        with workspace.lock:
            store, values = workspace.store, workspace.values
            needed = [name for name in self.plan.inputs if name not in feeds]
            missing = [name for name in needed if store.cells.get(name, EMPTY) is EMPTY]
            workspace.refuse_missing(self.name, missing)
            if store.torn:
                store.torn = False
                warn(
                    "An earlier run stopped amid its updates: only some parameters took that step."
                )
            if self._takes_turns:
                for name in self._moments.intersection(needed):
                    if np.asarray(values[name]).dtype.kind == "i":  # From ConstantFill(value=0).
                        values[name] = values[name].astype(np.float32)
                return self._execute(store, feeds)
            feeds = feeds | {name: values[name] for name in needed}
        return self._execute(Store(), feeds)

    def _execute(self, store: Store, feeds: dict[str, Any]) -> dict[str, Any]:
        environment = Environment(
            (_random.getrandbits(64),),
            allow_files=True,
            blobs=self._workspace.values,
            workspace=self._workspace,
            root_folder=self._workspace.root_folder,
        )
        try:
            return self.plan.run(store, feeds, environment)
        except OutOfScopeError:
            raise
        except ParamregError as error:
            cause = error.__cause__
            if self._is_python and cause and not isinstance(cause, ParamregError):
                raise cause from None
            raise Caffe2RuntimeError(str(error)) from cause

    def run(self) -> None:
        """Run once, leaving every kept blob in the workspace."""
        workspace = self._workspace
        with workspace.lock if self._takes_turns else nullcontext():
            results = self.compute({})
            with workspace.lock:
                for name, value in results.items():
                    workspace.store.cells[name] = EMPTY if value is UNWRITTEN else Cell(value)


def _moments(ops: Iterable[Op]) -> Iterator[str]:
    """The blobs in which optimizers accumulate. Caffe2 makes floats of them if they are not."""
    for op in ops:
        slots = lookup(op.type).signature()[0]
        yield from (name for name, slot in zip(op.inputs, slots) if slot.label.startswith("moment"))


class CreatedNet:
    """A net compiled for one workspace. Later edits to the net do not reach it.

    A Python operator may read and write any blob, and a Load with `load_all` may write any. So
    each of them is a stage of its own, and the workspace is up to date between stages.
    """

    def __init__(self, workspace: "Workspace", graph: Graph) -> None:
        cuts = {0, len(graph.ops)}
        for place, op in enumerate(graph.ops):
            if op.type == "Python" or op.args.get("load_all"):
                cuts |= {place, place + 1}
        # The temporaries of a single operator are for the operators that the program runs next.
        read_later = set(graph.ops[0].outputs if len(graph.ops) == 1 else ())
        self.stages: list[Stage] = []
        for stop, start in itertools.pairwise(sorted(cuts, reverse=True)):
            part = replace(graph, ops=graph.ops[start:stop])
            self.stages.insert(0, Stage(workspace, part, read_later=read_later))
            read_later.update(self.stages[0].plan.inputs)
        # Stages hand blobs on through the workspace, where two runs would mix theirs.
        self._lock = threading.RLock() if len(self.stages) > 1 else nullcontext()

    def run(self) -> None:
        """Run once, leaving every blob that the program named in the workspace."""
        with self._lock:
            for stage in self.stages:
                stage.run()


class Blob:
    """A handle on one blob of a workspace."""

    def __init__(self, workspace: "Workspace", name: str) -> None:
        self.fetch = functools.partial(workspace.fetch_blob, name)
        self.feed = functools.partial(workspace.feed_blob, name)


class Workspace:
    """Blobs by name, and the nets created on them."""

    def __init__(self, root_folder: str = ".") -> None:
        #: Held by a run that updates blobs, and by every access, so threads see whole steps.
        self.lock = threading.RLock()
        self.reset(root_folder)

    def reset(self, root_folder: str) -> None:
        """Drop every blob and net."""
        with self.lock:
            self.root_folder = root_folder
            self.store = Store()
            self.values = Values(self.store)
            self.nets: dict[str, CreatedNet] = {}

    @property
    def blobs(self) -> dict[str, Blob]:
        """A handle on each blob."""
        return {name: Blob(self, name) for name in list(self.store.cells)}

    def has_blob(self, name: object) -> bool:
        """Whether the blob exists, with or without a value."""
        return blob_name(name) in self.store.cells

    def create_blob(self, name: object) -> Blob:
        """Make the blob exist."""
        self.store.cells.setdefault(blob_name(name), EMPTY)
        return Blob(self, blob_name(name))

    def remove_blob(self, blob: object) -> bool:
        """Drop the blob; tell whether it existed."""
        with self.lock:
            return self.store.cells.pop(blob_name(blob), None) is not None

    def feed_blob(self, name: object, arr: Any, device_option: Any = None) -> bool:
        """Copy an array, a string or a `TensorProto` into the blob."""
        note_device(device_option)
        key = blob_name(name)
        cell = Cell(stored(key, arr), owned=True)
        with self.lock:
            self.store.cells[key] = cell
        return True

    def fetch_blob(self, name: object) -> Any:
        """A copy of the blob. As in Caffe2, one without a value gives a sentence in bytes."""
        key, cells = blob_name(name), self.store.cells
        with self.lock:
            if key not in cells:
                raise Caffe2RuntimeError(
                    f"Can't find blob: {key!r}.{did_you_mean(key, list(cells))}"
                )
            if cells[key] is EMPTY:
                return f"{key}, a blob without a value (uninitialized).".encode()
            return fetched(cells[key].read())

    def refuse_missing(self, net: str, names: list[str]) -> None:
        """Raise if there are any `names`: blobs that a net reads and this workspace lacks."""
        if names:
            hint = did_you_mean(names[0], self.values) if len(names) == 1 else ""
            raise Caffe2RuntimeError(
                f"The net {net!r} reads {listing(names)}, for which the workspace has no "
                f"value. Run the init net and feed the inputs first.{hint}"
            )

    def create_net(self, net: Any, overwrite: bool = False) -> CreatedNet:
        """Compile a net under its name. Its inputs must exist, and its outputs then do."""
        graph, cells = core.as_graph(net), self.store.cells
        if not graph.name:
            raise Caffe2RuntimeError("A net needs a name to be created.")
        if graph.name in self.nets and not overwrite:
            raise Caffe2RuntimeError(
                f"The net {graph.name!r} already exists; pass overwrite=True to replace it."
            )
        graph = self._open_readers(graph)
        created = CreatedNet(self, graph)
        written: set[str] = set()
        for stage in created.stages:
            outer = [name for name in stage.plan.inputs if name not in written]
            self.refuse_missing(graph.name, [name for name in outer if name not in cells])
            written.update(stage.written)
        with as_runtime_error():
            for op in {(op.type, id(op.args)): op for op in graph.ops}.values():
                bind(op)
        for name in written:
            cells.setdefault(name, EMPTY)
        self.nets[graph.name] = created
        return created

    def _open_readers(self, graph: Graph) -> Graph:
        """Open now the databases that a net both opens and reads, or each run would start over."""
        read = {op.inputs for op in graph.ops if op.type == "TensorProtosDBInput"}
        opening = [op for op in graph.ops if op.type == "CreateDB" and op.outputs in read]
        if not opening:
            return graph
        self.run(Graph(graph.name, tuple(opening)))
        return replace(graph, ops=tuple(op for op in graph.ops if op not in opening))

    def run(self, obj: Any) -> None:
        """Run a net, an `OperatorDef`, a plan or a step once."""
        if isinstance(obj, core.Plan | core.ExecutionStep | caffe2_pb2.PlanDef):
            plan, created = as_plan_def(obj), {}
            nets = {net.name: net for net in plan.network}
            for name in schedule(plan):
                if name not in created:
                    created[name] = self.create_net(nets[name], overwrite=True)
                created[name].run()
            return
        if isinstance(obj, caffe2_pb2.OperatorDef):
            obj = Graph(obj.type, (op_from_proto(obj),))
        CreatedNet(self, core.as_graph(obj)).run()
