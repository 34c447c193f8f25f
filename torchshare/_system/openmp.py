"""Keeps a forked child from waiting for OpenMP threads that it does not have.

libgomp keeps a pool of threads for each thread that has run a parallel region. A child inherits the
forking thread's record of its pool, but none of the threads, and hangs in its first parallel region.
"""

import ctypes
import functools
import os
from collections.abc import Callable

import torch

_PAUSE_SOFT = 1


def pause() -> None:
    """End the calling thread's pool. Parent and child each start a new one when they need it.

    Other threads' pools are not touched, and inside a parallel region the call does nothing.
    """
    if (pause_all := _pause_function()) is not None:
        pause_all(_PAUSE_SOFT)


def pause_at_forks() -> Callable[[], None]:
    """From now on, call `pause()` before each fork. Returns what ends that."""
    active = [True]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lambda: pause() if active else None)
    return active.clear


def survives_fork() -> bool:
    """Whether a child forked after `pause()` can run parallel regions."""
    return not _uses_libgomp() or _pause_function() is not None


@functools.cache
def _torch_library() -> ctypes.CDLL | None:
    # A look-up through this handle searches its dependencies, so it finds torch's own OpenMP runtime.
    try:
        return ctypes.CDLL(torch._C.__file__, mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return None


def _uses_libgomp() -> bool:
    # The runtimes of LLVM and Intel also export GNU's names, and look after a fork themselves.
    library = _torch_library()
    return hasattr(library, "GOMP_parallel") and not hasattr(library, "__kmpc_fork_call")


@functools.cache
def _pause_function() -> Callable[[int], int] | None:
    return getattr(_torch_library(), "omp_pause_resource_all", None) if _uses_libgomp() else None
