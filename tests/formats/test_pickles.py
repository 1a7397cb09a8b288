import os
import pickle
import struct
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

from paramreg.checkpoints import pickles
from paramreg.checkpoints.reader import Checkpoint
from paramreg.errors import FormatError

DATA = Path(__file__).parents[1] / "data"
WEIGHTS = np.arange(6, dtype="f").reshape(2, 3) - 2.5
ARRAYS = {
    "conv_w": WEIGHTS,
    "fortran": np.asfortranarray(WEIGHTS),
    "big_endian": WEIGHTS.astype(">f8"),
    "empty": np.zeros((0, 2), "i8"),
    "lr": np.float32(0.5),
}


def read(tmp_path, data):
    (tmp_path / "w.pkl").write_bytes(data)
    return Checkpoint(tmp_path / "w.pkl")


def assert_holds(got, arrays):
    assert got.keys() == arrays.keys()
    for name, value in arrays.items():
        native = np.asarray(value).astype(value.dtype.newbyteorder("="))
        np.testing.assert_array_equal(got[name], native, name, strict=True)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("nested", [False, True])
def test_python_3(tmp_path, protocol, nested):
    arrays = ARRAYS | {"axes": np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0)}
    blobs = OrderedDict(arrays, step=3, names=np.array(["a"]), seen={1})
    data = pickle.dumps({"cfg": "é", "blobs": blobs} if nested else blobs, protocol)
    assert pickles.is_pickle(data)
    assert_holds(read(tmp_path, data), arrays)


@pytest.mark.parametrize("protocol", [0, 2])
def test_python_2(protocol):
    """Python 2.7 and numpy 1.16 wrote `ARRAYS` to these files, as Detectron does."""
    path = DATA / f"python2_protocol{protocol}.pkl"
    assert pickles.is_pickle(path.read_bytes())
    assert_holds(Checkpoint(path), ARRAYS)


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_1(tmp_path, caffe2, protocol):
    def dump(arrays, protocol):
        import pickle

        return pickle.dumps({"model": arrays}, protocol)

    assert_holds(read(tmp_path, caffe2(dump, ARRAYS, protocol)), ARRAYS)


@pytest.mark.parametrize("protocol", range(6))
def test_nothing_is_run(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(FormatError, match=r"w.pkl: .*mkdir.*nothing was run"):
        read(tmp_path, pickle.dumps({"w": WEIGHTS, "x": MakesFolder()}, protocol))
    assert not (tmp_path / "ran").exists()


class Claims:
    """Pickles as an array of this shape and these bytes."""

    def __init__(self, shape, data):
        self.state = (1, shape, np.dtype("u1"), False, data)

    def __reduce__(self):
        return *WEIGHTS.__reduce__()[:2], self.state


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"w": np.array([None])}, "not plain data"),
        ({"w": np.zeros(1, "i4,O")}, "not plain data"),
        ({"w": Claims((2**40,), b"a")}, "has 1 values"),
        ({"w": Claims((-1,), b"a")}, "negative"),
        ({str(i): Claims((9999,), data) for data in [bytes(9999)] for i in range(9)}, "expands"),
        ([WEIGHTS], "dict of arrays"),
        ({"w": 1}, "no arrays"),
    ],
)
def test_refusals(tmp_path, value, cause):
    with pytest.raises(FormatError, match=cause):
        read(tmp_path, pickle.dumps(value, 4))


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04\x8e" + struct.pack("<Q", 2**45),
        b"\x80\x05\x96" + struct.pack("<Q", 2**45),
        b"\x80\x02}r\xff\xff\xff\x7f.",
        b"\x80\x02})" + b"\x85" * 50_000 + b"Ns.",
        b"\x80\x02})" + b"q\x00h\x00\x86" * 200 + b"Ns.",
    ],
    ids=["long bytes", "long bytearray", "far memo", "deep key", "doubling key"],
)
def test_absurd_sizes_cost_nothing(tmp_path, data):
    with pytest.raises(FormatError):
        read(tmp_path, data)


@pytest.mark.parametrize("protocol", [0, 2])
def test_cuts_and_damage_give_only_format_errors(tmp_path, protocol):
    whole = (DATA / f"python2_protocol{protocol}.pkl").read_bytes()
    rng, refused = np.random.default_rng(0), 0
    for place in range(len(whole)):
        with pytest.raises(FormatError):
            read(tmp_path, whole[:place])
        try:
            read(tmp_path, whole[:place] + rng.bytes(1) + whole[place + 1 :])
        except FormatError:
            refused += 1
    assert refused > len(whole) // 3


def test_a_safetensors_header_is_no_pickle():
    assert not pickles.is_pickle(struct.pack("<Q", 0x7D0280) + b'{"w"')
