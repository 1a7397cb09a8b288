"""Damaged files load or raise a `ParamregError`. For a long search: `python -m tests.fuzz`."""
