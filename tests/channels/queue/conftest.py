import pytest

from tests.support import ON_HEAP, settled


@pytest.fixture(params=["heap", "torch"] if ON_HEAP else ["torch"])
def transport(request, configure):
    """Runs a test on a queue in the heap, and on the standard queue that stands in for it."""
    if request.param == "torch":
        configure(transport="torch")
    return request.param


@pytest.fixture
def blocks():
    """Gives the number of blocks that the test has added to the heap so far."""
    before = settled().blocks
    return lambda: settled().blocks - before
