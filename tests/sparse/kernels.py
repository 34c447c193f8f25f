"""A fixture that runs a test with the extension's kernels, and again with those that stand in for them."""

import pytest

from torchshare._sparse import gather, gather_numpy


@pytest.fixture(scope="module", params=["native", "numpy"])
def kernels(request):
    if request.param == "native" and gather.kernels is gather_numpy:
        pytest.skip("there is no extension")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(gather, "kernels", gather_numpy)
        yield
