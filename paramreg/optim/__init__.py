"""Optimizers. Each steps a parameter once, however many names it has."""

from paramreg.optim.base import Optimizer
from paramreg.optim.rules import SGD, Adagrad, Adam, AdamW, RMSProp
from paramreg.optim.schedules import CosineDecay, ExponentialDecay, LinearDecay, StepDecay, Warmup

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineDecay",
    "ExponentialDecay",
    "LinearDecay",
    "Optimizer",
    "RMSProp",
    "StepDecay",
    "Warmup",
]
