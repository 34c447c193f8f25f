import warnings

import pytest

from torchshare import TorchShareWarning


@pytest.fixture(autouse=True)
def nothing_is_left_out():
    """A test that expects something to be dropped says so with `pytest.warns`."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", TorchShareWarning)
        yield
