"""Picks the fastest start method that is safe in this process right now."""

import contextlib
import multiprocessing
import os
import sys
import threading
from multiprocessing.context import BaseContext
from pathlib import Path

import torch

from ..._cuda import driver as _driver
from ..._patches import fork_server
from ..._system import openmp

# An optimizer's first step imports torch._dynamo, which takes about as long as torch itself.
_PRELOAD = ("torch", "torch._dynamo", "torchshare", "torchshare._training")
# Threads whose owners reset their locks in a forked child, or that hold none while they wait.
_HARMLESS_THREADS = ("torchshare", "QueueFeederThread", "tqdm_monitor")
_HARMLESS_NATIVE_THREADS = ("python", "pt_main_thread", "jemalloc_bg_thd")


def get_context() -> BaseContext:
    """Return the multiprocessing context to start workers with, as things stand now.

    That is `fork` where a forked child is sure to work. Once this process uses a GPU, a process group
    or other threads, it is `forkserver`, with torch imported in the server.
    """
    return context_for(None)


def context_for(start_method: str | None) -> BaseContext:
    methods = multiprocessing.get_all_start_methods()
    if start_method is None:
        start_method = "fork" if _fork_is_safe() else "forkserver" if "forkserver" in methods else "spawn"
    elif start_method not in methods:
        raise ValueError(f"start_method={start_method!r} is not valid: give None or one of {methods}.")
    if start_method == "forkserver":
        fork_server.preload(_PRELOAD)
    return multiprocessing.get_context(start_method)


def _fork_is_safe() -> bool:
    return (
        sys.platform == "linux"
        and openmp.survives_fork()
        and not _accelerator_started()
        and not (torch.distributed.is_available() and torch.distributed.is_initialized())
        and not _has_python_threads()
        and not _has_native_threads()
    )


def _accelerator_started() -> bool:
    return _driver.started() or torch.xpu.is_initialized()


def _has_python_threads() -> bool:
    """Another thread may hold a lock at the fork, and nothing would release it in the child."""
    return any(
        thread is not threading.current_thread() and not _is_harmless(thread)
        for thread in threading.enumerate()
    )


def _is_harmless(thread: threading.Thread) -> bool:
    return thread.name.startswith(_HARMLESS_THREADS) or type(thread).__module__ == "tqdm._monitor"


def _has_native_threads() -> bool:
    """Whether native code runs a thread that makes a fork unsafe, judged by the threads' names.

    Autograd, torch's inter-op pool, gloo and gRPC name their threads. The threads of OpenMP and OpenBLAS,
    which do a forked child no harm, keep the name of the process.
    """
    known = {str(thread.native_id) for thread in threading.enumerate()}
    try:
        usual = (Path("/proc/self/comm").read_bytes().strip(), *map(os.fsencode, _HARMLESS_NATIVE_THREADS))
        tasks = list(Path("/proc/self/task").iterdir())
    except OSError:
        return True
    for task in tasks:
        with contextlib.suppress(OSError):  # the thread has just ended
            if not (task / "comm").read_bytes().startswith(usual) and _native_id(task) not in known:
                return True
    return False


def _native_id(task: Path) -> str:
    """A thread's id as Python knows it. A /proc of an outer PID namespace names its folder differently."""
    lines = (task / "status").read_text(errors="replace").splitlines()
    return next((line.split()[-1] for line in lines if line.startswith("NSpid:")), task.name)
