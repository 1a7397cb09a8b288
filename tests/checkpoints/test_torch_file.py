"""Files of `torch.save`. PyTorch writes them, and is the judge of what we write."""

import argparse
import functools
import os
import pathlib
import struct
import zipfile
from collections import OrderedDict

import numpy as np
import pytest

import paramreg as pr
from paramreg.checkpoints import writer
from paramreg.checkpoints.reader import Checkpoint

DATA = pathlib.Path(__file__).parents[1] / "data"
FORMS = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def pytorch():
    return pytest.importorskip("torch")


def sample(torch):
    """What the two files in tests/data hold."""
    table = torch.arange(12.0).reshape(3, 4)
    weights = {"embed": table, "head": table, "turned": table.T, "half": table[1].bfloat16()}
    return {"epoch": 3, "args": argparse.Namespace(lr=0.1), "model": OrderedDict(weights)}


@pytest.mark.parametrize("name", ["torch_zip.pt", "torch_legacy.pt"])
def test_stored_samples_open_without_torch(name):
    file, table = Checkpoint(DATA / name), np.arange(12.0).reshape(3, 4)
    assert file.names() == {"embed": ("embed", "head"), "turned": ("turned",), "half": ("half",)}
    np.testing.assert_array_equal(file["head"], table)
    np.testing.assert_array_equal(file["turned"], table.T)
    assert (file["half"].dtype.name, file["half"].tolist()) == ("bfloat16", [4, 5, 6, 7])
    assert pr.check_checkpoint(DATA / name) == []  # The transpose is a view, and wastes nothing.


def views(torch):
    flat = torch.randn(60, generator=torch.manual_seed(0))
    tensors = {
        "first": flat[:12].view(3, 4),
        "neighbour": flat[12:24].view(3, 4),
        "reshaped": flat[:12].view(4, 3),
        "strided": flat.view(3, 4, 5).permute(2, 0, 1)[1::2],
        "expanded": flat[:3].expand(2, 3),
        "scalar": flat[7],
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(flat * 2),
    }
    kinds = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64"
    return tensors | {kind: (flat * 9).abs().to(getattr(torch, kind)) for kind in kinds.split()}


@FORMS
def test_views_and_dtypes(pytorch, tmp_path, is_zip):
    tensors = views(pytorch)
    if is_zip:
        newer = ("float8_e4m3fn", "uint16")
        tensors |= {kind: pytorch.arange(5).to(getattr(pytorch, kind)) for kind in newer}
    saved = tensors | {"again": tensors["first"].detach()}
    pytorch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    file = Checkpoint(tmp_path / "a.pt")
    assert (list(file), file.table.aliases) == (list(tensors), {"again": "first"})
    for name, tensor in tensors.items():
        assert f"torch.{file[name].dtype}" == str(tensor.dtype)
        assert (file[name].shape, file[name].tolist()) == (tensor.shape, tensor.tolist())
    assert not file["first"].flags.writeable

    writer.write(tmp_path / "b.pt", "torch", file, file.tensors, file.table)
    for mapped in (False, True):
        again = pytorch.load(tmp_path / "b.pt", mmap=mapped, weights_only=True)
        assert {n: (t.dtype, t.shape, t.tolist()) for n, t in again.items()} == {
            n: (t.dtype, t.shape, t.tolist()) for n, t in saved.items()
        }
        assert again["again"].data_ptr() == again["first"].data_ptr()
        assert again["float64"].data_ptr() % 64 == 0


def test_views_are_written_on_one_storage(pytorch, tmp_path):
    table, view = np.arange(12.0).reshape(4, 3), pr.derive.Transposed(pr.derive.Rows("w", 1, 3))
    pr.save_checkpoint(tmp_path / "a", {"w": table}, ties={"part": view})
    pr.repair_checkpoint(tmp_path / "a", tmp_path / "b.pt")
    w, part = pytorch.load(tmp_path / "b.pt").values()
    assert part.tolist() == table[1:3].T.tolist() and part.data_ptr() == w[1].data_ptr()


@FORMS
@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict"])
def test_weights_beside_an_optimizer(pytorch, tmp_path, key, is_zip):
    module = pytorch.nn.Linear(2, 3)
    optimizer = pytorch.optim.Adam(module.parameters())
    loss = module(pytorch.ones(2)).sum()
    loss.backward()
    optimizer.step()
    settings = argparse.Namespace(out=pathlib.Path("runs"), device=pytorch.device("cpu"), ids={1})
    saved = {
        "loss": loss,
        "optimizer": optimizer.state_dict(),
        "schedule": pytorch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        key: module.state_dict(),
        "args": settings,
        "optimizer_class": functools.partial(pytorch.optim.Adam, lr=0.1),
        "more": [np.float64(0.5), np.random.get_state(), pytorch.Size([2]), pytorch.float16],
    }
    pytorch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    model = pr.ModelHelper("m")
    pr.layers.fc(model, model.input("x", (None, 2)), "fc", 3)
    ws = pr.Workspace(model)
    pr.load_checkpoint(tmp_path / "a.pt", ws, rename={"weight": "fc_w", "bias": "fc_b"})
    assert ws["fc_w"].tolist() == module.weight.tolist()


def test_several_models_get_dotted_names(pytorch, tmp_path):
    g, d = pytorch.nn.Linear(1, 1, bias=False), pytorch.nn.Linear(1, 1, bias=False)
    optimizer = pytorch.optim.SGD(g.parameters()).state_dict() | {"state": {"m": pytorch.ones(1)}}
    pytorch.save({"g": g.state_dict(), "d": d.state_dict(), "opt": optimizer}, tmp_path / "a.pt")
    assert list(Checkpoint(tmp_path / "a.pt")) == ["g.weight", "d.weight"]


def test_unusual_tensors_hide_no_others(pytorch, tmp_path):
    sparse, meta = pytorch.eye(2).to_sparse(), pytorch.ones(2, device="meta")
    pytorch.save({"sparse": sparse, "meta": meta, "w": pytorch.ones(2)}, tmp_path / "a.pt")
    file = Checkpoint(tmp_path / "a.pt")
    assert file["w"].tolist() == [1, 1]
    for name in ("sparse", "meta"):
        with pytest.raises(pr.FormatError, match=f"'{name}' is a {name} tensor"):
            file[name]


@FORMS
def test_no_code_runs(pytorch, tmp_path, is_zip):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def opened(value):
        pytorch.save(value, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
        return Checkpoint(tmp_path / "a.pt")

    with pytest.raises(pr.FormatError, match="mkdir.*nothing was run"):
        opened({"w": pytorch.ones(2), "x": MakesFolder()})
    assert not (tmp_path / "ran").exists()
    with pytest.warns(pr.errors.ParamregWarning, match="ReLU"):
        assert list(opened({"w": pytorch.ones(2), "activation": pytorch.nn.ReLU()})) == ["w"]
    with pytest.raises(pr.FormatError, match="Linear.*state_dict"):
        opened(pytorch.nn.Linear(2, 2))


def rezipped(path, edit=lambda text: text, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(DATA / "torch_zip.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, edit(data) if name.endswith(".pkl") else data, compression)
    return path


def test_a_file_that_was_zipped_again(tmp_path):
    file = Checkpoint(rezipped(tmp_path / "a.pt", compression=zipfile.ZIP_DEFLATED))
    assert file["turned"][1].tolist() == [1, 5, 9]


def number(value):
    return b"\x8a\x08" + struct.pack("<q", value)


@pytest.mark.parametrize(
    "edits",
    [
        {b"K\x03K\x04\x86": number(2**40) + b"K\x04\x86"},
        {b"K\x04K\x01\x86": number(2**61) + b"K\x01\x86"},
        {b"K\x04K\x01\x86": number(-4) + b"K\x01\x86"},
        {b"QK\x00": b"QK\x01"},
        {b"K\x03K\x04\x86": number(2**40) + b"K\x04\x86", b"K\x04K\x01\x86": b"K\x00K\x01\x86"},
    ],
    ids=["size", "stride", "negative stride", "offset", "repeats"],
)
def test_views_beyond_the_storage_are_refused(tmp_path, edits):
    def edit(text):
        for old, new in edits.items():
            text = text.replace(old, new, 1)
        return text

    with pytest.raises(pr.FormatError, match="a.pt: .*beyond"):
        Checkpoint(rezipped(tmp_path / "a.pt", edit))


@pytest.mark.parametrize("name", ["torch_zip.pt", "torch_legacy.pt"])
def test_every_truncation_is_refused(tmp_path, name):
    data = (DATA / name).read_bytes()
    for length in range(0, len(data), 3):
        (tmp_path / "a.pt").write_bytes(data[:length])
        with pytest.raises(pr.FormatError, match="a.pt"):
            Checkpoint(tmp_path / "a.pt")


def test_numbers_as_keys_and_one_dict_under_two_keys_lose_nothing(pytorch, tmp_path):
    weights = {"w": pytorch.ones(2)}
    pytorch.save({"g": weights, "ema": weights, "heads": {0: pytorch.ones(3)}}, tmp_path / "a.pt")
    names = Checkpoint(tmp_path / "a.pt").names()
    assert names == {"g.w": ("g.w", "ema.w"), "heads.0": ("heads.0",)}


def test_the_loss_beside_a_whole_module_is_not_taken_for_its_weights(pytorch, tmp_path):
    pytorch.save({"model": pytorch.nn.Linear(2, 2), "loss": pytorch.ones(())}, tmp_path / "a.pt")
    with pytest.raises(pr.FormatError, match="Save the state_dict"):
        Checkpoint(tmp_path / "a.pt")


def test_a_training_checkpoint_in_the_place_of_a_folders_model_is_unpacked(pytorch, tmp_path):
    (old := tmp_path / "old").mkdir()
    (old / "config.json").write_text('{"architectures": ["BertModel"]}')
    pytorch.save({"model": {"w": pytorch.ones(2)}}, old / "pytorch_model.bin")
    (finding,) = pr.check_checkpoint(old)
    assert finding.kind == "lost" and "under a key" in finding.message
    assert pr.repair_checkpoint(old, tmp_path / "new") == [finding]
    assert pytorch.load(tmp_path / "new" / "pytorch_model.bin")["w"].tolist() == [1, 1]


class Weights(OrderedDict):
    pass


def test_a_subclass_of_dict_is_read_as_a_dict(pytorch, tmp_path):
    weights = {f"w{i}": pytorch.full((1,), i) for i in range(1001)}  # Over one batch of items.
    pytorch.save({"model": Weights(weights)}, tmp_path / "a.pt")
    found = pr.open_checkpoint(tmp_path / "a.pt")
    assert {name: x.item() for name, x in found.items()} == {f"w{i}": i for i in range(1001)}
