"""Builds the simulated driver, and runs tests against it."""

import ctypes
import functools
import multiprocessing
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch

from tests.support import run_command
from torchshare._commands.selftest.cuda.harness import Peer
from torchshare._cuda import driver as _driver

from . import host_torch

TORCH = Path(torch.__file__).parent
SOURCES = Path(__file__).parent / "simulator"
OUT_OF_MEMORY, DEINITIALIZED, NOT_SUPPORTED, UNKNOWN = 2, 4, 801, 999

_library = None

needs_host_torch = pytest.mark.skipif(not host_torch.POSSIBLE, reason="needs a CPU build of torch")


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
    _library = folder / "libcuda.so.1"
    result = compile_cpp(
        "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", SOURCES / "libcuda.cpp", "-o", _library
    )
    assert result.returncode == 0, result.stderr
    return folder


def build_accelerator(folder):
    libraries, output = TORCH / "lib", folder / "accelerator.so"
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu", "-o", output]
    linking.append(f"-Wl,-rpath,{sys.prefix}/lib")  # conda's torch needs conda's libstdc++
    result = compile_cpp("-std=c++20", "-shared", "-fPIC", SOURCES / "accelerator.cpp", *linking)
    assert result.returncode == 0, result.stderr
    return str(output)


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


def peer(**environment):
    """Another process with a driver of its own. Make it before this one starts CUDA."""
    assert not _driver.started()
    result = Peer("fork")
    result.call(lambda _: os.environ.update(environment))
    return result


def in_child(function, *args, **kwargs):
    """Run `function` in a forked process, since a driver cannot be unloaded. Any misuse of it fails."""

    def run():
        try:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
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


def simulated(test):
    return functools.wraps(test)(lambda *args, **kwargs: in_child(test, *args, **kwargs))


def with_cuda_tensors(test):
    """As `simulated`, with a torch that can make CUDA tensors."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        host_torch.install()
        test(*args, **kwargs)

    return needs_host_torch(simulated(run))


def python(*arguments, simulator=None, **environment):
    """Run a fresh interpreter, which finds the simulator in the way that it would find a real driver."""
    environment = {"CUDA_VISIBLE_DEVICES": "0,1", **environment}
    if simulator:
        environment["LD_LIBRARY_PATH"] = f"{simulator}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    return run_command([sys.executable, *arguments], env=environment, check=False, timeout=170)
