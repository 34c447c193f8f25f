import os
import threading

import pytest
import torch
from hypothesis import settings

import torchshare
from tests.support import START_METHODS, Peer

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under spawn every child imports torch, so such a test is slow. The longest files start first."""
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("method") == "spawn":
            item.add_marker("slow")
    items.sort(key=lambda item: item.path.parent.name != "csrc" and item.path.stem != "test_cpython")


@pytest.fixture(autouse=True)
def _feeders_finish():
    """A queue's feeder holds an item a little past its delivery, and the next test would count its blocks."""
    earlier = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - earlier:
        if thread.name == "QueueFeederThread":
            thread.join(1)  # It stays if its queue is still open.


@pytest.fixture(scope="module")
def peer():
    """A process that shares nothing with this one but what it is sent."""
    with Peer("forkserver") as process:
        yield process


@pytest.fixture(params=START_METHODS)
def method(request):
    return request.param


@pytest.fixture
def configure():
    """`torchshare.configure`, undone after the test."""
    from torchshare._config import options

    before, changed = dict(os.environ), {}

    def change(**values):
        for name in values:
            changed.setdefault(name, getattr(options, name))
        torchshare.configure(**values)

    yield change
    torchshare.configure(**changed)
    for name in [name for name in os.environ if name.startswith("TORCHSHARE_") and name not in before]:
        del os.environ[name]
