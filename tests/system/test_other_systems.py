"""The fallback, with the differences of macOS and Windows imitated as CPython's source has them.

This is no run on those systems. Each scenario changes the standard library, and then imports torchshare.
"""

import os
from pathlib import Path

import pytest
import torch

from tests.compat.scenarios import run_scenarios

SCRIPT = """
import multiprocessing, multiprocessing.connection, multiprocessing.queues, multiprocessing.synchronize
import multiprocessing.heap, multiprocessing.pool, multiprocessing.popen_fork, select, threading
import numpy, torch, torch._dynamo
from multiprocessing import reduction

fork = multiprocessing.get_context("fork")


def macos():
    def get_value(self):
        raise NotImplementedError

    sys.platform = "darwin"
    multiprocessing.synchronize.Semaphore.get_value = multiprocessing.queues.Queue.qsize = get_value
    vars(os).pop("memfd_create", None)
    del os.sched_getaffinity, os.sched_setaffinity


def windows():
    sys.platform = "win32"
    sys.modules["joblib"] = None  # It would look for the real thing.
    sys.modules["fcntl"] = sys.modules["resource"] = None
    vars(os).pop("memfd_create", None)
    del os.sched_getaffinity, os.sched_setaffinity, os.register_at_fork, os.geteuid
    del os.RTLD_NOLOAD, os.get_blocking, os.set_blocking, select.poll, reduction.DupFd


def double(grad):
    return grad * 2


def gradient(parameter):
    parameter.sum().backward()
    return parameter.grad.tolist()


def scenario(imitate):
    imitate()
    sys.modules["torchshare._native"] = None
    torch.multiprocessing._sharing_strategy = "file_system"  # the only one that those systems have
    import torchshare
    from torchshare._commands import doctor

    report = doctor.report()
    assert "transport: torch" in report and "features: all work" in report, report
    reader, writer = fork.Pipe()
    queues = fork.Queue(2), fork.SimpleQueue(), fork.JoinableQueue(), torchshare.Queue(2)
    for put, get in *((queue.put, queue.get) for queue in queues), (writer.send, reader.recv):
        parameter = torch.nn.Parameter(torch.ones(1))
        parameter.register_hook(lambda grad: grad * 2)
        put((parameter, torch.eye(2).to_sparse_csr(), torchshare.freeze([numpy.ones(3)])))
        arrived, matrix, frozen = get()
        assert gradient(arrived) == [2] and matrix.is_shared() and frozen[0].sum() == 3
        try:
            put(parameter * 2)
        except torchshare.TorchShareError as error:
            assert "detach()" in str(error)
        else:
            raise AssertionError("a non-leaf tensor was sent")
    with fork.Pool(1) as pool:
        assert pool.apply(gradient, (parameter,)) == [2]
    assert torchshare.check(parameter).ok and torchshare.stats().blocks == 0
    torchshare.uninstall()


in_fork(scenario, globals()[sys.argv[1]])
"""


@pytest.mark.parametrize("system", ["macos", "windows"])
def test_everything_crosses_by_torchs_transport(system):
    if not os.access(Path(torch.__file__).parent / "bin" / "torch_shm_manager", os.X_OK):
        pytest.skip("this build of torch cannot use its file_system strategy")
    run_scenarios(SCRIPT, system)
