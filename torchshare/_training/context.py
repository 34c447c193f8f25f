"""How workers are started: by the fastest method that is safe right now, and how many of them."""

import multiprocessing
import os
import sys
import threading
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

import torch

from .._compat import probes
from .._cuda import driver
from .._system import cpus, interrupts, openmp

_GPU_WORKERS = 2  # each takes a CUDA context of some hundred MiB, and they share one device's time
# An optimizer's first step imports torch._dynamo, which takes about as long as torch itself.
_PRELOAD = ("torch", "torch._dynamo", "torchshare", "torchshare._training")
# Threads whose owners reset their locks in a forked child, or that hold none while they wait.
_HARMLESS_THREADS = ("torchshare", "QueueFeederThread", "tqdm_monitor")
_HARMLESS_NATIVE_THREADS = ("python", "pt_main_thread", "jemalloc_bg_thd")

_own_server: int | None = None  # the pid of the fork server, if it was started with _PRELOAD and nothing else


def get_context() -> BaseContext:
    """Return the multiprocessing context to start workers with, as things stand now.

    That is `fork` where a forked child is sure to work. Once this process uses a GPU, a process group
    or other threads, it is `forkserver`, with torch imported in the server.
    """
    return context_for(None)


def check_start_method(start_method: str | None) -> None:
    if start_method is not None and start_method not in (methods := multiprocessing.get_all_start_methods()):
        raise ValueError(f"start_method={start_method!r} is not valid: give None or one of {methods}.")


def context_for(start_method: str | None) -> BaseContext:
    """Call this last before the start, since any code of torch's or the program's may start CUDA."""
    if start_method is None:
        has_server = "forkserver" in multiprocessing.get_all_start_methods()
        start_method = "fork" if _fork_is_safe() else "forkserver" if has_server else "spawn"
    if start_method == "forkserver" and not _start_fork_server() and _may_use_gpu():
        start_method = "spawn"
    return multiprocessing.get_context(start_method)


def _start_fork_server() -> bool:
    """Start the fork server unless it runs. Returns whether it has imported nothing but torch and torchshare.

    Any other module may have started CUDA there, which no child of the server could then use.
    """
    global _own_server
    from multiprocessing import forkserver

    if not probes.works("fork server"):
        return False
    server: Any = forkserver._forkserver
    chosen, running = server._preload_modules, server._forkserver_pid
    # "__main__" is in the default list. Leaving it out costs nothing, since each child then imports the
    # script.
    others = [name for name in chosen if name not in ("__main__", *_PRELOAD)]
    try:
        forkserver.set_forkserver_preload([*others, *_PRELOAD])
        forkserver.ensure_running()
    finally:
        forkserver.set_forkserver_preload(chosen)
    if server._forkserver_pid != running and not others:
        _own_server = server._forkserver_pid
    return server._forkserver_pid == _own_server


def fork_server_pid() -> int | None:
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return getattr(server, "_forkserver_pid", None)


def forget_fork_server() -> None:
    """A forked worker cannot wait for its parent's fork server, so it has to start one of its own."""
    if fork_server_pid() is not None:
        sys.modules["multiprocessing.forkserver"]._forkserver._forkserver_pid = None


def _may_use_gpu() -> bool:
    return bool(torch.version.cuda or torch.version.hip or torch.version.xpu) or _accelerator_started()


def divide_cpus(workers: int | None, threads: int | None, on_gpu: bool) -> tuple[int, int]:
    """The number of workers, and of threads in each. What is given as None is chosen to fit the CPUs."""
    available = cpus.usable()
    if workers is None:
        workers = max(1, available // (threads or 1))
        if on_gpu:
            workers = min(workers, _GPU_WORKERS)
    if threads is None:
        threads = max(1, min(available // workers, torch.get_num_threads()))
    return int(workers), int(threads)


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
    return driver.started() or torch.xpu.is_initialized()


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
    except OSError as error:
        interrupts.reraise(error)
        return True
    for task in tasks:
        with interrupts.suppress(OSError):  # the thread has just ended
            if not (task / "comm").read_bytes().startswith(usual) and _native_id(task) not in known:
                return True
    return False


def _native_id(task: Path) -> str:
    """A thread's id as Python knows it. A /proc of an outer PID namespace names its folder differently."""
    lines = (task / "status").read_text(errors="replace").splitlines()
    return next((line.split()[-1] for line in lines if line.startswith("NSpid:")), task.name)
