"""Each limit is met in a process of its own, under caps on memory and processor time."""

import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from paramreg.arrays import physical_memory
from paramreg.checkpoints import minidb
from paramreg.checkpoints.records import write_record
from paramreg.graph import Graph, Op
from paramreg.proto import schema
from paramreg.proto.convert import graph_to_proto

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the caps")

PROGRAM = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import numpy as np
import paramreg as pr
from paramreg.checkpoints.reader import Checkpoint

def run(folder):
    model, ws = pr.load_nets(folder)
    ws.run(model.net, {"x": np.ones(1, "f")}, ["y"])

path = sys.argv[2]
try:
    eval(sys.argv[1])
except pr.ParamregError as error:
    print(error)
"""
MILLION = 10**6


def assert_refused(call, path, told):
    """A `MemoryError` at the cap does not count: the message must name the limit."""
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, call, path],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert re.search(told, done.stdout), done.stdout
    assert len(done.stdout) < 600


def op(kind, inputs, output, **args):
    return Op(kind, tuple(inputs.split()), (output,), args)


def fill(name, *shape):
    return op("ConstantFill", "", name, shape=shape, value=1.0)


def write_pair(folder, init, predict):
    for name, ops in (("init", init), ("predict", predict)):
        data = graph_to_proto(Graph(name, tuple(ops))).SerializeToString()
        (folder / f"{name}_net.pb").write_bytes(data)


SIZES = op("GivenTensorInt64Fill", "", "sizes", shape=(2,), values=(MILLION, MILLION))
PARTS = [f"part{n}" for n in range(200)]
#: Ways to make the blob "big".
GREEDY = {
    "a fill": [fill("big", MILLION, MILLION)],
    "a random fill": [op("GaussianFill", "", "big", shape=(MILLION, MILLION))],
    "a computed shape": [SIZES, op("ConstantFill", "sizes", "big", input_as_shape=1)],
    "Tile": [fill("row", MILLION), op("Tile", "row", "big", tiles=MILLION)],
    "Expand": [fill("one", 1), SIZES, op("Expand", "one sizes", "big")],
    "broadcasting": [fill("a", MILLION, 1), fill("b", 1, MILLION), op("Add", "a b", "big")],
    "a product": [fill("a", MILLION, 1), fill("b", 1, MILLION), op("MatMul", "a b", "big")],
    "fills that each fit": [
        *(fill(name, physical_memory() // 8) for name in PARTS),
        op("Sum", " ".join(PARTS), "big"),
    ],
}


@pytest.mark.parametrize("where", ["init", "predict"])
@pytest.mark.parametrize("way", GREEDY)
def test_a_temporary_of_terabytes(tmp_path, way, where):
    greedy, use = [*GREEDY[way], op("SumElements", "big", "w")], op("Add", "x w", "y")
    if where == "init":
        write_pair(tmp_path, greedy, [use])
    else:
        write_pair(tmp_path, [fill("unused", 2)], [*greedy, use])
    assert_refused("run(path)", tmp_path, "memory limit")


def test_a_parameter_of_terabytes(tmp_path):
    write_pair(tmp_path, [fill("w", MILLION, MILLION)], [op("Add", "x w", "y")])
    assert_refused("pr.load_nets(path)", tmp_path, "init_net.pb.*3.6 TiB.*memory limit")


def test_a_minidb_that_claims_terabytes(tmp_path):
    tensor = {"dims": [MILLION, MILLION], "float_data": [1], "segment": {"begin": 0, "end": 1}}
    blob = schema.message_class("caffe2.BlobProto")(name="w", type="Tensor", tensor=tensor)
    with open(tmp_path / "db", "wb") as file:
        write_record(file, b"w#%0", blob.SerializeToString())
    assert minidb.is_minidb((tmp_path / "db").read_bytes())
    assert_refused("Checkpoint(path)", tmp_path / "db", "db: The blob 'w'")


def test_a_zip_bomb(tmp_path):
    """Its directory promises 4 TB, of which the first megabytes are there."""
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("w.npy", "w") as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (MILLION, MILLION)}
            np.lib.format.write_array_header_1_0(member, header)
            member.write(bytes(4 * MILLION))
        archive.getinfo("w.npy").file_size += 4 * MILLION * (MILLION - 1)
    assert_refused("Checkpoint(path)['w']", tmp_path / "bomb.npz", "bomb.npz.*memory limit")


def test_a_net_past_2_gib(tmp_path):
    write_pair(tmp_path, [fill("w", 1)], [op("Add", "x w", "y")])
    os.truncate(tmp_path / "init_net.pb", 2**31)
    assert_refused("run(path)", tmp_path, "init_net.pb.*2 GiB.*checkpoint")


def field(number, data):
    """A nested message on the wire. Protobuf itself would not write one this deep."""
    sized = schema.PackedFloats(floats=[data]).SerializeToString()
    return bytes([number << 3 | 2]) + sized[1:]


@pytest.mark.parametrize("depth", [33, 5000])
@pytest.mark.parametrize("form", ["binary", "text"])
def test_nested_nets(tmp_path, form, depth):
    write_pair(tmp_path, [fill("w", 1)], [])
    data = b'op { type: "If" arg { name: "net" n { ' * depth + b"} } } " * depth
    if form == "binary":
        data = b""
        for _ in range(depth):
            data = field(2, field(4, b"If") + field(5, field(1, b"net") + field(8, data)))
    (tmp_path / "predict_net.pb").write_bytes(data)
    assert_refused("run(path)", tmp_path, "predict_net.pb.*32 levels")


YAML = {
    "aliases": "steps:\n- &a0 [Relu]\n"
    + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12)),
    "repeats": "steps:\n- " + "{repeat: 1000, steps: [" * 4 + "Relu" + "]}" * 4,
    "nesting": "steps: " + "[" * MILLION,
}


@pytest.mark.parametrize("way", YAML)
def test_yaml_that_expands(tmp_path, way):
    (tmp_path / "model.yaml").write_text("inputs: {x: [1]}\n" + YAML[way])
    assert_refused("pr.load_yaml(path)", tmp_path / "model.yaml", r"model.yaml:\d+: .*limit of")


def test_yaml_that_asks_for_terabytes(tmp_path):
    text = "inputs: {x: [1, 1000000]}\nsteps: [{fc: {name: a, dim_out: 1000000}}]"
    (tmp_path / "model.yaml").write_text(text)
    call = "pr.Workspace(pr.load_yaml(path))['a_w']"
    assert_refused(call, tmp_path / "model.yaml", "'a_w'.*memory limit")
