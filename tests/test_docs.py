"""The manual's code runs, its links resolve, and its generated page is current."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)")
SHELL = 'paramreg() { "$PYTHON" -m paramreg "$@"; }\n'
DOCTESTS = """
import doctest, importlib, sys
results = [doctest.testmod(importlib.import_module(name)) for name in sys.argv[1:]]
sys.exit(any(result.failed or not result.attempted for result in results))
"""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def python(*arguments, cwd):
    """Run a fresh interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, "PYTHON": sys.executable, "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def as_python(language, code):
    """A block as Python. Of a shell block, only the calls of `paramreg` are kept."""
    if language == "python":
        return code
    if language == "yaml":
        write = f"__import__('pathlib').Path('block.yaml').write_text({code!r})"
        return f"{write}; __import__('paramreg').load_yaml('block.yaml')"
    calls = re.findall(r"^paramreg .*", code.replace("\\\n", ""), re.MULTILINE)
    if language == "sh" and calls:
        command = ["sh", "-ec", SHELL + "\n".join(calls)]
        return f"__import__('subprocess').run({command!r}, check=True)"
    return ""


def run_page(text, folder):
    """Run a page's blocks in order, as one script whose line numbers are the page's."""
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += as_python(block[1], textwrap.dedent(block[2]))
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "page.py").write_text(script, encoding="utf-8")
    python("page.py", cwd=folder)


def anchors(page):
    """The fragments that GitHub gives a page's headings."""
    text = BLOCK.sub("", page.read_text("utf-8"))
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text("utf-8")))
    for path, fragment in LINK.findall(text):
        target = page.parent / path if path else page
        if not target.exists():
            yield path
        elif fragment and target.suffix == ".md" and fragment not in anchors(target):
            yield f"{path}#{fragment}"


@each_page
def test_code_blocks_run(page, tmp_path):
    if page.name in ("pytorch.md", "README.md"):
        pytest.importorskip("torch")
    run_page(page.read_text("utf-8"), tmp_path)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "1 / 0"),
        ("sh", "paramreg inspect absent.yaml\nparamreg --help"),
        ("yaml", "steps: [Absent]"),
    ],
)
def test_a_wrong_block_fails_at_its_line(language, code, tmp_path):
    with pytest.raises(AssertionError, match='page.py", line 8'):
        run_page(f"# Title\n\n```python\nx = 1\n```\n\n```{language}\n{code}\n```\n", tmp_path)


@each_page
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# It's `here`\n[1](a.md#its-here) [2](b.md) [3](#gone) [4](https://a.test)")
    assert list(broken_links(page)) == ["b.md", "#gone"]


def test_docstring_examples_run(tmp_path):
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted((ROOT / "paramreg").rglob("*.py"))
        if re.search(r"^ *>>> ", path.read_text("utf-8"), re.MULTILINE)
    ]
    assert modules
    python("-c", DOCTESTS, *modules, cwd=tmp_path)


def test_the_page_of_operators_is_current(tmp_path):
    python(ROOT / "docs/generate_operators.py", "operators.md", cwd=tmp_path)
    fresh, kept = (folder / "operators.md" for folder in (tmp_path, ROOT / "docs"))
    assert fresh.read_text("utf-8") == kept.read_text("utf-8"), "Run 'make docs'."
