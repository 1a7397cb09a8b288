import textwrap

import pytest

from paramreg.formats.yaml import load_yaml


@pytest.fixture
def load(tmp_path):
    """Loads a model from its text, as the file model.yaml."""

    def load_text(text, **limits):
        path = tmp_path / "model.yaml"
        data = textwrap.dedent(text).lstrip("\n").encode() if isinstance(text, str) else text
        path.write_bytes(data)
        return load_yaml(path, **limits)

    return load_text
