import os

import pytest

from tests.support.peers import SHARED, Peer

if os.environ.get("PYTEST_XDIST_WORKER"):  # Workers would fight over the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def _peer(name):
    peer = Peer(name)
    yield peer
    peer.close()


@pytest.fixture(scope="session")
def caffe2():
    """Calls a function under real Caffe2."""
    yield from _peer("caffe2")


@pytest.fixture(scope="session")
def torch():
    """Calls a function where PyTorch and transformers are installed."""
    yield from _peer("torch")


@pytest.fixture(scope="session")
def shared():
    """The folder of public models and peer scripts beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("../shared is absent, as in a plain clone")
    return SHARED
