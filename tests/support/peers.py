"""Real Caffe2 and PyTorch, each in its own process, and the public models."""

import inspect
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import peer_server

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
PEERS = Path(os.environ.get("PARAMREG_PEERS", Path.home() / ".cache" / "paramreg-peers"))


def absent(reason):
    """Skip, except in CI, which must run every comparison."""
    (pytest.fail if os.environ.get("PARAMREG_REQUIRE_PEERS") else pytest.skip)(reason)


def program(name):
    """The path of a program, beside this Python or on the PATH, that the test cannot do without."""
    found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    return found or absent(f"{name} is not installed")


class PeerError(Exception):
    """The function raised, or the peer crashed."""


class Peer:
    """`peer(function, *args)` runs a self-contained function there; `np` is already imported."""

    def __init__(self, name):
        if not (PEERS / name / "ready").exists():
            absent(f"the {name} peer is not installed; run 'make peers'")
        self.python = str(PEERS / name / "bin" / "python")
        self.process = None

    def __call__(self, function, *args, **kwargs):
        if self.process is None:
            self.process = subprocess.Popen(
                [self.python, peer_server.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        source = textwrap.dedent(inspect.getsource(function))
        peer_server.send(self.process.stdin, (source, function.__name__, args, kwargs))
        try:
            succeeded, result = peer_server.receive(self.process.stdout)
        except EOFError:
            self.close()
            raise PeerError("the peer crashed") from None
        if not succeeded:
            raise PeerError(result)
        return result

    def close(self):
        if self.process is not None:
            self.process.communicate()
            self.process = None


def run_in_caffe2(nets, feeds, fetch):
    """For `caffe2(run_in_caffe2, ...)`: feed, run serialized nets in turn, and fetch."""
    from caffe2.python import workspace

    workspace.ResetWorkspace()
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    for net in nets:
        workspace.C.run_net_once(net)
    return {name: workspace.FetchBlob(name) for name in fetch}
