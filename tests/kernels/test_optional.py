"""numba is optional, also when it is installed. Each test has a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytest.importorskip("numba")

#: Under the gradient of a sum, each step of Adam moves every weight by the rate.
TRAIN = """
import json, os, signal, sys, warnings
import paramreg as pr

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
model = pr.ModelHelper("m")
small, large = (model.create_param(n, (s, s), pr.init.Constant(1)) for n, s in zip("ab", (2, 256)))
loss = model.net.SumElements(small) + model.net.SumElements(large)
net, ws = pr.optim.Adam(0.125).minimize(model, loss), pr.Workspace(model)
{before}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    try:
        ws.run(net), ws.run(net)
    except KeyboardInterrupt:
        pass
weights = sorted({{round(float(f(ws[name])), 4) for name in "ab" for f in (np.min, np.max)}})
print(json.dumps([weights, [str(warning.message) for warning in caught]]))
"""


def trained(cache, before="", **settings):
    """The distinct weights after two steps, and the warnings."""
    script = "import numpy as np" + TRAIN.format(before=textwrap.dedent(before))
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PARAMREG_FAST": "1"} | settings
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "settings",
    [
        {"NUMBA_DISABLE_JIT": "1"},
        {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"},
    ],
)
def test_numbas_own_settings_change_nothing(tmp_path, settings):
    assert trained(tmp_path, **settings) == [[0.75], []]


@pytest.mark.parametrize(
    ("before", "told"),
    [
        ("open(sys.path[0] + '/numba.py', 'w').write('1 / 0')", "ZeroDivisionError"),
        ("import numba.core.ccallback as c; c.CFunc.compile = None", "computes with numpy"),
        ("import numba.core.caching as c; c.CacheImpl._locator_classes = []", "NUMBA_CACHE_DIR"),
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))", "NUMBA_CACHE_DIR"),
    ],
    ids=["does not import", "does not compile", "has no folder", "has a full disk"],
)
def test_a_numba_that_fails_costs_one_warning(tmp_path, before, told):
    weights, (warning,) = trained(tmp_path, f"sys.path.insert(0, {str(tmp_path)!r}); {before}")
    assert weights == [0.75] and told in warning


def test_damaged_machine_code_is_compiled_anew(tmp_path):
    trained(tmp_path)
    files = list(tmp_path.rglob("*.nbc"))
    for path in files:
        path.write_bytes(path.read_bytes()[:-900] + bytes(900))
    assert files and trained(tmp_path) == [[0.75], []]


def test_ctrl_c_while_an_update_compiles_changes_nothing(tmp_path):
    before = """
        import numba.core.ccallback as c
        compile = c.CFunc.compile
        c.CFunc.compile = lambda self: signal.raise_signal(signal.SIGINT) or compile(self)
    """
    assert trained(tmp_path, before) == [[1], []]


def test_ctrl_c_between_two_updates_waits_for_the_whole_step(tmp_path):
    before = """
        from paramreg import kernels
        update, calls = kernels.update, []
        def interrupted(*args):
            calls.append(args)
            if len(calls) == 2:
                signal.raise_signal(signal.SIGINT)
            return update(*args)
        kernels.update = interrupted
    """
    assert trained(tmp_path, before, PARAMREG_FAST="0") == [[0.875], []]


def test_a_terminal_is_told_of_compiling_and_only_then(tmp_path):
    before = """
        class Terminal:
            isatty, flush = lambda _: True, lambda _: None
            write = lambda _, text: text.strip() and warnings.warn(text)
        sys.stderr = Terminal()
    """
    weights, (message,) = trained(tmp_path, before)
    assert weights == [0.75] and "compiling" in message
    assert trained(tmp_path, before) == [[0.75], []]
