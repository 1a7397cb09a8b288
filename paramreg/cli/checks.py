"""`paramreg check`: faults in a model or a checkpoint."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from paramreg import init
from paramreg.checkpoints.findings import Finding
from paramreg.checkpoints.reader import Checkpoint
from paramreg.cli import terminal
from paramreg.cli.sources import Loaded
from paramreg.errors import listing, warn
from paramreg.graph import Array
from paramreg.graph.types import human_bytes, is_float, raw_bytes
from paramreg.model import ModelHelper
from paramreg.ops import OPERATORS, Operator
from paramreg.params import ParameterTags
from paramreg.passes.partial import needed_for

_CHUNK = 1 << 22
_WITHOUT_VALUE = (init.External(), init.Half(init.External()))
#: The modules that `tie_word_embeddings` ties in transformers models, the likeliest first.
_HEADS = ("lm_head", "lm_head.decoder", "predictions.decoder", "vocab_projector", "embed_out")
_TABLES = ("shared", "decoder.embed_tokens", "embed_tokens", "word_embeddings", "wte", "embed_in")


def findings(source: Loaded | Checkpoint) -> list[Finding]:
    """All that is wrong with a model that loads, or with a checkpoint."""
    if isinstance(source, Checkpoint):
        return [*_non_finite(source, source.tensors), *_broken_ties(source), *_duplicates(source)]
    model, values = source.model, source.checkpoint()
    valued = [n for n in values if model.registry[n].initializer not in _WITHOUT_VALUE]
    return [*_non_finite(values, valued), *_unused(model), *_suspect_ties(source)]


def lost(names: Sequence[str]) -> Finding:
    """The finding for a pair that does not load for lack of weights."""
    return Finding("lost", names, f"The init net has no values for {listing(names)}.")


def as_lines(found: Sequence[Finding]) -> Iterator[str]:
    """A report for a terminal."""
    yield from (f"{finding.kind}: {finding.message}" for finding in found)
    wasted = sum(finding.wasted_bytes for finding in found)
    waste = f", {human_bytes(wasted)} wasted" if wasted else ""
    yield f"{terminal.counted(len(found), 'finding')}{waste}." if found else "No findings."


def _non_finite(file: Checkpoint, names: Iterable[str]) -> Iterator[Finding]:
    floats = [name for name in names if is_float(file.tensors[name].dtype)]
    for name in terminal.tracked(floats, "Reading values"):
        flat = file[name].reshape(-1)
        chunks = (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))
        if bad := sum(np.count_nonzero(~np.isfinite(chunk)) for chunk in chunks):
            message = f"{name!r} has NaN or infinity in {bad:,} of its {flat.size:,} values."
            yield Finding("non-finite", [name], message)


def _unused(model: ModelHelper) -> Iterator[Finding]:
    outputs = model.outputs
    read = {*outputs, *(name for op in needed_for(model.net.ops, outputs) for name in op.inputs)}
    for info in model.params():
        if info.name not in read:
            yield Finding("unused", [info.name], f"No output depends on {info.name!r}.")


def _suspect_ties(source: Loaded) -> Iterator[Finding]:
    model = source.model
    # A pasted line of Caffe2 code uses one weight again, and writes the same output again.
    layers = Counter(
        (name, op.type, op.outputs[0])
        for op in model.net.ops
        for position, name in enumerate(op.inputs)
        if op.outputs and OPERATORS.get(op.type, Operator).role(position) == "weight"
    )
    pasted = {name: output for (name, _, output), uses in layers.items() if uses > 1}
    for info in model.params():
        name = info.name
        plain = [r for r in model.registry.requests(name) if not r.steps and not r.event]
        sites = dict.fromkeys(r.site for r in plain if r.site not in source.reuses)
        if {ParameterTags.WEIGHT, ParameterTags.BIAS} <= info.tags:
            cause = "is both a weight and a bias"
        elif len(sites) > 1 and name.rpartition("_")[0] not in model.layer_sites:
            cause = f"is declared at {listing(sites)}, with no rule that ties them"
        elif name in pasted and not info.aliases:
            cause = f"serves several layers that are all named {pasted[name]!r}"
        else:
            continue
        yield Finding("suspect-tie", [name, *info.aliases], f"{name!r} {cause}.")


def _digest(array: Array) -> object:
    return array.shape, array.dtype, hashlib.sha256(raw_bytes(array).data).digest()


def _broken_ties(file: Checkpoint) -> Iterator[Finding]:
    declared = [(alias, name, "its metadata") for alias, name in file.table.aliases.items()]
    for alias, name, where in (*declared, *_configured_ties(file)):
        if alias in file.tensors and _digest(file[alias]) != _digest(file[name]):
            message = f"{alias!r} is tied to {name!r} by {where}, but their values differ."
            yield Finding("broken-tie", [name, alias], message)


def _configured_ties(file: Checkpoint) -> Iterator[tuple[str, str, str]]:
    """The tie of head and embeddings that a transformers `config.json` beside the file declares."""
    path = file.path.with_name("config.json")
    if not path.is_file():
        return
    try:
        config = json.loads(path.read_bytes())
        is_tied = config.get("tie_word_embeddings", "model_type" in config)
    except (ValueError, AttributeError, RecursionError):
        warn(f"{path} is not a JSON object, so the ties that it declares are not checked.")
        return
    head, table = _weight_of(file, _HEADS), _weight_of(file, _TABLES)
    if is_tied and head and table and head not in file.table.aliases:
        yield head, table, "config.json"


def _weight_of(file: Checkpoint, modules: Sequence[str]) -> str | None:
    names = (n for m in modules for n in file.tensors if f".{n}".endswith(f".{m}.weight"))
    return next(names, None)


def _duplicates(file: Checkpoint) -> Iterator[Finding]:
    stored = {n: t for n, t in file.tensors.items() if n not in file.table.state}
    kinds = Counter(tensor[:2] for tensor in stored.values())
    candidates = [n for n, t in stored.items() if kinds[t[:2]] > 1 and not t.dtype.hasobject]
    groups = defaultdict(list)
    for name in terminal.tracked(candidates, "Comparing tensors"):
        array = file[name]
        # Fresh biases and scales are equal without being one parameter.
        if array.size and (array.ndim > 1 or (array != array.flat[0]).any()):
            groups[_digest(array)].append(name)
    for names in groups.values():
        if len(names) > 1:
            wasted = file[names[0]].nbytes * (len(names) - 1)
            message = f"{listing(names)} are identical, which wastes {human_bytes(wasted)}."
            yield Finding("duplicate", names, message, wasted)
