import io
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from paramreg.checkpoints import files, minidb, records
from paramreg.errors import FormatError
from paramreg.proto.schema import message_class

BlobProto = message_class("caffe2.BlobProto")
DATA = Path(__file__).parents[1] / "data"


def read_tensors(path):
    return {name: x for name, x in minidb.Blobs(path).items() if isinstance(x, np.ndarray)}


def every_dtype():
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(3, 5)).astype(name) for name in ("f2", "f4", "f8")}
    for name in ("i1", "i2", "i4", "i8", "u1", "u2"):
        low, high = np.iinfo(name).min, np.iinfo(name).max
        drawn = rng.integers(low, high, 40) >> rng.integers(0, 8 * int(name[1]), 40)
        arrays[name] = np.array([low, high, 0, 127, *drawn], name)
    return arrays | {
        "bool": rng.random(9) < 0.5,
        "text": np.array([[b"a\0", b""], [b"\xff", b"long"]], object),
        "scalar": np.array(2.5, "f"),
        "empty": np.zeros((0, 3), "i"),
        "a/b:é": arrays["f4"].T,
    }


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(got[name], value, name, strict=True)


def file_of(path, *tensors):
    """A minidb without our mark, with a record of the blob 'w' for each dict of fields."""
    with open(path, "wb") as file:
        for number, fields in enumerate(tensors):
            blob = BlobProto(name="w", type="Tensor", tensor=fields)
            records.write_record(file, b"w#%%%d" % number, blob.SerializeToString())
    return path


def chunk(begin, end, **more):
    segment = {"begin": begin, "end": end}
    return {"dims": [6], "segment": segment, "float_data": range(begin, end), **more}


@pytest.mark.parametrize("chunk_size", [4, 10**6])
def test_caffe2_loads_what_we_write(tmp_path, caffe2, chunk_size):
    def load(path, outputs):
        from caffe2.python import core, workspace

        workspace.ResetWorkspace()
        args = {"db": path, "db_type": "minidb", "absolute_path": 1, "load_all": not outputs}
        workspace.RunOperatorOnce(core.CreateOperator("Load", [], outputs, **args))
        return {name: workspace.FetchBlob(name) for name in workspace.Blobs()}

    path, arrays = str(tmp_path / "db"), every_dtype()
    brain = np.array([1.5, -3e30, 0], ml_dtypes.bfloat16)
    minidb.write_tensors(path, [*arrays.items(), ("brain", brain)], chunk_size)
    arrays["brain"] = brain.astype("f")
    assert_same(read_tensors(path), arrays)
    assert_same(caffe2(load, path, []), arrays)
    assert_same(caffe2(load, path, list(arrays)), arrays)


def test_we_read_what_caffe2_saves(tmp_path, caffe2):
    def save(path, arrays):
        from caffe2.python import core, workspace

        workspace.ResetWorkspace()
        for name, value in arrays.items():
            workspace.FeedBlob(name, value)
        workspace.FeedBlob("string", b"no tensor")
        workspace.RunOperatorOnce(core.CreateOperator("CreateMutex", [], "mutex"))
        args = {"db": path, "db_type": "minidb", "absolute_path": 1, "chunk_size": 4}
        workspace.RunOperatorOnce(core.CreateOperator("Save", workspace.Blobs(), [], **args))

    caffe2(save, str(tmp_path / "db"), every_dtype())
    assert minidb.is_minidb(files.mapped(tmp_path / "db"))
    assert_same(read_tensors(tmp_path / "db"), every_dtype())


def test_a_file_from_the_first_version_opens():
    expected = {"w": np.arange(6, dtype="f").reshape(2, 3), "step": np.array([-7], "i8")}
    assert_same(read_tensors(DATA / "checkpoint.minidb"), expected)


def test_chunks_in_any_order_and_a_final_newline(tmp_path):
    path = file_of(tmp_path / "db", chunk(4, 6), chunk(0, 1), chunk(1, 4))
    path.write_bytes(path.read_bytes() + b"\n")
    assert read_tensors(path)["w"].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("code", "dtype"), [(3, "u1"), (6, "u1"), (12, "f2"), (9, "i2")])
def test_values_as_bytes(tmp_path, code, dtype):
    values = np.array([1, 200], dtype)
    path = file_of(tmp_path / "db", {"dims": [2], "data_type": code, "byte_data": values.tobytes()})
    assert_same(read_tensors(path), {"w": values})


def test_values_that_are_not_packed(tmp_path):
    tensor = b"\x08\x02" + b"".join(b"\x1d" + struct.pack("<f", value) for value in (1, 2))
    with open(tmp_path / "db", "wb") as file:
        records.write_record(file, b"w", b"\x1a" + bytes([len(tensor)]) + tensor)
    assert read_tensors(tmp_path / "db")["w"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([chunk(0, 2), chunk(4, 6)], "2 to 4 is missing"),
        ([chunk(0, 4)], "4 to 6 is missing"),
        ([chunk(0, 4), chunk(2, 6)], "stored twice"),
        ([chunk(0, 3), chunk(0, 3)], "stored twice"),
        ([chunk(0, 3), chunk(3, 6, dims=[2, 3])], "disagree"),
        ([chunk(0, 7)], "outside"),
        ([chunk(0, 2, dims=[2**20, 2**20])], "is missing"),
        ([{"dims": [2**40], "float_data": [1]}], "1 values"),
        ([{"dims": [-1]}], "negative"),
        ([{"dims": [2**40, 2**40]}], "overflows"),
        ([{"dims": [0, 2**62]}], "larger than any array"),
        ([{"dims": [1], "data_type": 14}], "data type 14"),
        ([{"dims": [1], "data_format": 2}], "data format 2"),
    ],
)
def test_bad_tensors_are_named(tmp_path, tensors, cause):
    with pytest.raises(FormatError, match=f"bad.db: The blob 'w': .*{cause}"):
        read_tensors(file_of(tmp_path / "bad.db", *tensors))


def test_every_cut_is_refused(tmp_path):
    path = tmp_path / "db"
    minidb.write_tensors(path, [("first", np.ones(3)), ("7 chars", np.ones(5, "i"))], 3)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(FormatError, match=r"cut short|empty"):
            read_tensors(path)


def test_a_newer_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(minidb, "VERSION", 2)
        minidb.write_tensors(tmp_path / "db", [("w", np.ones(1))])
    with pytest.raises(FormatError, match="version 2"):
        read_tensors(tmp_path / "db")


def test_damage_gives_only_format_errors(tmp_path):
    path, rng, refused = tmp_path / "db", np.random.default_rng(0), 0
    minidb.write_tensors(path, every_dtype().items(), 30)
    whole = np.fromfile(path, "u1")
    for _ in range(600):
        damaged = whole.copy()
        damaged[rng.integers(whole.size, size=2)] = rng.integers(256, size=2)
        damaged.tofile(path)
        try:
            read_tensors(path)
        except FormatError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    "items",
    [
        [],
        [("w", np.ones(1)), ("w", np.ones(1))],
        [("a#%0", np.ones(1))],
        [("w", np.ones(1)), ("wide", np.ones(1, "u4"))],
        [("w", np.array([None]))],
    ],
)
def test_a_refused_write_keeps_the_old_file(tmp_path, items):
    (tmp_path / "db").write_bytes(b"old")
    with pytest.raises(FormatError, match="Cannot write"):
        minidb.write_tensors(tmp_path / "db", items)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_other_formats_are_told_apart():
    archive = io.BytesIO()
    np.savez(archive, w=np.ones(1))
    net = message_class("caffe2.NetDef")(name="", op=[{"type": "Relu"}]).SerializeToString()
    safetensors = struct.pack("<Q", 2) + b"{}"
    for data in (archive.getvalue(), net, safetensors, b'name: "a text net"'):
        assert not minidb.is_minidb(data)
