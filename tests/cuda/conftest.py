import pytest

from . import simulation


@pytest.fixture(scope="session", autouse=True)
def simulator(tmp_path_factory):
    """The folder that holds the simulated libcuda.so.1."""
    return simulation.build(tmp_path_factory.mktemp("simulator"))
