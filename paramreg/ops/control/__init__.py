"""Operators that count, check or steer a run."""

from paramreg.ops.control import branches, counters, guards, python, recurrent
