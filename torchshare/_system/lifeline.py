"""Ends a process, and whatever it has forked, as soon as its parent is gone.

A lifeline is a pipe that nothing is written to, and whose writing end only the parent holds. The child asks
the kernel for SIGKILL when the pipe changes, which it does when that end closes. That takes no thread and no
GIL, and unlike PR_SET_PDEATHSIG it also works for the children of a fork server.

Each process has a pipe of its own. Before Linux 5.6, the close of any other opening of the pipe counts as a
change.
"""

import contextlib
import multiprocessing.connection
import os
import select
import signal
import threading
import weakref
from multiprocessing.connection import Connection

from . import forks, interrupts

_unforkable: weakref.WeakSet[Connection] = weakref.WeakSet()
_own: list[Connection] = []  # the reading ends that this process is tied to
_of_children: list[Connection] = []
_forking = threading.local()
_lock = forks.lock()


def keep_from_forks(*ends: Connection) -> None:
    """Close `ends` in every child that this process forks, so that they close when this process ends."""
    _unforkable.update(ends)


def tie_to(line: Connection) -> None:
    """Tie this process to the reading end of a lifeline, and those that it forks from now on to itself."""
    _own.append(line)
    keep_from_forks(line)
    try:
        from fcntl import F_SETFL, F_SETOWN, F_SETSIG, fcntl
    except ImportError:  # not Linux
        threading.Thread(target=_watch, args=(line,), name="torchshare lifeline", daemon=True).start()
        return
    fcntl(line.fileno(), F_SETOWN, os.getpid())
    fcntl(line.fileno(), F_SETSIG, signal.SIGKILL)
    fcntl(line.fileno(), F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(line.fileno(), 1)  # returns only if the parent has gone already
        os._exit(1)


def is_held(end: Connection) -> bool:
    """Whether any process still holds the reading end of the lifeline that has this writing end."""
    poller = select.poll()
    poller.register(end.fileno(), select.POLLOUT)
    return not any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


def _watch(line: Connection) -> None:
    with interrupts.suppress(OSError):
        multiprocessing.connection.wait([line])
    os._exit(1)


def _before_fork() -> None:
    _forking.line = None
    if not _own:
        return
    with _lock:
        _of_children[:] = filter(is_held, _of_children)
        reader, writer = os.pipe()
        _forking.line = Connection(reader, writable=False)
        _of_children.append(Connection(writer, readable=False))
        keep_from_forks(_forking.line, _of_children[-1])


def _after_fork_in_parent() -> None:
    _forking.line = None


def _after_fork_in_child() -> None:
    line = vars(_forking).pop("line", None)
    for end in list(_unforkable):
        if end is not line:
            end.close()
    for ends in (_unforkable, _own, _of_children):
        ends.clear()
    if line is not None:
        tie_to(line)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
