"""The package works outside the checkout, installed from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import paramreg as pr
from tests.support.peers import absent, program

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "-q")


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def sources(tmp_path):
    """A copy of what is packaged, so that building leaves the checkout alone."""
    fetch = [*PIP, "download", "--retries=0", "--dest", tmp_path / "backend", "setuptools"]
    if subprocess.run(fetch, capture_output=True).returncode:
        absent("pip cannot download the build backend")
    copy = tmp_path / "sources"
    shutil.copytree(
        ROOT / "paramreg", copy / "paramreg", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(sources):
    call(*PIP, "wheel", "--no-deps", "--wheel-dir", sources / "dist", sources)
    return next((sources / "dist").glob("*.whl"))


def git_url(sources):
    git = (
        program("git"),
        "-C",
        sources,
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.com",
    )
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        call(*git, *words)
    return f"git+{sources.as_uri()}"


@pytest.mark.parametrize("packaged", [wheel, git_url])
def test_builds_inspects_and_runs_the_siamese_model(tmp_path, sources, packaged):
    site = tmp_path / "site"
    call(*PIP, "install", "--no-deps", "--no-compile", "--target", site, packaged(sources))
    shutil.rmtree(sources)
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = call(sys.executable, "-c", "import paramreg; print(paramreg.__file__)", **there)
    assert Path(where.strip()).is_relative_to(site)
    assert (site / "paramreg/formats/yaml/model.schema.json").is_file()

    images = np.random.default_rng(0).random((2, 3, 64))
    feeds = dict(zip(("left/image", "right/image"), images))
    np.savez(tmp_path / "images.npz", **feeds)
    command, example = site / "bin/paramreg", ROOT / "examples/siamese.yaml"
    call(command, "build", example, "-o", "nets", **there)
    assert "right/fc1_w" in call(command, "inspect", "nets", **there)
    got = json.loads(call(command, "run", "nets", "-i", "images.npz", "--json", **there))
    model = pr.load_yaml(example)
    expected = pr.Workspace(model).run(model.net, feeds, ["distance"])["distance"]
    np.testing.assert_allclose(got["distance"]["values"], expected, rtol=1e-6)


@pytest.mark.parametrize("command", ["inspect m", "check m", "repair m -o new"])
def test_a_command_on_a_checkpoint_needs_no_engine(tmp_path, command):
    table = np.array([1, 2], ml_dtypes.bfloat16)
    pr.save_checkpoint(tmp_path / "m/model.safetensors", {"wte.weight": table})
    (tmp_path / "m/config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    line = [sys.executable, "-X", "importtime", "-m", "paramreg", *command.split()]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    modules = {text.rpartition("|")[2].strip() for text in done.stderr.splitlines()}
    assert "paramreg.checkpoints.reader" in modules
    assert not {"paramreg.ops", "google.protobuf", "torch", "ml_dtypes"} & modules
