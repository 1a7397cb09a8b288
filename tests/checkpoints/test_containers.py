"""Ordinary files open, convert and save, whatever else they hold and wherever they lie."""

import bz2
import errno
import gzip
import io
import itertools
import json
import lzma
import os
import pickle
import struct
import sys
import tarfile
import zipfile

import ml_dtypes
import numpy as np
import pytest

import paramreg as pr
from paramreg.checkpoints import safetensors_file, storage, writer
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import ParamregWarning

CONTAINERS = ("safetensors", "npz", "minidb", "torch")


def workspace(*names):
    model = pr.ModelHelper("m")
    for name in names:
        model.create_param(name, (2,))
    return pr.Workspace(model)


def converted(source, target, container):
    file = Checkpoint(source)
    writer.write(target, container, file, file.tensors, file.table)
    return Checkpoint(target)


def raw_safetensors(path, dtype, size):
    header = {
        "b": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
        "other": {"dtype": dtype, "shape": [4], "data_offsets": [8, 8 + size]},
    }
    text = json.dumps(header).encode()
    path.write_bytes(
        struct.pack("<Q", len(text)) + text + struct.pack("<2f", 1, 2) + b"\x11" * size
    )


@pytest.mark.parametrize(
    ("dtype", "size"), [("F8_E8M0", 4), ("F8_E4M3FNUZ", 4), ("F4", 2), ("F6_E2M3", 3), ("NEW", 9)]
)
def test_a_rare_dtype_hides_nothing_and_is_copied(tmp_path, dtype, size):
    raw_safetensors(tmp_path / "a", dtype, size)
    ws = workspace("b")
    assert pr.load_checkpoint(tmp_path / "a", ws, strict=False).unused == ["other"]
    assert ws["b"].tolist() == [1, 2]
    assert pr.check_checkpoint(tmp_path / "a") == []
    converted(tmp_path / "a", tmp_path / "b", "safetensors")
    data = (tmp_path / "b").read_bytes()
    assert f'"dtype":"{dtype}","shape":[4]'.encode() in data and data.endswith(b"\x11" * size)


def test_a_packed_tensor_fails_when_it_is_needed(tmp_path):
    raw_safetensors(tmp_path / "a", "F4", 2)
    with pytest.raises(pr.FormatError, match="'other' has the dtype F4"):
        pr.load_checkpoint(tmp_path / "a", workspace("b", "other"))
    with pytest.raises(pr.FormatError, match="npz cannot hold 'other'"):
        converted(tmp_path / "a", tmp_path / "b", "npz")
    (tmp_path / "cut").write_bytes((tmp_path / "a").read_bytes()[:-1])
    with pytest.raises(pr.FormatError, match="not a whole"):
        Checkpoint(tmp_path / "cut")


def test_an_npz_with_text_objects_and_other_files(tmp_path):
    others = {"note": "third try", "config": {"lr": 1}, "day": np.datetime64("2020-01-01")}
    np.savez(tmp_path / "a.npz", b=np.ones(2, ">f4"), **others)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("README", "Hello")
    ws = workspace("b")
    assert pr.load_checkpoint(tmp_path / "a.npz", ws, strict=False).unused == [*others, "README"]
    assert ws["b"].tolist() == [1, 1]
    assert Checkpoint(tmp_path / "a.npz")["note"] == "third try"
    assert pr.check_checkpoint(tmp_path / "a.npz") == []
    with pytest.warns(ParamregWarning, match="without 'note', 'config', 'day', 'README'"):
        assert list(converted(tmp_path / "a.npz", tmp_path / "b", "safetensors")) == ["b"]


def test_an_npz_with_thousands_of_aliases(tmp_path):
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"encoder/recurrent/step_*": "cell"}):
        for step in range(2000):
            model.create_param(f"encoder/recurrent/step_{step}/hidden_to_hidden_w", (2,))
    pr.save_checkpoint(tmp_path / "a.npz", pr.Workspace(model))
    assert len(Checkpoint(tmp_path / "a.npz").table.aliases) == 2000
    assert np.load(tmp_path / "a.npz")["cell/hidden_to_hidden_w"].shape == (2,)


def test_the_work_of_an_npz_is_linear(tmp_path):
    def calls(count):
        tensors = {f"p{i}": Stored.of(np.ones(2)) for i in range(count)}
        table, lines = Table({f"a{i}": f"p{i}" for i in range(count)}), itertools.count()

        def trace(*_):
            next(lines)
            return trace

        sys.settrace(trace)
        try:
            writer.npz_file.write(tmp_path / "a.npz", tensors, table)
            dict(Checkpoint(tmp_path / "a.npz"))
        finally:
            sys.settrace(None)
        return next(lines)

    calls(1)
    assert calls(300) < 11 * calls(30)


@pytest.mark.filterwarnings("ignore:.*widened")
@pytest.mark.parametrize(("first", "second"), [*itertools.product(CONTAINERS, repeat=2)])
def test_every_container_converts_to_every_other(tmp_path, first, second):
    kinds = ("f2", "f4", "f8", "i1", "i8", "u4", "?", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)
    arrays = {np.dtype(kind).name: np.arange(6).reshape(3, 2).T.astype(kind) for kind in kinds}
    arrays |= {"scalar": np.array(2.0), "empty": np.zeros((0, 2)), "swapped": np.ones(2, ">f4")}
    tensors = {name: Stored.of(array) for name, array in arrays.items()}
    safetensors_file.write(tmp_path / "a", tensors, Table({"alias": "float32"}))
    converted(tmp_path / "a", tmp_path / "b", first)
    file = converted(tmp_path / "b", tmp_path / "c", second)
    for name, array in (arrays | {"alias": arrays["float32"]}).items():
        np.testing.assert_array_equal(file[name].astype("f8"), array.astype("f8"), strict=True)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_pickle_converts(tmp_path, container):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"blobs": {"w": np.arange(3, dtype="f")}}, 2))
    assert converted(tmp_path / "a.pkl", tmp_path / "b", container)["w"].tolist() == [0, 1, 2]


def test_detectrons_momentum_is_state(tmp_path):
    blobs = {"w": np.ones(2, "f"), "w_momentum": np.zeros(2, "f"), "lone_momentum": np.ones(2, "f")}
    blobs["labels"] = np.array(["cat", None])
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"blobs": blobs, "cfg": "MODEL: {}"}, 2))
    ws = workspace("w", "lone_momentum")
    pr.load_checkpoint(tmp_path / "a.pkl", ws, rename={"labels": None})
    assert ws["w"].tolist() == [1, 1]
    assert Checkpoint(tmp_path / "a.pkl").table.state == {"w_momentum": "w"}


def test_a_writer_refuses_what_its_reader_would(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "LONGEST_HEADER", 1000)
    for suffix, name, cause in (
        ("safetensors", "w" * 1000, "header of"),
        ("safetensors", "\udc80", "the name"),
        ("npz", "\udc80", "the name"),
        ("npz", "w" * 70_000, "the name"),
        ("minidb", "w" * 70_000, "a key of"),
    ):
        path = tmp_path / f"a.{suffix}"
        pr.save_checkpoint(path, workspace("w"))
        with pytest.raises(pr.FormatError, match=cause):
            pr.save_checkpoint(path, workspace("w"), rename={"w": name})
        assert list(Checkpoint(path)) == ["w"]


def tar():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (gzip.compress(b"x"), "gzip"),
        (bz2.compress(b"x"), "bzip2"),
        (lzma.compress(b"x"), "xz"),
        (tar(), "tar archive"),
        (b"\n<!DOCTYPE html>", "HTML"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"GGUF\x03\0\0\0", "GGUF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_what_the_file_is(tmp_path, data, kind):
    (tmp_path / "init_net.pb").write_bytes(data)
    for read in (Checkpoint, pr.load_nets):
        with pytest.raises(pr.FormatError, match=f"This is an? {kind}"):
            read(tmp_path / "init_net.pb")


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_folder_that_cannot_be_synced(tmp_path, monkeypatch, number):
    def sync(descriptor):
        if os.path.samestat(os.fstat(descriptor), tmp_path.stat()):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", sync)
    if number == errno.EIO:
        with pytest.raises(pr.FormatError, match="Cannot write"):
            pr.save_checkpoint(tmp_path / "a", workspace("w"))
    else:
        pr.save_checkpoint(tmp_path / "a", workspace("w"))
        assert list(Checkpoint(tmp_path / "a")) == ["w"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("suffix", ["safetensors", "npz", "minidb"])
def test_on_windows_a_loaded_file_is_let_go(tmp_path, monkeypatch, suffix):
    """Windows cannot replace a file that is open or mapped."""
    monkeypatch.setattr(storage, "COPIES", True)
    path, ws = tmp_path / f"a.{suffix}", workspace("w")
    pr.save_checkpoint(path, ws)
    pr.load_checkpoint(path, ws)
    held = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read() + "".join(held)


def test_blocks_cover_any_view_in_order(monkeypatch):
    monkeypatch.setattr(storage, "_BLOCK", 5)
    rng = np.random.default_rng(0)
    for _ in range(100):
        array = rng.normal(size=rng.integers(0, 9, rng.integers(1, 4)))
        array = array.transpose(rng.permutation(array.ndim))[:: rng.choice([1, 2, -1])]
        blocks = list(storage.blocks(array))
        assert max(map(len, blocks)) <= 5
        np.testing.assert_array_equal(np.concatenate(blocks), array.ravel())
