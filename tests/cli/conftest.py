import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from paramreg.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder that holds the YAML examples."""
    for path in (Path(__file__).parents[2] / "examples").glob("*.yaml"):
        shutil.copy(path, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(words, *more):
        with pytest.raises(SystemExit) as stop:
            main([*words.split(), *map(str, more)])
        result = Result(stop.value.code, *capsys.readouterr())
        assert "Unexpected" not in result.err
        return result

    return run
