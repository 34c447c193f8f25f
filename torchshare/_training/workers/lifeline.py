"""Ends a worker, and whatever it has forked, as soon as its parent is gone.

A lifeline is a pipe that nothing is written to, and whose writing end only the parent holds. The
worker asks the kernel for SIGKILL when the pipe changes, which it does when that end closes. That takes
no thread and no GIL, and unlike PR_SET_PDEATHSIG it also works for the children of a fork server.
"""

import contextlib
import os
import signal
import sys
import threading
import weakref
from multiprocessing.connection import Connection

from ..._system import forks

_unforkable: weakref.WeakSet[Connection] = weakref.WeakSet()
_lines: list[Connection] = []


def keep_from_forks(*ends: Connection) -> None:
    """Close `ends` in every child that this process forks, so that they close when this process ends."""
    _unforkable.update(ends)


def tie_to(line: Connection) -> None:
    """Tie this process, and those that it forks from now on, to the reading end of a lifeline."""
    _lines.append(line)
    if sys.platform == "linux":
        _arm(line.fileno())
    else:
        threading.Thread(target=_watch, args=(line,), name="torchshare lifeline", daemon=True).start()


def _arm(descriptor: int) -> None:
    """Have the kernel send this process SIGKILL when the other end of the pipe closes."""
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(descriptor, 1)  # returns only if the parent has gone already
        os._exit(1)


def _watch(line: Connection) -> None:
    with contextlib.suppress(OSError):
        line.poll(None)
    os._exit(1)


def _after_fork_in_child() -> None:
    for end in list(_unforkable):
        end.close()
    _unforkable.clear()
    for line in _lines:
        # The signal goes to one process for each opening of the pipe, so the child opens it anew.
        with contextlib.suppress(OSError):
            _arm(os.open(f"/proc/self/fd/{line.fileno()}", os.O_RDONLY | os.O_NONBLOCK))


forks.in_child(_after_fork_in_child)
