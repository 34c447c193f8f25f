"""The stand-in runtime refuses what CUDA refuses, so that a test cannot pass on it by accident."""

import ctypes
import multiprocessing
import pickle
import signal
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from .simulation import in_child, peer, with_cuda_tensors


def ones():
    return torch.ones(2, device="cuda:0")


@with_cuda_tensors
def test_memory_from_ipc_dies_with_its_exporter():
    with peer() as exporter:
        tensor = exporter.call(lambda _: ones())
        assert (tensor + 1).tolist() == [2, 2]
    for use in tensor.cpu, tensor.sum:
        with pytest.raises(RuntimeError, match="illegal memory access"):
            use()


@with_cuda_tensors
def test_a_handle_cannot_be_opened_in_the_process_that_made_it():
    with pytest.raises(RuntimeError, match="invalid device context"):
        pickle.loads(ForkingPickler.dumps(ones()))


@with_cuda_tensors
def test_a_handle_cannot_be_opened_on_another_gpu():
    with peer(CUDA_VISIBLE_DEVICES="1") as other, pytest.raises(RuntimeError, match="peer access"):
        other.call(lambda _, message: pickle.loads(message), bytes(ForkingPickler.dumps(ones())))


@with_cuda_tensors
def test_cuda_fails_after_a_fork():
    def child():
        assert ctypes.CDLL(None).cudaDeviceSynchronize() == 3  # cudaErrorInitializationError

    assert torch.cuda.is_available()
    in_child(child)


@with_cuda_tensors
def test_a_kernel_that_it_lacks_is_an_error():
    with pytest.raises(RuntimeError, match="no kernel image"):
        ones().sinh()


@with_cuda_tensors
def test_the_host_cannot_read_device_memory():
    def read():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(ones().data_ptr(), 1)

    reader = multiprocessing.get_context("fork").Process(target=read)
    reader.start()
    reader.join(60)
    assert reader.exitcode == -signal.SIGSEGV
