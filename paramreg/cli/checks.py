"""`paramreg check` on a model: faults of its values, and of how its net uses them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from paramreg import init
from paramreg.checkpoints import checking
from paramreg.checkpoints.findings import Finding
from paramreg.cli import terminal
from paramreg.cli.sources import Loaded, Opener
from paramreg.errors import listing
from paramreg.formats.nets.discovery import LostWeights
from paramreg.model import ModelHelper
from paramreg.ops import OPERATORS, Operator
from paramreg.passes.partial import needed_for
from paramreg.registry import ParameterTags

_WITHOUT_VALUE = (init.External(), init.Half(init.External()))
_NORMS = {"SpatialBN", "InstanceNorm", "GroupNorm", "LayerNorm", "AffineChannel"}


def findings(opener: Opener, path: Path, predict: Path | None) -> list[Finding]:
    """All that is wrong with a model."""
    try:
        source = opener.model(path, predict)
    except LostWeights as error:
        message = f"The init net has no values for {listing(error.names)}, so the model cannot run."
        return [Finding("lost", error.names, f"{message} Export it again.")]
    model, values = source.model, source.checkpoint()
    valued = [n for n in values if model.registry[n].initializer not in _WITHOUT_VALUE]
    with terminal.progress() as progress:
        scanned = checking.scan(values, valued, progress)
        non_finite = [finding for _, found, _ in scanned for finding in found]
    return [*non_finite, *_unused(model), *_suspect_ties(source)]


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
    # In Caffe2, a convolution and a batch norm of one name both call their bias `<name>_b`.
    adders = defaultdict(set)
    for op in model.net.ops:
        for position, name in enumerate(op.inputs):
            if OPERATORS.get(op.type, Operator).role(position) == "bias":
                adders[name].add(op.type)
    for info in model.params():
        name, norms = info.name, adders[info.name] & _NORMS
        plain = [r for r in model.registry[name].requests if not r.steps and not r.event]
        sites = dict.fromkeys(r.site for r in plain if r.site not in source.reuses)
        if {ParameterTags.WEIGHT, ParameterTags.BIAS} <= info.tags:
            cause = "is both a weight and a bias"
        elif len(sites) > 1 and name.rpartition("_")[0] not in model.layer_sites:
            cause = f"is declared at {listing(sites)}, with no rule that ties them"
        elif name in pasted and not info.aliases:
            cause = f"serves several layers that are all named {pasted[name]!r}"
        elif norms and adders[name] - norms and not info.aliases:
            cause = (
                f"is the bias of both a {min(adders[name] - norms)} and a {min(norms)}, as when "
                "the two layers have one name. Training moves them as one: give each its own"
            )
        else:
            continue
        yield Finding("suspect-tie", [name, *info.aliases], f"{name!r} {cause}.")
