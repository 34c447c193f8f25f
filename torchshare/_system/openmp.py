"""Keeps a forked child from waiting for OpenMP threads that it does not have.

libgomp keeps a pool of threads for each thread that has run a parallel region. A child inherits the
forking thread's record of its pool, but none of the threads, and hangs in its first parallel region.
So the pool is ended before each fork, and parent and child each start a new one when they need it.
Other threads' pools are not touched, and inside a parallel region nothing happens.

Ending a pool also waits for its threads, and would hang on an inherited record. This process may have one if
it was itself forked with libgomp loaded, before torchshare was imported. In that case, the pool of its main
thread is never ended.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import interrupts
from .extension import native

_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat
_FLAGS, _START_OF_STACK = 9, 28  # The numbers of these fields in /proc/PID/stat.

_pause_all: Any = None  # libgomp's `omp_pause_resource_all` while forks are watched, or else None.
_spared_thread = 0  # The ident of a thread that may have inherited the record of a pool.
_paused: set[int] = set()  # The idents of the threads that have ended their pool and are forking now.
# This equals os.getpid(), unless this process came from a fork at which `_before_fork` did not end the pool.
_seen_process = 0


def pause_at_forks() -> Callable[[], None]:
    """End the forking thread's pool before each later fork. Returns a function that stops this."""
    function = getattr(_torch_library(), "omp_pause_resource_all", None) if _uses_libgomp() else None
    doubtful = function is not None and _may_have_inherited(function)
    _watch_forks(function, (threading.main_thread().ident or 0) if doubtful else 0)
    return lambda: _watch_forks(None, 0)


def survives_fork() -> bool:
    """Whether a child that this thread forks now can run parallel regions."""
    return not _uses_libgomp() or _pauses()


def _pauses() -> bool:
    # A fork from C skips Python's hooks, and only the extension ends the pool before it. So without the
    # extension, a process that came from such a fork may hold an inherited record.
    forks_were_seen = native is not None or os.getpid() == _seen_process
    return _pause_all is not None and threading.get_ident() != _spared_thread and forks_were_seen


def _before_fork() -> None:
    # The extension's own fork handler would end the pool too, but with the GIL held, and a thread that is
    # ending might need the GIL. This call through ctypes releases it.
    if _pauses():
        _pause_all(_PAUSE_SOFT)
        _paused.add(threading.get_ident())


def _after_fork_in_child() -> None:
    global _seen_process
    if threading.get_ident() in _paused:
        _seen_process = os.getpid()
    _paused.clear()


def _watch_forks(function: Any, spared_thread: int) -> None:
    global _pause_all, _spared_thread, _seen_process
    _pause_all, _spared_thread, _seen_process = function, spared_thread, os.getpid()
    if native is not None:  # The extension covers forks from C, which a server such as uWSGI makes.
        ctypes.CDLL(native.__file__).torchshare_pause_at_forks(function, ctypes.c_ulong(spared_thread))


def _may_have_inherited(function: Any) -> bool:
    """Whether the library with this function may have been loaded before this process was forked."""
    try:
        own = _status("self")
        if not int(own[_FLAGS]) & _FORKED_WITHOUT_EXEC:
            return False
        parent = os.getppid()
        if _status(parent)[_START_OF_STACK] != own[_START_OF_STACK]:
            # A fork keeps the start of the stack, so this parent is not the process that forked us. That
            # process has ended, and its libraries cannot be checked.
            return True
        from .mappings import Mappings

        address = ctypes.cast(function, ctypes.c_void_p).value or 0
        mine, parents = Mappings().position_of(address), Mappings(parent).position_of(address)
    except OSError as error:
        interrupts.reraise(error)
        return True
    return mine is None or mine == parents


def _status(process: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat, at the numbers that proc(5) gives them."""
    return [b"", b"", b"", *Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()]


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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _paused.discard(threading.get_ident()),
        after_in_child=_after_fork_in_child,
    )
