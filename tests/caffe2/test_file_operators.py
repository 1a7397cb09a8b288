import lmdb
import numpy as np
import pytest
from google.protobuf import text_format

from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core, utils, workspace
from paramreg.checkpoints import minidb
from paramreg.errors import ParamregError, ParamregWarning
from paramreg.graph import Graph, Op
from paramreg.ops.context import Environment
from paramreg.runtime.cells import Store
from paramreg.runtime.plan import Plan

DB = {"db": "saved", "db_type": "minidb"}


@pytest.fixture(autouse=True)
def root(tmp_path):
    workspace.ResetWorkspace(str(tmp_path))
    yield
    workspace.ResetWorkspace(".")


def run(kind, inputs, outputs, **args):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **args))


def saved(**arrays):
    workspace.blobs.update(arrays)
    run("Save", list(arrays), [], **DB)
    workspace.ResetWorkspace()


def write_examples(path, examples):
    db = core.C.create_db("minidb", str(path), core.C.Mode.write)
    transaction = db.new_transaction()
    for number, fields in enumerate(examples):
        protos = [utils.NumpyArrayToCaffe2Tensor(np.asarray(field)) for field in fields]
        transaction.put(f"{number:04}", caffe2_pb2.TensorProtos(protos=protos).SerializeToString())
    return str(path)


def as_lmdb(path):
    cursor = core.C.create_db("minidb", path, core.C.Mode.read).new_cursor()
    with lmdb.open(f"{path}-lmdb") as database, database.begin(write=True) as transaction:
        while cursor.valid():
            transaction.put(cursor.key(), cursor.value())
            cursor.next()
    return f"{path}-lmdb"


def test_every_kind_of_blob_crosses_to_caffe2_and_back(tmp_path, caffe2):
    def double(root):
        from caffe2.python import core, workspace

        workspace.ResetWorkspace(root)
        net = core.Net("net")
        net.Load([], [], db="saved", db_type="minidb", load_all=1)
        workspace.RunNetOnce(net)
        workspace.FeedBlob("w", 2 * workspace.FetchBlob("w"))
        save = core.CreateOperator("Save", workspace.Blobs(), [], db="back", db_type="minidb")
        workspace.RunOperatorOnce(save)
        workspace.ResetWorkspace(".")

    run("CreateMutex", [], "mutex")
    run("CreateDB", [], "reader", db=write_examples(tmp_path / "d", [[7]]), db_type="minidb")
    workspace.blobs.update(w=np.ones(2), text=b"abc")
    run("Save", workspace.Blobs(), [], **DB)
    caffe2(double, str(tmp_path))
    workspace.ResetWorkspace()
    run("Load", [], [], db="back", db_type="minidb", load_all=1)
    run("TensorProtosDBInput", "reader", "example")
    assert workspace.Blobs() == ["example", "mutex", "reader", "text", "w"]
    assert [workspace.blobs["text"], *workspace.blobs["w"]] == [b"abc", 2, 2]
    assert workspace.blobs["example"] == 7


def test_names_on_the_way_out_and_in(tmp_path):
    workspace.blobs.update({"gpu_0/a": np.ones(1), "b": np.zeros(1)})
    run("Save", ["gpu_0/a", "b"], [], strip_prefix="0/", **DB)
    run("Save", ["b"], [], blob_name_overrides=["x/c"], db="more", db_type="minidb")
    assert list(minidb.Blobs(tmp_path / "saved")) == ["a", "b"]
    workspace.ResetWorkspace()
    both = {"dbs": ["saved", "more"], "db_type": "minidb"}
    run("Load", [], [], load_all=1, strip_prefix="x/", add_prefix="p/", **both)
    run("Load", [], ["renamed"], source_blob_names=["a"], keep_device=1, **DB)
    assert workspace.Blobs() == ["p/a", "p/b", "p/c", "renamed"]
    assert workspace.blobs["renamed"] == 1
    with pytest.raises(RuntimeError, match="'a' more than once"):
        run("Load", [], ["a"], dbs=["saved", "saved"], db_type="minidb")


def test_a_refused_load_changes_nothing():
    saved(a=np.ones(2), b=np.ones(3))
    workspace.blobs.update(a=np.zeros(2), b=np.zeros(4), c=np.zeros(1))
    with pytest.raises(RuntimeError, match="found no 'c'"):
        run("Load", [], ["a", "c"], **DB)
    with pytest.raises(RuntimeError, match=r"'b' is float64 \(4,\) in the workspace"):
        run("Load", [], ["a", "b"], **DB)
    assert not workspace.blobs["a"].any()
    run("Load", [], ["a", "c"], allow_incomplete=1, **DB)
    assert (workspace.blobs["a"].tolist(), workspace.blobs["c"].tolist()) == ([1, 1], [0])
    with pytest.warns(ParamregWarning, match="'b' is"):
        run("Load", [], [], load_all=1, **DB)


def test_later_operators_see_what_load_all_loaded():
    saved(a=np.ones(2, "f"))
    net = core.Net("net")
    net.ConstantFill([], "a", shape=[2], value=0.0)
    net.Load([], [], load_all=1, **DB)
    net.Scale("a", "b", scale=3.0)
    workspace.RunNetOnce(net)
    assert workspace.blobs["b"].tolist() == [3, 3]


def test_checkpoints_hold_the_values_of_their_step(tmp_path):
    workspace.blobs.update(iter=np.zeros(1, "i8"), w=np.ones(1, "f"))
    net = core.Net("net")
    net.Iter("iter", "iter")
    net.Scale("w", "w", scale=2.0)
    net.Checkpoint(["iter", "w"], [], db="step_%05d", db_type="minidb", every=2)
    workspace.CreateNet(net)
    workspace.RunNet(net, 5)
    found = {path.name: minidb.Blobs(path)["w"].item() for path in tmp_path.iterdir()}
    assert found == {"step_00002": 4, "step_00004": 16}
    run("DBExists", [], "exists", db_name="step_00002", db_type="minidb")
    assert workspace.blobs["exists"]


@pytest.mark.parametrize("shard", [{}, {"num_shards": 2, "shard_id": 1}])
@pytest.mark.parametrize("batch_size", [0, 2])
@pytest.mark.parametrize("db_type", ["minidb", "lmdb"])
def test_batches_match_caffe2(tmp_path, caffe2, shard, batch_size, db_type):
    """The peer is built without LMDB, so it reads the same records from a minidb."""

    def batches(path, shard, batch_size, prefix="", db_type="minidb"):
        import importlib

        core = importlib.import_module(prefix + "caffe2.python.core")
        workspace = importlib.import_module(prefix + "caffe2.python.workspace")
        workspace.ResetWorkspace()
        create = core.CreateOperator("CreateDB", [], "reader", db=path, db_type=db_type, **shard)
        workspace.RunOperatorOnce(create)
        net = core.Net("net")
        net.TensorProtosDBInput("reader", ["x", "label"], batch_size=batch_size)
        workspace.CreateNet(net)
        return [workspace.RunNet(net) and workspace.FetchBlobs(["x", "label"]) for _ in range(6)]

    path = write_examples(tmp_path / "d", [(np.full((2, 3), i, "f"), -i) for i in range(5)])
    expected = caffe2(batches, path, shard, batch_size)
    path = as_lmdb(path) if db_type == "lmdb" else path
    for ours, theirs in zip(batches(path, shard, batch_size, "paramreg.", db_type), expected):
        for got, wanted in zip(ours, theirs):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_an_lmdb_serves_several_readers_and_the_program(tmp_path):
    path = as_lmdb(write_examples(tmp_path / "d", [[7], [8]]))
    for reader in ("first", "second"):
        run("CreateDB", [], reader, db=path, db_type="lmdb")
    with lmdb.open(path) as database:
        assert database.stat()["entries"] == 2
    run("Save", "second", [], **DB)
    run("Load", [], "second", **DB)
    for reader in ("first", "second"):
        run("TensorProtosDBInput", reader, "x", batch_size=3)
        assert workspace.FetchBlob("x").tolist() == [7, 8, 7]


@pytest.mark.parametrize(("name", "message"), [("absent", "No such file"), ("d", "as an LMDB")])
def test_what_is_no_lmdb_is_refused(tmp_path, name, message):
    write_examples(tmp_path / "d", [[7]])
    with pytest.raises(RuntimeError, match=message):
        run("CreateDB", [], "reader", db=str(tmp_path / name), db_type="lmdb")
    assert [path.name for path in tmp_path.iterdir()] == ["d"]


def test_an_odd_example_is_named(tmp_path):
    path = write_examples(tmp_path / "d", [[np.ones(2)], [np.ones(1)]])
    run("CreateDB", [], "reader", db=path, db_type="minidb")
    with pytest.raises(RuntimeError, match="record '0001': it holds float64"):
        run("TensorProtosDBInput", "reader", "x", batch_size=2)
    with pytest.raises(RuntimeError, match="record '0000': it holds 1 tensors, not 2"):
        run("TensorProtosDBInput", "reader", ["x", "y"])


def test_modes_and_cursors(tmp_path):
    def keys():
        cursor, found = core.C.create_db("minidb", path, core.C.Mode.read).new_cursor(), []
        while cursor.valid():
            found.append(cursor.key() + cursor.value())
            cursor.next()
        return found

    path = str(tmp_path / "d")
    for key in "ab":
        core.C.create_db("minidb", path, core.C.Mode.write).new_transaction().put(key, b"!")
    assert keys() == [b"a!", b"b!"]
    workspace.C.create_db("minidb", path, workspace.C.Mode.new)
    assert keys() == []


def test_other_databases_are_out_of_scope():
    with pytest.raises(ParamregError, match="'lmdb' is out of scope"):
        run("Load", [], "w", db="d", db_type="lmdb")
    with pytest.raises(ParamregError, match="'leveldb' is out of scope"):
        run("CreateDB", [], "reader", db="d")
    with pytest.raises(ParamregError, match="'leveldb' is out of scope"):
        core.C.create_db("leveldb", "d", core.C.Mode.write)


def test_logs_match_caffe2(tmp_path, caffe2):
    def log(root, prefix=""):
        import importlib

        core = importlib.import_module(prefix + "caffe2.python.core")
        workspace = importlib.import_module(prefix + "caffe2.python.workspace")
        workspace.ResetWorkspace(root)
        workspace.FeedBlob("x", np.array([[1.5, 2e-7], [3, 1 / 3]], "f"))
        workspace.FeedBlob("n", np.array([12345678, 2]))
        net = core.Net("net")
        net.Scale("x", "x", scale=2.0)
        net.Print("x", [], to_file=1, every_n=2, limit=3)
        net.Print("n", [], to_file=1)
        net.Summarize("x", "statistics", to_file=1)
        workspace.CreateNet(net)
        workspace.RunNet(net, 3)
        statistics = workspace.FetchBlob("statistics")
        workspace.ResetWorkspace(".")
        return statistics

    expected = caffe2(log, str(tmp_path / "theirs"))
    np.testing.assert_allclose(log(str(tmp_path / "ours"), "paramreg."), expected, 1e-6)
    for name in ("x.log", "n.log", "x.summary"):
        assert (tmp_path / "ours" / name).read_text() == (tmp_path / "theirs" / name).read_text()


def test_a_blob_name_is_no_path(tmp_path, capsys):
    workspace.blobs["../up"] = np.ones(1, "f")
    run("Print", "../up", [], to_file=1)
    assert [path.name for path in tmp_path.iterdir()] == ["..%2Fup.log"]
    run("Print", "../up", [])
    assert capsys.readouterr().err == "Tensor ../up of type float. Dims: (1,): 1\n"


@pytest.mark.parametrize(
    "op",
    [
        Op("Save", ("x",), (), DB),
        Op("Checkpoint", ("i",), (), DB),
        Op("Load", (), ("y",), DB),
        Op("CreateDB", (), ("y",), DB),
        Op("DBExists", (), ("y",), {"db_name": "saved", "db_type": "minidb"}),
        Op("Print", ("x",), (), {"to_file": 1}),
        Op("Summarize", ("x",), (), {"to_file": 1}),
    ],
    ids=lambda op: op.type,
)
def test_files_need_permission_outside_caffe2_programs(tmp_path, op):
    plan, feeds = Plan(Graph("net", (op,)), op.outputs, ()), {"x": np.ones(1), "i": np.array([0])}
    with pytest.raises(ParamregError, match="allow_files"):
        plan.run(Store(), feeds, Environment(root_folder=str(tmp_path)))
    assert list(tmp_path.iterdir()) == []


def test_the_tutorials_lenet_trains_on_digits(tmp_path, shared):
    from scipy.ndimage import zoom
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (zoom(digits.images, (1, 3.5, 3.5), order=1) * 255 / 16).astype("u1")[:, None]
    path = write_examples(tmp_path / "digits", zip(images, digits.target.astype("i")))
    init, train = (
        text_format.Parse(
            (shared / f"models/lenet-tutorial/{name}.pbtxt").read_text(),
            caffe2_pb2.NetDef(),
            allow_unknown_field=True,
        )
        for name in ("train_init_net", "train_net")
    )
    init.device_option.random_seed = 1
    for arg in init.op[0].arg:
        arg.s = {"db": as_lmdb(path), "db_type": "lmdb"}[arg.name].encode()
    workspace.RunNetOnce(init)
    workspace.CreateNet(train)
    workspace.RunNet(train.name, 60)
    lines = (tmp_path / "accuracy.log").read_text().splitlines()
    accuracy = [float(line.split()[-1]) for line in lines]
    assert len(accuracy) == 60
    assert accuracy[0] < 0.3 < 0.8 < np.mean(accuracy[-8:])
