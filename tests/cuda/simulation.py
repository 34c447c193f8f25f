"""Builds the simulated driver, and runs tests against it.

Tests that make CUDA tensors also need torch's CUDA build and the stand-in runtime. `make test-cuda-build`
provides both, and those tests are skipped elsewhere.
"""

import ctypes
import functools
import gc
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch

from tests.support import run_command
from torchshare._commands.selftest.cuda.harness import Peer
from torchshare._cuda import driver as _driver

from .stand_in import run as stand_in

TORCH = Path(torch.__file__).parent
SOURCES = Path(__file__).parent / "simulator"
OUT_OF_MEMORY, DEINITIALIZED, NOT_SUPPORTED, UNKNOWN = 2, 4, 801, 999

_library = None

ON_STAND_IN = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "standInBytes")
needs_stand_in = pytest.mark.skipif(not ON_STAND_IN, reason="run by `make test-cuda-build`")


def cuda_headers():
    """The folder of a cuda.h of version 13 or later: from NVIDIA's package, or else from a toolkit."""
    folders = [Path(entry, "nvidia", "cu13") for entry in sys.path]
    folders += [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    for folder in folders:
        header = folder / "include" / "cuda.h"
        if (
            header.exists()
            and int(re.search(rb"#define CUDA_VERSION (\d+)", header.read_bytes())[1]) >= 13000
        ):
            return header.parent
    pytest.fail(
        "These tests need cuda.h 13 or later: pip install 'nvidia-cuda-runtime>=13,<14'", pytrace=False
    )


def compile_cpp(*arguments):
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-isystem", cuda_headers()]
    flags += ["-isystem", TORCH / "include"]
    flags += ["-idirafter", Path(sys.prefix, "include")]  # conda keeps torch's headers here
    return subprocess.run([os.environ.get("CXX", "c++"), *flags, *arguments], capture_output=True, text=True)


def build(folder):
    global _library
    if ON_STAND_IN:  # which has built and loaded the driver
        _library = stand_in.DRIVER
        return _library.parent
    _library = folder / "libcuda.so.1"
    result = compile_cpp(
        "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", SOURCES / "libcuda.cpp", "-o", _library
    )
    assert result.returncode == 0, result.stderr
    return folder


@functools.cache
def driver():
    """The simulator. Once it is loaded, the product's dlopen of "libcuda.so.1" finds it by that name."""
    library = ctypes.CDLL(_library)
    library.simulatorTrace.restype = library.simulatorMisuses.restype = ctypes.c_char_p
    return library


def settle():
    """Wait until what has been dropped is released."""
    _driver.native().wait_for_releases()


def forget():
    settle()
    driver().simulatorForget()


def trace():
    settle()
    return driver().simulatorTrace().decode().split()


def held(_=None):
    """What this process holds of the simulated GPUs. Each handle is a descriptor too."""
    for thread in threading.enumerate():
        if thread.name == "torchshare answer" and thread.is_alive():
            thread.join()  # It closes its descriptor only after the receiver has it.
    settle()
    with os.scandir("/proc/self/fd") as entries:
        descriptors = sum("simulated-gpu" in os.readlink(entry) for entry in entries if os.path.exists(entry))
    counts = {
        "handles": driver().simulatorHandles(),
        "mappings": driver().simulatorMappings(),
        "reservations": driver().simulatorReservations(),
        "contexts": driver().simulatorContextDepth(),
        "descriptors": descriptors,
    }
    return {name: count for name, count in counts.items() if count}


def allocated(_=None):
    """The bytes that torch's allocator has given out, including those that only an export still keeps."""
    gc.collect()
    torch.cuda.ipc_collect()
    return torch.cuda.memory_allocated()


def managed_tensor(capsule):
    """The address of the DLManagedTensor in a DLPack capsule."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")


def _remove_torchs_counters(pid):
    """Torch removes the file of its IPC counters in an exit handler, which a forked process does not run."""
    for path in Path("/dev/shm").glob(f"torch_{pid}_*"):
        path.unlink(missing_ok=True)


def _renew_thread_pool(_=None):
    """After a fork torch renews this pool without a lock, and autograd's threads for two GPUs race."""
    torch.set_num_threads(1)


class _Peer(Peer):
    def kill(self):
        super().kill()
        _remove_torchs_counters(self.process.pid)


def peer(**environment):
    """Another process with a driver of its own. Make it before this one starts CUDA."""
    assert not _driver.started()
    result = _Peer("fork")
    result.call(lambda _: os.environ.update(environment))
    result.call(_renew_thread_pool)
    return result


def in_child(function, *args, **kwargs):
    """Run `function` in a forked process, since a driver cannot be unloaded. Any misuse of it fails."""

    def run():
        try:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            _renew_thread_pool()
            driver()
            function(*args, **kwargs)
            settle()
            assert driver().simulatorMisuses() == b""
        except BaseException:
            traceback.print_exc()
            sys.exit(1)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        process.join(120)
        assert process.exitcode == 0, "the test's process failed; see its output"
    finally:
        process.kill()
        _remove_torchs_counters(process.pid)


def simulated(test):
    return functools.wraps(test)(lambda *args, **kwargs: in_child(test, *args, **kwargs))


def with_cuda_tensors(test):
    return needs_stand_in(simulated(test))


def python(*arguments, simulator=None, **environment):
    """Run a fresh interpreter, which finds the simulator in the way that it would find a real driver."""
    environment = {"CUDA_VISIBLE_DEVICES": "0,1", **environment}
    if simulator:
        environment["LD_LIBRARY_PATH"] = f"{simulator}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    return run_command([sys.executable, *arguments], env=environment, check=False, timeout=170)
