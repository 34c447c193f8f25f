import ctypes.util
import os

import pytest
import torch

from torchshare import TorchShareError, cuda
from torchshare._cuda import driver as _driver

from .simulation import ON_STAND_IN, python, simulated, trace, with_cuda_tensors

LOADED = "any('libcuda.so' in line for line in open('/proc/self/maps'))"


@pytest.mark.slow
def test_import_does_not_load_the_driver(simulator):
    script = f"""
import torch
before = {LOADED}
import torchshare, torchshare.cuda
assert not torchshare.cuda.driver.started() and {LOADED} == before
torchshare.cuda.driver.devices()
assert torchshare.cuda.driver.started() and {LOADED}
"""
    result = python("-c", script, simulator=simulator)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_without_the_extension():
    script = """
import sys
sys.modules["torchshare._native"] = None
import torch, torchshare.cuda as cuda
torch.version.cuda = "13.0"
assert not cuda.is_available() and not cuda.driver.supports(0) and not cuda.driver.started()
cuda.empty(1)
"""
    assert "CUDA is unavailable: the C++ extension is missing" in python("-c", script).stderr


@pytest.mark.slow
def test_without_a_gpu_the_selftest_says_why_and_fails():
    result = python("-m", "torchshare", "selftest", "--cuda", CUDA_VISIBLE_DEVICES="")
    has_driver = ON_STAND_IN or ctypes.util.find_library("cuda")
    reason = "cuInit failed" if has_driver else "the NVIDIA driver cannot be loaded"
    assert result.returncode == 1 and f"CUDA is unavailable: {reason}" in result.stdout


@simulated
def test_with_a_cpu_build_of_torch():
    torch.version.cuda = None
    assert not cuda.is_available() and not _driver.supports("cuda:0")
    with pytest.raises(TorchShareError, match="CUDA is unavailable: this build of torch"):
        cuda.empty(3)
    assert trace() == []


@simulated
def test_with_a_driver_and_no_gpu():
    torch.version.cuda = "13.0"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not cuda.is_available() and not _driver.started()
    with pytest.raises(TorchShareError, match="CUDA is unavailable: cuInit failed with CUDA_ERROR_NO_DEVICE"):
        cuda.empty(3)


@with_cuda_tensors
def test_a_device_without_support_is_told_apart():
    os.environ["SIMULATED_GPUS"] = "svds"
    assert cuda.is_available()
    assert [_driver.supports(index) for index in range(5)] == [True, False, False, True, False]
    assert _driver.supports(torch.device("cuda")) and not _driver.supports("cpu")
    with pytest.raises(TorchShareError, match="cuda:1 cannot share memory"):
        cuda.empty(3, device=1)
    tensors = [torch.ones(2, device="cuda:0"), torch.ones(2, device="cuda:2")]
    with pytest.raises(TorchShareError, match="cuda:2 cannot share memory"):
        cuda.share(tensors)
    assert "cuMemCreate" not in trace()


@with_cuda_tensors
def test_with_no_device_that_has_support():
    os.environ["SIMULATED_GPUS"] = "vd"
    assert not cuda.is_available()


@simulated
def test_share_leaves_other_devices_alone_and_does_not_start_cuda():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LazyLinear(2))
    address = model[0].weight.data_ptr()
    assert cuda.share(model) is model
    assert model[0].weight.data_ptr() == address and trace() == []
    with pytest.raises(TypeError, match="not SGD"):
        cuda.share(torch.optim.SGD(model[0].parameters()))
