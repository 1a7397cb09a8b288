"""A short, repeatable round of each fuzz target."""

import random

import pytest

from tests.fuzz.targets import Targets

ROUNDS = 200


@pytest.mark.parametrize("name", Targets.NAMES)
def test_damage_is_harmless_or_refused(tmp_path, name):
    targets, rng = Targets(tmp_path), random.Random(0)
    accepted = sum(targets.accepts(name, rng.randbytes(96)) for _ in range(ROUNDS))
    assert 0 < accepted < ROUNDS
