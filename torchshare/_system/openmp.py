"""Keeps a forked child from waiting for OpenMP threads that it does not have.

libgomp keeps a pool of threads for each thread that has run a parallel region. A child inherits the
forking thread's record of its pool, but none of the threads, and hangs in its first parallel region.
So the pool is ended before each fork, and parent and child each start a new one when they need it.
Other threads' pools are not touched, and inside a parallel region nothing happens.

Ending a pool also waits for its threads. So if this process was itself forked with libgomp loaded, and
before torchshare was imported, its main thread may hold such a record and is left alone.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .extension import native
from .mappings import Mappings

_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat
_FLAGS, _START_OF_STACK = 9, 28  # The numbers of these fields in /proc/PID/stat.

_pause_all: Any = None  # It is set while forks are watched.
_spared_thread = 0  # The ident of a thread that may have inherited the record of a pool.
_paused: set[int] = set()  # The idents of the threads that have ended their pool and are forking now.
_seen_process = 0  # The id of this process, unless it was forked without Python's hooks.


def pause_at_forks() -> Callable[[], None]:
    """From now on, end the forking thread's pool before each fork. Returns what stops that."""
    function = getattr(_torch_library(), "omp_pause_resource_all", None) if _uses_libgomp() else None
    doubtful = function is not None and _may_have_inherited(function)
    _watch_forks(function, (threading.main_thread().ident or 0) if doubtful else 0)
    return lambda: _watch_forks(None, 0)


def survives_fork() -> bool:
    """Whether a child that this thread forks now can run parallel regions."""
    return not _uses_libgomp() or _pauses()


def _pauses() -> bool:
    # Without the extension, nothing has ended the pool before a fork from C.
    forks_were_seen = native is not None or os.getpid() == _seen_process
    return _pause_all is not None and threading.get_ident() != _spared_thread and forks_were_seen


def _before_fork() -> None:
    # The extension would do this too, but with the GIL held, which an ending thread might need.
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
    if native is not None:  # A server such as uWSGI forks from C.
        ctypes.CDLL(native.__file__).torchshare_pause_at_forks(function, ctypes.c_ulong(spared_thread))


def _may_have_inherited(function: Any) -> bool:
    """Whether the library with this function may have been loaded before this process was forked."""
    try:
        own = _status("self")
        if not int(own[_FLAGS]) & _FORKED_WITHOUT_EXEC:
            return False
        parent = os.getppid()
        if _status(parent)[_START_OF_STACK] != own[_START_OF_STACK]:  # The one that forked us has gone.
            return True
        address = ctypes.cast(function, ctypes.c_void_p).value or 0
        mine, parents = Mappings().position_of(address), Mappings(parent).position_of(address)
    except OSError:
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
