"""Operators that count, check or steer a run."""

from paramreg.ops.control import counters, guards, halt, python, recurrent
