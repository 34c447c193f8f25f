"""Each driver call fails in turn."""

import os
import pickle
import re
import tempfile
from multiprocessing.reduction import ForkingPickler

import pytest

from tests.support import ROOT
from torchshare import TorchShareError
from torchshare._commands.selftest.cuda.driver_checks import holding
from torchshare._cuda import allocations
from torchshare._cuda import driver as _driver

from .simulation import NOT_SUPPORTED, UNKNOWN, driver, forget, held, peer, settle, simulated, trace


def whole_life(message):
    _driver.devices()
    pickle.loads(ForkingPickler.dumps(allocations.create(0, 4)))
    settle()  # or the calls of the release and of the next line would come in any order
    pickle.loads(message)
    settle()


def fail_at(_, position, message):
    """Return what the failure said, as an error or on stderr, and what is held afterwards."""
    with tempfile.TemporaryFile() as stderr:
        os.dup2(stderr.fileno(), 2)
        driver().simulatorFail(position, UNKNOWN)
        said = ""
        try:
            whole_life(message)
        except TorchShareError as error:
            said = str(error)
        settle()
        allocations.create(0, 4)  # the driver still serves, and a release that failed is tried again
        settle()
        stderr.seek(0)
        return said + stderr.read().decode(), held()


@pytest.mark.slow
@simulated
def test_every_failure_names_its_call_and_leaks_nothing():
    with peer() as sender:
        message = sender.call(
            lambda kept: bytes(ForkingPickler.dumps(vars(kept).setdefault("it", holding(b"x"))))
        )
        with peer() as victim:
            calls = victim.call(lambda _: (forget(), whole_life(message), trace())[2])
        calls = [call.removesuffix("_v2") for call in calls]
        declared = re.findall(r"X\(\w+, (cu\w+)", (ROOT / "torchshare/csrc/cuda/api.h").read_text())
        assert set(calls) == set(declared) - {"cuGetErrorName"}
        for position, call in enumerate(calls):
            with peer() as victim:
                said, left = victim.call(fail_at, position, message)
            assert said.count(" failed with ") == 1, (position, said)
            assert f"{call} failed with CUDA_ERROR_UNKNOWN (999)" in said, (position, said)
            assert left == {}, (position, call)


@simulated
def test_a_peer_that_the_driver_turns_down_does_not_stop_an_allocation():
    allocations.create(0, 4)
    forget()
    allocations.create(0, 4)
    own_grant = trace().index("cuMemSetAccess")
    driver().simulatorFail(own_grant + 1, NOT_SUPPORTED)
    assert allocations.create(0, 4).size
    settle()
    driver().simulatorFail(own_grant, NOT_SUPPORTED)
    with pytest.raises(TorchShareError, match="cuMemSetAccess"):
        allocations.create(0, 4)
