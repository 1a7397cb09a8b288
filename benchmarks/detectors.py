"""Random weights for the detectors in ../shared/detection. It also runs on Caffe2's Python 3.9."""

import re
from pathlib import Path

import numpy as np
from google.protobuf import text_format

FOLDER = Path(__file__).parents[2] / "shared" / "detection"
FASTER_RCNN, MASK_RCNN = "detectron-faster-rcnn", "mask-rcnn-2go"
ANCHORS = np.float32(
    [
        [8 - w, 8 - h, 7 + w, 7 + h]
        for s in (16, 32, 64)
        for w, h in ((s, s), (s, 2 * s), (2 * s, s))
    ]
)
WIDTHS = {"rpn_cls_logits": 9, "rpn_bbox_pred": 36, "cls_score": 81, "bbox_pred": 324}
WIDTHS.update(conv0_bn=16, mask_fcn_logits=81)
#: Per workload: the net, how much narrower ResNet-50 is, and the image's size.
WORKLOADS = {"faster_rcnn": (FASTER_RCNN, 4, (480, 640)), "mask_rcnn": (MASK_RCNN, 1, (320, 448))}


def read(name, net):
    """Fill an empty NetDef with a detector's predict net."""
    return text_format.Parse((FOLDER / name / "predict_net.pbtxt").read_text(), net)


def _all_ops(net):
    for op in net.op:
        yield op
        for argument in op.arg:
            yield from _all_ops(argument.n)


def _width(blob, narrower):
    """The channels of ResNet-50's layers, and plausible ones for the mobile net's."""
    found = re.match(r"res(\d).*_branch(2a|2b)?", blob)
    if found:
        return ((16 if found[2] else 64) << int(found[1])) // narrower
    found = re.search(r"xif(\d)", blob)
    if found:
        return min(16 << int(found[1]), 128)
    return {"conv1": 64 // narrower, "conv_rpn": 1024 // narrower}[blob]


def weights(net, narrower=1, background=0.0, seed=0):
    """Arrays by name, with ResNet-50 so many times narrower, and this bias for the background."""
    ops, rng = list(_all_ops(net)), np.random.RandomState(seed)
    settings = [{argument.name: argument.i for argument in op.arg} for op in ops]
    fixed = dict(WIDTHS)
    for op, setting in reversed(list(zip(ops, settings))):
        if setting.get("group", 1) > 1:
            fixed[op.input[0]] = fixed[op.output[0]] = setting["group"]
        elif op.type == "ResizeNearest":
            fixed[op.input[0]] = fixed[op.output[0]]
    channels, arrays = {"data": 3}, {"anchor": ANCHORS}
    for op, setting in zip(ops, settings):
        if op.type in ("Conv", "FC"):
            blob = op.output[0]
            width = channels[blob] = fixed.get(blob) or _width(blob, narrower)
            shape = (channels[op.input[0]] // setting.get("group", 1),)
            shape += (setting["kernel"],) * 2 if op.type == "Conv" else ()
            gain = 0.1 if "bbox_pred" in blob else 1.0  # Boxes that leave the image would tie.
            arrays[op.input[1]] = gain * rng.randn(width, *shape) / np.sqrt(np.prod(shape))
            arrays.update({bias: 0.1 * rng.randn(width) for bias in op.input[2:]})
        elif op.input and op.output:
            channels[op.output[0]] = channels.get(op.input[0])
    arrays["cls_score_b"] *= 15  # So that some classes pass the threshold.
    arrays["cls_score_b"][0] = background
    return {name: array.astype("f") for name, array in arrays.items()}


def workload(name, net):
    """Fill an empty NetDef, and return its weights and its feeds."""
    folder, narrower, size = WORKLOADS[name]
    return weights(read(folder, net), narrower), image(*size)


def image(height, width, seed=0):
    data = np.random.RandomState(seed).randn(1, 3, height, width)
    return {"data": data.astype("f"), "im_info": np.float32([[height, width, 1.25]])}
