"""Starting a process in a PID namespace of its own, where its pid is 1, like that of every other such one."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

_CLONE_NEWPID = 0x20000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def own_pid_namespace() -> Iterator[None]:
    """The one process that is forked meanwhile gets a new namespace. This needs CAP_SYS_ADMIN."""
    with open("/proc/self/ns/pid") as ours:
        _check(_libc.setns(ours.fileno(), _CLONE_NEWPID))  # so that a refusal comes before any change
        _check(_libc.unshare(_CLONE_NEWPID))
        try:
            yield
        finally:
            _check(_libc.setns(ours.fileno(), _CLONE_NEWPID))


def are_allowed() -> bool:
    with contextlib.suppress(OSError), own_pid_namespace():
        return True
    return False
