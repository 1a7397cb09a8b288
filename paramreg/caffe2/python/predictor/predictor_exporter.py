"""Saving a net with its parameters as one predictor file, and loading it back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from paramreg.caffe2.errors import require
from paramreg.caffe2.proto import metanet_pb2
from paramreg.caffe2.python import core, scope, workspace
from paramreg.caffe2.python.predictor import predictor_py_utils as utils
from paramreg.checkpoints import files, minidb
from paramreg.errors import listing
from paramreg.formats.nets.predictor import KEYS, read_table
from paramreg.graph import Graph, Op
from paramreg.proto.convert import graph_to_proto


class _Fields(NamedTuple):
    predict_net: Any
    parameters: list[str]
    inputs: list[str]
    outputs: list[str]
    shapes: dict[str, Sequence[int]]
    name: str
    extra_init_net: Any
    global_init_net: Any
    net_type: str | None
    num_workers: int | None
    trainer_prefix: str | None


def _key(constant: str) -> Any:
    """A method that gives the model's key for one part of the file."""
    return lambda self: utils.get_comp_name(constant, self.name)


def _plan_key(constant: str) -> Any:
    return lambda self: "_".join(filter(None, (self.trainer_prefix, constant, self.name)))


class PredictorExportMeta(_Fields):
    """What to export: a net, and which of its blobs are parameters, inputs and outputs."""

    def __new__(
        cls,
        predict_net: Any,
        parameters: Iterable[object],
        inputs: Iterable[object],
        outputs: Iterable[object],
        shapes: Mapping[Any, Sequence[int]] | None = None,
        name: str = "",
        extra_init_net: Any = None,
        global_init_net: Any = None,
        net_type: str | None = None,
        num_workers: int | None = None,
        trainer_prefix: str | None = None,
    ) -> "PredictorExportMeta":
        stored = list(dict.fromkeys(map(str, parameters)))
        fed, fetched = list(map(str, inputs)), list(map(str, outputs))
        for kind, names in (("input", fed), ("output", fetched)):
            twice = [name for name, count in Counter(names).items() if count > 1]
            require(not twice, f"The {kind} {listing(twice)} is listed twice.")
            both = [name for name in names if name in stored]
            require(not both, f"{listing(both)} cannot be both a parameter and an {kind}.")
        return super().__new__(
            cls,
            predict_net.Proto() if isinstance(predict_net, core.Net) else predict_net,
            stored,
            fed,
            fetched,
            {str(blob): shape for blob, shape in (shapes or {}).items()},
            name,
            extra_init_net,
            global_init_net,
            net_type,
            num_workers,
            trainer_prefix,
        )

    inputs_name = _key(KEYS.INPUTS_BLOB_TYPE)
    outputs_name = _key(KEYS.OUTPUTS_BLOB_TYPE)
    parameters_name = _key(KEYS.PARAMETERS_BLOB_TYPE)
    global_init_name = _key(KEYS.GLOBAL_INIT_NET_TYPE)
    predict_init_name = _key(KEYS.PREDICT_INIT_NET_TYPE)
    predict_net_name = _key(KEYS.PREDICT_NET_TYPE)
    train_init_plan_name = _plan_key(KEYS.TRAIN_INIT_PLAN_TYPE)
    train_plan_name = _plan_key(KEYS.TRAIN_PLAN_TYPE)


def get_predictor_exporter_helper(submodelNetName: str) -> PredictorExportMeta:
    """An empty description, whose methods give the keys of the model with this name."""
    return PredictorExportMeta(core.Net(submodelNetName), [], [], [], name=submodelNetName)


def get_meta_net_def(
    predictor_export_meta: PredictorExportMeta, ws: Any = None, db_type: str | None = None
) -> Any:
    """The `MetaNetDef` of a predictor. `ws` tells the shapes of its inputs and outputs."""
    meta, table = predictor_export_meta, metanet_pb2.MetaNetDef()
    predict_init = utils.create_predict_init_net(ws or workspace, meta)
    utils.AddNet(table, meta.predict_init_name(), predict_init)
    utils.AddNet(table, meta.global_init_name(), _global_init_net(meta))
    utils.AddNet(table, meta.predict_net_name(), utils.create_predict_net(meta))
    utils.AddBlobs(table, meta.parameters_name(), meta.parameters)
    utils.AddBlobs(table, meta.inputs_name(), meta.inputs)
    utils.AddBlobs(table, meta.outputs_name(), meta.outputs)
    return table


def _global_init_net(meta: PredictorExportMeta) -> Any:
    reader, names = (KEYS.PREDICTOR_DBREADER,), tuple(meta.parameters)
    extra = () if meta.global_init_net is None else core.as_graph(meta.global_init_net).ops
    net = graph_to_proto(Graph("global-init", (Op("Load", reader, names), *extra), reader, names))
    utils.AddModelIdArg(meta, net)
    return net


def set_model_info(meta_net_def: Any, project_str: str, model_class_str: str, version: str) -> None:
    """Record which project and model a predictor belongs to."""
    info = meta_net_def.modelInfo
    info.project, info.modelClass, info.version = project_str, model_class_str, version


def _run(op: Op) -> None:
    """Run an operator on full names, whatever scope the caller is in."""
    workspace.RunNetOnce(graph_to_proto(Graph(op.type, (op,))))


def save_to_db(
    db_type: str,
    db_destination: files.PathLike,
    predictor_export_meta: PredictorExportMeta,
    use_ideep: bool = False,
    **kwargs: Any,
) -> None:
    """Write a predictor file with the parameters' present values. `kwargs` go to Save."""
    table = get_meta_net_def(predictor_export_meta)
    workspace.FeedBlob(core.BlobReference(KEYS.META_NET_DEF), table.SerializeToString())
    args = {"db": str(db_destination), "db_type": db_type, "absolute_path": 1, **kwargs}
    _run(Op("Save", (KEYS.META_NET_DEF, *predictor_export_meta.parameters), (), args))


def load_from_db(filename: files.PathLike, db_type: str, device_option: Any = None) -> Any:
    """The `MetaNetDef` of a predictor file. Its global init net then loads the parameters."""
    _run(Op("CreateDB", (), (KEYS.PREDICTOR_DBREADER,), {"db": str(filename), "db_type": db_type}))
    with files.reading(filename):
        table = read_table(minidb.Blobs(filename))
    workspace.FeedBlob(core.BlobReference(KEYS.META_NET_DEF), table.SerializeToString())
    device_option = device_option or scope.CurrentDeviceScope()
    if device_option is not None:
        for entry in table.nets:
            for op in entry.value.op:
                op.device_option.MergeFrom(device_option)
    return table


def prepare_prediction_net(
    filename: files.PathLike, db_type: str, device_option: Any = None
) -> core.Net:
    """Load a predictor's parameters into the workspace, and create its net."""
    table = load_from_db(filename, db_type, device_option)
    keys = (KEYS.GLOBAL_INIT_NET_TYPE, KEYS.PREDICT_INIT_NET_TYPE, KEYS.PREDICT_NET_TYPE)
    nets = utils.to_first_match_dict(table.nets)
    missing = [key for key in keys if key not in nets]
    require(not missing, f"{filename} has no net {listing(missing)}, only {listing(nets)}.")
    workspace.RunNetOnce(nets[KEYS.GLOBAL_INIT_NET_TYPE])
    workspace.RunNetOnce(nets[KEYS.PREDICT_INIT_NET_TYPE])
    net = core.Net(nets[KEYS.PREDICT_NET_TYPE])
    workspace.CreateNet(net)
    return net
