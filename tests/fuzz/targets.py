"""Each target damages a sound file, and uses it as a program would."""

import functools
import io
import json
import pickle
import shutil
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

import paramreg as pr
from paramreg import layers, optim
from paramreg.checkpoints import minidb, records, safetensors_file
from paramreg.checkpoints.reader import Checkpoint
from paramreg.checkpoints.stored import Stored
from paramreg.formats.nets.saving import save_predictor
from paramreg.proto import schema
from tests.fuzz.edits import Dice, edit_bytes, edit_json, edit_message, edit_text
from tests.support.peers import ROOT

MEMORY = 2**24
NETS = ("init_net.pb", "predict_net.pb")


def sample_model():
    """Ties, a float16 weight, a table, a convolution, running statistics and an integer blob."""
    model = pr.ModelHelper("sample")
    image = layers.conv(model, model.input("x", (None, 2, 3, 3)), "conv", 2, 2)
    image = model.net.MaxPool(layers.batch_norm(model, image, "bn"), kernel=2)
    words = layers.embedding(model, model.input("ids", (None,), "int64"), "table", 4, 2)
    x = model.net.Reshape(image, shape=(0, -1)) + words
    with pr.ParameterSharing({"b": "a"}):
        x = layers.fc(model, model.net.Tanh(layers.fc(model, x, "a", 2)), "b", 2)
    half = model.create_param("half", (2,), pr.init.Half(pr.init.Gaussian()))
    order = model.create_param("order", (2,), pr.init.Given(np.array([1, 0])), "COMPUTED")
    x = model.net.Gather([x * model.net.HalfToFloat(half), order])
    model.net.SumSqrElements(model.net.Softmax(x), "loss")
    return model


def feeds(model):
    known = {"x": np.ones((2, 2, 3, 3), "f"), "ids": np.array([0, 3])}
    return {name: known.get(name, np.ones((2, 3), "f")) for name in model.inputs}


class Targets:
    """Sound files in `folder`, and a method for each way to damage them."""

    NAMES = ("databases", "archives", "nets", "manifests", "tables", "yaml", "pytorch", "folders")

    def __init__(self, folder):
        self.folder, self.file = Path(folder), Path(folder, "damaged")
        self.model = model = sample_model()
        self.train = optim.Adam(0.1).minimize(model, "loss")
        ws = pr.Workspace(model)
        ws.run(self.train, feeds(model))
        self.arrays = {info.name: ws[info.name] for info in model.params()}
        self.pairs = [
            pr.save_nets(self.folder / name, model, values, outputs=["loss"])
            for name, values in (("values", ws), ("fills", None))
        ]
        save_predictor(self.folder / "predictor", model, ws, outputs=["loss"])
        minidb.write_tensors(self.folder / "minidb", self.arrays.items(), chunk_size=5)
        pr.save_checkpoint(self.folder / "a.safetensors", ws)
        pr.save_checkpoint(self.folder / "a.npz", ws)
        np.savez_compressed(self.folder / "packed.npz", **self.arrays)

    def accepts(self, name, data):
        """Whether the damage that `data` describes is let through. Any other error escapes."""
        small = mock.patch("paramreg.arrays.physical_memory", lambda: MEMORY)
        with small, warnings.catch_warnings(), suppress(pr.ParamregError):
            warnings.simplefilter("ignore")
            getattr(self, name)(Dice(data))
            return True
        return False

    def databases(self, dice):
        path = dice.pick(
            [
                self.folder / "minidb",
                self.folder / "predictor",
                ROOT / "tests/data/predictor.minidb",
            ]
        )
        data = path.read_bytes()
        data = _edit_record(dice, data) if dice.below(3) else edit_bytes(dice, data)
        if path.name == "minidb":
            self._load(data)
        else:
            self.file.write_bytes(data)
            self._use(*pr.load_nets(self.file))

    def archives(self, dice):
        kind = dice.below(5)
        if kind == 0:
            data = edit_bytes(dice, pickle.dumps({"blobs": self.arrays}, dice.below(6)))
        elif kind == 1:
            old = ROOT / f"tests/data/python2_protocol{dice.pick([0, 2])}.pkl"
            data = edit_bytes(dice, old.read_bytes())
        elif kind == 2:
            data = edit_bytes(dice, (self.folder / dice.pick(["a.npz", "packed.npz"])).read_bytes())
        else:
            edit = _edit_npy_header if kind == 3 else edit_bytes
            data = _edit_member(dice, self.folder / "packed.npz", functools.partial(edit, dice))
        self._load(data)

    def pytorch(self, dice):
        path = ROOT / "tests/data" / dice.pick(["torch_zip.pt", "torch_legacy.pt"])
        if path.name == "torch_zip.pt" and dice.below(4):
            data = _edit_member(dice, path, functools.partial(edit_bytes, dice), "data.pkl")
        else:
            data = edit_bytes(dice, path.read_bytes())
        self._load(data)
        pr.check_checkpoint(self.file)

    def folders(self, dice):
        folder, copy = self.folder / "hub", self.folder / "repaired"
        shutil.rmtree(copy, ignore_errors=True)
        shards = {"a.safetensors": "shared.weight", "b.safetensors": "lm_head.weight"}
        classes = ["T5ForConditionalGeneration", "BartModel", "EncoderDecoderModel", "Other"]
        config = {"architectures": [dice.pick(classes)], "tie_word_embeddings": True}
        config |= {"encoder": {"model_type": "t5"}, "decoder": {"model_type": "bert"}}
        index = {"metadata": {}, "weight_map": {name: shard for shard, name in shards.items()}}
        for number, (shard, name) in enumerate(shards.items()):
            tensors = {name: Stored.of(np.arange(4.0) + number)}
            safetensors_file.write(folder / shard, tensors, None)
        words = [*shards, *shards.values(), *classes, *config, "model_type"]
        for name, document in (("config.json", config), ("model.safetensors.index.json", index)):
            edited = edit_json(dice, document, words) if dice.below(2) else document
            (folder / name).write_text(json.dumps(edited))
        pr.check_checkpoint(folder)
        pr.repair_checkpoint(folder, copy, keep=["shared.weight"][: dice.below(2)], untie=True)

    def nets(self, dice):
        from google.protobuf import text_format

        pair, which = [path.read_bytes() for path in dice.pick(self.pairs)], dice.below(2)
        nets = [schema.NetDef.FromString(data) for data in pair]
        if dice.below(2):  # As Caffe2 writes them.
            for net in nets:
                net.ClearField("arg")
        pair, kind = [net.SerializePartialToString() for net in nets], dice.below(6)
        if kind == 0:
            pair[which] = edit_bytes(dice, pair[which])
        elif kind == 1:
            pair[which] = edit_text(dice, text_format.MessageToString(nets[which])).encode()
        else:
            edit_message(dice, nets[which])
            pair[which] = nets[which].SerializePartialToString()
        self._use(*self._load_pair(pair, verify=False))

    def manifests(self, dice):
        nets = [schema.NetDef.FromString(path.read_bytes()) for path in dice.pick(self.pairs)]
        argument = dice.pick(nets).arg[0]
        if dice.below(4):
            manifest = schema.Manifest.FromString(argument.s)
            edit_message(dice, manifest)
            argument.s = manifest.SerializePartialToString()
        else:
            argument.s = edit_bytes(dice, argument.s)
        model, ws = self._load_pair([net.SerializePartialToString() for net in nets], dice.below(2))
        self._use(model, ws)
        ws.run(optim.SGD(0.1).minimize(model, "loss"), feeds(model))
        pr.save_checkpoint(self.file, ws)
        for info in model.params():
            ws.reinitialize(info.name)
        pr.save_nets(self.folder / "again", model, outputs=model.outputs)

    def tables(self, dice):
        data = (self.folder / "a.safetensors").read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        table = json.loads(header["__metadata__"]["paramreg"])
        names = [*header, *table["aliases"], *table]
        for _ in dice.turns():
            table = edit_json(dice, table, names)
        header["__metadata__"]["paramreg"] = json.dumps(table)
        text = json.dumps(edit_json(dice, header, names) if dice.below(5) == 4 else header).encode()
        ws = self._load(len(text).to_bytes(8, "little") + text + data[start:])
        ws.run(self.train, feeds(self.model))
        pr.save_checkpoint(self.folder / "again.npz", ws)

    def yaml(self, dice):
        example = ROOT / "examples" / dice.pick(["siamese.yaml", "recurrent.yaml"])
        self.file.write_bytes(edit_text(dice, example.read_text().replace("32", "3")).encode())
        pr.load_yaml(self.file, max_operators=2000)

    def _load(self, data):
        self.file.unlink(missing_ok=True)  # An earlier workspace may have it mapped.
        self.file.write_bytes(data)
        checkpoint, ws = Checkpoint(self.file), pr.Workspace(self.model)
        checkpoint.names()
        dict(checkpoint)
        pr.load_checkpoint(self.file, ws, strict=False)
        return ws

    def _load_pair(self, pair, verify):
        for name, data in zip(NETS, pair):
            (self.folder / name).write_bytes(data)
        return pr.load_nets(*(self.folder / name for name in NETS), verify=bool(verify))

    def _use(self, model, ws):
        ws.run(model.net, feeds(model), model.outputs)
        pr.save_nets(self.folder / "again", model, ws, outputs=model.outputs)


def _edit_record(dice, data):
    """Damage one record of a minidb, and leave the framing sound."""
    pairs = [[key, data[place]] for key, place in records.scan(data)]
    pair = pairs[0] if dice.below(2) else dice.pick(pairs)
    blob = schema.message_class("caffe2.BlobProto").FromString(pair[1])
    kind = dice.below(6)
    if kind == 0:
        pair[1] = edit_bytes(dice, pair[1])
    elif kind == 1:
        pairs[dice.below(len(pairs))] = pair
    else:
        if blob.content:
            table = schema.message_class("caffe2.MetaNetDef").FromString(blob.content)
            edit_message(dice, table)
            blob.content = table.SerializePartialToString()
        else:
            edit_message(dice, blob)
        pair[1] = blob.SerializePartialToString()
    file = io.BytesIO()
    for key, value in pairs:
        records.write_record(file, key, value)
    return file.getvalue()


def _edit_npy_header(dice, data):
    end = data.index(b"\n", 10)
    header = edit_text(dice, data[10:end].decode()).encode()
    return data[:8] + len(header).to_bytes(2, "little") + header + data[end + 1 :]


def _edit_member(dice, path, edit, suffix=""):
    """Damage one member of a zip file, and leave the checksums sound."""
    file = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(file, "w") as archive:
        chosen = dice.pick([name for name in source.namelist() if name.endswith(suffix)])
        for name in source.namelist():
            archive.writestr(name, edit(source.read(name)) if name == chosen else source.read(name))
    return file.getvalue()
