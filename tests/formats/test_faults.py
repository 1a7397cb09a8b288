"""Kills and full disks amid every kind of save: the old or the new always loads, whole."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.peers import ROOT
from tests.support.saboteur import SAVES


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kind", SAVES)
def test_a_save_is_all_or_nothing(kind, tmp_path):
    command = [sys.executable, "-m", "tests.support.saboteur", kind, tmp_path]
    report = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert len(report["kills"]) >= 100 and set(report["kills"]) == {"old", "new"}
    assert len(report["full disks"]) >= 20 and set(report["full disks"]) == {"old"}
    assert report["litter"] == []
