"""The optimizers' update rules and learning rates."""

from paramreg.ops.updates import adagrad, adam, learning_rate, rmsprop, sgd, step_sizes
