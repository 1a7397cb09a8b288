"""paramreg's models through `to_module`, stepped as `with_torch` steps the hand-written ones."""

import torch

import paramreg as pr
from benchmarks import measure, with_native, with_torch
from paramreg.torch import to_module


def train(model, batch, kind, **settings):
    module, inputs = to_module(model, pr.Workspace(model), outputs="loss"), model.inputs

    def loss_of(batch):
        return module(*[batch[name] for name in inputs])

    return with_torch.train([module], loss_of, batch, kind, **settings)


def train_siamese():
    return train(with_native.siamese(), measure.siamese_batch(), torch.optim.SGD, momentum=0.9)


def train_rnn():
    return train(with_native.recurrence(32, 256, 128), measure.rnn_batch(), torch.optim.Adam)


def resnet50():
    model, scores, feeds = with_native._resnet50()
    module = to_module(model, pr.Workspace(model), outputs=scores)
    return with_torch._infer(module, torch.from_numpy(feeds["image"]))


if __name__ == "__main__":
    measure.main(globals())
