"""What a type checker makes of a user's code. `make lint` runs mypy on this file.

mypy is strict, so each `type: ignore` here fails unless its line is an error.
"""

from typing import Any

import paramreg as pr
from paramreg import BlobReference, layers, optim


@pr.register_op
class Halve(pr.Operator):
    def run(self, x: Any) -> Any:
        return x / 2


def correct(model: pr.ModelHelper, x: BlobReference, labels: BlobReference) -> BlobReference:
    net = model.net
    left, right = net.Split(net.Relu(x, "hidden"), 2, axis=1)
    _, sizes = net.Concat([left, right], ["joined", "sizes"])
    _, loss = net.SoftmaxWithLoss([net.Reshape([x, sizes]), labels])
    optim.Adam(model.input("lr", ())).minimize(model, loss)
    net.Where([x[:, -1] > 0, net.add(Halve, x.T), net.add("Halve", x)])
    layers.cross_entropy(model, net.Dropout(x, ratio=0.1, is_test=0), "loss", labels)
    return net.MaxPool(x, kernel=2, strides=(1, 2), order="NHWC")


def mistaken(net: pr.Net, x: BlobReference) -> None:
    net.Rleu(x)  # type: ignore[attr-defined]
    net.FC([x, x, x], axes=1)  # type: ignore[call-arg]
    net.FC([x, x, x], axis="1")  # type: ignore[arg-type]
    net.Squeeze(x)  # type: ignore[call-arg]
    net.Relu(x).shpae()  # type: ignore[attr-defined]
    net.Concat([x, x]).shpae()  # type: ignore[attr-defined]
